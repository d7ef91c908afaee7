"""What one record changed in a run's timeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from sysmon.analysis.model.phase_tracker import SpanKey
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.transitions import Transition

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import TimelineRecord


class CoalescedBoundary(NamedTuple):
    """A boundary with no record of its own. `time` is on the timeline's clock."""

    event: str
    time: float
    previous_key: SpanKey
    next_key: SpanKey
    step: int | None


@dataclass(slots=True)
class TimelineUpdate:
    """The run goes from `previous_key` through `coalesced_boundaries` and then `event` to `span_key`."""

    record: TimelineRecord
    event: str | None  # None for a metrics record.
    previous_key: SpanKey
    span_key: SpanKey
    span_start_time: float
    step_stats: Sequence[StepStats] = ()  # The record's `activity`.
    step_count: int = 0  # The sum over `step_stats`.
    transitions: Sequence[Transition] = ()  # Of all ranks.
    coalesced_boundaries: Sequence[CoalescedBoundary] = ()  # The run's own boundaries among `transitions`.

    @property
    def key_before_event(self) -> SpanKey:
        return self.coalesced_boundaries[-1].next_key if self.coalesced_boundaries else self.previous_key
