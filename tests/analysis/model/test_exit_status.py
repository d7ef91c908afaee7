"""A verdict claims `finished` or `killed` only with evidence."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.sandbox import SYSMON, has_exited, wait_until
from tests.support.workloads import MIB

RUN_PREFIX = [*SYSMON, "run", "--"]
SHELL_PREFIX = ["sh", "-c", '"$@"; exit $?', "-"]
OPEN_RUN_CODE = "run = sysmon.Run('r'); run.step()\n"


def get_exit_results(sandbox):
    return {run["run"]: (run["status"], run["end"]["exit_code"]) for run in sandbox.summarize_runs()}


def test_process_named_by_pid_ends_with_unknown_exit_status(sandbox):
    sandbox.start_daemon()
    process = sandbox.spawn("cat")
    sandbox.run_sysmon("emit", "run_start", "--run", "r", "--pid", process.pid, "--wait")
    process.communicate("")
    summary = sandbox.wait_for_record("summary", scope="run")
    assert summary["status"] == "ended"
    assert summary["verdict"].endswith("Its exit status is unknown.")
    assert sandbox.run_sysmon("summary", "--fail-on", "info", status=None).returncode == 0


@pytest.mark.root
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_oom_kill_of_process_named_by_pid_is_out_of_memory(sandbox, cgroups, is_wrapped):
    code = """
        import subprocess
        subprocess.run(["sysmon", "emit", "run_start", "--run", "r", "--pid", str(os.getpid()), "--wait"])
        subprocess.run(["sysmon", "emit", "ready", "--wait"])
        bytearray(b"x") * (900 << 20)
    """
    if not is_wrapped:
        sandbox.start_daemon()
    prefix = [*RUN_PREFIX, "sh", "-c", '"$@"; exit 0', "-"] if is_wrapped else []
    sandbox.run(*prefix, *cgroups.create_cgroup(memory=200 * MIB), *sandbox.write_script(code), status=None)
    assert sandbox.wait_for_record("summary", scope="run")["status"] == "out_of_memory"


@pytest.mark.parametrize(
    ("code", "expected_status"),
    [
        ("pass", "finished"),
        ("sys.exit(1)", "ended"),
        ("sys.exit(0)", "ended"),
        ("run.close(); sys.exit(0)", "finished"),
        ("import atexit, threading; atexit.register(run.close); sys.exit(1)", "ended"),
        ("import atexit, threading; atexit.register(run.close); 1 / 0", "failed"),
    ],
)
def test_run_closed_at_interpreter_exit_without_wrapper(sandbox, code, expected_status):
    sandbox.start_daemon()
    sandbox.run_python(OPEN_RUN_CODE + code, status=None)
    assert sandbox.wait_for_record("summary", scope="run")["status"] == expected_status


@pytest.mark.parametrize("option", ["-c", "-m"])
def test_system_exit_outside_script_file_is_not_finished(sandbox, option):
    sandbox.start_daemon()
    sandbox.write_script(OPEN_RUN_CODE + "sys.exit(1)", "trainer.py")
    sandbox.run(sys.executable, option, "trainer" if option == "-m" else "import trainer", status=1)
    assert sandbox.wait_for_record("summary", scope="run")["status"] == "ended"


@pytest.mark.parametrize("prefix", [[], SHELL_PREFIX], ids=["direct", "shell"])
@pytest.mark.parametrize(
    ("code", "expected_result"),
    [
        ("sys.exit(0)", ("finished", 0)),
        ("sys.exit(3)", ("failed", 3)),
    ],
)
def test_command_exit_status_applies_to_each_run_closed_at_exit(sandbox, prefix, code, expected_result):
    sandbox.run(
        *RUN_PREFIX,
        *prefix,
        *sandbox.write_script(f"runs = [sysmon.Run(name) for name in 'ab']\n{code}"),
        status=None,
    )
    assert get_exit_results(sandbox) == {"a": expected_result, "b": expected_result}


@pytest.mark.parametrize("prefix", [[], SHELL_PREFIX], ids=["direct", "shell"])
def test_signal_applies_to_open_runs_and_not_to_closed_ones(sandbox, prefix):
    code = """
        first, second, third = map(sysmon.Run, "abc")
        first.close()
        second.emit("ready", wait=True)
        third.emit("ready", wait=True)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    sandbox.run(*RUN_PREFIX, *prefix, *sandbox.write_script(code), status=None)
    verdicts = {run["run"]: run["verdict"].partition(" after")[0] for run in sandbox.summarize_runs()}
    assert verdicts == {"a": "Finished", "b": "Killed by SIGTERM.", "c": "Killed by SIGTERM."}


@pytest.mark.parametrize("failed_name", "abc")
def test_one_failed_run_does_not_fail_concurrent_runs(sandbox, failed_name):
    code = """
        runs = {name: sysmon.Run(name) for name in "abc"}
        for run in runs.values():
            run.emit("ready", wait=True)
        for name, run in runs.items():
            run.close(ValueError() if name == sys.argv[1] else None)
        sys.exit(1)
    """
    sandbox.run(*RUN_PREFIX, *sandbox.write_script(code), failed_name, status=1)
    statuses = {run["run"]: run["status"] for run in sandbox.summarize_runs()}
    assert statuses == dict.fromkeys("abc", "finished") | {failed_name: "failed"}


def test_first_run_ends_when_it_is_closed_while_another_is_open(sandbox):
    code = "first, second = map(sysmon.Run, 'ab'); second.emit('ready', wait=True); first.close(); input()"
    wrapper = sandbox.spawn(*RUN_PREFIX, *sandbox.write_script(code))
    assert sandbox.wait_for_record("summary", scope="run", run="a")["status"] == "finished"
    wrapper.communicate("\n")
    assert get_exit_results(sandbox) == {"a": ("finished", None), "b": ("finished", 0)}


def test_earlier_script_does_not_get_exit_status_of_later_one(sandbox):
    script = sandbox.write_script("run = sysmon.Run(sys.argv[1]); sys.exit(int(sys.argv[2]))")
    sandbox.run(*RUN_PREFIX, "sh", "-c", '"$@" a 1; "$@" b 0', "-", *script)
    assert get_exit_results(sandbox) == {"a": ("ended", None), "b": ("finished", 0)}


@pytest.mark.parametrize(("prefix", "expected_status"), [([], "finished"), (SHELL_PREFIX, "ended")])
def test_os_exit_with_zero_is_not_killed(sandbox, prefix, expected_status):
    sandbox.run(
        *RUN_PREFIX,
        *prefix,
        *sandbox.write_script(OPEN_RUN_CODE + "run.emit('ready', wait=True); os._exit(0)"),
    )
    assert sandbox.summarize_runs()[0]["status"] == expected_status


def test_fail_on_exits_with_1_when_wrapper_daemon_and_trainer_are_killed(sandbox):
    wrapper = sandbox.spawn(
        *RUN_PREFIX, *sandbox.write_script(OPEN_RUN_CODE + "print(run.emit('ready', wait=True)); input()")
    )
    wrapper.stdout.readline()
    assert sandbox.run_sysmon("summary", "--fail-on", "info", status=None).returncode == 0
    pids = [wrapper.pid, *(child.pid for child in psutil.Process(wrapper.pid).children())]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in reversed(pids):
            os.kill(pid, signal_number)
    wait_until(lambda: all(map(has_exited, pids)) and sandbox.summarize_runs()[0]["status"] == "unknown")
    assert sandbox.run_sysmon("summary", "--fail-on", "critical", status=None).returncode == 1
