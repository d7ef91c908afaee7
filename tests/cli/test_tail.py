import json
import shlex

from tests.support.recordings import get_record_numbers, write_recording
from tests.support.sandbox import SYSMON


def test_tail_waits_for_file_and_prints_one_line_per_record(sandbox):
    tail_process = sandbox.spawn(*SYSMON, "tail")
    assert "Waiting for sysmon.json" in tail_process.stderr.readline()
    sandbox.start_daemon("--interval", 0)
    sandbox.connect_client().send_and_confirm(
        "scored", run="resnet", epoch=3, phase="train", step=9, metrics={"loss": 0.25}
    )
    line = next(line for line in tail_process.stdout if "scored" in line)
    assert all(
        substring in line for substring in ("resnet", "epoch 3 train step 9", "cpu", "mem", "loss=0.25")
    )


def test_tail_json_follows_rotation(sandbox):
    sandbox.start_daemon("--interval", 0, "--rotate-size", "10kB")
    tail_process = sandbox.spawn(*SYSMON, "tail", "--all", "--json")
    client = sandbox.connect_client()
    for step in range(60):
        client.send_and_confirm("mark", step=step)
    event_records = (
        record for record in map(json.loads, tail_process.stdout) if record.get("trigger") == "mark"
    )
    assert [next(event_records)["step"] for _ in range(60)] == list(range(60))
    assert list(sandbox.directory.glob("*.part*"))


def test_tail_lines_option_prints_last_records(sandbox):
    write_recording(sandbox.recording_path, range(5000))
    stdout = sandbox.run_sysmon("tail", "--no-follow", "--json", "-n", 3).stdout
    assert get_record_numbers(map(json.loads, stdout.splitlines())) == [4997, 4998, 4999]


def test_tail_and_status_escape_control_characters_in_names(sandbox):
    sandbox.start_daemon()
    sandbox.connect_client().send_and_confirm(
        "\x1b[2Jx", run="a\nb\x9b", phase="\x07", metrics={"\x1b]0;": 1}
    )
    for command in (["tail", "--no-follow"], ["status"]):
        stdout = sandbox.run_sysmon(*command).stdout
        assert stdout.replace("\n", "").isprintable()
        assert "a\\nb" in stdout


def test_tail_exits_cleanly_on_broken_pipe(sandbox):
    write_recording(sandbox.recording_path, range(5000))
    result = sandbox.run("bash", "-o", "pipefail", "-c", f"{shlex.join(SYSMON)} tail --all --json | head -1")
    assert (len(result.stdout.splitlines()), result.stderr) == (1, "")


def test_tail_rejects_non_recording_with_one_line_error(sandbox):
    sandbox.recording_path.write_text("epoch,loss\n")
    assert sandbox.run_sysmon("tail", status=1).stderr == "sysmon: sysmon.json is not a sysmon recording\n"


def test_tail_all_reports_damaged_bytes(sandbox):
    write_recording(sandbox.recording_path, range(5))
    sandbox.recording_path.write_bytes(sandbox.recording_path.read_bytes().replace(b'"number": 2', b'"numb'))
    assert "bytes of corrupt data" in sandbox.run_sysmon("tail", "--all", "--no-follow").stderr
