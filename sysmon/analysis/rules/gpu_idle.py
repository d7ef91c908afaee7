"""A GPU of the job has low utilization."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.finding import Finding, create_time_finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class GpuIdleEvidence(Evidence, total=False):
        gpus: list[str | None]
        utilization_percent: float


IDLE_UTILIZATION = Threshold(
    15, "percent", "Mean utilization below which most of a GPU's capacity is wasted."
)
UNUSED_UTILIZATION = Threshold(
    1, "percent", "Below this, the model is probably not on the GPU, and the advice says so."
)
STARTUP_GRACE = Threshold(600, "seconds", "A running job without steps may be loading data for this long.")


class GpuIdleDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        window = history.get_run_window()
        if window is None:
            return None
        if not history.has_steps and not history.timeline.end and window.seconds < STARTUP_GRACE.value:
            return None
        idle_gpus = []
        utilizations = []
        for gpu in history.gpus:
            utilization = window.get_mean(("use", gpu["uuid"]))
            if utilization is not None and utilization < IDLE_UTILIZATION.value:
                idle_gpus.append(gpu)
                utilizations.append(utilization)
        if not idle_gpus:
            return None
        mean_percent = sum(utilizations) / len(utilizations)
        indexes = ", ".join(str(gpu["index"]) for gpu in idle_gpus)
        subject = f"GPUs {indexes}" if len(idle_gpus) > 1 else f"GPU {indexes}"
        message = (
            f"Mean utilization of {subject} is {mean_percent:.0f}% (threshold: {IDLE_UTILIZATION.value}%)."
        )
        if mean_percent < UNUSED_UTILIZATION.value:
            advice = (
                "Check that the model is on the GPU, and that each GPU has a rank. Otherwise increase the "
                "batch size, or use fewer GPUs."
            )
        else:
            advice = (
                "Increase the batch size, and reduce the time spent on data loading and Python code "
                "between steps."
            )
        evidence: GpuIdleEvidence = {
            "gpus": [gpu["uuid"] for gpu in idle_gpus],
            "utilization_percent": round(mean_percent, 1),
        }
        fraction = 1 - mean_percent / 100
        finding = create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)
        return finding._replace(severity="warning")  # The fraction is of the GPU's time, not of the run's.


RULE = Rule(
    kind="gpu_idle",
    description="A GPU of the job has low utilization. Always a warning.",
    schedule=Schedule.PERIODIC,
    detector=GpuIdleDetector,
    thresholds=collect_thresholds(globals()),
)
