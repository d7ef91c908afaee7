"""The commands `serve`, `start`, `stop`, `status`, `emit` and `snapshot`."""

import json
import os
import signal

import pytest

from sysmon.cli import main
from tests.support.sandbox import get_event_tags, has_exited, wait_until


def test_start_status_and_stop_work_without_options(sandbox):
    del sandbox.env["SYSMON_SOCKET"]
    pid = sandbox.start_background_daemon()
    sandbox.run_sysmon("emit", "epoch_start", "--epoch", 3, "--phase", "train", "--run", "r")
    stdout = sandbox.run_sysmon("status").stdout
    assert f"pid {pid}" in stdout
    assert "r  epoch 3 train" in stdout
    assert json.loads(sandbox.run_sysmon("status", "--json").stdout)["output"] == str(sandbox.recording_path)
    sandbox.run_sysmon("stop")
    assert has_exited(pid)
    assert "epoch_start" in [record["trigger"] for record in sandbox.read_event_snapshots()]


def test_commands_report_missing_daemon(sandbox):
    assert "no daemon is listening" in sandbox.run_sysmon("status", status=3).stderr
    assert "sysmon start" in sandbox.run_sysmon("emit", "x", status=1).stderr
    assert sandbox.run_sysmon("stop").stdout == "No daemon is running.\n"


def test_killed_daemon_restarts_without_cleanup(sandbox):
    pid = sandbox.start_background_daemon()
    sandbox.run_sysmon("emit", "first", "--wait")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: has_exited(pid))
    with sandbox.recording_path.open("a") as file:
        file.write('{\n  "type": "snap')
    sandbox.start_background_daemon()
    sandbox.run_sysmon("emit", "second", "--wait")
    assert [record["trigger"] for record in sandbox.read_event_snapshots()] == ["first", "second"]
    assert sandbox.read_types_with_jq().count("header") == 2


def test_second_daemon_is_rejected(sandbox):
    pid = sandbox.start_background_daemon()
    assert (
        f"already running at {sandbox.socket_path} (pid {pid})"
        in sandbox.run_sysmon("start", status=1).stderr
    )
    assert "another sysmon is recording" in sandbox.run_sysmon("serve", "--socket", "other", status=1).stderr
    sandbox.run_sysmon("emit", "fine", "--wait")


def test_stop_terminates_suspended_daemon(sandbox):
    pid = sandbox.start_background_daemon()
    os.kill(pid, signal.SIGSTOP)
    sandbox.run_sysmon("stop")
    assert has_exited(pid)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--interval", "fast"], "--interval: expected seconds"),
        (["--config", "none.toml"], "none.toml: No such file"),
        (["-o", "runtime"], "Is a directory"),
        (["-o", "/dev/null"], "not a regular file"),
    ],
)
def test_start_failure_reports_cause(sandbox, options, expected_message):
    [line] = sandbox.run_sysmon("start", *options, status=1).stderr.splitlines()
    assert expected_message in line
    assert not sandbox.socket_path.exists()


def test_emit_sends_position_and_metrics(sandbox):
    sandbox.start_daemon()
    sandbox.run_sysmon(
        "emit", "scored", "--epoch", 2, "--phase", "test", "--metric", "a=0.5", "--metric", "b=nan", "--wait"
    )
    [record] = sandbox.read_event_snapshots()
    assert (get_event_tags(record), record["metrics"]) == (("scored", 2, "test"), {"a": 0.5, "b": "NaN"})


def test_emit_reports_rejected_event(sandbox):
    sandbox.start_daemon()
    assert 'requires the key "phase"' in sandbox.run_sysmon("emit", "phase_start", "--wait", status=1).stderr
    assert "NAME=NUMBER" in sandbox.run_sysmon("emit", "x", "--metric", "high", status=2).stderr


def test_snapshot_has_rates_without_daemon(sandbox):
    result = sandbox.run_sysmon("snapshot")
    record = json.loads(result.stdout)
    assert 0 <= record["cpu"]["percent"] <= 100
    assert len(record["cpu"]["per_core_percent"]) == os.cpu_count()
    assert result.stderr == ""
    assert not sandbox.recording_path.exists()


@pytest.mark.parametrize("name", main.list_commands(None))
def test_command_help_contains_example(name):
    assert f"sysmon {name}" in main.get_command(None, name).help
