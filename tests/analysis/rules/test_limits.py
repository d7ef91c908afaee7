"""Findings about memory, other limits, GPUs and metrics."""

import pytest
from pytest import approx

from tests.support.simulated_run import GIB, SimulatedRun, create_gpu_metrics

MIB = 2**20


def create_growth_rates(source, bytes_per_second):
    return {
        ("job", source, "memory_bytes"): bytes_per_second,
        ("job", "memory_available_bytes"): -bytes_per_second,
    }


@pytest.mark.parametrize("source", ["trainer", "workers"])
def test_memory_leak_reports_source_and_time_to_limit(source):
    simulation = SimulatedRun()
    simulation.rates = create_growth_rates(source, 50 * MIB)
    evidence = simulation.run_epochs(range(5)).collect_findings()["memory_leak"]["evidence"]
    assert evidence["where"] == source
    assert evidence["limit_in_seconds"] == approx(15 * 1024 / 50 - 15, rel=0.02)


def test_slow_memory_leak_is_detected_before_long_run_ends():
    simulation = SimulatedRun(interval_seconds=600)
    simulation.rates = create_growth_rates("trainer", 1000)
    assert list(simulation.run_epochs(range(20), steps=20, seconds=1800).collect_findings(end=False)) == [
        "memory_leak"
    ]


@pytest.mark.parametrize("growth_epoch_count", [1, 2, 3])
def test_cache_that_plateaus_is_not_memory_leak(growth_epoch_count):
    simulation = SimulatedRun()
    simulation.rates = create_growth_rates("trainer", 200 * MIB)
    simulation.run_epochs(range(growth_epoch_count))
    simulation.rates = {}
    assert simulation.run_epochs(range(growth_epoch_count, 5)).collect_findings() == {}


@pytest.mark.parametrize("seconds", [0.1, 30])
def test_sawtooth_memory_usage_is_not_memory_leak(seconds):
    simulation = SimulatedRun(interval_seconds=10 * seconds)
    simulation.rates = create_growth_rates("workers", 2 * GIB / (30 * seconds))
    for epoch in range(8):
        simulation.job["workers"]["memory_bytes"] = 0
        simulation.job["memory_available_bytes"] = 15 * GIB
        simulation.run_epochs([epoch], seconds=seconds)
    assert simulation.collect_findings() == {}


def test_memory_mapped_dataset_is_not_memory_leak():
    simulation = SimulatedRun()
    simulation.rates = {("job", "trainer", name): 100 * MIB for name in ("memory_bytes", "memory_file_bytes")}
    assert simulation.run_epochs(range(5)).collect_findings() == {}


def test_memory_leak_is_ordered_before_memory_pressure():
    simulation = SimulatedRun()
    simulation.rates = create_growth_rates("trainer", GIB)
    assert list(simulation.run_epochs(range(5)).collect_findings()) == ["memory_leak", "memory_pressure"]


@pytest.mark.parametrize(
    ("pressure_percent", "severity"), [(None, "warning"), (2, "warning"), (99, "critical")]
)
def test_memory_high_severity_depends_on_pressure_percent(pressure_percent, severity):
    simulation = SimulatedRun()
    simulation.job.update(
        memory_high_bytes=GIB, memory_high_available_bytes=0, memory_pressure_percent=pressure_percent
    )
    finding = simulation.run_epochs(range(5)).collect_findings()["memory_pressure"]
    assert finding["severity"] == severity
    assert "MemoryHigh=" in finding["advice"]


def test_memory_leak_time_to_limit_uses_memory_high():
    simulation = SimulatedRun()
    simulation.job.update(memory_high_bytes=3 * GIB, memory_high_available_bytes=2 * GIB)
    simulation.rates = create_growth_rates("trainer", 50 * MIB) | {
        ("job", "memory_high_available_bytes"): -50 * MIB
    }
    evidence = simulation.run_epochs(range(5)).collect_findings()["memory_leak"]["evidence"]
    assert evidence["limit_in_seconds"] == approx(2 * 1024 / 50 - 15, rel=0.02)


def get_finding_kinds(job=(), end_fields=(), **host):
    simulation = SimulatedRun()
    simulation.job.update(job)
    simulation.host.update(host)
    return list(simulation.run_epochs(range(5)).collect_findings(**dict(end_fields)))


