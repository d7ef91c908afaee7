"""One class per record type, and their union.

The classes are final so that `"key" in record` narrows the union, as a comparison of `type` does.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict, final

from sysmon.schema.record_types.finding import FindingEntry
from sysmon.schema.record_types.gpu import GpuSection
from sysmon.schema.record_types.hardware import Inventory
from sysmon.schema.record_types.host import HostSections
from sysmon.schema.record_types.job import JobSection
from sysmon.schema.record_types.literals import LostData
from sysmon.schema.record_types.run import PositionTags, WorkSections
from sysmon.schema.record_types.summary import EpochSummary, PhaseSummary, RunOverview
from sysmon.schema.record_types.tags import EventTags, MetricsTags, SnapshotTags


class RecordOrigin(TypedDict):
    """The keys that follow `type` in every record."""

    time: str
    host: str


class _RequiredHeaderRecord(RecordOrigin):
    type: Literal["header"]
    format: int
    version: str


@final
class HeaderRecord(_RequiredHeaderRecord, total=False):
    """The first record of a file, and of each daemon that appends to it."""

    interval_seconds: float


@final
class HardwareRecord(RecordOrigin, Inventory):
    """The record with the host's inventory."""

    type: Literal["hardware"]


class _RequiredGapRecord(RecordOrigin):
    type: Literal["gap"]
    lost: LostData
    count: int | None
    reason: str


@final
class GapRecord(_RequiredGapRecord, total=False):
    """The record that reports lost data."""

    since: str
    run: str
    run_id: str


class SampleSections(HostSections):
    """The keys of a snapshot that one sample of the host provides for all runs."""

    gpus: list[GpuSection] | None
    job: JobSection | None


class SnapshotAnnotations(TypedDict, total=False):
    """The keys that follow a snapshot's sections."""

    missing: dict[str, str]
    stall_after_seconds: float


@final
class SnapshotRecord(RecordOrigin, SnapshotTags, SampleSections, WorkSections, SnapshotAnnotations):
    """The record with resource metrics, and the output of `sysmon snapshot`."""

    type: Literal["snapshot"]
    trigger: str


@final
class EventRecord(RecordOrigin, EventTags, WorkSections):
    """The record of an event that takes no snapshot."""

    type: Literal["event"]
    event: str


@final
class MetricsRecord(RecordOrigin, MetricsTags):
    """The record of a row of metrics."""

    type: Literal["metrics"]


class _RequiredAnalysisOrigin(RecordOrigin):
    run: str
    run_id: str


class AnalysisOrigin(_RequiredAnalysisOrigin, total=False):
    """The keys of every record that the live analysis derives from another record."""

    note_codes: Sequence[str]


@final
class FindingRecord(AnalysisOrigin, FindingEntry, PositionTags):
    """The record of a new finding, and the input of the `on_finding` command."""

    type: Literal["finding"]


@final
class PhaseSummaryRecord(AnalysisOrigin, PhaseSummary):
    """The record that follows the end of a phase."""

    type: Literal["summary"]
    scope: Literal["phase"]
    epoch: int | None


@final
class EpochSummaryRecord(AnalysisOrigin, EpochSummary):
    """The record that follows the end of an epoch."""

    type: Literal["summary"]
    scope: Literal["epoch"]


@final
class RunSummaryRecord(AnalysisOrigin, RunOverview):
    """The record that follows the end of a run."""

    type: Literal["summary"]
    scope: Literal["run"]


SummaryRecord: TypeAlias = PhaseSummaryRecord | EpochSummaryRecord | RunSummaryRecord
# The records that can have `progress` and `activity`.
ProgressRecord: TypeAlias = SnapshotRecord | EventRecord
# The records from which the analysis builds a run's timeline.
TimelineRecord: TypeAlias = ProgressRecord | MetricsRecord
Record: TypeAlias = HeaderRecord | HardwareRecord | GapRecord | TimelineRecord | FindingRecord | SummaryRecord
