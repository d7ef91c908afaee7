"""The collectors' durations and tracebacks at log level DEBUG."""

import logging
import re
from time import monotonic

import pytest

from sysmon.collectors.gpu.collector import GpuCollector
from sysmon.collectors.host.host import HostCollector
from sysmon.collectors.host.inventory import InventoryCollector
from sysmon.collectors.job.collector import JobCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessTable
from sysmon.worker_process import WorkerProcess
from tests.support import nvml
from tests.support.fake_procfs import FakeProcfs
from tests.support.sandbox import TIMEOUT_SECONDS, has_exited, wait_until


@pytest.fixture(autouse=True)
def debug_level(caplog):
    caplog.set_level(logging.DEBUG, logger="sysmon")


def list_timed_collectors(caplog, group):
    """Return the collector names on each duration line of `group`."""
    lines = [message for message in caplog.messages if f"{group} collectors (ms): " in message]
    return [re.findall(r"(\w+)=\d+\.\d\d", line) for line in lines]


def list_logged_exceptions(caplog):
    return [(record.message, record.exc_info[0]) for record in caplog.records if record.exc_info]


def test_host_sample_logs_one_line_of_durations(tmp_path, caplog):
    collector = HostCollector(FakeProcfs(tmp_path).kernel_paths, MissingFields())
    collector.refresh_if_due(0, timeout=TIMEOUT_SECONDS)
    for now in (0, 1):
        collector.collect_metrics(now, is_periodic=True)
    assert list_timed_collectors(caplog, "host") == [["cpu", "memory", "disk", "network"]] * 2
    assert list_timed_collectors(caplog, "background") == [["filesystems", "temperatures", "rdma"]]


def test_nothing_is_logged_above_debug_level(tmp_path, caplog):
    caplog.set_level(logging.INFO, logger="sysmon")
    caplog.handler.setLevel(logging.DEBUG)
    collector = HostCollector(KernelPaths(str(tmp_path), str(tmp_path)), MissingFields())
    collector.refresh_if_due(0, timeout=TIMEOUT_SECONDS)
    assert collector.collect_metrics(0, is_periodic=True)["cpu"] is None
    assert caplog.messages == []


def test_traceback_is_logged_once_per_cause(tmp_path, caplog):
    procfs = FakeProcfs(tmp_path)
    collector = HostCollector(procfs.kernel_paths, MissingFields())
    (tmp_path / "proc/meminfo").unlink()
    for now in (0, 1):
        collector.collect_metrics(now, is_periodic=True)
    for now in (2, 3):
        procfs.write_files({"proc/meminfo": f"MemTotal: invalid{now} kB\n"})
        collector.collect_metrics(now, is_periodic=True)
    assert list_logged_exceptions(caplog) == [
        ("cannot collect memory", FileNotFoundError),
        ("cannot collect memory", ValueError),
    ]
    assert "in parse_meminfo" in caplog.text


def test_job_sample_logs_durations_and_no_traceback_for_exited_process(sandbox, caplog):
    process = sandbox.spawn("cat")
    trainers = [ProcessTable(KernelPaths()).find_process(process.pid)]
    collector = JobCollector(KernelPaths(), MissingFields())
    collector.read(trainers, trainers, None, 0, is_periodic=True)
    caplog.clear()
    process.kill()
    wait_until(lambda: has_exited(process.pid))
    collector.read(trainers, trainers, None, 1, is_periodic=True)
    process.wait()
    assert collector.read(trainers, trainers, None, 2, is_periodic=True).job["processes"] == 0
    expected = ["processes", "limits", "memory", "groups", "peak", "shm", "metrics"]
    assert list_timed_collectors(caplog, "job") == [expected] * 2
    assert list_logged_exceptions(caplog) == []


def test_inventory_worker_logs_durations(sandbox, caplog):
    collector = InventoryCollector(sandbox.env)
    collector.close(timeout=TIMEOUT_SECONDS)
    expected = ["os", "machine", "cpu", "memory", "disks", "filesystems", "network"]
    assert list_timed_collectors(caplog, "inventory_worker: inventory")[0] == expected


def test_gpu_sample_logs_durations_of_daemon_and_worker(sandbox, mock_gpus, caplog):
    collector = GpuCollector(KernelPaths(), sandbox.env, MissingFields(), on_failure=pytest.fail)
    try:
        wait_until(lambda: collector.get_latest_metrics(monotonic()))
    finally:
        collector.nvidia.close()
    assert list_timed_collectors(caplog, "GPU")[0] == ["nvidia", "amd"]
    assert list_timed_collectors(caplog, "nvml_worker: NVML")[0] == ["xid", "gpu0", "gpu1"]


def test_repeated_nvml_error_logs_one_traceback(sandbox, mock_gpus, caplog):
    mock_gpus.set(0, nvmlDeviceGetPowerUsage=nvml.UNKNOWN)
    with nvml.NvidiaCollectorHarness(sandbox.env) as harness:
        harness.wait_for_metrics(lambda _: len(list_timed_collectors(caplog, "NVML")) >= 3)
    assert caplog.messages.count("nvml_worker: cannot collect gpus.power_watts") == 1
    assert "in nvmlDeviceGetPowerUsage" in caplog.text


@pytest.mark.parametrize(
    ("function", "fault", "expected"),
    [
        ("nvmlDeviceGetPowerUsage", "crash", "Fatal Python error"),
        ("nvmlInitWithFlags", nvml.UNKNOWN, "cannot initialize NVML"),
    ],
)
def test_nvml_worker_failure_logs_traceback(sandbox, mock_gpus, caplog, function, fault, expected):
    mock_gpus.set(**{function: fault})
    with nvml.NvidiaCollectorHarness(sandbox.env) as harness:
        wait_until(lambda: not harness.get_latest_metrics() and harness.failures)
    assert f"nvml_worker: {expected}" in caplog.text
    assert f"in {function}" in caplog.text


def test_hung_nvml_call_logs_traceback(sandbox, mock_gpus, caplog):
    mock_gpus.set(nvmlDeviceGetPowerUsage="hang")
    with nvml.NvidiaCollectorHarness(sandbox.env) as harness:
        wait_until(lambda: not harness.get_latest_metrics() and "in nvmlDeviceGetPowerUsage" in caplog.text)
        assert harness.failures == []
    assert "nvml_worker: Timeout" in caplog.text


def test_uncaught_worker_exception_logs_traceback(sandbox, tmp_path, monkeypatch, caplog):
    (tmp_path / "failing_worker.py").write_text("raise LookupError('worker failure')")
    monkeypatch.syspath_prepend(tmp_path)
    worker = WorkerProcess("failing_worker", sandbox.env)
    assert worker.process.wait(TIMEOUT_SECONDS) == 1
    worker.close_pipes()
    assert caplog.messages[0] == "failing_worker: Traceback (most recent call last):"
    assert caplog.messages[-1] == "failing_worker: LookupError: worker failure"