BUS_ERROR_FIELDS = {"error": "RuntimeError", "cause": "worker_bus_error"}


@pytest.mark.parametrize(
    ("job", "end_fields", "expected"),
    [
        ({"memory_available_bytes": GIB}, {}, ["memory_pressure"]),
        ({"open_files": 820, "open_files_limit": 1024}, {}, ["fd_limit"]),
        ({"open_files": 819, "open_files_limit": 1024}, {}, []),
        ({"shm_used_bytes": 60 * MIB, "shm_total_bytes": 64 * MIB}, {}, ["shm_full"]),
        ({"shm_total_bytes": 64 * MIB}, BUS_ERROR_FIELDS, ["shm_full"]),
        ({"shm_used_bytes": 55 * GIB}, BUS_ERROR_FIELDS, []),
        (
            dict.fromkeys(["memory_available_bytes", "shm_total_bytes", "open_files", "cpu_wait_seconds"]),
            {},
            [],
        ),
    ],
)
def test_resource_limit_is_reported_only_when_known_and_near(job, end_fields, expected):
    assert get_finding_kinds(job, end_fields) == expected


@pytest.mark.parametrize(("growth_bytes", "expected"), [(0, []), (100 * MIB, ["disk_full"])])
def test_disk_full_is_reported_only_while_usage_grows(growth_bytes, expected):
    simulation = SimulatedRun()
    disk = {
        "mount": "/data",
        "total_bytes": 100 * GIB,
        "used_bytes": 99 * GIB,
        "free_bytes": GIB,
        "age_seconds": 0,
    }
    simulation.host["filesystems"] = [disk]
    simulation.run_epochs([0])
    disk["used_bytes"] += growth_bytes
    assert list(simulation.run_epochs([1]).collect_findings()) == expected


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (create_gpu_metrics(utilization_percent=3), ["gpu_idle"]),
        (create_gpu_metrics(utilization_percent=0, in_job=False, fault="lost"), []),
        (create_gpu_metrics(utilization_percent=None, mig_instances=[create_gpu_metrics()]), []),
        (create_gpu_metrics(throttle_reasons=["hardware_thermal"]), ["gpu_throttled"]),
        (create_gpu_metrics(throttle_reasons=["idle", "power_cap"]), []),
        (create_gpu_metrics(throttle_reasons=["software_thermal"], utilization_percent=30), []),
        (create_gpu_metrics(memory_used_bytes=78 * GIB), ["gpu_memory_full"]),
        (create_gpu_metrics(memory_used_bytes=None, memory_total_bytes=None), []),
        (create_gpu_metrics(fault="lost"), ["gpu_error"]),
        (create_gpu_metrics(xid_errors={"48": 3}, ecc_uncorrected_errors=9), []),
    ],
    ids=[
        "idle",
        "outside the job",
        "MIG",
        "thermal throttling",
        "power cap",
        "thermal throttling at low utilization",
        "memory full",
        "unified memory",
        "lost",
        "errors before the run",
    ],
)
def test_gpu_findings_cover_only_current_problems_of_job_gpus(device, expected):
    assert get_finding_kinds(gpus=[device]) == expected


def test_pytorch_allocator_cache_is_not_gpu_memory_full():
    allocator_stats = {"torch_reserved_bytes": 77 * GIB, "torch_peak_bytes": 30 * GIB}
    assert get_finding_kinds(allocator_stats, gpus=[create_gpu_metrics(memory_used_bytes=78 * GIB)]) == []


def test_gpu_errors_raised_during_run_are_reported():
    simulation = SimulatedRun()
    device = create_gpu_metrics(xid_errors={"48": 3})
    simulation.host["gpus"] = [device]
    simulation.run_epochs([0])
    device["xid_errors"] = {"48": 3, "79": 1}
    assert simulation.run_epochs([1]).collect_findings()["gpu_error"]["evidence"]["xids"] == [79]
    assert get_finding_kinds({"gpu_ecc_uncorrected_errors": 1}, gpus=[create_gpu_metrics()]) == ["gpu_error"]


