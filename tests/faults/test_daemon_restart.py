"""`sysmon run` restarts a daemon that dies."""

import os
import signal

import psutil
import pytest

from tests.launcher.test_shared_daemon import finish_task, start_tasks
from tests.support.sandbox import SYSMON, get_step_table, has_exited, wait_until

TRAINING_SCRIPT = """
    with sysmon.Run("r") as run:
        for epoch in range(3):
            with run.epoch(epoch), run.phase("train"):
                run.step()
                print(run.emit("ready", wait=True))
                input()
    sys.exit(3)
"""


def kill_daemon(*launchers):
    def find_daemons():
        children = (child for launcher in launchers for child in psutil.Process(launcher.pid).children())
        return [
            child for child in children if not has_exited(child.pid) and "sysmon.daemon" in child.cmdline()
        ]

    daemon = wait_until(find_daemons)[0]
    daemon.kill()
    wait_until(lambda: has_exited(daemon.pid))


def test_daemon_restart_preserves_run_and_exit_status(sandbox):
    environment = {"SYSMON_SOCKET": None, "SYSMON_QUIET": None, "TMPDIR": str(sandbox.directory / "runtime")}
    launcher = sandbox.spawn(*SYSMON, "run", "--", *sandbox.write_script(TRAINING_SCRIPT), env=environment)
    for _ in range(2):
        assert launcher.stdout.readline() == "True\n"
        kill_daemon(launcher)
        assert "the daemon died and was restarted" in launcher.stderr.readline()
        launcher.stdin.write("\n")
        launcher.stdin.flush()
    stderr = launcher.communicate("\n")[1]
    [run] = sandbox.summarize_runs()
    assert (launcher.returncode, run["run"], run["status"], run["end"]["exit_code"]) == (3, "r", "failed", 3)
    assert get_step_table(run) == [(epoch, "train", 1) for epoch in range(3)]
    assert len(sandbox.read_records("gap", reason="no daemon was recording this run", run="r")) == 2
    assert run["notes"][0] in stderr
    assert os.listdir(sandbox.directory / "runtime") == []


def test_trainer_killed_before_reconnect_reports_its_signal(sandbox):
    launcher = sandbox.spawn(*SYSMON, "run", "--", *sandbox.write_script(TRAINING_SCRIPT))
    launcher.stdout.readline()
    trainer_pid = sandbox.wait_for_interval_snapshot()["job"]["ranks"][0]["pid"]
    sandbox.wait_for_interval_snapshot()
    launcher.send_signal(signal.SIGSTOP)
    kill_daemon(launcher)
    os.kill(trainer_pid, signal.SIGTERM)
    wait_until(lambda: has_exited(trainer_pid))
    launcher.send_signal(signal.SIGCONT)
    assert launcher.wait(60) == -signal.SIGTERM
    assert [run["verdict"] for run in sandbox.summarize_runs()] == [
        "Killed by SIGTERM in epoch 0, train, step 1."
    ]


def test_repeated_daemon_deaths_stop_recording_but_not_command(sandbox):
    launcher = sandbox.spawn(*SYSMON, "run", "--", "sh", "-c", "echo ready; cat; exit 3")
    launcher.stdout.readline()
    for _ in range(5):
        kill_daemon(launcher)
        assert "was restarted" in launcher.stderr.readline()
    kill_daemon(launcher)
    assert "recording stopped: the daemon died 6 times" in launcher.stderr.readline()
    assert (launcher.communicate("input")[0], launcher.returncode) == ("input", 3)


@pytest.mark.parametrize("has_parent_exited", [False, True])
def test_tasks_restart_their_shared_daemon_once(sandbox, has_parent_exited):
    launchers = start_tasks(sandbox, 3)
    [socket_path] = (sandbox.directory / "runtime/sysmon").glob("*.sock")
    daemon = psutil.Process(sandbox.connect_client(socket_path).send_request(ask="status")["pid"])
    if has_parent_exited:
        [parent] = (launcher for launcher in launchers if launcher.pid == daemon.ppid())
        launchers.remove(parent)
        assert finish_task(parent) == 0
    daemon.kill()
    sandbox.wait_for_record("event", event="run_resume")
    assert set(map(finish_task, launchers)) == {0}
    [run] = sandbox.summarize_runs()
    assert (run["status"], run["end"]["exit_code"], len(run["ranks"])) == ("finished", 0, 3)
    assert len(sandbox.read_records("header")) == 2
