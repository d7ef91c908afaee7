"""The resources used between two snapshots of a run."""

from __future__ import annotations

from math import fsum
from typing import TYPE_CHECKING, NamedTuple

from sysmon.analysis.model.span_stats import (
    GPU_UTILIZATION_FIELD,
    HOST_GPU_UTILIZATION_FIELD,
    UNATTRIBUTED_GPU_SECONDS,
)

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.records import SnapshotRecord


class ResourceUsage(NamedTuple):
    amounts: list[tuple[str, float]]  # A counter's increase, or a gauge's integral over time.
    peaks: list[tuple[str, int]]


def measure_usage(previous: SnapshotRecord | None, snapshot: SnapshotRecord, seconds: float) -> ResourceUsage:
    """Return the job's usage, or the host's under `host_` names if the run has no measurable process."""
    job = snapshot["job"]
    if not job or job.get("processes", 0) is None:
        return _measure_host_usage(previous, snapshot, seconds)
    previous_job = previous.get("job") if previous else None
    return _measure_job_usage(previous_job or {}, job, snapshot, seconds)


def _measure_job_usage(
    previous_job: JobSection, job: JobSection, snapshot: SnapshotRecord, seconds: float
) -> ResourceUsage:
    usage = ResourceUsage([], [])
    if previous_job.get("gpu_count") == 0:  # The counter starts when the job gets its first GPU.
        previous_job = {**previous_job, "gpu_energy_joules": 0}
    gpu_null_reason = job.get("gpu_null_reason")
    if gpu_null_reason:
        usage.amounts.append((UNATTRIBUTED_GPU_SECONDS, seconds))
    for name in ("cpu_seconds", "gpu_energy_joules", "read_bytes", "write_bytes"):
        increase = _get_increase(previous_job.get(name), job.get(name))
        if increase is not None:
            usage.amounts.append((name, increase))
    utilization = job.get("gpu_utilization_percent")
    if utilization is not None:
        usage.amounts.append((GPU_UTILIZATION_FIELD, utilization * seconds))
    if peak_bytes := job.get("memory_peak_bytes"):
        usage.peaks.append(("memory_peak_bytes", peak_bytes))
    for gpu in snapshot["gpus"] or ():
        if gpu["in_job"] and not gpu_null_reason and gpu["memory_used_bytes"]:
            usage.peaks.append(("gpu_memory_peak_bytes", gpu["memory_used_bytes"]))
    return usage


def _measure_host_usage(
    previous: SnapshotRecord | None, snapshot: SnapshotRecord, seconds: float
) -> ResourceUsage:
    usage = ResourceUsage([], [])
    cpu_seconds = _get_increase(_get_busy_seconds(previous), _get_busy_seconds(snapshot))
    if cpu_seconds is not None:
        usage.amounts.append(("host_cpu_seconds", cpu_seconds))
    memory = snapshot.get("memory")
    if memory and (used_bytes := memory.get("used_bytes")):
        usage.peaks.append(("host_memory_peak_bytes", used_bytes))
    gpus = snapshot["gpus"]
    if not gpus:
        return usage

    previous_gpus = previous.get("gpus") if previous else None
    previous_joules = {gpu["uuid"]: gpu.get("energy_joules") for gpu in previous_gpus or ()}
    utilizations = []
    energy_increases = []
    for gpu in gpus:
        if gpu["memory_used_bytes"]:
            usage.peaks.append(("host_gpu_memory_peak_bytes", gpu["memory_used_bytes"]))
        if gpu["utilization_percent"] is not None:
            utilizations.append(gpu["utilization_percent"])
        increase = _get_increase(previous_joules.get(gpu["uuid"]), gpu.get("energy_joules"))
        if increase is not None:
            energy_increases.append(increase)
    # A total is known only if every GPU has a value.
    if len(utilizations) == len(gpus):
        # `statistics` would add 1 MiB to the daemon.
        mean_utilization = fsum(utilizations) / len(utilizations)
        usage.amounts.append((HOST_GPU_UTILIZATION_FIELD, mean_utilization * seconds))
    if len(energy_increases) == len(gpus):
        usage.amounts.append(("host_gpu_energy_joules", sum(energy_increases)))
    return usage


def _get_busy_seconds(snapshot: SnapshotRecord | None) -> float | None:
    cpu = snapshot.get("cpu") if snapshot else None
    return cpu.get("busy_seconds") if cpu else None


def _get_increase(previous_value: float | None, value: float | None) -> float | None:
    """Return None if either value is unknown, or if the counter was reset."""
    if previous_value is None or value is None or value < previous_value:
        return None
    return value - previous_value
