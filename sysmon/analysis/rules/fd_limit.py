"""A process is running out of file descriptors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class FdLimitEvidence(Evidence, total=False):
        open_files: int
        limit: int


WARNING_USED_FRACTION = Threshold(0.8, "fraction", "Of the soft limit. Leaves time to act on a slow leak.")
CRITICAL_USED_FRACTION = Threshold(0.95, "fraction", "Of the soft limit. A few more batches may exhaust it.")


class FdLimitDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        count = history.job.get("open_files")
        limit = history.job.get("open_files_limit")
        if not count or not limit:
            return None
        is_fatal = history.timeline.failure_cause == "too_many_open_files"
        if count < WARNING_USED_FRACTION.value * limit and not is_fatal:
            return None
        is_critical = is_fatal or count >= CRITICAL_USED_FRACTION.value * limit
        if is_fatal:
            message = f"A process reached its limit of {limit} open file descriptors."
        else:
            message = f"A process has {count} open file descriptors, and its limit is {limit}."
        advice = (
            "Close unused files, or raise `ulimit -n`. Each tensor from a data loader worker keeps a "
            "descriptor open, so copy those that you store."
        )
        evidence: FdLimitEvidence = {"open_files": count, "limit": limit}
        return Finding(RULE.kind, "critical" if is_critical else "warning", message, advice, evidence)


RULE = Rule(
    kind="fd_limit",
    description="A process is near its limit of open file descriptors, or failed at it.",
    schedule=Schedule.EVERY_RECORD,
    detector=FdLimitDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("stall",),
)
