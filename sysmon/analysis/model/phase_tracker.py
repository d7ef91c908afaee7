"""The epoch and phase that a run is in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.protocol.position import Position

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import ProgressRecord
    from sysmon.schema.record_types.run import PositionTags

SpanKey = tuple[int | None, str | None]  # An epoch and a phase.

EMPTY_SPAN_KEY: SpanKey = (None, None)
OVERFLOW_PHASE = "(other)"
_MAX_PHASES = 256  # Bounds memory if a trainer generates phase names.


class PhaseTracker:
    """`Timeline` updates it. Other code learns of each change from a `TimelineUpdate`."""

    def __init__(self, start_time: float) -> None:
        self.span_key = EMPTY_SPAN_KEY
        self.span_start_time = start_time
        self.registered_key = EMPTY_SPAN_KEY  # `span_key`, with its phase as `register_phase` returns it.
        self.phases: dict[str | None, None] = {None: None}  # In order of first occurrence.
        self.last_position: PositionTags | None = None  # The last epoch and phase, and the latest step.

    def register_phase(self, phase: str | None) -> str | None:
        """Return the name under which `phase` is counted: `OVERFLOW_PHASE` beyond `_MAX_PHASES` names."""
        if phase not in self.phases:
            if len(self.phases) >= _MAX_PHASES:
                phase = OVERFLOW_PHASE
            self.phases[phase] = None
        return phase

    def enter_span(self, span_key: SpanKey, start_time: float) -> None:
        self.span_key = span_key
        self.span_start_time = start_time
        self.registered_key = (span_key[0], self.register_phase(span_key[1]))

    def update_last_position(self, span_key: SpanKey, step: int | None) -> None:
        previous = self.last_position
        epoch, phase = span_key
        if previous and span_key == EMPTY_SPAN_KEY:
            epoch = previous["epoch"]
            phase = previous["phase"]
        elif previous and not phase and epoch == previous["epoch"]:
            phase = previous["phase"]
        self.last_position = {"epoch": epoch, "phase": phase, "step": step}

    def get_key_after_event(self, record: ProgressRecord, event: str | None, event_key: SpanKey) -> SpanKey:
        """Return the span that follows `event`, which occurred in the span `event_key`."""
        if event == "run_end":
            return self.span_key
        if event in ("phase_end", "epoch_end"):
            position = Position(event_key[0], tuple(record.get("phases") or ())).complete_event(event)
            return position.epoch, position.phase
        return event_key
