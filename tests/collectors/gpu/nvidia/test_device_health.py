"""Throttling, errors, energy and failed NVML calls, through the real pynvml."""

import os
from time import monotonic

import pytest

from sysmon.collectors.gpu.collector import GpuCollector
from sysmon.collectors.missing_fields import MissingFields
from tests.support import nvml
from tests.support.fake_procfs import FakeProcfs
from tests.support.nvml import GIB
from tests.support.sandbox import wait_until

LIST_PROCESSES_FUNCTION = "nvmlDeviceGetComputeRunningProcesses_v3"


@pytest.fixture
def harness(sandbox, mock_gpus):
    with nvml.NvidiaCollectorHarness(sandbox.env) as instance:
        yield instance


@pytest.fixture
def gpu_collector(sandbox, mock_gpus, tmp_path):
    collector = GpuCollector(
        FakeProcfs(tmp_path).kernel_paths, sandbox.env, MissingFields(), on_failure=lambda reason: None
    )
    collector.nvidia.set_schedule(monotonic(), 0.1)
    yield collector
    collector.nvidia.close()


def wait_for_metrics(gpu_collector, condition=len):
    def get_matching_metrics():
        metrics = gpu_collector.get_latest_metrics(monotonic())
        return metrics if metrics and condition(metrics) else None

    return wait_until(get_matching_metrics)


@pytest.mark.parametrize(
    ("mask", "reasons"),
    [
        (0, []),
        (0x1, ["idle"]),
        (0x44, ["power_cap", "hardware_thermal"]),
        (0xA8, ["hardware_slowdown", "software_thermal", "power_brake"]),
        (0x1600, ["board_limit", "reliability", "0x1000"]),
    ],
)
def test_throttle_reasons_are_named_and_unknown_bits_are_retained(mock_gpus, harness, mask, reasons):
    mock_gpus.set(0, reasons=mask)
    assert harness.wait_for_metrics(len)[0]["throttle_reasons"] == reasons


def test_throttle_reasons_fall_back_to_older_function(mock_gpus, harness):
    mock_gpus.set(0, reasons=4, nvmlDeviceGetCurrentClocksEventReasons=nvml.FUNCTION_NOT_FOUND)
    assert harness.wait_for_metrics(len)[0]["throttle_reasons"] == ["power_cap"]


def test_ecc_errors_are_volatile_counts(mock_gpus, harness):
    mock_gpus.set(0, ecc_corrected=7, ecc_uncorrected=2, ecc_lifetime=900)
    gpu = harness.wait_for_metrics(len)[0]
    assert (gpu["ecc_corrected_errors"], gpu["ecc_uncorrected_errors"]) == (7, 2)


def test_xids_are_counted_per_gpu_and_number(mock_gpus, harness):
    mock_gpus.raise_xid(0, 48)
    harness.wait_for_metrics(len)
    for number in (13, 13, 79):
        mock_gpus.raise_xid(1, number)
    metrics = harness.wait_for_metrics(lambda metrics: "79" in metrics[1]["xid_errors"])
    assert [gpu["xid_errors"] for gpu in metrics] == [{}, {"13": 2, "79": 1}]


def test_xid_counts_survive_worker_restart_without_duplication(mock_gpus, harness):
    harness.wait_for_metrics(len)
    mock_gpus.raise_xid(0, 31)
    harness.wait_for_metrics(lambda metrics: metrics[0]["xid_errors"])
    mock_gpus.set(nvmlDeviceGetPowerUsage="crash")
    harness.wait_for_metrics(lambda _: harness.failures)
    mock_gpus.set(0, utilization=7)
    mock_gpus.set(nvmlDeviceGetPowerUsage=None)
    assert harness.wait_for_metrics(lambda metrics: metrics[0]["utilization_percent"] == 7)[0][
        "xid_errors"
    ] == {"31": 1}


@pytest.mark.parametrize("function", ["nvmlEventSetCreate", "nvmlEventSetWait_v2"])
def test_xid_errors_are_null_when_events_are_unavailable(mock_gpus, gpu_collector, function):
    mock_gpus.set(**{function: nvml.UNKNOWN})
    gpu = wait_for_metrics(gpu_collector)[0]
    assert (gpu["xid_errors"], gpu["power_watts"]) == (None, 312.5)


def test_reset_required_fault_is_reported_until_reset(mock_gpus, harness):
    harness.wait_for_metrics(len)
    mock_gpus.set(0, all=nvml.RESET_REQUIRED)
    assert harness.wait_for_metrics(lambda metrics: metrics[0]["fault"])[0]["fault"] == "reset_required"
    mock_gpus.set(0, all=None)
    assert harness.wait_for_metrics(lambda metrics: not metrics[0]["fault"])[0]["power_limit_watts"] == 700


