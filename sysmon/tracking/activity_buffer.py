"""The step statistics and transitions of a run since its last record."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from sysmon.protocol.limits import MAX_NAME_COUNT
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.records import format_timestamp
from sysmon.schema.transitions import Transition, encode_transitions

if TYPE_CHECKING:
    from sysmon.schema.record_types.run import ActivityEntry, MoveEntry, WorkSections

# A buffer that reaches one of these limits is written at once, which bounds the daemon's memory.
_MAX_ENTRIES = 64
_MAX_NAMES = 2 * MAX_NAME_COUNT
_MAX_TRANSITIONS = 1024


class ActivityBuffer:
    def __init__(self) -> None:
        self._stats_by_epoch_and_phase: dict[tuple[int | None, str | None], StepStats] = {}
        self._name_count = 0  # Of the events, metrics and histogram buckets in all entries.
        self._transitions: list[Transition] = []
        self._has_coalesced_transition = False

    def __reduce__(self) -> tuple[type[ActivityBuffer], tuple[()]]:
        """Pickle as empty: the contents may be recorded before the daemon dies, and would count twice."""
        return ActivityBuffer, ()

    @property
    def is_full(self) -> bool:
        return (
            len(self._stats_by_epoch_and_phase) >= _MAX_ENTRIES
            or self._name_count > _MAX_NAMES
            or len(self._transitions) >= _MAX_TRANSITIONS
        )

    def add_step_stats(self, stats: StepStats) -> None:
        """Merge `stats` into the entry of its epoch and phase. The buffer may keep and modify `stats`."""
        entry = self._stats_by_epoch_and_phase.setdefault((stats.epoch, stats.phase), stats)
        if entry is not stats:
            self._name_count -= _count_names(entry)
            entry.merge(stats)
        self._name_count += _count_names(entry)

    def add_transition(self, transition: Transition, *, is_coalesced: bool) -> None:
        """Append `transition`. `is_coalesced` means that its boundary exceeded the rate limit."""
        self._transitions.append(transition)
        self._has_coalesced_transition |= is_coalesced

    def build_sections(self) -> WorkSections:
        """Return a record's `activity`, and its `transitions` or `moves` if there are any."""
        entries = self._stats_by_epoch_and_phase.values()
        sections: WorkSections = {"activity": [cast("ActivityEntry", stats.to_json()) for stats in entries]}
        if self._has_coalesced_transition:
            sections["transitions"] = encode_transitions(self._transitions)
        elif self._transitions:
            sections["moves"] = [_build_move_entry(transition) for transition in self._transitions]
        return sections


def _count_names(stats: StepStats) -> int:
    return len(stats.events) + len(stats.metrics) + len(stats.step_histogram)


def _build_move_entry(transition: Transition) -> MoveEntry:
    return {
        "rank": transition.rank,
        "time": format_timestamp(transition.unix_seconds),
        "epoch": transition.epoch,
        "phase": transition.phase,
    }
