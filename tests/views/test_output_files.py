"""Commands that write files neither destroy existing data nor widen access to their sources."""

import os
import shutil
import stat

import pytest

from sysmon.errors import SysmonError
from sysmon.store.atomic_output import OutputWriter

FILE_COMMANDS = [
    ["report"],
    *(["export", "-f", name] for name in ("json", "csv", "parquet", "trace")),
    *(["export", "-f", "csv", "--table", name] for name in ("ranks", "epochs")),
]
LOG_LINE = 'json_stats: {"_type": "train_iter", "iter": "1/2", "dt": 1}\n'


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def source_path(sandbox, recordings_directory):
    return sandbox.directory / shutil.copy(recordings_directory / "healthy.json", sandbox.directory)


@pytest.mark.parametrize("command", FILE_COMMANDS, ids=lambda command: command[-1])
def test_unrelated_file_requires_force_and_earlier_output_does_not(sandbox, source_path, command):
    output_path = sandbox.directory / "model.pt"
    output_path.write_bytes(b"weights")
    assert "--force" in sandbox.run_sysmon(*command, source_path, "-o", output_path, status=1).stderr
    assert output_path.read_bytes() == b"weights"
    sandbox.run_sysmon(*command, source_path, "-o", output_path, "--force")
    inode = output_path.stat().st_ino
    sandbox.run_sysmon(*command, source_path, "-o", output_path)
    assert output_path.stat().st_ino != inode


