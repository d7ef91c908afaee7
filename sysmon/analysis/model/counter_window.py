"""A run's cumulative counters, and their increase between two points in time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import TimedEventName

    MemorySource: TypeAlias = Literal["trainer", "workers", "allocator", "gpu"]
    LevelKey: TypeAlias = (
        tuple[Literal["memory"], MemorySource]  # In bytes.
        | tuple[Literal["throttled"]]  # The percentage of CPU quota periods that were throttled.
        # By GPU UUID: the utilization, and 100 while it is throttled by hardware under load.
        | tuple[Literal["use", "heat"], str | None]
    )
    # The job's and the host's cumulative CPU seconds, and the GPUs' energy in joules.
    SnapshotCounter: TypeAlias = Literal[
        "cpu", "cpu_wait", "trainer_cpu", "trainer_cpu_wait", "throttled", "host_cpu", "stolen", "energy"
    ]
    AccumulatedEvent: TypeAlias = Literal[TimedEventName, "first_batch"]
    CounterKey: TypeAlias = (
        # By phase: its seconds, its steps, its steps with a known duration, and its samples.
        tuple[Literal["in", "steps", "timed", "samples"], str | None]
        # The checkpoint phases that ended, and the epochs and phases that started.
        | tuple[Literal["checkpoints", "starts"]]
        # The seconds excluded for pauses, and the inactive seconds that preceded each exclusion.
        | tuple[Literal["paused", "before_pause"]]
        | tuple[SnapshotCounter]
        | tuple[Literal["seconds"], str | None, AccumulatedEvent]  # By phase, summed over ranks.
        # By phase and rank: the step count, and an event's seconds if there are several ranks.
        | tuple[Literal["rank"], str | None, Literal[AccumulatedEvent, "steps"], str]
        # A gauge's integral over time, and the seconds for which its value is known.
        | tuple[Literal["level", "known"], LevelKey]
    )

_MAX_SAMPLES = 64
ROUNDING_ERROR_SECONDS = 1e-6
# After downsampling, the spacing is slightly below the mean, so that jitter doesn't drop every other sample.
_SPACING_FACTOR = 0.9


class CounterSample(NamedTuple):
    """The counters at one point in time."""

    time: float
    epoch: int | None
    step: int | None
    totals: Mapping[CounterKey, float]
    inactive_seconds: float = 0.0  # The time since the last event, which no finished step accounts for.

    def shift_time(self, seconds: float) -> CounterSample:
        return self._replace(time=self.time + seconds)


class CounterWindow(NamedTuple):
    """A counter that has no total yet is 0. mypy rejects a key that `CounterKey` doesn't list."""

    start: CounterSample
    end: CounterSample

    @property
    def seconds(self) -> float:
        return self.end.time - self.start.time

    @property
    def main_phase(self) -> str | None:
        """The phase that has the training steps."""
        phases = self.list_phases("steps")
        if "train" in phases:
            return "train"
        return max(phases, key=lambda phase: self.get_delta(("in", phase)), default=None)

    def get_delta(self, key: CounterKey) -> float:
        return self.end.totals.get(key, 0) - self.start.totals.get(key, 0)

    def get_rate(self, key: CounterKey) -> float:
        """Return the counter's increase per second."""
        return self.get_delta(key) / self.seconds if self.seconds else 0

    def get_mean(self, key: LevelKey) -> float | None:
        """Return the gauge's mean over the time for which it is known, or None if there is no such time."""
        known_seconds = self.get_delta(("known", key))
        if known_seconds <= ROUNDING_ERROR_SECONDS:
            return None
        return self.get_delta(("level", key)) / known_seconds

    def list_phases(self, counter: Literal["in", "steps", "timed"]) -> list[str | None]:
        """Return the phases that have had `counter` since the start of the run."""
        return [key[1] for key in self.end.totals if len(key) == 2 and key[0] == counter]

    def list_ranks(self, phase: str | None, counter: Literal[AccumulatedEvent, "steps"]) -> list[str]:
        """Return the ranks that have had `counter` in `phase` since the start of the run."""
        return [key[3] for key in self.end.totals if len(key) == 4 and key[1] == phase and key[2] == counter]

    def list_gpu_uuids(self) -> list[str | None]:
        """Return the job's GPUs whose utilization has been known since the start of the run."""
        gauges = [key[1] for key in self.end.totals if key[0] == "level"]
        return [gauge[1] for gauge in gauges if gauge[0] == "use"]

    def get_seconds_per_rank(self, phase: str | None, event: AccumulatedEvent) -> list[float]:
        """Return the total seconds of `event` for each rank that had it. The list is never empty."""
        totals = [self.get_delta(("rank", phase, event, rank)) for rank in self.list_ranks(phase, event)]
        return [seconds for seconds in totals if seconds > 0] or [self.get_delta(("seconds", phase, event))]


class DownsampledSeries:
    """At most `_MAX_SAMPLES` samples. They are halved when full, so that they always span the whole run."""

    def __init__(self, min_spacing_seconds: float) -> None:
        self.samples: list[CounterSample] = []
        self._min_spacing_seconds = min_spacing_seconds

    def add_sample(self, sample: CounterSample) -> None:
        if not self.samples or sample.time - self.samples[-1].time >= self._min_spacing_seconds:
            self.samples.append(sample)
        if len(self.samples) > _MAX_SAMPLES:
            self.samples = self.samples[::2]
            total_seconds = sample.time - self.samples[0].time
            self._min_spacing_seconds = _SPACING_FACTOR * total_seconds / (len(self.samples) - 1)


def split_into_windows(samples: list[CounterSample], window_count: int) -> list[CounterWindow]:
    """Return consecutive windows with about equally many samples, or none if there are too few samples."""
    if len(samples) <= window_count:
        return []
    edges = [samples[round(index * (len(samples) - 1) / window_count)] for index in range(window_count + 1)]
    return list(map(CounterWindow, edges, edges[1:]))
