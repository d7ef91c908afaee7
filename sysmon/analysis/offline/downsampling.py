"""Reduces time series to a number of points that a screen can show, preserving minima and maxima."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sysmon.analysis.offline.time_series import TimeSeriesPoint

_BREAK_OFFSET_SECONDS = 1e-3  # Sorts a break before the first point that follows it.


class ChartSeries(NamedTuple):
    name: str
    times: list[float]  # Seconds since the start of the run.
    values: Sequence[float | None]  # None breaks the line.
    band: tuple[list[float], ...] = ()  # The minima and the maxima, if `values` are means over nodes.

    @property
    def max_magnitude(self) -> float:
        return max(abs(value or 0) for values in (self.values, *self.band) for value in values)


class PhaseInterval(NamedTuple):
    start: float  # Seconds since the start of the run.
    end: float
    epoch: int | None
    phase: str | None


@dataclass(slots=True)
class Bucket:
    """The statistics of a series over one fixed-width time range."""

    minimum: float
    minimum_time: float
    maximum: float
    maximum_time: float
    total: float
    count: int


Buckets = dict[int, Bucket]  # By the index of the time range.


def add_to_bucket(buckets: Buckets, index: int, time: float, value: float) -> None:
    bucket = buckets.get(index)
    if bucket is None:
        buckets[index] = Bucket(value, time, value, time, value, 1)
        return
    if value < bucket.minimum:
        bucket.minimum = value
        bucket.minimum_time = time
    elif value > bucket.maximum:
        bucket.maximum = value
        bucket.maximum_time = time
    bucket.total += value
    bucket.count += 1


def merge_buckets(buckets: Buckets, factor: int) -> Buckets:
    """Return buckets that are `factor` times as wide."""
    if factor == 1:
        return buckets
    merged_buckets: Buckets = {}
    for index, bucket in buckets.items():
        merged = merged_buckets.get(index // factor)
        if merged is None:
            merged_buckets[index // factor] = replace(bucket)
            continue
        if (bucket.minimum, bucket.minimum_time) < (merged.minimum, merged.minimum_time):
            merged.minimum = bucket.minimum
            merged.minimum_time = bucket.minimum_time
        if (bucket.maximum, bucket.maximum_time) > (merged.maximum, merged.maximum_time):
            merged.maximum = bucket.maximum
            merged.maximum_time = bucket.maximum_time
        merged.total += bucket.total
        merged.count += bucket.count
    return merged_buckets


def build_series(name: str, buckets: Buckets, break_times: list[float]) -> ChartSeries:
    """Return each bucket's minimum and maximum in time order, with a break at each of `break_times`."""
    # Keying by time and value removes the duplicate of a bucket with a single point.
    points: dict[tuple[float, float], float | None] = {
        (time - _BREAK_OFFSET_SECONDS, 0): None for time in break_times
    }
    for bucket in buckets.values():
        points[bucket.minimum_time, bucket.minimum] = bucket.minimum
        points[bucket.maximum_time, bucket.maximum] = bucket.maximum
    keys = sorted(points)
    return ChartSeries(name, [time for time, _ in keys], [points[key] for key in keys])


def build_banded_series(name: str, buckets: Buckets, bucket_seconds: float) -> ChartSeries:
    """Return each bucket's mean at its center, in a band from its minimum to its maximum."""
    indexes = sorted(buckets)
    ordered_buckets = [buckets[index] for index in indexes]
    return ChartSeries(
        name,
        times=[(index + 0.5) * bucket_seconds for index in indexes],
        values=[bucket.total / bucket.count for bucket in ordered_buckets],
        band=([bucket.minimum for bucket in ordered_buckets], [bucket.maximum for bucket in ordered_buckets]),
    )


class PhaseIntervalBuilder:
    """Collects the phase intervals of the lowest rank.

    Consecutive intervals that fit in one bucket are merged, and take the epoch and phase of the longest.
    """

    def __init__(self, bucket_seconds: float) -> None:
        self.intervals: list[PhaseInterval] = []
        self._bucket_seconds = bucket_seconds
        self._rank: int | None = None
        self._longest_seconds = 0.0

    def add_interval(self, point: TimeSeriesPoint, start_seconds: float) -> None:
        rank = point.details["rank"]
        if self._rank is None or rank < self._rank:
            self._rank = rank
            self.intervals = []
        if rank != self._rank:
            return
        seconds = point.details["seconds"]
        interval = PhaseInterval(start_seconds, start_seconds + seconds, point.epoch, point.phase)
        if not self.intervals or interval.end - self.intervals[-1].start > self._bucket_seconds:
            self.intervals.append(interval)
            self._longest_seconds = seconds
            return
        previous = self.intervals[-1]
        longest = interval if seconds > self._longest_seconds else previous
        self.intervals[-1] = longest._replace(start=previous.start, end=interval.end)
        self._longest_seconds = max(seconds, self._longest_seconds)