@pytest.mark.parametrize(
    "content",
    [
        b"time,host,value\n",
        b'<!doctype html>\n<html lang="en">\n<head>\n<title>sysmon notes</title>\n',
        b'[\n  {"type":"cat"}\n]\n',
        b'{"traceEvents": []}',
        b"PAR1data\x04\0\0\0PAR1",
        b"PAR1\xff\xff\xff\xffPAR1",
    ],
)
def test_unrelated_file_in_export_format_is_refused(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    (tmp_path / "link").symlink_to("data")
    for name in ("data", "link"):
        with pytest.raises(SysmonError, match="not a sysmon report or export"):
            OutputWriter([], force=False).check_file(str(tmp_path / name))


def test_empty_file_is_replaced_and_write_protected_export_is_not(sandbox, source_path):
    output_path = sandbox.directory / "out.csv"
    output_path.touch()
    sandbox.run_sysmon("export", source_path, "-o", output_path)
    output_path.chmod(0o444)
    assert (
        "is write-protected" in sandbox.run_sysmon("export", source_path, "-o", output_path, status=1).stderr
    )


def test_file_created_during_export_is_preserved(tmp_path):
    output_path = tmp_path / "out"
    with (
        pytest.raises(SysmonError, match="exists"),
        OutputWriter([], force=False).open_file(str(output_path)),
    ):
        output_path.write_text("data")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["data"]


def test_force_never_replaces_recording_or_input(sandbox, source_path):
    log_path = sandbox.directory / "train.log"
    log_path.write_text(LOG_LINE)
    original_content = source_path.read_bytes()
    for command in (["report", source_path], ["import", log_path]):
        assert "is a recording" in sandbox.run_sysmon(*command, "-o", source_path, "--force", status=1).stderr
    assert "is an input" in sandbox.run_sysmon("import", log_path, "-o", log_path, "--force", status=1).stderr
    assert source_path.read_bytes() == original_content
    assert log_path.read_text() == LOG_LINE


def test_import_replaces_earlier_import_with_force_and_refuses_rotated_recording(sandbox):
    log_path = sandbox.directory / "train.log"
    log_path.write_text(LOG_LINE)
    for _ in range(2):
        sandbox.run_sysmon("import", log_path, "-o", sandbox.recording_path, "--force")
    assert len(sandbox.summarize_runs()) == 1
    sandbox.recording_path.rename(f"{sandbox.recording_path}.part000001")
    assert (
        "rotated file"
        in sandbox.run_sysmon("import", log_path, "-o", sandbox.recording_path, status=1).stderr
    )


def test_logdir_replaces_trainer_files_only_with_force(sandbox, source_path):
    directory = sandbox.directory / "logs"
    directory.mkdir()
    for name in ("loss.csv", "model.pt"):
        (directory / name).write_text("original")
    assert (
        "--force"
        in sandbox.run_sysmon("export", source_path, "-f", "logdir", "-o", directory, status=1).stderr
    )
    sandbox.run_sysmon("export", source_path, "-f", "logdir", "-o", directory, "--force")
    assert [path.name for path in directory.iterdir() if path.read_text() == "original"] == ["model.pt"]


def test_tensorboard_export_can_be_repeated(sandbox, source_path):
    for _ in range(2):
        sandbox.run_sysmon("export", source_path, "-f", "tensorboard", "-o", "board")
    assert len(list(sandbox.directory.glob("board/*/events*"))) == 1


def test_service_install_replaces_edited_unit_only_with_force(sandbox):
    command = ["service", "install", "--root", sandbox.directory]
    unit_path = sandbox.directory / "etc/systemd/system/sysmon.service"
    sandbox.run_sysmon(*command)
    original_content = unit_path.read_text()
    unit_path.write_text(original_content.replace('ExecStart="', 'ExecStart="/other'))
    sandbox.run_sysmon(*command)
    assert unit_path.read_text() == original_content
    unit_path.write_text(original_content + "Nice=5\n")
    assert "--force" in sandbox.run_sysmon(*command, status=1).stderr
    assert unit_path.read_text().endswith("Nice=5\n")
    sandbox.run_sysmon(*command, "--force")
    assert unit_path.read_text() == original_content


@pytest.mark.parametrize(
    "command",
    [["report"], *(["export", "-f", name] for name in ("jsonl", "logdir", "tensorboard")), ["import"]],
    ids=lambda command: command[-1],
)
def test_outputs_of_private_source_are_private(sandbox, source_path, command):
    if command == ["import"]:
        source_path.write_text(LOG_LINE)
    source_path.chmod(0o600)
    sandbox.run_sysmon(*command, source_path, "-o", "new/output")
    created_paths = [sandbox.directory / "new", *sandbox.directory.glob("new/**/*")]
    assert {(path.is_dir(), get_mode(path)) for path in created_paths} == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(
    ("modes", "expected"),
    [
        ({"a.json": 0o666}, (0o755, 0o644)),
        ({"a.json": 0o644, "b.json": 0o640}, (0o750, 0o640)),
        ({"a.json": 0o644, "a.json.part000001.gz": 0o600}, (0o700, 0o600)),
    ],
)
def test_directory_and_temporary_file_get_most_restrictive_source_mode(tmp_path, modes, expected):
    for name, mode in modes.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    writer = OutputWriter(map(str, tmp_path.glob("*.json")), force=False)
    with writer.open_file(str(tmp_path / "new/out")):
        [temporary_path] = (tmp_path / "new").iterdir()
        assert (get_mode(tmp_path / "new"), get_mode(temporary_path)) == expected


def test_replaced_output_gets_most_restrictive_mode_in_source_directory(sandbox, source_path):
    output_path = sandbox.directory / "out.csv"
    sandbox.run_sysmon("export", ".", "-o", output_path)
    assert get_mode(output_path) == 0o644
    os.chmod(shutil.copy(source_path, sandbox.directory / "private.json"), 0o600)
    sandbox.run_sysmon("export", ".", "-o", output_path)
    assert get_mode(output_path) == 0o600


@pytest.mark.root
@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o604, 0o600), (0o664, 0o644)])
def test_group_access_is_not_passed_to_another_group(tmp_path, mode, expected):
    source_path = tmp_path / "a.json"
    source_path.touch()
    os.chown(source_path, -1, os.getegid() + 1)
    source_path.chmod(mode)
    with OutputWriter([str(source_path)], force=False).open_file(str(tmp_path / "out")):
        pass
    assert get_mode(tmp_path / "out") == expected
