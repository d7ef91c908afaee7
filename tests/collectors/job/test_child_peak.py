"""The memory peak of a child that exits between samples, in a cgroup shared with a large neighbor."""

import sys

import pytest
from pytest import approx

from tests.support.sandbox import SYSMON
from tests.support.workloads import MIB, Workload

FORK_SPIKE = "os.waitpid(fork(lambda: hold(300), stay=False), 0)"


@pytest.fixture
def job(sandbox):
    sandbox.start_daemon("--interval", 0)
    Workload(sandbox).run_code("neighbor = hold(300); run.close()")
    return Workload(sandbox)


def test_exited_fork_counts_once_and_its_shared_pages_are_not_added(job):
    job.run_code("base = hold(200)")
    baseline_bytes = job.sample_metrics()["memory_bytes"]
    job.run_code(FORK_SPIKE)
    assert job.sample_metrics()["memory_peak_bytes"] == approx(baseline_bytes + 300 * MIB, rel=0.05)
    assert job.sample_metrics()["memory_peak_bytes"] == approx(baseline_bytes, rel=0.05)


def test_exited_fork_counts_when_larger_process_started_trainer(sandbox):
    """A process inherits `ru_maxrss` across `exec`."""
    sandbox.start_daemon("--interval", 0)
    Workload(sandbox).run_code("neighbor = hold(300); run.close()")
    launcher_code = "import os, sys; b'x' * (600 << 20); os.execv(sys.argv[1], sys.argv[1:])"
    job = Workload(sandbox, prefix=[sys.executable, "-c", launcher_code])
    baseline_bytes = job.sample_metrics()["memory_bytes"]
    job.run_code(FORK_SPIKE)
    assert job.sample_metrics()["memory_peak_bytes"] == approx(baseline_bytes + 300 * MIB, rel=0.05)


@pytest.mark.parametrize(
    ("spike", "reap"),
    [
        ("hold(300)", "import subprocess; subprocess.run('true')"),
        ("pid = fork(lambda: len(hold(300)))", "os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)"),
    ],
    ids=["inherited_by_vfork", "sampled_worker"],
)
def test_earlier_peak_is_not_repeated_when_child_is_reaped(job, spike, reap):
    job.sample_metrics()
    job.run_code(spike)
    assert job.sample_metrics()["memory_peak_bytes"] > 300 * MIB
    job.run_code(reap)
    assert job.sample_metrics()["memory_peak_bytes"] < 100 * MIB


def test_child_peak_is_in_its_epoch_only(sandbox):
    code = """
        import subprocess
        with sysmon.Run() as run:
            for epoch, mebibytes in enumerate([1, 300, 1]):
                with run.epoch(epoch):
                    subprocess.run([sys.executable, "-c", f"b'x' * ({mebibytes} << 20)"])
    """
    sandbox.run(*SYSMON, "run", "--interval", 0, "--", *sandbox.write_script(code))
    peaks = [epoch["memory_peak_bytes"] for epoch in sandbox.summarize_runs()[0]["epochs"]]
    assert [peak > 300 * MIB for peak in peaks] == [False, True, False]
