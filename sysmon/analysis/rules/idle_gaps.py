"""Time outside any step is a large fraction of the run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class IdleGapsEvidence(Evidence, total=False):
        first_batch_seconds: float
        between_seconds: float


MIN_IDLE_FRACTION = Threshold(0.2, "fraction", "Of wall time. Every loop spends some time between steps.")
LOOP_OVERHEAD = Threshold(
    0.001,
    "seconds",
    "Per epoch and phase: what starting one costs a Python loop. Starting a loader worker takes far longer.",
)


class IdleGapsDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        window = history.get_run_window()
        if window is None or not history.has_steps:
            return None
        # A phase without steps is work that can't be measured, and a log doesn't time all of its steps.
        timed_phases = [
            phase
            for phase in window.list_phases("steps")
            if 0 < window.get_delta(("steps", phase)) == window.get_delta(("timed", phase))
        ]
        between_seconds = _get_seconds_between_steps(window, timed_phases)
        first_batch_seconds = sum(_get_first_batch_seconds(window, phase) for phase in timed_phases)
        idle_seconds = between_seconds + first_batch_seconds
        fraction = idle_seconds / window.seconds
        if fraction < MIN_IDLE_FRACTION.value:
            return None
        if idle_seconds < LOOP_OVERHEAD.value * window.get_delta(("starts",)):
            return None
        message = (
            f"No step is running for {format_fraction(fraction)} of the time (threshold: "
            f"{format_fraction(MIN_IDLE_FRACTION.value)}): "
            f"{formatting.format_duration(first_batch_seconds)} waiting for first batches, and "
            f"{formatting.format_duration(between_seconds)} between steps, phases and epochs."
        )
        if first_batch_seconds > between_seconds:
            advice = (
                "Set `persistent_workers=True` in the DataLoader, so that its workers don't restart for "
                "each epoch."
            )
        else:
            advice = (
                "Check what runs between steps and epochs, such as evaluation, logging or uploads. If it "
                "is necessary, mark it with `run.phase`."
            )
        evidence: IdleGapsEvidence = {
            "first_batch_seconds": first_batch_seconds,
            "between_seconds": between_seconds,
        }
        return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


def _get_seconds_between_steps(window: CounterWindow, timed_phases: list[str | None]) -> float:
    has_steps_outside_phases = window.get_delta(("steps", None)) != 0
    phases = timed_phases if has_steps_outside_phases else [*timed_phases, None]
    seconds = sum(
        max(0.0, window.get_delta(("in", phase)) - max(window.get_seconds_per_rank(phase, "step")))
        for phase in phases
    )
    # A step that is in progress at the end of the window, or at a pause, is not counted yet.
    return max(0.0, seconds - window.end.inactive_seconds - window.get_delta(("before_pause",)))


def _get_first_batch_seconds(window: CounterWindow, phase: str | None) -> float:
    """Return the mean over ranks."""
    rank_count = len(window.get_seconds_per_rank(phase, "data_wait"))
    return window.get_delta(("seconds", phase, "first_batch")) / rank_count


RULE = Rule(
    kind="idle_gaps",
    description="First batches, and time outside any step or marked phase, take much of the run.",
    schedule=Schedule.PERIODIC,
    detector=IdleGapsDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("gpu_idle",),
)
