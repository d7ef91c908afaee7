"""The NVIDIA collector and its worker process, with the real pynvml and the fake NVML library."""

import json

import psutil
import pytest

from sysmon.collectors.gpu.nvidia.collector import has_driver
from tests.support import nvml
from tests.support.nvml import GIB
from tests.support.sandbox import has_exited, wait_until


@pytest.fixture
def harness(sandbox, mock_gpus):
    with nvml.NvidiaCollectorHarness(sandbox.env) as instance:
        yield instance


def test_metrics_are_converted_to_schema_units(sandbox, mock_gpus):
    gpu = json.loads(sandbox.run_sysmon("snapshot").stdout)["gpus"][1]
    expected = {
        "uuid": nvml.get_gpu_uuid(1),
        "index": 1,
        "utilization_percent": 91,
        "memory_used_bytes": 10 * GIB,
        "memory_total_bytes": 80 * GIB,
        "power_watts": 312.5,
        "power_limit_watts": 700,
        "temperature_celsius": 61,
        "sm_clock_mhz": 1980,
        "memory_clock_mhz": 2619,
    }
    assert {key: gpu[key] for key in expected} == expected


def test_hardware_record_lists_gpus_and_driver(sandbox, mock_gpus):
    sandbox.start_daemon()
    hardware = sandbox.wait_for_record("hardware")
    assert (hardware["gpu_driver"], hardware["cuda_version"]) == ("580.65.06", "13.0")
    identities = [(gpu["name"], gpu["pci_bus_id"]) for gpu in hardware["gpus"]]
    assert identities[1] == ("Fake H100", "00000000:02:00.0")


def test_missing_driver_causes_no_worker_and_no_warning(sandbox):
    daemon = sandbox.start_daemon("--interval", 0.05)
    sandbox.wait_for_record("hardware")
    if not has_driver(sandbox.env):
        assert sandbox.wait_for_interval_snapshot()["gpus"] == []
        wait_until(lambda: not psutil.Process(daemon.pid).children())
    assert len(sandbox.daemon_log.splitlines()) == 1


def test_library_without_loaded_driver_is_not_a_failure(mock_gpus, harness):
    mock_gpus.set(nvmlInitWithFlags=nvml.DRIVER_NOT_LOADED)
    wait_until(lambda: harness.get_latest_metrics() == [])
    assert harness.failures == []


def test_daemon_process_does_not_load_nvml(sandbox, mock_gpus):
    daemon = sandbox.start_daemon()
    sandbox.wait_for_record("hardware")
    assert not any("nvidia-ml" in mapping.path for mapping in psutil.Process(daemon.pid).memory_maps())


@pytest.mark.parametrize("code", [nvml.NOT_SUPPORTED, nvml.NO_PERMISSION, nvml.UNKNOWN])
@pytest.mark.parametrize(
    ("function", "fields"),
    [
        ("nvmlDeviceGetUtilizationRates", {"utilization_percent", "memory_bus_busy_percent"}),
        ("nvmlDeviceGetPowerUsage", {"power_watts"}),
        ("nvmlDeviceGetTotalEnergyConsumption", {"energy_joules"}),
        ("nvmlDeviceGetClockInfo", {"sm_clock_mhz", "memory_clock_mhz"}),
        ("nvmlDeviceGetEnforcedPowerLimit", {"power_limit_watts"}),
        ("nvmlDeviceGetTotalEccErrors", {"ecc_corrected_errors", "ecc_uncorrected_errors"}),
        ("nvmlDeviceGetSupportedEventTypes", {"xid_errors"}),
        ("nvmlDeviceRegisterEvents", {"xid_errors"}),
    ],
)
def test_failed_call_nulls_only_its_fields(mock_gpus, harness, function, fields, code):
    mock_gpus.set(0, **{function: code})
    failing_gpu, healthy_gpu = harness.wait_for_metrics(len)
    null_fields = {
        key for key in healthy_gpu if failing_gpu.get(key) is None and healthy_gpu[key] is not None
    }
    assert null_fields == fields
    assert any(f"gpus.{field}" in harness.missing.reasons for field in fields)


