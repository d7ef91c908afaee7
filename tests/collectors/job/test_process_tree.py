"""CPU time, I/O and the other counters of real process trees."""

import json
import os
import sys

import pytest
from pytest import approx

from sysmon.collectors.job.collector import JobCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessId, ProcessTable
from tests.support.sandbox import SYSMON
from tests.support.workloads import MIB, Workload


@pytest.fixture
def job(sandbox):
    sandbox.start_daemon("--interval", 0)
    return Workload(sandbox)


def collect_numbers(value):
    if isinstance(value, dict):
        return collect_numbers(list(value.values()))
    if isinstance(value, list):
        return [number for entry in value for number in collect_numbers(entry)]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize("interval", [0, 0.02])
def test_cpu_time_includes_workers_that_exit_between_samples(sandbox, interval):
    sandbox.start_daemon("--interval", interval)
    job = Workload(sandbox)
    job.run_code("for _ in range(40): os.waitpid(fork(lambda: burn(0.04), stay=False), 0)")
    metrics = job.sample_metrics()
    assert metrics["cpu_seconds"] == approx(job.run_code("answer = cpu_seconds()"), rel=0.03)
    assert metrics["workers"]["cpu_seconds"] == approx(1.6, rel=0.15)


def test_sampled_worker_is_not_counted_again_when_reaped(job):
    job.run_code("worker = fork(lambda: burn(0.5))")
    baseline = job.sample_metrics()
    job.run_code("os.kill(worker, 9); os.waitpid(worker, 0)")
    metrics = job.sample_metrics()
    assert (baseline["processes"], metrics["processes"]) == (2, 1)
    assert metrics["workers"]["cpu_seconds"] == approx(baseline["workers"]["cpu_seconds"], abs=0.04)


def test_orphan_remains_in_job(job):
    job.run_code("parent_pid = fork(lambda: open('orphan', 'w').write(str(fork(lambda: burn(0.3)))))")
    assert job.sample_metrics()["processes"] == 3
    job.sandbox.register_process(int((job.sandbox.directory / "orphan").read_text()))
    job.run_code("os.kill(parent_pid, 9); os.waitpid(parent_pid, 0)")
    metrics = job.sample_metrics()
    assert (metrics["processes"], metrics["workers"]["cpu_seconds"]) == (2, approx(0.3, abs=0.05))


def test_final_snapshot_has_total_cpu_time_of_launched_command(sandbox):
    busy_loop_command = sandbox.write_script("while time.process_time() < 0.4: pass")
    sandbox.run(
        *SYSMON, "run", "--interval", 0, "--", "sh", "-c", '"$@"; "$@"; true', "-", *busy_loop_command
    )
    assert sandbox.wait_for_record(trigger="run_end")["job"]["cpu_seconds"] == approx(0.8, abs=0.08)


def test_rank_metrics_are_separate_and_exclude_launcher(sandbox):
    script = sandbox.write_script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        with sysmon.Run("ranks") as run:
            buffer = bytearray(b"x") * (dist.get_rank() * 200 << 20)
            run.emit("ready", wait=True)
            dist.barrier()
            run.emit("both", wait=True)
            dist.barrier()
    """)[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    sandbox.run(
        *SYSMON, "run", "--", *torchrun, "--nproc-per-node", 2, script, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    job = sandbox.wait_for_record(trigger="both")["job"]
    first_rank, second_rank = job["ranks"]
    assert second_rank["memory_bytes"] - first_rank["memory_bytes"] == approx(200 * MIB, rel=0.1)
    assert (job["processes"], job["trainer"]["processes"], job["workers"]["processes"]) == (3, 2, 0)
    assert job["trainer"]["cpu_seconds"] == approx(first_rank["cpu_seconds"] + second_rank["cpu_seconds"])


def test_read_bytes_include_device_reads_of_trainer_and_workers(job):
    baseline = job.sample_metrics()
    job.run_code("""
        def read_zeros(): open("/dev/zero", "rb").read(50 << 20)
        read_zeros()
        fork(read_zeros)
        os.waitpid(fork(read_zeros, stay=False), 0)
    """)
    metrics = job.sample_metrics()
    increases = [
        metrics[group]["read_bytes"] - baseline[group]["read_bytes"] for group in ("trainer", "workers")
    ]
    assert increases == approx([50 * MIB, 100 * MIB], rel=0.01)


def test_threads_and_descriptors_are_counted_with_descriptor_limit(job):
    baseline = job.sample_metrics()
    job.run_code("""
        import threading
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        files = [open(os.devnull) for _ in range(150)]
        for _ in range(5): threading.Thread(target=signal.pause, daemon=True).start()
    """)
    metrics = job.sample_metrics()
    assert metrics["threads"] - baseline["threads"] == 5
    assert metrics["open_files"] - baseline["open_files"] == 150
    assert metrics["open_files_limit"] == 200


def test_run_queue_wait_time_is_counted(job):
    job.run_code("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        if not os.fork(): burn(100)
        burn(0.5)
    """)
    assert job.sample_metrics()["trainer"]["cpu_wait_seconds"] > 0.3


