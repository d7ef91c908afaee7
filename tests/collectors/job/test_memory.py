"""Memory and its peak, in real process trees."""

import itertools

import pytest
from pytest import approx

from sysmon.collectors.job import memory, smaps_scan
from sysmon.collectors.job.collector import JobCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessTable
from tests.support.sandbox import SYSMON, wait_until
from tests.support.workloads import MIB, Workload


@pytest.fixture
def job(sandbox):
    sandbox.start_daemon("--interval", 0)
    return Workload(sandbox)


def test_pages_shared_by_forks_are_counted_once(job):
    job.run_code("buffer = hold(300)\nfor _ in range(8): fork(lambda: hold(10))")
    metrics = job.sample_metrics()
    assert metrics["memory_bytes"] == approx(job.measure_true_memory(), rel=0.1)
    assert (metrics["processes"], metrics["memory_is_upper_bound"]) == (9, False)


def test_memory_is_null_after_job_exits(sandbox):
    sandbox.run(
        *SYSMON, "run", "--", *sandbox.write_script("with sysmon.Run() as run: run.emit('mark', wait=True)")
    )
    assert sandbox.wait_for_record(trigger="mark")["job"]["workers"]["memory_bytes"] == 0
    job = sandbox.wait_for_record(trigger="run_end")["job"]
    groups = (job, job["trainer"], job["workers"], *job["ranks"])
    assert [group["memory_bytes"] for group in groups] == [None] * 4
    assert any("job.memory_bytes" in record.get("missing", ()) for record in sandbox.read_records())


def test_worker_memory_is_attributed_to_workers(job):
    job.run_code("for _ in range(3): fork(lambda: hold(100))")
    metrics = job.sample_metrics()
    assert metrics["workers"]["memory_bytes"] == approx(300 * MIB, rel=0.1)
    assert metrics["trainer"]["memory_bytes"] < 40 * MIB


def test_copy_on_write_pages_are_counted(job):
    job.run_code("""
        buffer = hold(100)
        def write_pages(): buffer[::4096] = bytes(len(buffer) // 4096)
        for _ in range(3): fork(write_pages)
    """)
    metrics = job.wait_for_metrics(lambda metrics: metrics["memory_bytes"] > 380 * MIB)
    assert metrics["memory_bytes"] == approx(job.measure_true_memory(), rel=0.1)


def test_shared_mapping_is_counted_once(job):
    job.run_code("""
        mapping = mmap.mmap(-1, 200 << 20)
        for _ in range(4): fork(lambda: mapping[::4096])
        mapping[::4096]
    """)
    assert job.sample_metrics()["memory_bytes"] == approx(job.measure_true_memory(), rel=0.1)


def test_memory_tracks_growth_between_scans(job):
    job.run_code("fork(int)")
    baseline_bytes = job.sample_metrics()["memory_bytes"]
    job.run_code("buffer = hold(150)")
    assert job.sample_metrics()["memory_bytes"] - baseline_bytes == approx(150 * MIB, rel=0.05)


def test_scan_frequency_stays_within_cpu_budget(job, monkeypatch):
    job.run_code("buffer = hold(600)\nfor _ in range(4): fork(int)")
    futures = []

    def start_scan(*arguments):
        futures.append(smaps_scan.start_smaps_scan(*arguments))
        return futures[-1]

    monkeypatch.setattr(memory, "start_smaps_scan", start_scan)
    collector = JobCollector(KernelPaths(), MissingFields())
    trainers = [ProcessTable(KernelPaths()).find_process(job.pid)]
    for second in range(120):
        collector.read(trainers, trainers, None, second, is_periodic=True)
        assert futures[-1].result(timeout=60)
    scans = [future.result() for future in futures]
    assert sum(completed.cpu_seconds for completed in scans[:-1]) <= 0.003 * scans[-1].start_time


def test_failed_scan_is_reported_and_retried(job, monkeypatch):
    job.run_code("fork(int)")
    missing_fields = MissingFields()
    collector = JobCollector(KernelPaths(), missing_fields)
    trainers = [ProcessTable(KernelPaths()).find_process(job.pid)]
    clock = itertools.count()

    def is_upper_bound():
        metrics = collector.read(trainers, trainers, None, next(clock), is_periodic=True)
        return metrics.job["memory_is_upper_bound"]

    def raise_error(*_):
        raise LookupError("scan failure")

    with monkeypatch.context() as patch:
        patch.setattr(memory, "find_neighbors", raise_error)
        wait_until(lambda: is_upper_bound() and "job.memory_bytes" in missing_fields.reasons)
    assert missing_fields.reasons["job.memory_bytes"] == "scan failure"
    wait_until(lambda: not is_upper_bound())