def get_gpu_error(xids):
    simulation = SimulatedRun()
    device = create_gpu_metrics()
    simulation.host["gpus"] = [device]
    simulation.run_epochs([0])
    device["xid_errors"] = dict.fromkeys(map(str, xids), 1)
    findings = simulation.run_epochs([1]).summarize_run()["findings"]
    return next((finding for finding in findings if finding["kind"] == "gpu_error"), None)


@pytest.mark.parametrize("xid", [63, 92, 121])
def test_xid_that_needs_no_action_gives_no_finding(xid):
    assert get_gpu_error([xid]) is None


@pytest.mark.parametrize(
    ("xids", "severity", "expected_text"),
    [
        *(([xid], "critical", "Reset the GPU") for xid in (48, 109, 999)),
        *(([xid], "warning", "Check the application") for xid in (11, 13, 25, 31, 32, 43, 69)),
        ([94], "warning", "Restart the job"),
        ([45], "info", "side effect of a process being killed"),
        ([45, 63, 79], "critical", "Reboot the node"),
        ([31, 109], "critical", "Reset the GPU"),
    ],
)
def test_xid_is_reported_with_its_catalog_action(xids, severity, expected_text):
    finding = get_gpu_error(xids)
    assert finding["severity"] == severity
    assert expected_text in finding["message"] + finding["advice"]


def test_application_xid_does_not_hide_fault_of_another_gpu():
    simulation = SimulatedRun()
    first = create_gpu_metrics()
    second = create_gpu_metrics(uuid="GPU-2", index=1)
    simulation.host["gpus"] = [first, second]
    simulation.run_epochs([0])
    first["xid_errors"] = {"31": 1}
    second["xid_errors"] = {"48": 1}
    assert simulation.run_epochs([1]).collect_findings()["gpu_error"]["evidence"]["gpu"] == "GPU-2"


@pytest.mark.parametrize(("instance_index", "expected"), [(0, ["gpu_error"]), (1, [])])
def test_xid_is_reported_only_for_job_mig_instance(instance_index, expected):
    simulation = SimulatedRun()
    instances = [create_gpu_metrics(uuid="MIG-0"), create_gpu_metrics(uuid="MIG-1", in_job=False)]
    simulation.host["gpus"] = [create_gpu_metrics(mig_instances=instances)]
    simulation.run_epochs([0])
    instances[instance_index]["xid_errors"] = {"31": 1}
    assert list(simulation.run_epochs([1]).collect_findings()) == expected


@pytest.mark.parametrize(("null_reason", "expected"), [(None, ["memory_leak"]), ("shared", [])])
def test_memory_growth_on_shared_gpu_is_not_memory_leak(null_reason, expected):
    simulation = SimulatedRun()
    device = create_gpu_metrics()
    simulation.job["gpu_null_reason"] = null_reason
    simulation.host["gpus"] = [device]
    for epoch in range(6):
        device["memory_used_bytes"] += 2 * GIB
        simulation.run_epochs([epoch])
    assert list(simulation.collect_findings()) == expected


def test_summary_has_no_gpu_totals_for_spans_with_shared_gpu():
    simulation = SimulatedRun()
    simulation.host["gpus"] = [create_gpu_metrics()]
    exclusive_gpu_fields = {"gpu_utilization_percent": 95, "gpu_energy_joules": 0, "gpu_null_reason": None}
    simulation.job.update(exclusive_gpu_fields)
    simulation.rates = {("job", "gpu_energy_joules"): 100}
    simulation.run_epochs([0, 1])
    simulation.rates = {}
    simulation.job.update(dict.fromkeys(exclusive_gpu_fields), gpu_null_reason="shared")
    simulation.run_epochs([2]).emit("run_end")
    run = simulation.summarize_run()
    field_names = ("gpu_energy_joules", "gpu_utilization_percent", "gpu_memory_peak_bytes")
    assert [run["epochs"][1][name] for name in field_names] == [approx(300), 95, 20 * GIB]
    assert {span[name] for span in (run, run["epochs"][2]) for name in field_names} == {None}


