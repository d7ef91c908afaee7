"""Stall detection: the adaptive timeout, `--stall-after` and stack dumps."""

import os

import pytest

from tests.support.sandbox import SYSMON
from tests.support.simulated_run import SimulatedRun, create_gpu_metrics


def simulate_training(seconds=0.1, steps=50):
    simulation = SimulatedRun()
    simulation.emit("phase_start", phase="train")
    simulation.run_steps(steps, seconds)
    return simulation


def test_hung_collective_is_stall_despite_busy_gpu():
    simulation = simulate_training()
    simulation.host["gpus"] = [create_gpu_metrics(utilization_percent=100)]
    simulation.advance_time(12)
    assert list(simulation.collect_findings(end=False)) == ["stall"]


@pytest.mark.parametrize(("inactive_seconds", "expected"), [(140, []), (160, ["stall"])])
def test_stall_timeout_adapts_to_step_time(inactive_seconds, expected):
    simulation = simulate_training(seconds=30, steps=12)
    simulation.advance_time(inactive_seconds)
    assert list(simulation.collect_findings(end=False)) == expected


@pytest.mark.parametrize("phase", ["checkpoint", "validate"])
def test_first_checkpoint_or_validation_has_longer_finite_timeout(phase):
    simulation = simulate_training()
    simulation.emit("phase_start", phase=phase)
    simulation.advance_time(50)
    assert simulation.collect_findings(end=False) == {}
    simulation.advance_time(20)
    assert list(simulation.collect_findings(end=False)) == ["stall"]


def test_stall_is_not_reported_with_too_few_steps():
    simulation = simulate_training(steps=3)
    simulation.advance_time(500)
    assert simulation.collect_findings(end=False) == {}


def test_resumed_progress_and_later_stall_are_reported():
    simulation = simulate_training()
    simulation.advance_time(15)
    simulation.run_steps(20, 0.1)
    simulation.advance_time(200)
    reported = [
        (record["severity"], record["message"][:16])
        for record in simulation.records
        if record.get("kind") == "stall"
    ]
    assert reported == [
        ("critical", "No progress for "),
        ("info", "Progress resumed"),
        ("critical", "No progress for "),
    ]


def test_ended_stall_is_not_reported_as_input_bound():
    simulation = simulate_training(steps=150)
    simulation.run_steps(1, 40, data_wait_seconds=39.9)
    simulation.run_steps(150, 0.1, data_wait_seconds=0)
    assert list(simulation.collect_findings()) == ["stall"]


def test_stall_that_ends_in_exception_stays_critical():
    simulation = simulate_training(steps=150)
    simulation.advance_time(15)
    simulation.emit("phase_end", phase="train", error="TimeoutError")
    simulation.advance_time(1)
    findings = simulation.collect_findings(error="TimeoutError")
    assert {kind: finding["severity"] for kind, finding in findings.items()} == {"stall": "critical"}


HANGING_SCRIPT = """
    def waits_for_its_peer(password): input()
    with sysmon.Run("r") as run, run.epoch(1), run.phase("train"):
        run.step(step=7 + int(os.environ["RANK"]))
        print(run.emit("ready", wait=True))
        waits_for_its_peer("s3cr3t")
        run.step()
        run.emit("again", wait=True)
"""


@pytest.mark.parametrize("interval", [0.1, 0])
def test_stall_after_option_reports_position_and_stack_of_each_rank(sandbox, interval):
    sandbox.start_daemon("--stall-after", 2, "--interval", interval)
    ranks = [
        sandbox.start_trainer(HANGING_SCRIPT, env={"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in range(2)
    ]
    evidence = sandbox.wait_for_record("finding", kind="stall")["evidence"]
    positions = [(rank["rank"], rank["epoch"], rank["step"]) for rank in evidence["ranks"]]
    assert positions == [(0, 1, 7), (1, 1, 8)]
    if os.geteuid() == 0:  # Without root, the kernel may deny py-spy ptrace access.
        assert evidence["stacks"]["1"]["MainThread"][0].startswith("waits_for_its_peer (")
        assert "rank 0 is in waits_for_its_peer" in sandbox.run_sysmon("summary").stdout
    assert "s3cr3t" not in sandbox.recording_path.read_text()
    ranks[0].communicate("\n")
    assert "resumed" in sandbox.wait_for_record("finding", severity="info")["message"]
    assert "CRITICAL stall: No progress" in sandbox.run_sysmon("tail", "--all", "--no-follow").stdout


@pytest.mark.root
def test_stacks_of_another_user_are_not_read(sandbox):
    sandbox.start_daemon("--stall-after", 0.3, "--interval", 0.1, env={"SYSMON_SOCKET_GROUP": "users"})
    switch_user_code = (
        "from sysmon import Run\nimport grp\nos.setgid(grp.getgrnam('users').gr_gid), os.setuid(61001)\n"
    )
    sandbox.start_trainer(switch_user_code + "print(Run('r').emit('ready', wait=True)), input()")
    assert not any(key.startswith("stacks") for key in sandbox.wait_for_record("finding")["evidence"])


def test_run_command_prints_stall_to_stderr_during_hang(sandbox):
    wrapper = sandbox.spawn(
        *SYSMON, "run", "--stall-after", 0.3, "--", *sandbox.write_script(HANGING_SCRIPT), env={"RANK": "0"}
    )
    assert wrapper.stderr.readline().startswith("sysmon: r: CRITICAL stall: No progress for ")
