"""Buffers steps, timings and metrics until they are sent."""

from math import isfinite
from time import monotonic
from typing import Any

from sysmon.client.conversion import flatten_metrics
from sysmon.client.deferred_scalar import DeferredScalar
from sysmon.client.metric_names import MetricNames
from sysmon.client.once_logger import OnceLogger
from sysmon.client.pending_metrics import PendingMetrics
from sysmon.protocol.limits import MAX_NAME_COUNT
from sysmon.protocol.position import Position
from sysmon.protocol.step_batch import StepBatch, aggregate_step_batch, get_metric_weight, iterate_triples
from sysmon.protocol.step_stats import StepStats

_MAX_UNAGGREGATED_ITEMS = 1200  # More would never fit in a line that defers the daemon's wakeup.
_EXACT_KEY_TYPES = frozenset({str})  # A subclass equals its name, but can't be packed.

BufferOffsets = tuple[int, int, int]  # The lengths of `steps`, `timings` and `metrics` at some time.
# The batch, the number of its last step, and whether it can be sent without aggregation.
DrainedBatch = tuple[StepBatch, int | None, bool]

# Freeing a device tensor in a forked child aborts it, so the parent's values stay referenced.
_inherited_values: list[object] = []


class StepBuffer:
    """Any thread may extend the three lists of a `StepBatch`. The methods are not thread-safe.

    The lists are flat, so that a step allocates no container.
    """

    def __init__(self, logger: OnceLogger) -> None:
        self.steps: list[Any] = []
        self.timings: list[Any] = []
        self.metrics: list[Any] = []
        self._initialize_state(logger)

    def _initialize_state(self, logger: OnceLogger) -> None:
        self.step_start_time = monotonic()  # Of the first buffered step.
        self.last_timing_time = self.step_start_time  # The end of the last timed event or boundary.
        self.step_durations: dict[float, float] = {}  # By a step's end time: the `seconds` given for it.
        self.pending_metrics = PendingMetrics(logger)
        self.pending_values = self.pending_metrics.values
        self.metric_names = MetricNames(logger)
        self._unchanged_keys = self.metric_names.unchanged_keys
        self._logger = logger

    def reset_after_fork(self, logger: OnceLogger, *inherited_values: object) -> None:
        """Discard the parent's data. The lists keep their identity, since `Run.step` references them."""
        _inherited_values.append((self.metrics[:], self.pending_metrics, inherited_values))
        del self.steps[:], self.timings[:], self.metrics[:]
        self._initialize_state(logger)

    def add_metrics(self, metrics: object, samples: int | None) -> None:
        """Add a mapping of numbers, tensors or nested mappings."""
        for key, value in flatten_metrics(metrics, self._logger).items():
            self.metrics.extend((key, value, samples))

    def get_last_step_time(self) -> float:
        """Return the end of the last buffered step, or else `step_start_time`. Safe from any thread."""
        last_step: list[float] = self.steps[-3:]
        return last_step[0] if last_step else self.step_start_time

    def drain_batch(self, position: Position) -> DrainedBatch:
        """Remove and return everything that is buffered."""
        start_time = self.step_start_time
        offsets = len(self.steps), len(self.timings), len(self.metrics)
        if offsets[0]:
            self.step_start_time = self.steps[offsets[0] - 3]
        return self.drain_prefix(position, (0, 0, 0), offsets, start_time)

    def drain_prefix(
        self, position: Position, drained_offsets: BufferOffsets, offsets: BufferOffsets, start_time: float
    ) -> DrainedBatch:
        """Remove and return the items from `drained_offsets` to `offsets`. Earlier ones are gone already.

        It runs with cold CPU caches, where each different function that it calls costs microseconds.
        """
        steps = self.steps[: offsets[0] - drained_offsets[0]]
        timings = self.timings[: offsets[1] - drained_offsets[1]]
        metrics = self.metrics[: offsets[2] - drained_offsets[2]]
        del self.steps[: len(steps)], self.timings[: len(timings)], self.metrics[: len(metrics)]
        epoch, phases, last_step, _, _ = position
        batch = (epoch, phases[-1] if phases else None, start_time, steps, timings, metrics)
        if steps:
            step_numbers = steps[::-3]  # Newest first.
            if step_numbers.count(None) == len(step_numbers):
                last_step = (last_step or 0) + len(step_numbers)
            else:
                for later_step_count, step_number in enumerate(step_numbers):
                    if step_number is not None:
                        last_step = step_number + later_step_count
                        break
        keys = metrics[::3]
        try:
            is_serializable = (
                len(steps) + len(timings) + len(metrics) <= _MAX_UNAGGREGATED_ITEMS
                and not self.step_durations
                and _EXACT_KEY_TYPES.issuperset(map(type, keys))
                and self._unchanged_keys.issuperset(keys)
                and isfinite(sum(metrics[1::3]))
            )
        except TypeError:  # A value is still on its device.
            is_serializable = False
        return batch, last_step, is_serializable

    def aggregate_batch(self, batch: StepBatch) -> StepStats:
        """Sum a batch. Values that are still on a device move to `pending_metrics`."""
        epoch, phase, start_time, steps, timings, metrics = batch
        if DeferredScalar in map(type, metrics[1::3]):
            metrics = self._defer_device_values(epoch, phase, metrics)
        stats = aggregate_step_batch((epoch, phase, start_time, steps, timings, metrics), self.step_durations)
        sums_by_key = stats.metrics
        stats.metrics = {}
        for key, (total, weight) in sums_by_key.items():
            if len(stats.metrics) >= MAX_NAME_COUNT:
                self._logger.warn_once("metrics", f"only {MAX_NAME_COUNT} metrics are recorded at a time")
                break
            stats.add_metric(self.metric_names.get_name(key), total, weight)
        return stats

    def _defer_device_values(self, epoch: int | None, phase: str | None, metrics: list[Any]) -> list[Any]:
        """Return the entries of `metrics` whose values are numbers already."""
        host_metrics: list[Any] = []
        for key, value, samples in iterate_triples(metrics):
            if not isinstance(value, DeferredScalar):
                host_metrics.extend((key, value, samples))
            elif weight := get_metric_weight(samples):
                self.pending_metrics.add_value(epoch, phase, self.metric_names.get_name(key), value, weight)
        return host_metrics
