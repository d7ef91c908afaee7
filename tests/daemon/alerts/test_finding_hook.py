import json
import os

import pytest

from sysmon.daemon.alerts.finding_dispatcher import FindingDispatcher
from sysmon.daemon.settings import Settings
from tests.support.sandbox import SYSMON, has_exited, wait_until

NAN_LOSS_SCRIPT = "with sysmon.Run('$(touch pwned); r') as run: run.step({'loss': float('nan')})"


def run_with_finding_hook(sandbox, command, timeout=30):
    (sandbox.directory / "c.toml").write_text(
        f"on_finding = {json.dumps(command)}\non_finding_timeout = {timeout}\n"
    )
    return sandbox.run(
        *SYSMON, "run", "--config", "c.toml", "--", *sandbox.write_script(NAN_LOSS_SCRIPT)
    ).stderr


@pytest.mark.parametrize("command", [["tee", "received $HOME"], "tee 'received $HOME'"])
def test_on_finding_receives_finding_on_stdin_without_shell(sandbox, command):
    run_with_finding_hook(sandbox, command)
    assert json.loads((sandbox.directory / "received $HOME").read_text()) == sandbox.wait_for_record(
        "finding"
    )
    assert not (sandbox.directory / "pwned").exists()


def test_on_finding_receives_finding_larger_than_pipe_buffer(sandbox):
    stacks = {str(rank): ["forward (model.py:1)"] * 240 for rank in range(512)}
    finding = {"kind": "stall", "severity": "info", "run": "r", "message": "", "evidence": {"stacks": stacks}}
    dispatcher = FindingDispatcher(os.environ, lambda: None)
    dispatcher.add_finding(finding, None)
    dispatcher.dispatch_ready_findings(
        Settings(
            on_finding=("sh", "-c", "cat > partial; mv partial received"),
            config=str(sandbox.directory / "c.toml"),
        )
    )
    wait_until((sandbox.directory / "received").exists)
    assert json.loads((sandbox.directory / "received").read_text()) == finding


def test_on_finding_timeout_kills_command_and_children(sandbox):
    stderr = run_with_finding_hook(sandbox, ["sh", "-c", "sleep 600 & echo $! > pid; wait"], timeout=1)
    assert "on_finding command was killed after 1 s" in stderr
    assert wait_until(lambda: has_exited(int((sandbox.directory / "pid").read_text())))


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [(["false"], "exited with status 1"), (["nowhere"], "could not be started")],
)
def test_on_finding_failure_is_reported_and_finding_is_recorded(sandbox, command, expected_message):
    assert f"on_finding command {expected_message}" in run_with_finding_hook(sandbox, command)
    assert sandbox.wait_for_record("finding")["kind"] == "nonfinite_metric"


@pytest.mark.parametrize(
    ("code", "expected_statuses"),
    [
        ("run.step()", [0, 0, 0]),
        ("run.step({'norm': 1e999})", [1, 0, 0]),
        (NAN_LOSS_SCRIPT, [1, 1, 1]),
        ("1 / 0", [1, 1, 1]),
    ],
)
def test_summary_fail_on_sets_exit_status(sandbox, code, expected_statuses):
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(f"run = sysmon.Run()\n{code}"), status=None)
    results = [
        sandbox.run_sysmon("summary", "--fail-on", severity, status=None)
        for severity in ("info", "warning", "critical")
    ]
    assert [result.returncode for result in results] == expected_statuses