def test_old_driver_falls_back_to_older_functions(mock_gpus, harness):
    mock_gpus.set(
        nvmlDeviceGetTemperatureV=nvml.FUNCTION_NOT_FOUND, nvmlDeviceGetMemoryInfo_v2=nvml.FUNCTION_NOT_FOUND
    )
    gpu = harness.wait_for_metrics(len)[0]
    assert (gpu["temperature_celsius"], gpu["memory_used_bytes"]) == (61, 10.5 * GIB)


def test_unsupported_call_is_not_repeated(mock_gpus, harness):
    mock_gpus.set(nvmlDeviceGetPowerUsage=nvml.NOT_SUPPORTED)
    harness.wait_for_metrics(lambda _: len(mock_gpus.list_caller_pids("nvmlDeviceGetUtilizationRates")) > 8)
    assert len(mock_gpus.list_caller_pids("nvmlDeviceGetPowerUsage")) == 2


def test_lost_gpu_is_flagged_and_other_gpu_is_unaffected(mock_gpus, harness):
    harness.wait_for_metrics(len)
    mock_gpus.set(0, all=nvml.GPU_IS_LOST)
    lost_gpu, other_gpu = harness.wait_for_metrics(lambda metrics: metrics[0]["utilization_percent"] is None)
    assert (lost_gpu["uuid"], lost_gpu["fault"]) == (nvml.get_gpu_uuid(0), "lost")
    assert (other_gpu["fault"], other_gpu["utilization_percent"]) == (None, 91)


@pytest.mark.parametrize(
    ("fault", "reason"), [("crash", "the NVML worker process crashed"), ("hang", "an NVML call timed out")]
)
def test_failed_worker_is_terminated_and_replaced(mock_gpus, harness, fault, reason):
    harness.wait_for_metrics(len)
    mock_gpus.set(nvmlDeviceGetPowerUsage=fault)
    harness.wait_for_metrics(lambda _: len(mock_gpus.list_caller_pids("nvmlInitWithFlags")) >= 2)
    assert has_exited(mock_gpus.list_caller_pids("nvmlInitWithFlags")[0])
    assert harness.failures == [reason]


def test_metrics_resume_after_worker_crash(mock_gpus, harness):
    harness.wait_for_metrics(len)
    mock_gpus.set(nvmlDeviceGetPowerUsage="crash")
    harness.wait_for_metrics(lambda _: harness.failures)
    mock_gpus.set(0, utilization=7)
    mock_gpus.set(nvmlDeviceGetPowerUsage=None)
    assert (
        harness.wait_for_metrics(lambda metrics: metrics[0]["utilization_percent"] == 7)[0]["power_watts"]
        == 312.5
    )


def test_nvml_hang_is_recorded_and_blocks_neither_sampling_nor_shutdown(sandbox, mock_gpus):
    daemon = sandbox.start_daemon("--interval", 0.1)
    sandbox.wait_for_record("hardware")
    mock_gpus.set(nvmlDeviceGetUtilizationRates="hang")
    assert sandbox.wait_for_record("gap", lost="gpu_readings")["reason"] == "an NVML call timed out"
    snapshot = sandbox.wait_for_interval_snapshot()
    assert snapshot["cpu"]["percent"] is not None
    assert (snapshot["gpus"][0]["uuid"], snapshot["gpus"][0]["power_watts"]) == (nvml.get_gpu_uuid(0), None)
    sandbox.stop_daemon(daemon)
    wait_until(lambda: all(map(has_exited, mock_gpus.list_caller_pids("nvmlInitWithFlags"))))


def test_hung_worker_exits_when_daemon_is_killed(sandbox, mock_gpus):
    mock_gpus.set(nvmlInitWithFlags="hang")
    daemon = sandbox.start_daemon()
    [worker_pid] = wait_until(lambda: mock_gpus.list_caller_pids("nvmlInitWithFlags"))
    daemon.kill()
    assert wait_until(lambda: has_exited(worker_pid))
