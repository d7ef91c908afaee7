"""The counters and gauges of a snapshot that `RunHistory` accumulates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.threshold import Threshold

if TYPE_CHECKING:
    from sysmon.analysis.model.counter_window import LevelKey, SnapshotCounter
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import JobSection, ProcessGroupSection
    from sysmon.schema.record_types.records import SnapshotRecord

HARDWARE_THROTTLE_REASONS = frozenset(
    {"hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake"}
)
MIN_LOADED_UTILIZATION = Threshold(
    50, "percent", "Throttling counts only from this GPU utilization, since it costs an idle GPU nothing."
)


def extract_counters(snapshot: SnapshotRecord) -> dict[SnapshotCounter, float | None]:
    job: JobSection = snapshot["job"] or {}
    trainer = job.get("trainer")
    host_cpu = snapshot.get("cpu")
    return {
        "cpu": job.get("cpu_seconds"),
        "cpu_wait": job.get("cpu_wait_seconds"),
        "trainer_cpu": trainer.get("cpu_seconds") if trainer else None,
        "trainer_cpu_wait": trainer.get("cpu_wait_seconds") if trainer else None,
        "throttled": job.get("cpu_throttled_seconds"),
        "energy": job.get("gpu_energy_joules"),
        "host_cpu": host_cpu.get("busy_seconds") if host_cpu else None,
        "stolen": host_cpu.get("steal_seconds") if host_cpu else None,
    }


def extract_gauges(job: JobSection, gpus: list[GpuSection]) -> list[tuple[LevelKey, float | None]]:
    """`job` must have a live trainer, and `gpus` are its GPUs."""
    gauges: list[tuple[LevelKey, float | None]] = [
        (("memory", "trainer"), _get_unreclaimable_bytes(job["trainer"])),
        (("memory", "workers"), _get_unreclaimable_bytes(job["workers"])),
        (("throttled",), job["cpu_throttled_percent"]),
        (("memory", "allocator"), job.get("torch_allocated_bytes")),
    ]
    used_bytes = [gpu["memory_used_bytes"] for gpu in gpus if gpu["memory_used_bytes"] is not None]
    if used_bytes and job.get("gpu_null_reason") != "shared":
        gauges.append((("memory", "gpu"), max(used_bytes)))
    for gpu in gpus:
        utilization = gpu["utilization_percent"]
        reasons = gpu["throttle_reasons"]
        gauges.append((("use", gpu["uuid"]), utilization))
        if utilization is not None and reasons is not None:
            is_loaded = utilization >= MIN_LOADED_UTILIZATION.value
            is_throttled = is_loaded and not HARDWARE_THROTTLE_REASONS.isdisjoint(reasons)
            gauges.append((("heat", gpu["uuid"]), 100 if is_throttled else 0))
    return gauges


def _get_unreclaimable_bytes(group: ProcessGroupSection) -> int:
    """Mapped files are page cache, which the kernel can reclaim."""
    assert group["memory_bytes"] is not None and group["memory_file_bytes"] is not None
    return group["memory_bytes"] - group["memory_file_bytes"]
