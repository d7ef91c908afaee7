"""Steps became slower at some epoch or step, and stayed so."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.counter_window import CounterSample, CounterWindow, split_into_windows
from sysmon.analysis.model.finding import Finding, create_time_finding, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class SlowdownEvidence(Evidence, total=False):
        before_seconds: float
        after_seconds: float


MIN_SLOWDOWN_FACTOR = Threshold(
    1.4, "factor", "Mean step time after the change, over that before. Shared machines vary by less."
)
MIN_WINDOW_SLOWDOWN_FACTOR = Threshold(
    1.25, "factor", "Every window after the change must be this much slower, so that a spike doesn't count."
)
MAX_WARM_UP_FACTOR = Threshold(
    2, "factor", "Later windows must also be as slow as the first, up to this multiple: it has the warm-up."
)
MIN_DURATION = Threshold(30, "seconds", "Of the slowdown, since a shared machine has slow periods.")
MIN_FINAL_DURATION = Threshold(
    2, "seconds", "Replaces `MIN_DURATION` at the run's end, when no more data comes."
)
MIN_TIMED_STEPS = Threshold(3, "count", "On each side of the change, so that no single step decides.")
LONG_EPOCH = Threshold(
    1800, "seconds", "A first epoch that lasts longer is split by time, since no second one may come."
)
_MIN_WINDOWS_PER_SIDE = 2
_MAX_WINDOWS = 12  # Bounds the CPU time of a check.
_MIN_DIVISOR_SECONDS = 1e-9


class SlowdownDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        """Whole epochs are compared where there are any, since steps may differ within one by design."""
        samples = history.get_epoch_samples()
        is_long_first_epoch = len(samples) == 1 and history.timeline.now - samples[0].time > LONG_EPOCH.value
        by_epoch = bool(samples) and not is_long_first_epoch
        if not by_epoch:
            samples = history.time_series.samples
        if len(samples) <= 2 * _MIN_WINDOWS_PER_SIDE:
            return None
        min_duration = MIN_FINAL_DURATION if history.timeline.end else MIN_DURATION
        return _find_slowdown(samples, min_duration.value, by_epoch=by_epoch)


def _find_slowdown(samples: list[CounterSample], min_seconds: float, *, by_epoch: bool) -> Finding | None:
    phase = CounterWindow(samples[0], samples[-1]).main_phase
    all_windows = split_into_windows(samples, min(len(samples) - 1, _MAX_WINDOWS))
    windows = [window for window in all_windows if window.get_delta(("timed", phase))]
    step_seconds = [_get_step_seconds(window, phase) for window in windows]
    # The sharpest increase is tried first.
    change_indexes = sorted(
        range(_MIN_WINDOWS_PER_SIDE, len(windows) - _MIN_WINDOWS_PER_SIDE + 1),
        key=lambda index: step_seconds[index - 1] / max(step_seconds[index], _MIN_DIVISOR_SECONDS),
    )
    for index in change_indexes:
        early = CounterWindow(windows[1].start, windows[index].start)  # The first window has the warm-up.
        late = CounterWindow(windows[index].start, samples[-1])
        step_count = min(early.get_delta(("timed", phase)), late.get_delta(("timed", phase)))
        if step_count < MIN_TIMED_STEPS.value or late.seconds < min_seconds:
            continue
        before_seconds = _get_step_seconds(early, phase)
        first_seconds = min(step_seconds[0], MAX_WARM_UP_FACTOR.value * before_seconds)
        if min(step_seconds[index:]) < max(MIN_WINDOW_SLOWDOWN_FACTOR.value * before_seconds, first_seconds):
            continue
        batch_factor = max(1.0, _get_batch_size_ratio(early, late, phase))  # A larger batch may take longer.
        min_after_seconds = MIN_SLOWDOWN_FACTOR.value * before_seconds * batch_factor
        if before_seconds > 0 and _get_step_seconds(late, phase) >= min_after_seconds:
            return _create_finding(late, phase, before_seconds, by_epoch=by_epoch)
    return None


def _create_finding(
    window: CounterWindow, phase: str | None, before_seconds: float, *, by_epoch: bool
) -> Finding:
    after_seconds = _get_step_seconds(window, phase)
    fraction = (1 - before_seconds / after_seconds) * window.get_delta(("in", phase)) / window.seconds
    evidence: SlowdownEvidence
    if by_epoch:
        start = f"epoch {window.start.epoch}"
        evidence = {"epoch": window.start.epoch}
    else:
        start = f"step {window.start.step}"
        evidence = {"step": window.start.step}
    evidence["before_seconds"] = before_seconds
    evidence["after_seconds"] = after_seconds
    message = (
        f"Steps have been {after_seconds / before_seconds:.1f} times slower since {start} (threshold: "
        f"{MIN_SLOWDOWN_FACTOR.value}): {formatting.format_duration(after_seconds)} instead of "
        f"{formatting.format_duration(before_seconds)}. This costs {format_fraction(fraction)} of the time "
        "since then."
    )
    advice = (
        f"Check what changed at {start}: the data, a growing list or autograd graph, an unfrozen layer, the "
        "input size, or the machine's load."
    )
    return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


def _get_step_seconds(window: CounterWindow, phase: str | None) -> float:
    """Return the mean duration of a step, without the wait for first batches."""
    step_count = window.get_delta(("steps", phase))
    timed_count = window.get_delta(("timed", phase))
    if timed_count < step_count:  # The few steps that a log times are a poor sample.
        return window.get_delta(("in", phase)) / step_count
    rank_means = []
    for rank in window.list_ranks(phase, "step"):
        if rank_step_count := window.get_delta(("rank", phase, "steps", rank)):
            rank_means.append(window.get_delta(("rank", phase, "step", rank)) / rank_step_count)
    # The slowest rank's, since a mean over ranks that don't synchronize rises when a fast one is done.
    seconds = max(rank_means, default=window.get_delta(("seconds", phase, "step")) / timed_count)
    return max(0.0, seconds - window.get_delta(("seconds", phase, "first_batch")) / timed_count)


def _get_batch_size_ratio(early: CounterWindow, late: CounterWindow, phase: str | None) -> float:
    early_size = early.get_delta(("samples", phase)) / early.get_delta(("steps", phase))
    late_size = late.get_delta(("samples", phase)) / late.get_delta(("steps", phase))
    return late_size / early_size if early_size else 1


RULE = Rule(
    kind="slowdown",
    description="The slowest rank's steps became slower at the same batch size, and stayed so.",
    schedule=Schedule.PERIODIC,
    detector=SlowdownDetector,
    thresholds=collect_thresholds(globals()),
)