def test_major_faults_match_getrusage(job):
    job.run_code("""
        with open("uncached", "w+b") as file:
            file.write(bytes(8 << 20)), file.flush(), os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            mapping = mmap.mmap(file.fileno(), 0)
            mapping.madvise(mmap.MADV_RANDOM)
            mapping[:: 1 << 16]
    """)
    assert job.sample_metrics()["major_faults"] == job.run_code("answer = resource.getrusage(0).ru_majflt")


def test_record_size_is_independent_of_worker_count(job):
    job.run_code("fork(int)")
    baseline = job.sample_metrics()
    job.run_code("for _ in range(60): fork(int)")
    metrics = job.sample_metrics()
    assert metrics["processes"] == 62
    assert len(json.dumps(metrics)) < 1.1 * len(json.dumps(baseline))


def test_processes_exiting_during_sample_cause_no_error_or_counter_decrease(sandbox):
    sandbox.start_daemon("--interval", 0.01)
    job = Workload(sandbox)
    job.run_code("for _ in range(150): os.system('true | (true & wait) | true')")
    job.take_snapshot()
    records = sandbox.read_records("snapshot", run="job")
    missing_fields = [name for record in records for name in record.get("missing", ())]
    assert not any(name.startswith("job") and "pressure" not in name for name in missing_fields)
    assert min(collect_numbers([record["job"] for record in records])) >= 0
    for name in ("cpu_seconds", "read_bytes", "major_faults"):
        series = [record["job"][name] for record in records]
        assert series == sorted(series)


def test_reused_pid_is_not_matched_to_trainer():
    process_id = ProcessTable(KernelPaths()).find_process(os.getpid())
    stale_ids = [ProcessId(process_id.pid, process_id.start_ticks - 1)]
    collector = JobCollector(KernelPaths(), MissingFields())
    assert collector.read(stale_ids, stale_ids, None, 0, is_periodic=True).job["processes"] == 0


@pytest.mark.root
def test_permission_errors_give_null_with_reason_and_memory_upper_bound(sandbox):
    sandbox.start_daemon("--interval", 0, prefix=["setpriv", "--bounding-set=-all", "--inh-caps=-all"])
    job = Workload(sandbox)
    job.run_code("os.setuid(61001); fork(int)")
    metrics = job.wait_for_metrics(lambda metrics: metrics["memory_is_upper_bound"])
    assert (metrics["read_bytes"], metrics["read_bytes_per_second"], metrics["processes"]) == (None, None, 2)
    reasons = {
        name: reason
        for record in sandbox.read_records()
        for name, reason in record.get("missing", {}).items()
    }
    assert "Permission denied" in reasons["job.read_bytes"]


@pytest.mark.root
def test_trainer_in_other_pid_namespace_is_measured(sandbox):
    sandbox.start_daemon("--interval", 0)
    job = Workload(sandbox, ["unshare", "--pid", "--kill-child", "--mount-proc"])
    job.run_code("fork(lambda: (burn(0.3), hold(100)))")
    metrics = job.wait_for_metrics(lambda metrics: metrics["workers"]["memory_bytes"] > 95 * MIB)
    assert (job.pid, metrics["processes"]) == (1, 2)
    assert metrics["workers"]["cpu_seconds"] >= 0.29


def test_run_without_process_has_null_job(sandbox):
    sandbox.start_daemon("--interval", 0)
    sandbox.connect_client().send_and_confirm("epoch_start", epoch=1)
    assert sandbox.wait_for_record(trigger="epoch_start")["job"] is None


def test_background_process_of_launched_command_is_in_job(sandbox):
    child_command = " ".join(
        sandbox.write_script("buffer = bytearray(b'x') * (200 << 20)\nprint(os.getpid())\nsignal.pause()")
    )
    job = Workload(sandbox, [*SYSMON, "run", "--"])
    job.run_code(f"answer = os.popen('{child_command} &').readline()")
    metrics = job.sample_metrics()
    assert (metrics["processes"], metrics["memory_bytes"]) == (2, approx(220 * MIB, rel=0.1))


def test_shell_children_before_exec_are_excluded(sandbox):
    sandbox.start_daemon("--interval", 0)
    earlier_command = " ".join(sandbox.write_script("while time.process_time() < 0.5: pass"))
    job = Workload(sandbox, ["sh", "-c", f'{earlier_command}; exec "$@"', "-"])
    assert job.sample_metrics()["workers"]["cpu_seconds"] == 0


def test_late_rank_causes_no_rate_spike(sandbox):
    sandbox.start_daemon("--interval", 0.1)
    distributed_env = {"WORLD_SIZE": "2", "MASTER_PORT": "1"}
    Workload(sandbox, env=distributed_env | {"RANK": "0"})
    late_rank_script = (
        "while time.process_time() < 1: pass\nrun = sysmon.Run('job')\nprint(1)\nsignal.pause()"
    )
    sandbox.start_trainer(late_rank_script, env=distributed_env | {"RANK": "1"})
    assert sandbox.wait_for_interval_snapshot(run="job")["job"]["cpu_seconds"] > 1
    assert max(record["job"]["cpu_cores"] or 0 for record in sandbox.read_records("snapshot", run="job")) < 1