def test_energy_is_monotonic_across_counter_reset(mock_gpus, gpu_collector):
    assert wait_for_metrics(gpu_collector)[0]["energy_joules"] == 5000
    mock_gpus.set(0, energy=0, utilization=1)
    gpu = wait_for_metrics(gpu_collector, lambda metrics: metrics[0]["utilization_percent"] == 1)[0]
    assert gpu["energy_joules"] == 5000
    mock_gpus.set(0, energy=30_000, utilization=2)
    gpu = wait_for_metrics(gpu_collector, lambda metrics: metrics[0]["utilization_percent"] == 2)[0]
    assert gpu["energy_joules"] == 5030


def test_energy_is_unchanged_when_counter_decreases_slightly(mock_gpus, gpu_collector):
    wait_for_metrics(gpu_collector)
    mock_gpus.set(0, energy=4_999_000, utilization=1)
    gpu = wait_for_metrics(gpu_collector, lambda metrics: metrics[0]["utilization_percent"] == 1)[0]
    assert gpu["energy_joules"] == 5000


def test_gpus_without_uuid_have_separate_energy(mock_gpus, gpu_collector):
    mock_gpus.set(nvmlDeviceGetUUID=nvml.UNKNOWN)
    mock_gpus.set(1, energy=1000)
    assert [gpu["energy_joules"] for gpu in wait_for_metrics(gpu_collector)] == [5000, 1]


def test_failed_uuid_query_is_retried(mock_gpus, harness):
    mock_gpus.set(nvmlDeviceGetUUID=nvml.UNKNOWN)
    harness.wait_for_metrics(len)
    mock_gpus.set(nvmlDeviceGetUUID=None)
    assert harness.wait_for_metrics(lambda metrics: metrics[0]["uuid"])[0]["uuid"] == nvml.get_gpu_uuid(0)


def test_inaccessible_gpu_has_null_metrics_and_retains_index(mock_gpus, gpu_collector):
    mock_gpus.set(0, nvmlDeviceGetHandleByIndex_v2=nvml.NO_PERMISSION)
    denied_gpu, other_gpu = wait_for_metrics(gpu_collector)
    assert {key for key, value in denied_gpu.items() if value is not None} == {"index", "age_seconds"}
    assert other_gpu["power_watts"] == 312.5
    assert [gpu_info.uuid for gpu_info in gpu_collector.gpu_infos] == ["", nvml.get_gpu_uuid(1)]


def test_undecodable_name_nulls_only_the_name(mock_gpus, harness):
    mock_gpus.set(0, name=b"\xf8\x95")
    assert harness.wait_for_metrics(len)[0]["power_watts"] == 312.5
    assert harness.nvidia.inventory["gpus"][0]["name"] is None


@pytest.mark.parametrize("code", [nvml.FUNCTION_NOT_FOUND, nvml.NOT_SUPPORTED, nvml.UNKNOWN])
def test_failed_process_query_gives_unknown_process_list(mock_gpus, harness, code):
    mock_gpus.set(0, **{LIST_PROCESSES_FUNCTION: code})
    samples = wait_until(lambda: harness.nvidia.get_latest_samples(monotonic()))
    assert [sample.info.processes for sample in samples] == [None, ()]


def test_stale_sample_retains_uuid_but_no_metrics_or_processes(mock_gpus, gpu_collector):
    mock_gpus.set(0, processes="4711 1024")
    wait_for_metrics(gpu_collector)
    gpu = gpu_collector.get_latest_metrics(monotonic() + 4)[0]
    assert (gpu["uuid"], gpu["power_watts"], gpu["energy_joules"]) == (nvml.get_gpu_uuid(0), None, None)
    assert gpu_collector.gpu_infos[0].processes is None


def test_process_queries_are_rate_limited_and_no_call_sleeps(mock_gpus, harness):
    start_time = monotonic()
    harness.wait_for_metrics(lambda _: len(mock_gpus.list_caller_pids("nvmlDeviceGetUtilizationRates")) > 20)
    assert len(mock_gpus.list_caller_pids(LIST_PROCESSES_FUNCTION)) <= 2 * (
        1 + (monotonic() - start_time) // 10
    )
    assert (
        mock_gpus.list_caller_pids("nvmlDeviceGetPcieThroughput") == mock_gpus.list_caller_pids("sleep") == []
    )


