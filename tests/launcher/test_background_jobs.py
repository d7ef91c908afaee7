"""`sysmon run` with a command that leaves processes running."""

import os

import pytest

from tests.support.sandbox import SYSMON, has_exited, wait_until

TRAINING_SCRIPT = """
    def wait_for_release():
        open("fifo").read()

    if sys.argv[1] == "late":
        wait_for_release()
    with sysmon.Run("r") as run:
        run.step()
        run.emit("ready", wait=True)
        open("started", "w").close()
        if sys.argv[1] == "early":
            wait_for_release()
        run.step()
        assert sys.argv[2:] != ["fail"]
"""


def run_shell(sandbox, commands, *arguments):
    """Return the launcher's stderr, which must reach EOF while the background process is alive."""
    os.mkfifo(sandbox.directory / "fifo")
    stderr = sandbox.run(*SYSMON, "run", "--", "sh", "-c", commands, "-", *arguments).stderr
    sandbox.register_process(int((sandbox.directory / "pid").read_text()))
    return stderr


def release_background_process(sandbox):
    (sandbox.directory / "fifo").write_text("")


def get_daemon_pid(sandbox):
    return sandbox.connect_client().send_request(ask="status")["pid"]


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [(["late"], "finished"), (["early"], "finished"), (["late", "fail"], "failed")],
)
def test_background_trainer_is_recorded_to_its_end(sandbox, arguments, expected_status):
    commands = '"$@" >/dev/null 2>&1 & echo $! >pid'
    if arguments == ["early"]:
        commands += "; until test -e started; do sleep 0.05; done"
    assert "recording continues" in run_shell(
        sandbox, commands, *sandbox.write_script(TRAINING_SCRIPT), *arguments
    )
    daemon_pid = get_daemon_pid(sandbox)
    assert (
        sandbox.summarize_runs()[0]["status"],
        sandbox.wait_for_interval_snapshot()["job"]["processes"],
    ) == ("running", 1)
    release_background_process(sandbox)
    wait_until(lambda: has_exited(daemon_pid))
    [run] = sandbox.summarize_runs()
    assert (run["run"], run["status"], run["steps"]) == ("r", expected_status, 2)
    assert run["end"]["exit_code"] is None


def test_background_process_without_run_ends_with_unknown_exit_status(sandbox):
    run_shell(sandbox, "cat fifo >/dev/null 2>&1 & echo $! >pid")
    assert sandbox.summarize_runs()[0]["status"] == "running"
    release_background_process(sandbox)
    assert sandbox.wait_for_record("summary", scope="run")["status"] == "ended"


def test_background_trainer_after_foreground_trainer_is_separate_run(sandbox):
    sandbox.write_script("sysmon.Run('first').step()", "first.py")
    run_shell(
        sandbox,
        'python first.py; sleep 0.1; "$@" >/dev/null 2>&1 & echo $! >pid',
        *sandbox.write_script(TRAINING_SCRIPT),
        "late",
    )
    release_background_process(sandbox)
    sandbox.wait_for_record("summary", scope="run", run="r")
    assert [(run["run"], run["status"]) for run in sandbox.summarize_runs()] == [
        ("first", "finished"),
        ("r", "finished"),
    ]


def test_service_beside_foreground_trainer_does_not_extend_recording(sandbox):
    stderr = run_shell(
        sandbox, 'cat fifo >/dev/null 2>&1 & echo $! >pid; "$@"', *sandbox.write_script("sysmon.Run().step()")
    )
    assert stderr == ""
    assert sandbox.summarize_runs()[0]["status"] == "finished"
    assert not sandbox.socket_path.exists()
