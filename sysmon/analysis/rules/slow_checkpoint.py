"""Saving checkpoints takes a large fraction of the run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.finding import Finding, create_time_finding, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class SlowCheckpointEvidence(Evidence, total=False):
        checkpoints: int
        checkpoint_seconds: float


MIN_TIME_FRACTION = Threshold(
    0.15, "fraction", "Of wall time. Less is an acceptable overhead for resumability."
)
MIN_CHECKPOINTS = Threshold(2, "count", "A single checkpoint doesn't show how often they are saved.")


class SlowCheckpointDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        window = history.get_run_window()
        if window is None:
            return None
        count = window.get_delta(("checkpoints",))
        if count < MIN_CHECKPOINTS.value:
            return None
        seconds = window.get_delta(("in", "checkpoint"))
        # Until the run ends, a window may end just after a checkpoint, with its interval still to come.
        counted_seconds = seconds if history.timeline.end else seconds * (count - 1) / count
        if counted_seconds < MIN_TIME_FRACTION.value * window.seconds:
            return None
        fraction = seconds / window.seconds
        message = (
            f"Saving checkpoints takes {format_fraction(fraction)} of the time (threshold: "
            f"{format_fraction(MIN_TIME_FRACTION.value)}): {count:.0f} checkpoints, "
            f"{formatting.format_duration(seconds / count)} each."
        )
        advice = "Save checkpoints less often, to a local disk first, or asynchronously."
        evidence: SlowCheckpointEvidence = {"checkpoints": int(count), "checkpoint_seconds": seconds}
        return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


RULE = Rule(
    kind="slow_checkpoint",
    description="Phases named `checkpoint` take much of the run.",
    schedule=Schedule.PERIODIC,
    detector=SlowCheckpointDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("gpu_idle",),
)
