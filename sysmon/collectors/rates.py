"""Computes rates from counters, and selects the earlier sample that serves as their baseline."""

from collections import deque
from typing import Generic, TypeVar

SampleT = TypeVar("SampleT")

# The kernel counts CPU time in ticks of 10 ms, so a rate over much less than 0.1 s would be noise.
MIN_WINDOW_SECONDS = 0.09
# Bounds the number of stored samples during a burst of events.
_MIN_SAMPLE_SPACING_SECONDS = MIN_WINDOW_SECONDS / 20


class RateBaselines(Generic[SampleT]):
    """Earlier samples. Periodic ones are compared only with each other, so events don't affect them."""

    def __init__(self) -> None:
        self._periodic_samples: deque[tuple[float, SampleT]] = deque()
        self._all_samples: deque[tuple[float, SampleT]] = deque()

    def add_sample(self, now: float, sample: SampleT, *, is_periodic: bool) -> tuple[SampleT | None, float]:
        """Store `sample`. Return the newest sample at least MIN_WINDOW_SECONDS old, and its age in seconds.

        Return `(None, 0.0)` if there is no such sample.
        """
        baseline = _append_and_get_baseline(self._all_samples, now, sample)
        if not is_periodic:
            return baseline
        is_first_periodic = not self._periodic_samples
        periodic_baseline = _append_and_get_baseline(self._periodic_samples, now, sample)
        return baseline if is_first_periodic else periodic_baseline


def _append_and_get_baseline(
    series: deque[tuple[float, SampleT]], now: float, sample: SampleT
) -> tuple[SampleT | None, float]:
    while len(series) > 1 and now - series[1][0] >= MIN_WINDOW_SECONDS:
        series.popleft()
    if not series or now - series[-1][0] >= _MIN_SAMPLE_SPACING_SECONDS:
        series.append((now, sample))
    baseline_time, baseline = series[0]
    age_seconds = now - baseline_time
    return (baseline, age_seconds) if age_seconds >= MIN_WINDOW_SECONDS else (None, 0.0)


def compute_rate(
    current: float | None, previous: float | None, seconds: float, digits: int = 0
) -> float | None:
    """Return a counter's increase per second, or None if a value is unknown or the counter decreased."""
    if current is None or previous is None or current < previous or not seconds:
        return None
    return round((current - previous) / seconds, digits or None)


def compute_percent(current: float | None, previous: float | None, total: float) -> float | None:
    """Return a counter's increase as a percentage of `total`, at most 100."""
    if total <= 0:
        return None
    percent = compute_rate(current, previous, total / 100, 1)
    return None if percent is None else min(percent, 100.0)


def compute_total_rate(counter_pairs: list[tuple[int, int]], seconds: float) -> float | None:
    """Return the summed rate of several devices' (current, previous) counters, or None if one decreased.

    Pass only the devices that are in both samples, so that a new device causes no spike.
    """
    increases = [current - previous for current, previous in counter_pairs]
    if not increases or min(increases) < 0:
        return None
    return compute_rate(sum(increases), 0, seconds)