def test_spike_between_samples_is_in_one_peak_only(job):
    baseline_bytes = job.sample_metrics()["memory_bytes"]
    job.run_code("hold(300)")
    first_metrics = job.sample_metrics()
    second_metrics = job.sample_metrics()
    assert first_metrics["memory_bytes"] == approx(baseline_bytes, rel=0.2)
    assert first_metrics["memory_peak_bytes"] == approx(baseline_bytes + 300 * MIB, rel=0.05)
    assert second_metrics["memory_peak_bytes"] == approx(baseline_bytes, rel=0.2)


def test_worker_spike_is_in_peak(job):
    job.sample_metrics()
    job.run_code("fork(lambda: len(hold(300)))")
    assert job.sample_metrics()["memory_peak_bytes"] == approx(job.measure_true_memory() + 300 * MIB, rel=0.1)


def test_spike_before_exit_is_in_peak(sandbox):
    sandbox.run(*SYSMON, "run", "--interval", 0, "--", *sandbox.write_script("bytearray(b'x') * (300 << 20)"))
    assert sandbox.wait_for_record(trigger="run_end")["job"]["memory_peak_bytes"] == approx(
        310 * MIB, rel=0.05
    )


@pytest.mark.root
def test_exited_worker_spike_is_in_peak_in_exclusive_cgroup(sandbox, cgroups):
    sandbox.start_daemon("--interval", 0)
    job = Workload(sandbox, cgroups.create_cgroup())
    baseline_bytes = job.sample_metrics()["memory_bytes"]
    job.run_code("os.waitpid(fork(lambda: hold(300), stay=False), 0)")
    assert job.sample_metrics()["memory_peak_bytes"] == approx(baseline_bytes + 300 * MIB, rel=0.1)


@pytest.mark.root
def test_sampling_rate_increases_near_memory_limit(sandbox, cgroups):
    sandbox.start_daemon("--interval", 3600)
    Workload(sandbox, cgroups.create_cgroup(memory=300 * MIB)).run_code("buffer = hold(275)")
    extra_snapshots = wait_until(lambda: sandbox.read_records(near_memory_limit=True)[5:])
    assert extra_snapshots[0]["job"]["memory_available_bytes"] < 30 * MIB


@pytest.mark.root
@pytest.mark.parametrize("neighbor_mebibytes", [0, 600])
def test_copied_pages_are_detected_immediately_from_cgroup_growth(sandbox, cgroups, neighbor_mebibytes):
    sandbox.start_daemon("--interval", 0)
    Workload(sandbox, cgroups.create_cgroup()).run_code(f"buffer = hold({neighbor_mebibytes})")
    job = Workload(sandbox, cgroups.create_cgroup())
    job.sample_metrics()
    job.run_code("""
        buffer = hold(100)
        def write_pages(*_):
            for offset in range(0, len(buffer), 4096): buffer[offset] = 0
            os.write(write_end, b".")
        read_end, write_end = os.pipe()
        signal.signal(signal.SIGUSR1, write_pages)
        workers = [os.fork() or [signal.pause() for _ in range(2)] for _ in range(3)]
    """)
    job.sample_metrics()
    job.sample_metrics()
    job.run_code("for pid in workers: os.kill(pid, signal.SIGUSR1), os.read(read_end, 1)")
    assert job.sample_metrics()["memory_bytes"] == approx(job.measure_true_memory(), rel=0.1)


def test_final_spike_is_in_peak_when_launcher_inherits_larger_maxrss(sandbox):
    """`ru_maxrss` is inherited across `exec`."""
    command = [
        *SYSMON,
        "run",
        "--interval",
        "0",
        "--",
        *sandbox.write_script("bytearray(b'x') * (300 << 20)"),
    ]
    sandbox.run_python(f"buffer = bytearray(b'x') * (400 << 20)\nos.execv(sys.executable, {command!r})")
    assert sandbox.wait_for_record(trigger="run_end")["job"]["memory_peak_bytes"] == approx(
        310 * MIB, rel=0.05
    )
