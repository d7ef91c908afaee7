"""A record's `transitions`: changes of epoch or phase that have no record of their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import ProgressRecord
    from sysmon.schema.record_types.run import TransitionColumns


class Transition(NamedTuple):
    """`epoch`, `phase` and `step` are the rank's position after the change."""

    unix_seconds: float
    rank: int
    event: str | None  # The coalesced boundary, or None if only this rank's position changed.
    epoch: int | None
    phase: str | None
    step: int | None


def encode_transitions(transitions: Iterable[Transition]) -> TransitionColumns:
    """Return `transitions` as columns, which take half the space of one object per row in indented JSON."""
    rows = list(transitions)
    return {
        "unix_seconds": [row.unix_seconds for row in rows],
        "rank": [row.rank for row in rows],
        "event": [row.event for row in rows],
        "epoch": [row.epoch for row in rows],
        "phase": [row.phase for row in rows],
        "step": [row.step for row in rows],
    }


def decode_transitions(record: ProgressRecord) -> list[Transition]:
    columns = record.get("transitions")
    if not columns:
        return []
    return list(
        map(
            Transition,
            columns["unix_seconds"],
            columns["rank"],
            columns["event"],
            columns["epoch"],
            columns["phase"],
            columns["step"],
        )
    )
