"""The keys that tie a snapshot, an event or a metrics record to its run and to the event that caused it."""

from collections.abc import Sequence
from typing import TypedDict

from sysmon.protocol.json_values import JsonObject
from sysmon.schema.record_types.literals import MetricValue, PauseReason
from sysmon.schema.record_types.run import EndSection, NoticeSection, PositionTags, RunDescription


class _RequiredRunTags(PositionTags):
    run: str | None
    run_id: str | None


class RunTags(_RequiredRunTags, total=False):
    """The keys of every snapshot, event and metrics record. `run` and `run_id` are null without a run."""

    launch_id: str
    phases: Sequence[str]
    note_codes: Sequence[str]


class _CommonDetails(TypedDict, total=False):
    """The details that a snapshot, an event and a metrics record share."""

    rank: int
    event_time: str
    metrics: dict[str, MetricValue]
    clock_shift_seconds: float  # The recorder adds it as the last key.


class _LifecycleDetails(_CommonDetails, RunDescription, total=False):
    """The details that a snapshot and an event share."""

    error: str
    arrays: JsonObject  # The wire accepts any object here.
    epochs: int
    task: int
    end: EndSection


class _SnapshotDetails(_LifecycleDetails, total=False):
    """The details of a snapshot."""

    notice: NoticeSection
    near_memory_limit: bool


class _EventDetails(_LifecycleDetails, total=False):
    """The details of an event record."""

    pause: PauseReason


class _MetricsDetails(_CommonDetails, total=False):
    """The details of a metrics record."""

    group: str | None


class RecordDetails(_SnapshotDetails, _EventDetails, _MetricsDetails):
    """The details of an event in the tracker, before the type of its record is decided."""


class RecordTags(RunTags, RecordDetails):
    """The tags of such an event. Assignable to each of the three classes below."""


class SnapshotTags(RunTags, _SnapshotDetails):
    """The tags of a snapshot."""


class EventTags(RunTags, _EventDetails):
    """The tags of an event record."""


class MetricsTags(RunTags, _MetricsDetails):
    """The tags of a metrics record."""
