"""Steps, timings and metrics as a trainer buffers them. Either the trainer or the daemon aggregates them."""

from collections.abc import Iterator
from operator import sub
from typing import Any

from sysmon.protocol.step_stats import StepStats

# This is also the wire form: the epoch, the phase, the start time of the first step, and three flat lists
# with three items to an entry:
#   steps: the end time, the sample count and the trainer's step number
#   timings: an event name, its count and its seconds
#   metrics: a metric name, its value and the sample count
StepBatch = tuple[int | None, str | None, float, list[Any], list[Any], list[Any]]


def iterate_triples(items: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
    iterator = iter(items)
    return zip(iterator, iterator, iterator, strict=True)


def get_metric_weight(samples: int | None) -> int:
    """Return the weight of a step's metrics in their means."""
    return 1 if samples is None else samples


def count_batch_events(batch: StepBatch) -> int:
    _, _, _, steps, timings, _ = batch
    timing_count: int = sum(timings[1::3])
    return len(steps) // 3 + timing_count


def aggregate_step_batch(batch: StepBatch, step_durations: dict[float, float] | None = None) -> StepStats:
    """`step_durations` overrides the measured duration of steps, by end time. Used items are removed."""
    epoch, phase, start_time, steps, timings, metrics = batch
    stats = StepStats(epoch, phase)
    for event, event_count, seconds in iterate_triples(timings):
        stats.add_events(event, event_count, seconds)
    for name, value, samples in iterate_triples(metrics):
        if weight := get_metric_weight(samples):
            stats.add_metric(name, value * weight, weight)
    if steps:
        times = sorted((start_time, *steps[::3]))  # Threads may have appended out of order.
        durations = list(map(sub, times[1:], times))
        if step_durations:
            durations = list(map(step_durations.pop, times[1:], durations))
        stats.add_step_durations(durations)
        sample_counts = steps[1::3]
        if sample_counts.count(None) < len(sample_counts):
            stats.samples = sum(filter(None, sample_counts))
    return stats