@pytest.mark.parametrize(
    ("name", "value", "severity"),
    [
        ("minibatch_loss", "inf", "critical"),
        ("min_snr_loss", "inf", "critical"),
        ("maxpool_loss", "inf", "critical"),
        ("max_loss", "inf", "critical"),
        ("min_loss", "nan", "critical"),
        ("min_loss", "inf", "info"),
        ("val/best_loss", "inf", "info"),
        ("bestLoss", "inf", "info"),
        ("max_reward", "-inf", "info"),
    ],
)
def test_nonfinite_metric_is_info_only_for_initial_value_of_running_extremum(name, value, severity):
    [finding] = SimulatedRun().run_epochs([0], **{name: float(value)}).summarize_run()["findings"]
    assert finding["kind"] == "nonfinite_metric"
    assert finding["severity"] == severity


def test_mount_that_appears_mid_run_is_checked_without_error():
    simulation = SimulatedRun()
    disk = {"mount": "/new", "total_bytes": 100 * GIB, "used_bytes": 99 * GIB, "free_bytes": GIB}
    with simulation.open_span("epoch", 0), simulation.open_span("phase", "train"):
        simulation.run_steps(1000, 0.5)
        for index in range(12):  # Most interval snapshots of a long run are skipped by the history.
            simulation.host["filesystems"].append(disk | {"mount": f"/new{index}", "age_seconds": 0})
            simulation.run_steps(2, 0.5)
            simulation.emit("log", metrics={"accuracy": 1})
        simulation.run_steps(20, 0.5)
        simulation.host["filesystems"][-1]["used_bytes"] += 100 * MIB
    assert simulation.collect_findings()["disk_full"]["evidence"]["mount"] == "/new11"


@pytest.mark.parametrize(("seconds_after_kill", "expected"), [(0, []), (60, ["memory_pressure"])])
def test_memory_pressure_from_other_processes_is_ignored_only_just_after_oom_kill(
    seconds_after_kill, expected
):
    simulation = SimulatedRun().run_epochs([0])
    simulation.job["oom_kills"] = 1
    simulation.run_epochs([1], steps=10 * seconds_after_kill + 1)
    simulation.job["memory_available_bytes"] = 100 * MIB
    assert list(simulation.run_epochs([2]).collect_findings()) == expected


def test_memory_findings_do_not_call_child_processes_loader_workers():
    simulation = SimulatedRun()
    simulation.rates = create_growth_rates("workers", GIB) | {("job", "memory_bytes"): GIB}
    findings = simulation.run_epochs(range(5)).collect_findings()
    assert "trainer's child processes grows steadily" in findings["memory_leak"]["message"]
    assert "of which child processes use" in findings["memory_pressure"]["message"]


def test_nan_loss_is_critical_and_single_infinite_gradient_norm_is_not():
    simulation = (
        SimulatedRun()
        .run_epochs([0], loss=1)
        .run_epochs([1], steps=1, grad_norm=float("inf"))
        .run_epochs([2], grad_norm=1)
    )
    assert simulation.collect_findings(end=False) == {}
    finding = simulation.run_epochs([3], loss=float("nan")).collect_findings()["nonfinite_metric"]
    assert finding["severity"] == "critical"
    assert finding["evidence"]["epoch"] == 3
    recovered_simulation = SimulatedRun().run_epochs([0], loss=float("nan")).run_epochs([1], loss=1)
    assert "recovered" in recovered_simulation.collect_findings()["nonfinite_metric"]["message"]


def test_single_jump_in_worker_memory_is_not_memory_leak():
    simulation = SimulatedRun()
    simulation.rates = create_growth_rates("workers", 6 * MIB)
    with simulation.run_epochs(range(2)).open_span("epoch", 2), simulation.open_span("phase", "train"):
        simulation.run_steps(12, 0.1)
        simulation.job["workers"]["memory_bytes"] += 70 * MIB  # A scan finds copy-on-write pages all at once.
        simulation.run_steps(18, 0.1)
    assert simulation.run_epochs(range(3, 5)).collect_findings() == {}


def test_memory_freed_at_interpreter_exit_does_not_hide_memory_leak():
    simulation = SimulatedRun()
    simulation.rates = create_growth_rates("trainer", 15 * MIB)
    simulation.run_epochs(range(5))
    simulation.rates = {}
    simulation.job["trainer"]["memory_bytes"] -= 200 * MIB
    simulation.advance_time(1)
    assert list(simulation.collect_findings()) == ["memory_leak"]