@pytest.mark.parametrize("total", [None, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")])
def test_unified_memory_gpu_has_null_memory_metrics(mock_gpus, gpu_collector, total):
    mock_gpus.set(0, total=total)
    gpu = wait_for_metrics(gpu_collector)[0]
    assert (gpu["memory_used_bytes"], gpu["memory_total_bytes"], gpu["power_watts"]) == (None, None, 312.5)
    assert gpu_collector.inventory["gpus"][0]["memory_total_bytes"] is None


def test_memory_bus_metric_is_named_distinctly_from_memory_usage(gpu_collector):
    gpu = wait_for_metrics(gpu_collector)[0]
    memory = {key: value for key, value in gpu.items() if "memory" in key and "clock" not in key}
    assert memory == {
        "memory_bus_busy_percent": 40,
        "memory_used_bytes": 10 * GIB,
        "memory_total_bytes": 80 * GIB,
    }


def test_mig_gpu_reports_memory_per_instance_and_null_utilization(mock_gpus, harness):
    mock_gpus.enable_mig(0, 0, 2)
    mig_gpu, non_mig_gpu = harness.wait_for_metrics(len)
    assert (mig_gpu["utilization_percent"], mig_gpu["memory_used_bytes"]) == (None, None)
    memory = {instance["uuid"]: instance["memory_used_bytes"] for instance in mig_gpu["mig_instances"]}
    assert memory == {nvml.get_mig_uuid(0, 0): GIB, nvml.get_mig_uuid(0, 2): 3 * GIB}
    assert "mig_instances" not in non_mig_gpu


def test_mig_xid_counts_only_for_its_instance(mock_gpus, harness):
    mock_gpus.enable_mig(0, 0, 1)
    harness.wait_for_metrics(len)
    mock_gpus.raise_xid(0, 31, slot=1)
    mock_gpus.raise_xid(0, 94, slot=5)  # An instance that belongs to another container.
    mock_gpus.raise_xid(0, 79)
    gpu = harness.wait_for_metrics(lambda metrics: metrics[0]["xid_errors"])[0]
    counts = [device["xid_errors"] for device in (gpu, *gpu["mig_instances"])]
    assert counts == [{"79": 1}, {}, {"31": 1}]


def test_process_list_is_read_early_only_when_gpu_memory_changes(sandbox, mock_gpus):
    code = """
        import pynvml
        from sysmon.collectors.gpu.nvidia.device import NvmlDevice
        from sysmon.collectors.gpu.nvidia.nvml_caller import NvmlCaller
        from sysmon.collectors.gpu.nvidia.xid import XidMonitor
        pynvml.nvmlInit()
        device = NvmlDevice(0, NvmlCaller({}), XidMonitor(NvmlCaller({})))
        for now in range(14):
            for name, value in (("processes", f"{now} 1"), ("used", (now >= 2) << 30)):
                with open(f"{os.environ['FAKE_NVML']}/0.{name}", "w") as file:
                    file.write(str(value))
            print(device.read(now)["processes"][0][1], file=sys.stderr)
    """
    assert sorted(set(map(int, sandbox.run_python(code).stderr.split()))) == [0, 2, 3, 13]


def test_denied_mig_instance_does_not_affect_next_instance(mock_gpus, harness):
    mock_gpus.enable_mig(0, 0, 1)
    permission_errors = dict.fromkeys(
        ("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMemoryInfo"), nvml.NO_PERMISSION
    )
    mock_gpus.set(nvml.get_mig_device_number(0, 0), **permission_errors)
    instances = harness.wait_for_metrics(len)[0]["mig_instances"]
    assert [instance["memory_used_bytes"] for instance in instances] == [None, 2 * GIB]


def test_utilization_resumes_when_mig_is_disabled(mock_gpus, harness):
    mock_gpus.enable_mig(0, 0)
    harness.wait_for_metrics(lambda _: len(mock_gpus.list_caller_pids("nvmlDeviceGetPowerUsage")) > 6)
    mock_gpus.set(0, utilization=55, mig=0)
    harness.wait_for_metrics(lambda metrics: "mig_instances" not in metrics[0])
    assert (
        harness.wait_for_metrics(lambda metrics: metrics[0]["utilization_percent"])[0]["utilization_percent"]
        == 55
    )


def test_xid_right_before_job_exit_is_in_its_finding(sandbox, mock_gpus):
    sandbox.start_daemon()
    job = sandbox.start_trainer(
        """
        with sysmon.Run("failing"):
            print("ready")
            input()
            raise RuntimeError("CUDA error")
        """,
        env={"CUDA_VISIBLE_DEVICES": "0"},
    )
    wait_until(
        lambda: any(gpu["in_job"] for gpu in sandbox.wait_for_interval_snapshot(run="failing")["gpus"] or ())
    )
    mock_gpus.raise_xid(0, 48)
    job.communicate("\n")
    [run] = sandbox.summarize_runs()
    assert [finding["evidence"]["xids"] for finding in run["findings"]] == [[48]]
