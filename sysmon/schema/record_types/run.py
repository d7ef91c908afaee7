"""The sections for a run's position, activity and termination."""

from typing import TypedDict

from sysmon.protocol.json_values import JsonObject
from sysmon.schema.record_types.literals import EndStatus, MetricValue, RankStatus


class PositionTags(TypedDict):
    """A run summary's `last`, and the same keys in records and ranks."""

    epoch: int | None
    phase: str | None
    step: int | None


class RankPosition(PositionTags):
    """An entry of a stall's `evidence.ranks`."""

    rank: int
    status: RankStatus


class RankProgress(RankPosition):
    """An entry of the status reply's `runs[].ranks`, and the same keys in `job.ranks`."""

    pid: int | None
    steps: int
    samples: int | None


class RunDescription(TypedDict, total=False):
    """The keys that a run's first record and its summary share."""

    command: str
    world_size: int
    tasks: int
    slurm_job_id: int
    config: JsonObject


class _RequiredEndSection(TypedDict):
    status: EndStatus
    error: str | None
    cause: str | None
    exit_code: int | None
    signal: str | None
    rank: int | None


class EndSection(_RequiredEndSection, total=False):
    """The `end` of a snapshot, an event or a run summary."""

    task: int


class NoticeSection(TypedDict):
    """A snapshot's `notice`."""

    signal: str | None
    cause: str | None


class ProgressSection(TypedDict, total=False):
    """The `progress` of a snapshot or an event, to which the tracker and the analysis add keys."""

    epochs: int | None
    last_epoch: int | None
    last_step: int | None
    batch: int
    batches: int | None
    samples: int | None
    total_samples: int | None
    silent_seconds: float | None
    elapsed_seconds: float
    steps_per_second: float | None
    samples_per_second: float | None
    epoch_eta_seconds: float | None
    run_eta_seconds: float | None


class MetricMean(TypedDict):
    """A value of `activity[].metrics`."""

    mean: MetricValue
    weight: float


class EventTotal(TypedDict):
    """A value of `activity[].events`, or of a phase summary's `events`."""

    count: int
    seconds: float | None


class _RequiredActivityEntry(TypedDict):
    epoch: int | None
    phase: str | None
    samples: int | None
    metrics: dict[str, MetricMean]
    events: dict[str, EventTotal]


class ActivityEntry(_RequiredActivityEntry, total=False):
    """An entry of the `activity` of a snapshot or an event."""

    steps_by_rank: dict[str, int]
    seconds_by_rank: dict[str, dict[str, float]]
    step_worst_seconds: float
    step_histogram: dict[str, int]


class MoveEntry(TypedDict):
    """An entry of the `moves` of a snapshot or an event."""

    rank: int
    time: str
    epoch: int | None
    phase: str | None


class TransitionColumns(TypedDict):
    """The `transitions` of a snapshot or an event."""

    unix_seconds: list[float]
    rank: list[int]
    event: list[str | None]
    epoch: list[int | None]
    phase: list[str | None]
    step: list[int | None]


class WorkSections(TypedDict, total=False):
    """The last keys of a snapshot or an event that belongs to a run."""

    progress: ProgressSection
    activity: list[ActivityEntry]
    moves: list[MoveEntry]
    transitions: TransitionColumns
