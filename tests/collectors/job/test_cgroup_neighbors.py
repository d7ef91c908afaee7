"""The job's memory and peak while another process in its cgroup allocates or frees memory."""

import os

import pytest
from pytest import approx

from sysmon.collectors.job.collector import JobCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessTable
from tests.support.sandbox import wait_until
from tests.support.workloads import MIB, Workload

pytestmark = pytest.mark.root

START_WORKERS = """
    buffer = hold(100)
    def copy_pages(*_):
        for offset in range(0, len(buffer), 4096): buffer[offset] = 0
        os.write(write_end, b".")
    read_end, write_end = os.pipe()
    signal.signal(signal.SIGUSR1, copy_pages)
    workers = [os.fork() or [signal.pause() for _ in range(2)] for _ in range(3)]
"""
COPY_PAGES = "for pid in workers: os.kill(pid, signal.SIGUSR1), os.read(read_end, 1)"
# Causes many page faults, but never has more than 1 MiB mapped.
CHURN = "for _ in range(300): mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE).write(bytes(1 << 20))"


def read_job_metrics(collector, job):
    """`now` is constant, so only the first call starts a memory scan."""
    trainers = [ProcessTable(KernelPaths()).find_process(job.pid)]
    return collector.read(trainers, trainers, None, 0, is_periodic=True).job


def start_collector(job):
    collector = JobCollector(KernelPaths(), MissingFields())
    wait_until(lambda: not read_job_metrics(collector, job)["memory_is_upper_bound"])
    return collector


@pytest.mark.parametrize("neighbor_code", ["del buffer", "os._exit(0)"])
def test_copied_pages_are_counted_when_neighbor_frees_memory(sandbox, cgroups, neighbor_code):
    neighbor, job = Workload(sandbox, cgroups.create_cgroup()), Workload(sandbox, cgroups.create_cgroup())
    neighbor.run_code("buffer = hold(150)")
    job.run_code(START_WORKERS)
    collector = start_collector(job)
    usage = cgroups.read_memory_usage()
    neighbor.submit_code(neighbor_code)
    wait_until(lambda: cgroups.read_memory_usage() < usage - 145 * MIB)
    job.run_code(COPY_PAGES)
    assert read_job_metrics(collector, job)["memory_bytes"] == approx(job.measure_true_memory(), rel=0.05)


def test_neighbor_growth_is_not_counted_as_copied_pages(sandbox, cgroups):
    neighbor, job = Workload(sandbox, cgroups.create_cgroup()), Workload(sandbox, cgroups.create_cgroup())
    job.run_code(f"""
        buffer = hold(100)
        read_end, write_end = os.pipe()
        def churn(*_):
            {CHURN}
            os.write(write_end, b".")
        signal.signal(signal.SIGUSR1, churn)
        workers = [os.fork() or [signal.pause() for _ in range(2)]]
    """)
    collector = start_collector(job)
    job.run_code(COPY_PAGES)
    neighbor.run_code("buffer = hold(150)")
    assert read_job_metrics(collector, job)["memory_bytes"] == approx(job.measure_true_memory(), rel=0.05)


@pytest.mark.parametrize("wait_flags", [os.WEXITED, os.WEXITED | os.WNOWAIT], ids=["reaped", "zombie"])
def test_peak_includes_exited_worker_allocations_before_and_after_sample(sandbox, cgroups, wait_flags):
    job = Workload(sandbox, cgroups.create_cgroup())
    collector = start_collector(job)
    expected = job.measure_true_memory() + 200 * MIB
    job.run_code("""
        signal.signal(signal.SIGUSR1, lambda *_: (hold(100), os._exit(0)))
        pid = fork(lambda: hold(100))
    """)
    read_job_metrics(collector, job)
    job.run_code(f"os.kill(pid, signal.SIGUSR1), os.waitid(os.P_PID, pid, {wait_flags})")
    read_job_metrics(collector, job)
    assert collector.peak_estimator.pop_peak_bytes() == approx(expected, rel=0.05)


@pytest.mark.parametrize("job_code", ["exec(churn)", "os.waitpid(fork(lambda: exec(churn), stay=False), 0)"])
def test_neighbor_spike_is_excluded_from_multi_process_job_peak(sandbox, cgroups, job_code):
    job = Workload(sandbox, cgroups.create_cgroup())
    job.run_code(START_WORKERS)
    collector = start_collector(job)
    collector.peak_estimator.pop_peak_bytes()
    job.run_code(f"churn = {CHURN!r}\n{job_code}")
    sandbox.run(*cgroups.create_cgroup(), *sandbox.write_script("buffer = b'x' * (200 << 20)"))
    read_job_metrics(collector, job)
    assert collector.peak_estimator.pop_peak_bytes() == approx(job.measure_true_memory(), rel=0.05)
