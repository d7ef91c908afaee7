"""The state of an open run, and the events that may get a record."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic, time
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from sysmon.collectors.process import ProcessId
from sysmon.protocol.event_names import LOG_EVENT
from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.protocol.position import Position
from sysmon.schema.records import format_timestamp
from sysmon.tracking.activity_buffer import ActivityBuffer
from sysmon.tracking.rank_state import RankState, Termination

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import EventRecord, MetricsRecord
    from sysmon.schema.record_types.run import ProgressSection, WorkSections
    from sysmon.schema.record_types.tags import EventTags, MetricsTags, RecordDetails, RecordTags

    class _OptionalTags(TypedDict, total=False):
        phases: Sequence[str]
        note_codes: Sequence[str]

    class _LaunchTags(TypedDict, total=False):
        launch_id: str


class RunEvent(NamedTuple):
    """An event that may get a snapshot, an event record or a metrics record."""

    name: str
    run: RunState | None
    position: Position
    details: RecordDetails
    always_record: bool = True  # Write an event record if the event triggers no snapshot.
    skip_snapshot: bool = False  # Take no snapshot, whatever the triggers.
    # Take a snapshot, whatever the triggers: the metrics at a failure are the evidence for its cause.
    force_snapshot: bool = False

    def get_tags(self) -> RecordTags:
        """Return the record keys that identify the run and the position, merged with `details`."""
        run = self.run
        position = self.position
        optional_tags: _OptionalTags = {}
        if len(position.phases) > 1:
            optional_tags["phases"] = position.phases
        if run and run.note_codes:
            optional_tags["note_codes"] = run.note_codes
        launch_tags: _LaunchTags = {}
        if run and run.launch_id:
            launch_tags["launch_id"] = run.launch_id
        elif run and run.client_run_id and run.is_distributed:
            launch_tags["launch_id"] = run.client_run_id
        return {
            "run": run.name if run else None,
            "epoch": position.epoch,
            "phase": position.phase,
            "step": position.step,
            **optional_tags,
            **self.details,
            "run_id": run.id if run else None,
            **launch_tags,
        }

    def build_record(self, host_name: str, unix_time: float | None = None) -> EventRecord | MetricsRecord:
        """Return the record of an event without a snapshot. `unix_time` defaults to the current time."""
        timestamp = format_timestamp(time() if unix_time is None else unix_time)
        if self.name == LOG_EVENT:
            metrics_tags: MetricsTags = self.get_tags()
            return {"type": "metrics", "time": timestamp, "host": host_name, **metrics_tags}
        sections: WorkSections = self.run.drain_activity(self.position) if self.run else {}
        tags: EventTags = self.get_tags()
        return {"type": "event", "time": timestamp, "host": host_name, "event": self.name, **tags, **sections}


@dataclass(eq=False)
class RunState:
    id: str
    name: str
    uid: int
    client_run_id: str | None = None  # The `run_id` that the run's clients send.
    launch_id: str | None = None  # Shared by the tasks on all nodes, if each task is a `sysmon run`.
    is_adoptable: bool = False  # A launcher opened the run, and no trainer has claimed it yet.
    world_size: int = 1
    ranks: dict[int, RankState] = field(default_factory=dict)  # Sorted by rank number.
    note_codes: tuple[str, ...] = ()
    # The `epochs`, `last_epoch` and `last_step` that the trainer announced.
    planned_totals: ProgressSection | None = None

    # The launchers' commands whose exit status the run is waiting for.
    commands: set[ProcessId] = field(default_factory=set)
    # The commands that the run started with, exited or not, each with the PID that inherits its orphans.
    root_processes: dict[ProcessId, int] = field(default_factory=dict)
    # The commands' GPU environments, for use if the ranks report none.
    gpu_environments: list[GpuEnvironment] = field(default_factory=list)
    largest_process_bytes: int = 0
    child_peak_bytes: int = 0  # The maximum that any rank has reported since the last snapshot.

    command_termination: Termination | None = None
    # The name and the cause of the last termination signal that the commands were sent.
    termination_signal: tuple[str | None, str | None] | None = None
    first_failure: Termination | None = None
    already_dead_rank: RankState | None = None  # It had exited before the first failure was reported.

    activity: ActivityBuffer = field(default_factory=ActivityBuffer)
    # The number of recorded boundaries, by event name and phase.
    boundary_counts: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    is_snapshot_pending: bool = False  # A boundary was coalesced since the last snapshot.
    last_snapshot_time: float = 0.0  # Monotonic.
    last_event_time: float | None = None  # Monotonic.
    recorded_inactive_seconds: float = 0.0  # `inactive_seconds` at the last snapshot; 0 after an event.

    @property
    def inactive_seconds(self) -> float | None:
        """Seconds since the last event of any rank, or None if no rank is running."""
        if not self.last_event_time or not self.lead_rank:
            return None
        return round(monotonic() - self.last_event_time, 3)

    @property
    def is_distributed(self) -> bool:
        """Whether the run has several ranks, counting those on other nodes."""
        return self.world_size > 1 or len(self.ranks) > 1

    @property
    def has_monitored_rank(self) -> bool:
        return any(rank.is_monitored for rank in self.ranks.values())

    @property
    def lead_rank(self) -> RankState | None:
        """The running rank with the lowest number. Its position is the run's position."""
        return next((rank for rank in self.ranks.values() if not rank.termination), None)

    @property
    def position(self) -> Position:
        lead_rank = self.lead_rank
        return lead_rank.position if lead_rank else Position()

    def have_ranks_ended(self, command: ProcessId | None = None) -> bool:
        """Return whether all ranks, or all ranks in `command`, have ended.

        If any of them is monitored, the unmonitored ranks are ignored.
        """
        ranks = [rank for rank in self.ranks.values() if command is None or rank.command in (None, command)]
        monitored_ranks = [rank for rank in ranks if rank.is_monitored]
        if monitored_ranks:
            return all(rank.termination for rank in monitored_ranks)
        return self.command_termination is not None or all(rank.termination for rank in ranks)

    def get_processes(self) -> list[ProcessId]:
        """Return the processes of the commands and the ranks."""
        return [*self.commands, *(rank.process for rank in self.ranks.values() if rank.process)]

    def add_rank(self, rank: RankState) -> None:
        self.ranks = dict(sorted({**self.ranks, rank.number: rank}.items()))

    def end_rank(self, rank: RankState, termination: Termination) -> None:
        """Set the termination of `rank`, and update `first_failure`."""
        position = rank.exception_position or rank.position
        rank.termination = termination._replace(rank=rank.number, position=position)
        if termination.status in ("finished", "ended"):
            return
        if not self.first_failure or (rank is self.already_dead_rank and not termination.error):
            self.first_failure = rank.termination

    def end_command(self, command: ProcessId | None, termination: Termination) -> None:
        """Remove `command`, and update `command_termination`.

        Of several failed commands, the one with the first rank to fail counts, or else the first to fail.
        """
        if command:
            self.commands.discard(command)
        if not self.commands:
            self.is_adoptable = False
        failed_rank = self.ranks.get(self.first_failure.rank or 0) if self.first_failure else None
        contains_failed_rank = failed_rank is not None and failed_rank.command == command
        has_no_failed_command = not self.command_termination or self.command_termination.status == "finished"
        if has_no_failed_command or (contains_failed_rank and termination.status != "finished"):
            self.command_termination = termination

    def drain_activity(self, position: Position) -> WorkSections:
        """Return the progress at `position` and the activity since the last record, and clear the latter."""
        sections: WorkSections = {
            "progress": self._get_progress(position.phase),
            **self.activity.build_sections(),
        }
        self.activity = ActivityBuffer()
        return sections

    def _get_progress(self, phase: str | None) -> ProgressSection:
        """Return the fields of `progress` that the trainer reports. The analysis adds rates and times."""
        planned_totals: ProgressSection = self.planned_totals or {}
        rank_progress = [
            rank.progress_by_phase[phase] for rank in self.ranks.values() if phase in rank.progress_by_phase
        ]
        if not rank_progress:
            return planned_totals.copy()
        counts = [progress.samples for progress in rank_progress if progress.samples is not None]
        totals = [progress.total_samples for progress in rank_progress if progress.total_samples is not None]
        return {
            **planned_totals,
            "batch": rank_progress[0].batch,
            "batches": rank_progress[0].batches,
            "samples": sum(counts) if counts else None,
            "total_samples": sum(totals) if len(totals) == len(rank_progress) else None,
        }
