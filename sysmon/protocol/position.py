"""A trainer's epoch, phases and step, with the transition rules that the client and the daemon share."""

from __future__ import annotations

from typing import NamedTuple

MAX_PHASE_DEPTH = 32  # Bounds the stack if a trainer starts phases and never ends them.

# Costs half as much as a NamedTuple's constructor. The trainer calls it at every boundary.
_new_tuple = tuple.__new__


class Position(NamedTuple):
    """The field names are wire keys."""

    epoch: int | None = None
    phases: tuple[str, ...] = ()  # The open phases, outermost first.
    step: int | None = None
    outer: int = 0  # The number of phases that started before the epoch, and so stay open after it.
    # The innermost phase was set by an event's `phase` tag, not by `phase_start`. The next tag replaces it.
    tagged: bool = False

    @property
    def phase(self) -> str | None:
        """The innermost open phase."""
        return self.phases[-1] if self.phases else None

    def apply_event(self, event: str, epoch: int | None, phase: str | None, step: int | None) -> Position:
        """Return the position in the record of `event`. A tag that is None keeps its current value."""
        current_epoch, phases, current_step, outer_count, is_tagged = self
        if event == "epoch_start" or (epoch is not None and current_epoch is None):
            if current_epoch is not None:  # The previous epoch ends implicitly, with its phases.
                phases = phases[:outer_count]
                is_tagged = False
            outer_count = len(phases) - 1 if is_tagged else len(phases)
        if event == "phase_end" and phase in phases:
            nested_count = phases[::-1].index(phase)
            phases = phases[: len(phases) - nested_count]
        elif phase is not None and event in ("phase_start", "phase_end"):
            phases = (*phases, phase)
            is_tagged = False
        elif phase is not None and phases[-1:] != (phase,):
            enclosing_phases = phases[:-1] if is_tagged else phases
            phases = (*enclosing_phases, phase)
            is_tagged = True
        if epoch is None:
            epoch = current_epoch
        if step is None:
            step = current_step
        return _new_tuple(Position, (epoch, phases[-MAX_PHASE_DEPTH:], step, outer_count, is_tagged))

    def complete_event(self, event: str) -> Position:
        """Return the position after `event`. Call this on the result of `apply_event`."""
        if event == "phase_end":
            phases = self.phases[:-1]
            return _new_tuple(Position, (self.epoch, phases, self.step, min(self.outer, len(phases)), False))
        if event == "epoch_end":
            return _new_tuple(Position, (None, self.phases[: self.outer], self.step, 0, False))
        return self
