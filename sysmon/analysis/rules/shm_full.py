"""The trainer's /dev/shm is nearly full."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import GIB, MIB, Threshold, collect_thresholds
from sysmon.analysis.model.timeline_update import TimelineUpdate

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class ShmFullEvidence(Evidence, total=False):
        used_bytes: int
        total_bytes: int


WARNING_USED_FRACTION = Threshold(
    0.8, "fraction", "Of /dev/shm, at its peak. Usage between snapshots may be higher."
)
CRITICAL_USED_FRACTION = Threshold(0.95, "fraction", "Of /dev/shm. One more batch may not fit.")
SUFFICIENT_FREE_SPACE = Threshold(GIB, "bytes", "With this much free, batches fit whatever the fraction.")
BUS_ERROR_MAX_FREE_SPACE = Threshold(
    256 * MIB,
    "bytes",
    "A worker's bus error counts with at most this much free. No snapshot shows the batch that didn't fit.",
)


class ShmFullDetector(Detector):
    def __init__(self) -> None:
        self._peak_bytes = 0

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        if history.has_new_job:
            self._peak_bytes = max(self._peak_bytes, history.job["shm_used_bytes"] or 0)

    def detect_finding(self, history: RunHistory) -> Finding | None:
        total_bytes = history.job.get("shm_total_bytes")
        if not total_bytes:
            return None
        free_bytes = total_bytes - self._peak_bytes
        cause = history.timeline.failure_cause
        is_fatal = cause == "shared_memory_full" or (
            cause == "worker_bus_error" and free_bytes <= BUS_ERROR_MAX_FREE_SPACE.value
        )
        is_nearly_full = (
            self._peak_bytes >= WARNING_USED_FRACTION.value * total_bytes
            and free_bytes < SUFFICIENT_FREE_SPACE.value
        )
        if not is_fatal and not is_nearly_full:
            return None
        is_critical = is_fatal or self._peak_bytes >= CRITICAL_USED_FRACTION.value * total_bytes
        total = formatting.format_bytes(total_bytes)
        if is_fatal:
            message = f"The trainer's /dev/shm ({total}) ran out of space."
        else:
            message = (
                f"The trainer's /dev/shm had {formatting.format_bytes(free_bytes)} free of {total} at its "
                "peak usage. Data loader workers crash when it is full."
            )
        advice = (
            "Increase its size (`docker run --shm-size`, or an `emptyDir` with `medium: Memory` in "
            "Kubernetes), or reduce `num_workers` or the batch size."
        )
        evidence: ShmFullEvidence = {"used_bytes": self._peak_bytes, "total_bytes": total_bytes}
        return Finding(RULE.kind, "critical" if is_critical else "warning", message, advice, evidence)


RULE = Rule(
    kind="shm_full",
    description="The trainer's /dev/shm is nearly full, or a worker died because it was full.",
    schedule=Schedule.EVERY_SAMPLE,
    detector=ShmFullDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("stall",),
)
