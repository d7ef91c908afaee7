"""Step metrics whose values are still on a device, each with the epoch and phase of its step."""

from collections import deque
from typing import NamedTuple

from sysmon.client.deferred_scalar import DeferredScalar, compute_weighted_mean, read_metric
from sysmon.client.once_logger import OnceLogger
from sysmon.protocol.position import Position
from sysmon.protocol.step_stats import StepStats

# A few MB of tensors. A device's command queue is far shorter, so only values that can't be polled reach it.
MAX_PENDING_VALUES = 10_000


class _PendingValue(NamedTuple):
    epoch: int | None
    phase: str | None
    name: str
    value: DeferredScalar
    weight: float


class PendingMetrics:
    def __init__(self, logger: OnceLogger) -> None:
        self.values: deque[_PendingValue] = deque()
        self._logger = logger
        # Values that were read but not yet drained, by epoch and phase. A local variable would lose them
        # if KeyboardInterrupt aborts a later blocking read.
        self._step_stats: dict[tuple[int | None, str | None], StepStats] = {}

    def add_value(
        self, epoch: int | None, phase: str | None, name: str, value: DeferredScalar, weight: int
    ) -> None:
        if len(self.values) >= MAX_PENDING_VALUES:
            self._reduce_values()
        self.values.append(_PendingValue(epoch, phase, name, value, weight))

    def drain_step_stats(
        self, ending_position: Position | None, *, wait: bool, deadline: float | None
    ) -> list[StepStats]:
        """Read the values that are ready, and return their totals.

        Block for the values in the epoch and phase of `ending_position`, or for all values with `wait`,
        until the monotonic time `deadline`.
        """
        ending_span = None if ending_position is None else (ending_position.epoch, ending_position.phase)
        while self.values:
            oldest = self.values[0]
            is_ending = (oldest.epoch, oldest.phase) == ending_span
            if not (wait or is_ending or oldest.value.is_ready()):
                break
            self._read_oldest(deadline)
        drained_stats = list(self._step_stats.values())
        self._step_stats = {}
        return drained_stats

    def _read_oldest(self, deadline: float | None) -> None:
        epoch, phase, name, value, weight = self.values[0]
        number = read_metric(name, value, self._logger, deadline)
        self.values.popleft()
        if number is not None:
            stats = self._step_stats.setdefault((epoch, phase), StepStats(epoch, phase))
            stats.add_metric(name, number * weight, weight)

    def _reduce_values(self) -> None:
        """Free at least half of the capacity, by replacing each metric's tensors with their mean."""
        groups: dict[object, list[_PendingValue]] = {}
        for index, pending in enumerate(self.values):
            device = pending.value.get_reduction_device()
            key = index if device is None else (pending.epoch, pending.phase, pending.name, device)
            groups.setdefault(key, []).append(pending)
        merged = list(map(_merge_values, groups.values()))
        self.values.clear()
        self.values.extend(merged)
        # The remainder can be polled and is already computed, unless the trainer generates metric names.
        while len(self.values) > MAX_PENDING_VALUES // 2:
            self._read_oldest(None)


def _merge_values(group: list[_PendingValue]) -> _PendingValue:
    if len(group) == 1:
        return group[0]
    mean = compute_weighted_mean([(pending.value, pending.weight) for pending in group])
    return group[0]._replace(value=mean, weight=sum(pending.weight for pending in group))
