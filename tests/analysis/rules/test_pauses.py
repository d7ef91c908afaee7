"""A deliberate pause causes no finding, and a hang after it is still a stall."""

import os
import signal
import sys

import nbformat
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.support.sandbox import SYSMON, wait_until
from tests.support.simulated_run import SimulatedRun

STALL_TIMEOUT_SECONDS = 8
TRAINER_SCRIPT = """
    with sysmon.Run("r") as run, run.epoch(0), run.phase("train"):
        for step in range(60):
            time.sleep(0.01)
            run.step()
            if step == 30:
                print("ready")
                {}
        run.emit("trained")
        input()
"""


def start_trainer(sandbox, statement, stall_timeout):
    options = ["--stall-after", stall_timeout, "--interval", 0.3]
    wrapper = sandbox.spawn(
        *SYSMON, "run", *options, "--", *sandbox.write_script(TRAINER_SCRIPT.format(statement))
    )
    assert wrapper.stdout.readline() == "ready\n"
    return wrapper


def wait_during_pause(sandbox, reason, seconds):
    """Wait until the recording contains `seconds` of a pause whose cause is `reason`."""
    pause_record = sandbox.wait_for_record("event", event="pause_start", pause=reason)
    pause_start_seconds = pause_record["progress"]["elapsed_seconds"]
    wait_until(
        lambda: (
            sandbox.wait_for_interval_snapshot()["progress"]["elapsed_seconds"]
            > pause_start_seconds + seconds
        )
    )


def assert_only_later_hang_is_stall(sandbox):
    assert sandbox.wait_for_record("finding")["step"] == 60
    findings = [(record["kind"], record["severity"]) for record in sandbox.read_records("finding")]
    assert findings == [("stall", "critical")]
    assert sandbox.read_records("event", event="pause_end")


@pytest.mark.parametrize("is_daemon_stopped", [False, True])
def test_stopped_job_is_not_stall(sandbox, is_daemon_stopped):
    # Ctrl-Z stops the foreground process group. A scheduler's suspension stops the daemon too.
    wrapper = start_trainer(sandbox, "os.killpg(0, signal.SIGSTOP)", 3)
    if is_daemon_stopped:
        [daemon] = (
            child for child in psutil.Process(wrapper.pid).children() if "sysmon.daemon" in child.cmdline()
        )
        daemon.suspend()
        sandbox.run("sleep", 6)
        os.killpg(wrapper.pid, signal.SIGCONT)
        daemon.resume()
    else:
        wait_during_pause(sandbox, "stopped", 3)
        os.killpg(wrapper.pid, signal.SIGCONT)
    assert_only_later_hang_is_stall(sandbox)


def test_one_stopped_rank_is_stall(sandbox):
    sandbox.start_daemon("--stall-after", 2)
    code = "run = sysmon.Run('r'); print(run.emit('ready', wait=True)), input()"
    ranks = [sandbox.start_trainer(code, env={"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in range(2)]
    ranks[1].send_signal(signal.SIGSTOP)
    assert sandbox.wait_for_record("finding")["kind"] == "stall"


@pytest.mark.root
def test_debugger_prompt_is_not_stall(sandbox):
    wrapper = start_trainer(sandbox, "breakpoint()", STALL_TIMEOUT_SECONDS)
    wait_during_pause(sandbox, "debugger", STALL_TIMEOUT_SECONDS - 2)
    wrapper.stdin.write("continue\n")
    wrapper.stdin.flush()
    assert_only_later_hang_is_stall(sandbox)


def test_notebook_pause_is_not_stall_and_hang_in_training_cell_is(sandbox):
    training_code = "for step in range(20): time.sleep(0.01), run.step()\n"
    wait_for_stall_code = (
        "while not any(record.get('kind') for record in sysmon.read('sysmon.json')): time.sleep(0.2)"
    )
    cell_sources = ["import sysmon, time; run = sysmon.Run('r')\n" + training_code, "time.sleep(5)"]
    cell_sources.append(training_code + "run.emit('trained')\n" + wait_for_stall_code)
    nbformat.write(
        new_notebook(cells=list(map(new_code_cell, cell_sources))), sandbox.directory / "train.ipynb"
    )
    code = """
        import nbclient, nbformat
        manager_options = {"kernel_name": "python3", "transport": "ipc"}
        from jupyter_client import AsyncKernelManager
        notebook = nbformat.read("train.ipynb", 4)
        nbclient.NotebookClient(notebook, km=AsyncKernelManager(**manager_options)).execute(cleanup_kc=True)
    """
    environment = {"IPYTHONDIR": str(sandbox.directory / "ipython")}
    sandbox.run_sysmon(
        "run", "--stall-after", 3, "--", sys.executable, sandbox.write_script(code)[1], env=environment
    )
    [stall] = sandbox.read_records("finding", severity="critical")
    assert stall["kind"] == "stall"
    assert stall["step"] == 40
    assert sandbox.summarize_runs()[0]["status"] == "finished"
    assert sandbox.read_records("event", event="pause_start", pause="notebook")


def add_pause(simulation, seconds):
    simulation.advance_time(2)
    simulation.record_pause_event("pause_start")
    simulation.advance_time(seconds)
    simulation.record_pause_event("pause_end")


@pytest.mark.parametrize("pause_seconds", [3, 14, 3600])
def test_pause_between_epochs_causes_no_finding(pause_seconds):
    simulation = SimulatedRun().run_epochs(range(2), steps=15)
    add_pause(simulation, pause_seconds)
    assert simulation.run_epochs(range(2, 4), steps=15).collect_findings() == {}


def test_step_that_spans_pause_is_excluded_and_does_not_raise_stall_timeout():
    simulation = SimulatedRun()
    simulation.run_steps(105, 0.1, data_wait_seconds=0)
    add_pause(simulation, 3600)
    simulation.emit("data_wait", seconds=3602)
    simulation.emit("step", seconds=3602)
    simulation.run_steps(100, 0.1, data_wait_seconds=0)
    assert simulation.collect_findings(end=False) == {}
    simulation.advance_time(15)
    assert list(simulation.collect_findings(end=False)) == ["stall"]


def test_finding_is_measured_across_pauses():
    simulation = SimulatedRun()
    for epoch in range(5):
        add_pause(simulation.run_epochs([epoch], data_wait_seconds=0.05), 100)
    [(kind, finding)] = simulation.collect_findings().items()
    assert kind == "input_bound"
    assert finding["evidence"]["wall_time_percent"] == pytest.approx(50, abs=2)
    assert finding["message"].endswith(", excluding pauses.")


def test_stopping_hung_job_does_not_end_its_stall():
    simulation = SimulatedRun().run_epochs(range(3))
    simulation.advance_time(70)
    add_pause(simulation, 10)
    simulation.advance_time(2)
    assert simulation.collect_findings(end=False)["stall"]["severity"] == "critical"
