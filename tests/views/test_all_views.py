"""Behavior shared by all commands that read a recording."""

import codecs
import gzip
import os
import shutil
import sys

import click
import pytest

from sysmon.cli import main
from tests.support.recording_generator import generate_recording
from tests.support.sandbox import SYSMON, wait_until
from tests.support.terminal import Terminal

READ_COMMANDS = [
    ["summary"],
    ["top"],
    ["report", "-o", "-"],
    ["compare"],
    ["export", "-f", "csv"],
    ["tail", "--no-follow"],
]
WRITE_COMMANDS = [
    ["report"],
    *(
        ["export", "-f", output_format]
        for output_format in ("json", "jsonl", "csv", "parquet", "trace", "logdir", "tensorboard")
    ),
]


@pytest.mark.parametrize("conversion", ["jq .", "jq -c .", "jq -S --tab .", "gzip", "windows"])
def test_reformatted_recording_gives_same_output(sandbox, recordings_directory, conversion):
    source_path = recordings_directory / "two_ranks.json"
    copy_path = sandbox.directory / ("two_ranks.json.gz" if conversion == "gzip" else "two_ranks.json")
    if conversion.startswith("jq"):
        copy_path.write_text(sandbox.run(*conversion.split(), source_path).stdout)
    elif conversion == "gzip":
        copy_path.write_bytes(gzip.compress(source_path.read_bytes()))
    else:
        copy_path.write_bytes(codecs.BOM_UTF8 + source_path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    expected, actual = (
        [run | {"file": None, "config": None, "nodes": None} for run in sandbox.summarize_runs(path)]
        for path in (source_path, copy_path)
    )
    assert expected == actual
    for command in (["top"], ["export", "-f", "csv", "--table", "ranks"]):
        expected, actual = (
            sandbox.run_sysmon(*command, path).stdout.splitlines()[1:] for path in (source_path, copy_path)
        )
        assert expected == actual or "-S" in conversion  # Sorting the keys changes the column order.


@pytest.mark.parametrize("command", READ_COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"", "is empty"),
        (b'{"lr": 1}\n', "not a sysmon recording"),
        ("{}".encode("utf-16"), "UTF-16"),
        (None, "does not exist"),
    ],
)
def test_empty_or_unrecognized_file_error_states_cause(sandbox, command, content, expected_text):
    if content is not None:
        (sandbox.directory / "x.json").write_bytes(content)
    result = sandbox.run_sysmon(*command, "x.json", status=1)
    assert result.stdout == ""
    assert expected_text in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("command", WRITE_COMMANDS, ids=lambda command: command[-1])
def test_no_command_overwrites_recording(sandbox, recordings_directory, command):
    data = (recordings_directory / "healthy.json").read_bytes()
    content_by_name = {
        "in.json": data,
        "other.html": data,
        "damaged.json": data[9:],
        "old.json.gz": gzip.compress(data),
        "utf16.json": data.decode().encode("utf-16"),
    }
    for name, content in content_by_name.items():
        (sandbox.directory / name).write_bytes(content)
    (sandbox.directory / "link").symlink_to("other.html")
    for name in (*content_by_name, "link"):
        assert "is a recording" in sandbox.run_sysmon(*command, "in.json", "-o", name, status=1).stderr
    assert all(
        (sandbox.directory / name).read_bytes() == content for name, content in content_by_name.items()
    )


@pytest.mark.parametrize("output_format", ["json", "jsonl", "csv", "trace"])
def test_export_exits_silently_on_broken_pipe(sandbox, recording_template, output_format):
    generate_recording(sandbox.directory / "long.json", recording_template, 1500)
    command = [*SYSMON, "export", "long.json", "-f", output_format]
    result = sandbox.run("bash", "-o", "pipefail", "-c", '"$@" | head -c 1', "-", *command)
    assert len(result.stdout) == 1
    assert result.stderr == ""


def test_broken_pipe_does_not_hide_fail_on_exit_status(sandbox, recordings_directory):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = sandbox.run_sysmon(
        "summary", recordings_directory / "killed.json", "--fail-on", "critical", stdout=write_fd, status=1
    )
    assert result.stderr == ""
    os.close(write_fd)


def test_progress_bar_is_shown_only_on_terminal(sandbox, recordings_directory):
    fifo_path = sandbox.directory / "slow.json"
    os.mkfifo(fifo_path)
    terminal = Terminal(sandbox, *SYSMON, "summary", fifo_path, recordings_directory / "healthy.json")
    with open(fifo_path, "wb", buffering=0) as pipe:
        pipe.write((recordings_directory / "killed.json").read_bytes())
        wait_until(lambda: pipe.write(b"\n") and "Reading" in terminal.text)
    assert terminal.wait_for_exit() == 0
    assert "Reading" not in terminal.text
    assert sandbox.run_sysmon("summary", recordings_directory).stderr == ""


@pytest.mark.parametrize(
    "command", [["summary"], ["top"], ["tail", "--no-follow"]], ids=lambda command: command[0]
)
def test_default_input_is_recording_in_working_directory_or_of_daemon(sandbox, recordings_directory, command):
    assert sandbox.run_sysmon(*command, status=1).stderr
    sandbox.start_daemon("-o", "elsewhere/x.json")
    sandbox.connect_client().send_and_confirm("epoch_start", run="standing", epoch=0)
    assert "standing" in sandbox.run_sysmon(*command).stdout
    (sandbox.directory / "package.json").write_text("{}")
    shutil.copy(recordings_directory / "killed.json", sandbox.directory / "mine.JSONL")
    assert "Killed" in sandbox.run_sysmon(*command).stdout
    shutil.copy2(recordings_directory / "healthy.json", sandbox.recording_path)
    result = sandbox.run_sysmon(*command)
    assert "Finished" in result.stdout
    assert "mine.JSONL is newer" in result.stderr


def test_missing_extra_gives_one_line_error(sandbox, recordings_directory):
    code = "import sys; sys.modules.update(jinja2=None, pyarrow=None); import sysmon.__main__"
    for extra, options in (("report", []), ("export", ["-f", "parquet", "-o", "x"])):
        stderr = sandbox.run(
            sys.executable, "-c", code, extra, recordings_directory, *options, status=1
        ).stderr
        assert f"[{extra}]" in stderr
        assert stderr.count("\n") == 1


def test_bash_completes_commands_and_choices(sandbox):
    script = """
        eval "$(sysmon completion bash)"
        for line in "sysmon rep" "sysmon export --format par"; do
            COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            _sysmon_completion sysmon; echo "${COMPREPLY[@]}"
        done
    """
    assert sandbox.run("bash", "-c", script).stdout.split() == ["report", "parquet"]


def test_every_command_help_has_example():
    context = click.Context(main)
    for name in main.list_commands(context):
        assert f"sysmon {name}" in main.get_command(context, name).help.partition("Example:")[2]


def test_exports_in_recording_directory_are_not_read_as_runs(sandbox, recordings_directory):
    shutil.copy(recordings_directory / "healthy.json", sandbox.recording_path)
    original_output = sandbox.run_sysmon("export", "-f", "csv").stdout
    sandbox.run_sysmon("export", "--epoch", 1, "-o", "a.jsonl")
    sandbox.run_sysmon("export", "-o", "array.json")
    assert [run["file"] for run in sandbox.summarize_runs(".")] == ["sysmon.json"]
    assert sandbox.run_sysmon("export", ".", "-f", "csv").stdout == original_output
    assert "JSON array" in sandbox.run_sysmon("summary", "array.json", status=1).stderr
