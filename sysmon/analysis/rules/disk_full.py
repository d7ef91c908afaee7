"""A file system that the job writes to is nearly full."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sysmon import formatting
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import GIB, Threshold, collect_thresholds
from sysmon.analysis.model.timeline_update import TimelineUpdate

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.host import FilesystemSection

    class DiskFullEvidence(Evidence, total=False):
        mount: str
        free_bytes: int
        total_bytes: int


LOW_FREE_FRACTION = Threshold(0.05, "fraction", "Of the file system. With less free, it is nearly full.")
SUFFICIENT_FREE_SPACE = Threshold(
    10 * GIB, "bytes", "Caps `LOW_FREE_FRACTION`, since 5% of a large file system is still plenty."
)
FAST_GROWTH_FREE_FRACTION = Threshold(
    0.3, "fraction", "Replaces `LOW_FREE_FRACTION` if less is free than the run has added, to warn in time."
)
MIN_WRITTEN_FRACTION = Threshold(
    0.5, "fraction", "Of the growth. If the job wrote less, other processes are filling the file system."
)
CRITICAL_TIME_FACTOR = Threshold(
    10,
    "factor",
    "Critical if it is full within this multiple of the observed time: the run may last so long.",
)
_ADVICE = "Free disk space, keep fewer checkpoints, or write to another file system."


class _Baseline(NamedTuple):
    time: float
    used_bytes: int


class DiskFullDetector(Detector):
    def __init__(self) -> None:
        self._baselines: dict[str, _Baseline] = {}  # The first sample of each mount.

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        record = update.record
        if history.is_sample_skipped or record["type"] != "snapshot":
            return
        for filesystem in record.get("filesystems") or ():
            if filesystem["mount"] not in self._baselines:
                time = history.timeline.now - filesystem["age_seconds"]
                self._baselines[filesystem["mount"]] = _Baseline(time, filesystem["used_bytes"])

    def detect_finding(self, history: RunHistory) -> Finding | None:
        is_fatal = history.timeline.failure_cause == "disk_full"
        filesystems = history.snapshot.get("filesystems") if history.snapshot else None
        for filesystem in sorted(filesystems or (), key=lambda filesystem: filesystem["free_bytes"]):
            # A mount that first appeared in a skipped snapshot has no baseline yet.
            baseline = self._baselines.get(filesystem["mount"])
            if baseline is None or filesystem["mount"] == "/dev/shm":  # `shm_full` covers /dev/shm.
                continue
            if finding := _check_filesystem(history, filesystem, baseline, is_fatal=is_fatal):
                return finding
        if is_fatal:
            message = "A write failed because the file system was full."
            return Finding(RULE.kind, "critical", message, _ADVICE, {"limit_in_seconds": 0})
        return None


def _check_filesystem(
    history: RunHistory, filesystem: FilesystemSection, baseline: _Baseline, *, is_fatal: bool
) -> Finding | None:
    growth_bytes = filesystem["used_bytes"] - baseline.used_bytes
    seconds = history.timeline.now - filesystem["age_seconds"] - baseline.time
    if growth_bytes <= 0 or seconds <= 0:  # A file system that was already full is not this job's problem.
        return None
    written_bytes = history.job.get("write_bytes")
    if written_bytes is not None and written_bytes < MIN_WRITTEN_FRACTION.value * growth_bytes:
        return None
    free_bytes = filesystem["free_bytes"]
    total_bytes = filesystem["total_bytes"]
    is_nearly_full = free_bytes < min(LOW_FREE_FRACTION.value * total_bytes, SUFFICIENT_FREE_SPACE.value)
    is_filling_fast = free_bytes < min(FAST_GROWTH_FREE_FRACTION.value * total_bytes, growth_bytes)
    if not is_nearly_full and not is_filling_fast:
        return None
    remaining_seconds = free_bytes / growth_bytes * seconds
    is_critical = is_fatal or remaining_seconds < CRITICAL_TIME_FACTOR.value * seconds
    message = (
        f"{filesystem['mount']} has {formatting.format_bytes(free_bytes)} free of "
        f"{formatting.format_bytes(total_bytes)}. At the current rate it will be full in "
        f"{formatting.format_duration(round(remaining_seconds))}."
    )
    evidence: DiskFullEvidence = {
        "mount": filesystem["mount"],
        "free_bytes": free_bytes,
        "total_bytes": total_bytes,
        "limit_in_seconds": round(remaining_seconds, 1),
    }
    return Finding(RULE.kind, "critical" if is_critical else "warning", message, _ADVICE, evidence)


RULE = Rule(
    kind="disk_full",
    description="A file system that grows while the job writes is nearly full, or a write failed.",
    schedule=Schedule.EVERY_SAMPLE,
    detector=DiskFullDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("stall",),
)
