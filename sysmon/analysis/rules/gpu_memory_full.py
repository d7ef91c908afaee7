"""A GPU's memory is nearly full."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sysmon import formatting
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds
from sysmon.protocol.gpu_environment import FULL_MEMORY_FRACTION

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import JobSection

    class GpuMemoryFullEvidence(Evidence, total=False):
        gpu: str | None
        used_bytes: int
        total_bytes: int


WARNING_USED_FRACTION = Threshold(
    FULL_MEMORY_FRACTION, "fraction", "Of the GPU's memory. Fragmentation may make the rest unusable."
)
CRITICAL_USED_FRACTION = Threshold(0.97, "fraction", "Of the GPU's memory. One larger batch may not fit.")
MIN_UNCACHED_FRACTION = Threshold(
    0.8, "fraction", "Of the GPU's memory, used apart from PyTorch's cache, which is released on demand."
)
_ADVICE = (
    "Reduce the batch size and use gradient accumulation, or use mixed precision or activation checkpointing."
)


class _DeviceMemory(NamedTuple):
    """The memory of a whole GPU or of a MIG instance."""

    gpu_index: int
    uuid: str | None
    used_bytes: int
    total_bytes: int


class GpuMemoryFullDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        is_fatal = history.timeline.failure_cause == "gpu_out_of_memory"
        if not is_fatal and not _has_full_device(history.gpus):
            return None
        # A preallocated pool fills the GPU whatever it contains. Null means that the job may have one.
        if not is_fatal and history.snapshot_job.get("gpu_memory_preallocated", False) is not False:
            return None
        devices = _list_devices(history.gpus)
        if not devices:
            return None
        device = max(devices, key=lambda device: device.used_bytes / device.total_bytes)
        uncached_bytes = device.used_bytes - _get_cached_bytes(history.job) / len(devices)
        if not is_fatal and uncached_bytes < MIN_UNCACHED_FRACTION.value * device.total_bytes:
            return None
        is_critical = is_fatal or device.used_bytes / device.total_bytes >= CRITICAL_USED_FRACTION.value
        total = formatting.format_bytes(device.total_bytes)
        if is_fatal:
            message = f"GPU {device.gpu_index} ran out of memory ({total} in total)."
        else:
            free = formatting.format_bytes(device.total_bytes - device.used_bytes)
            message = f"GPU {device.gpu_index} has {free} of memory free, out of {total}."
        evidence: GpuMemoryFullEvidence = {
            "gpu": device.uuid,
            "used_bytes": device.used_bytes,
            "total_bytes": device.total_bytes,
        }
        return Finding(RULE.kind, "critical" if is_critical else "warning", message, _ADVICE, evidence)


def _has_full_device(gpus: list[GpuSection]) -> bool:
    """This runs for every record, so unlike `_list_devices` it creates no objects."""
    for gpu in gpus:
        for device in gpu.get("mig_instances") or (gpu,):
            used_bytes = device["memory_used_bytes"]
            total_bytes = device["memory_total_bytes"]
            if not used_bytes or not total_bytes or not device["in_job"]:
                continue
            if used_bytes / total_bytes >= WARNING_USED_FRACTION.value:
                return True
    return False


def _list_devices(gpus: list[GpuSection]) -> list[_DeviceMemory]:
    return [
        _DeviceMemory(gpu["index"], device["uuid"], device["memory_used_bytes"], device["memory_total_bytes"])
        for gpu in gpus
        for device in gpu.get("mig_instances") or (gpu,)
        if device["in_job"] and device["memory_total_bytes"] and device["memory_used_bytes"] is not None
    ]


def _get_cached_bytes(job: JobSection) -> int:
    """Return what PyTorch's allocator has reserved beyond its peak usage, or 0 if that is unknown."""
    reserved_bytes = job.get("torch_reserved_bytes")
    peak_bytes = job.get("torch_peak_bytes")
    return reserved_bytes - peak_bytes if reserved_bytes and peak_bytes else 0


RULE = Rule(
    kind="gpu_memory_full",
    description="A GPU's memory is nearly full and not preallocated, or the run ran out of it.",
    schedule=Schedule.EVERY_RECORD,
    detector=GpuMemoryFullDetector,
    thresholds=collect_thresholds(globals()),
)
