"""Totals of counted events and step metrics, which can be merged across batches, ranks and records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isfinite, log2
from operator import itemgetter
from typing import Any, TypeVar

from sysmon.protocol.json_values import JsonObject, to_json_number

_BUCKETS_PER_OCTAVE = 16  # Of the step duration histogram. A percentile is then accurate to 2.2%.
_EPSILON_SECONDS = 1e-9  # Keeps the logarithm of a zero duration finite.
# Decimal places of serialized durations. Further digits are noise, and would enlarge every record.
_SECONDS_DECIMALS = 7
_RANK_SECONDS_DECIMALS = 6
_get_weighted_sum = itemgetter(0)

Number = TypeVar("Number", int, float)


class _BucketNames(dict[int, str]):
    """Caches the histogram key of each bucket index: the bucket's center in seconds."""

    def __missing__(self, index: int) -> str:
        return self.setdefault(index, f"{2 ** (index / _BUCKETS_PER_OCTAVE):.3g}")


_BUCKET_NAMES = _BucketNames()


@dataclass(slots=True)
class StepStats:
    """The totals of one epoch and phase over a time interval.

    `events` and `metrics` hold plain tuples, which are cheaper to create than named ones.
    """

    epoch: int | None = None
    phase: str | None = None
    samples: int | None = None
    events: dict[str, tuple[int, float | None]] = field(default_factory=dict)  # (count, total seconds).
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)  # (weighted sum, total weight).
    step_histogram: dict[str, int] = field(default_factory=dict)  # Step counts by duration in seconds.
    step_worst_seconds: float | None = None
    steps_by_rank: dict[str, int] = field(default_factory=dict)
    seconds_by_rank: dict[str, dict[str, float]] = field(default_factory=dict)  # By event, then by rank.

    @property
    def step_count(self) -> int:
        """The number of steps, summed over the ranks."""
        return self.events.get("step", (0, None))[0]

    def add_events(self, event: str, count: int, seconds: float | None) -> None:
        """Add `count` occurrences of `event` that took `seconds` in total, or weren't timed if it is None."""
        previous_count, total_seconds = self.events.get(event, (0, None))
        if seconds is not None:
            total_seconds = (total_seconds or 0.0) + seconds
        self.events[event] = (previous_count + count, total_seconds)

    def add_step_durations(self, durations: list[float]) -> None:
        """Add one step for each of `durations`, which are in seconds and must not be empty."""
        self.add_events("step", len(durations), sum(durations))
        self.step_worst_seconds = max(self.step_worst_seconds or 0.0, max(durations))
        histogram = self.step_histogram
        for seconds in durations:
            bucket = _BUCKET_NAMES[round(log2(seconds + _EPSILON_SECONDS) * _BUCKETS_PER_OCTAVE)]
            histogram[bucket] = histogram.get(bucket, 0) + 1

    def add_metric(self, name: str, weighted_sum: float, weight: float) -> None:
        previous_sum, previous_weight = self.metrics.get(name, (0.0, 0))
        self.metrics[name] = (previous_sum + weighted_sum, previous_weight + weight)

    def merge(self, other: StepStats) -> None:
        """Add the totals of `other`, regardless of its epoch and phase."""
        if other.samples is not None:
            self.samples = (self.samples or 0) + other.samples
        worst_seconds = other.step_worst_seconds
        if worst_seconds is not None and worst_seconds >= (self.step_worst_seconds or 0.0):
            self.step_worst_seconds = worst_seconds
        for event, (count, seconds) in other.events.items():
            self.add_events(event, count, seconds)
        for name, (weighted_sum, weight) in other.metrics.items():
            self.add_metric(name, weighted_sum, weight)
        _add_totals(self.step_histogram, other.step_histogram.items())
        _add_totals(self.steps_by_rank, other.steps_by_rank.items())
        for event, rank_seconds in other.seconds_by_rank.items():
            _add_totals(self.seconds_by_rank.setdefault(event, {}), rank_seconds.items())

    def get_total_seconds(self, event: str) -> float | None:
        """Return the duration of `event` summed over the ranks, or None if it wasn't timed."""
        return self.events.get(event, (0, None))[1]

    def get_metric_means(self) -> dict[str, float]:
        return {name: weighted_sum / weight for name, (weighted_sum, weight) in self.metrics.items()}

    def get_rank_seconds(self, event: str, rank: str) -> float | None:
        """Return the total duration of `event` in `rank`, or None if it wasn't timed."""
        if not self.seconds_by_rank:  # A node with one rank records only the total.
            return self.get_total_seconds(event)
        return self.seconds_by_rank.get(event, {}).get(rank)

    def is_finite(self) -> bool:
        """Return whether no metric is NaN or infinite."""
        return isfinite(sum(map(_get_weighted_sum, self.metrics.values())))

    def get_mean_seconds(self, event: str) -> float | None:
        """Return the duration of `event` per timed step, or None if either wasn't timed."""
        total_seconds = self.get_total_seconds(event)
        timed_step_count = sum(self.step_histogram.values())
        if not timed_step_count or total_seconds is None:
            return None
        return total_seconds / timed_step_count

    def get_step_percentile(self, fraction: float) -> float | None:
        """Return the duration in seconds that `fraction` (0 to 1) of the timed steps don't exceed."""
        remaining_count = fraction * sum(self.step_histogram.values())
        for bucket in sorted(self.step_histogram, key=float):
            remaining_count -= self.step_histogram[bucket]
            if remaining_count <= 0:
                bucket_seconds = float(bucket)
                return min(bucket_seconds, self.step_worst_seconds or bucket_seconds)
        return None

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> StepStats:
        """Convert an entry of a record's `activity`. Use `event_parser.parse_step_stats` for wire input."""
        events = {name: (event["count"], event["seconds"]) for name, event in entry["events"].items()}
        metrics = {
            name: (float(metric["mean"]) * metric["weight"], metric["weight"])
            for name, metric in entry["metrics"].items()
        }
        return cls(
            entry["epoch"],
            entry["phase"],
            entry["samples"],
            events,
            metrics,
            entry.get("step_histogram", {}),
            entry.get("step_worst_seconds"),
            entry.get("steps_by_rank", {}),
            entry.get("seconds_by_rank", {}),
        )

    def to_json(self) -> JsonObject:
        """Return the representation that is used on the wire and in a record's `activity`."""
        entry: JsonObject = {"epoch": self.epoch, "phase": self.phase, "samples": self.samples}
        entry["metrics"] = {
            name: {"mean": to_json_number(weighted_sum / weight), "weight": weight}
            for name, (weighted_sum, weight) in self.metrics.items()
        }
        entry["events"] = {
            name: {"count": count, "seconds": None if seconds is None else round(seconds, _SECONDS_DECIMALS)}
            for name, (count, seconds) in self.events.items()
        }
        if self.steps_by_rank:
            entry["steps_by_rank"] = self.steps_by_rank
        if self.seconds_by_rank:
            entry["seconds_by_rank"] = {
                event: {rank: round(seconds, _RANK_SECONDS_DECIMALS) for rank, seconds in by_rank.items()}
                for event, by_rank in self.seconds_by_rank.items()
            }
        if self.step_worst_seconds is not None:
            entry["step_worst_seconds"] = round(self.step_worst_seconds, _SECONDS_DECIMALS)
            entry["step_histogram"] = self.step_histogram
        return entry


def _add_totals(totals: dict[str, Number], increments: Iterable[tuple[str, Number]]) -> None:
    for key, increment in increments:
        totals[key] = totals.get(key, 0) + increment
