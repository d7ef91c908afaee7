"""Steps wait for data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_fraction, to_percent
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class InputBoundEvidence(Evidence, total=False):
        data_wait_seconds: float
        phase_percent: float


MIN_WAIT_FRACTION = Threshold(0.2, "fraction", "Of wall time. Fetching even a ready batch takes some time.")
MIN_RECENT_WAIT_FRACTION = Threshold(
    0.4, "fraction", "Replaces `MIN_WAIT_FRACTION` in the recent window, which may be mostly validation."
)
BUSY_GPU_UTILIZATION = Threshold(
    85,
    "percent",
    "If every GPU is this busy, the host's wait costs nothing: the GPUs still have work queued.",
)


class InputBoundDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        thresholds = (MIN_WAIT_FRACTION, MIN_RECENT_WAIT_FRACTION)
        for window, threshold in zip(history.get_windows(), thresholds, strict=False):
            if finding := _check_window(history, window, threshold.value):
                return finding
        return None


def _check_window(history: RunHistory, window: CounterWindow, min_fraction: float) -> Finding | None:
    seconds_by_phase = {phase: _get_data_wait_seconds(window, phase) for phase in window.list_phases("in")}
    wait_seconds = sum(seconds_by_phase.values())
    fraction = wait_seconds / window.seconds
    if fraction < min_fraction:
        return None
    utilizations = [window.get_mean(("use", uuid)) or 0 for uuid in window.list_gpu_uuids()]
    if min(utilizations, default=0) >= BUSY_GPU_UTILIZATION.value:
        return None
    worst_phase = max(seconds_by_phase, key=lambda phase: seconds_by_phase[phase])
    phase_seconds = window.get_delta(("in", worst_phase)) or window.seconds
    phase_percent = to_percent(seconds_by_phase[worst_phase] / phase_seconds)
    phase_clause = f", and {phase_percent:.0f}% of the {worst_phase} phase" if worst_phase else ""
    message = (
        f"Waiting for data takes {format_fraction(fraction)} of the time (threshold: "
        f"{format_fraction(min_fraction)}): {formatting.format_duration(wait_seconds)} of "
        f"{formatting.format_duration(window.seconds)}{phase_clause}."
    )
    if history.job and not window.get_mean(("memory", "workers")):
        advice = (
            "No data loader worker was detected. Set `num_workers` above 0, so that batches load in "
            "parallel with the step."
        )
    else:
        advice = (
            "Increase `num_workers`, reduce the cost of reading and decoding each sample, or move the data "
            "to faster storage."
        )
    evidence: InputBoundEvidence = {
        "data_wait_seconds": wait_seconds,
        "phase": worst_phase,
        "phase_percent": phase_percent,
    }
    return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


def _get_data_wait_seconds(window: CounterWindow, phase: str | None) -> float:
    """Return the mean over ranks, without each loader iteration's first batch, which `idle_gaps` covers."""
    seconds_per_rank = window.get_seconds_per_rank(phase, "data_wait")
    step_seconds = window.get_delta(("seconds", phase, "step"))
    # A log times only some steps, so their fraction is extrapolated to the phase.
    if step_seconds and window.get_delta(("timed", phase)) < window.get_delta(("steps", phase)):
        return sum(seconds_per_rank) / step_seconds * window.get_delta(("in", phase))
    first_batch_seconds = window.get_delta(("seconds", phase, "first_batch"))
    return max(0.0, sum(seconds_per_rank) - first_batch_seconds) / len(seconds_per_rank)


RULE = Rule(
    kind="input_bound",
    description="Waiting for batches takes much of the run.",
    schedule=Schedule.PERIODIC,
    detector=InputBoundDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("slowdown", "gpu_idle"),
)
