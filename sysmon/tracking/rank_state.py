"""The state of one rank of a run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sysmon.collectors.process import ProcessId
from sysmon.protocol.boundary_rate import BoundaryRateLimiter
from sysmon.protocol.event_names import BOUNDARY_EVENTS, COUNTED_EVENTS
from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.protocol.position import Position
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.event import Event

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import EndStatus
    from sysmon.schema.record_types.run import RankProgress

# Bounds the memory of `progress_by_phase` if a trainer keeps generating phase names.
_MAX_TRACKED_PHASES = 64


class Connection(Protocol):
    """The part of a `Peer` that a rank depends on."""

    is_connected: bool


class Termination(NamedTuple):
    """How a rank, a command or a run ended."""

    status: EndStatus
    error: str | None = None
    exit_code: int | None = None
    signal: str | None = None
    rank: int | None = None
    position: Position = Position()
    cause: str | None = None
    task: int | None = None

    @classmethod
    def from_event(cls, event: Event) -> Termination:
        """Return the termination that the `run_end` `event` reports."""
        status: EndStatus
        if event.status:
            status = event.status
        elif event.signal:
            status = "killed"
        elif event.error or event.exit_code:
            status = "failed"
        else:
            status = "finished"
        return cls(status, event.error, event.exit_code, event.signal, cause=event.cause)


@dataclass(slots=True)
class PhaseProgress:
    """A rank's progress through the data of one phase."""

    batch: int = 0
    batches: int | None = None
    samples: int | None = None
    total_samples: int | None = None
    # `batch` counts `data_wait` events rather than steps, because one step may consume several batches.
    is_counted_by_fetches: bool = False


@dataclass(eq=False)
class RankState:
    number: int
    process: ProcessId | None = None
    command: ProcessId | None = None  # The launcher's command that contains the rank.
    liveness_peer: Connection | None = None  # Monitored instead of a process that the daemon cannot see.
    position: Position = field(default_factory=Position)
    exception_position: Position | None = None  # The position at which an exception started to unwind.
    termination: Termination | None = None
    gpu_environment: GpuEnvironment | None = None
    step_count: int = 0
    sample_count: int | None = None
    step_start_time: float | None = None  # Unix time.
    last_timed_event_time: float | None = None  # Unix time.
    # The number of boundaries that the rank has passed, by event name and phase.
    boundary_counts: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    boundary_limiter: BoundaryRateLimiter = field(default_factory=BoundaryRateLimiter)
    progress_by_phase: dict[str | None, PhaseProgress] = field(default_factory=dict)  # In this epoch.

    @property
    def is_monitored(self) -> bool:
        """Whether the daemon can detect the rank's exit."""
        return bool(self.process or self.liveness_peer)

    def get_progress(self) -> RankProgress:
        return {
            "rank": self.number,
            "pid": self.process.pid if self.process else None,
            "status": self.termination.status if self.termination else "running",
            "epoch": self.position.epoch,
            "phase": self.position.phase,
            "step": self.position.step,
            "steps": self.step_count,
            "samples": self.sample_count,
        }

    def update_position(self, event: Event, event_time: float) -> Position:
        """Advance `position` past `event`, and return the position for the event's own record."""
        self.gpu_environment = event.gpus or self.gpu_environment
        step = event.step
        if event.event == "step" and step is None and event.tally is None:
            step = (self.position.step or 0) + 1
        start_position = event.position or self.position
        event_position = start_position.apply_event(event.event, event.epoch, event.phase, step)
        if event_position.epoch != self.position.epoch or len(self.progress_by_phase) > _MAX_TRACKED_PHASES:
            self.progress_by_phase = {}
        self.position = event_position.complete_event(event.event)
        if event.event in BOUNDARY_EVENTS:
            self.step_start_time = self.last_timed_event_time = event_time
            if event.error or event.signal:
                self.exception_position = self.exception_position or event_position
            else:
                self.exception_position = None
        return event_position

    def should_coalesce(self, event: Event) -> bool:
        """Return whether the boundary `event` exceeds the rate limit and has no field that needs a record."""
        exceeds_limit = event.coalesce
        if exceeds_limit is None:
            exceeds_limit = not self.boundary_limiter.try_acquire(monotonic())
        return exceeds_limit and not (event.wait or event.error or event.signal or event.arrays)

    def accumulate_step_stats(self, stats: StepStats) -> None:
        """Add the steps, batches and samples in `stats` to the rank's counts."""
        progress = self.progress_by_phase.setdefault(stats.phase, PhaseProgress())
        fetch_count, _ = stats.events.get("data_wait", (0, None))
        progress.is_counted_by_fetches |= fetch_count > 0
        progress.batch += fetch_count if progress.is_counted_by_fetches else stats.step_count
        self.step_count += stats.step_count
        if stats.samples is not None:
            self.sample_count = (self.sample_count or 0) + stats.samples
            progress.samples = (progress.samples or 0) + stats.samples

    def set_phase_progress(self, event: Event, phase: str | None) -> None:
        """Overwrite the progress in `phase` with the values of `event`. Batch 0 restarts the phase."""
        if not event.batch or phase not in self.progress_by_phase:
            self.progress_by_phase[phase] = PhaseProgress()
        progress = self.progress_by_phase[phase]
        progress.batch = event.batch or 0
        progress.batches = event.batches
        progress.total_samples = event.total_samples

    def create_step_stats(self, event: Event, position: Position, event_time: float) -> StepStats:
        """Return the statistics of a single `event`, for a client that does not aggregate its events."""
        stats = StepStats(position.epoch, position.phase, event.samples)
        is_step = event.event == "step"
        seconds = event.seconds
        if event.event in COUNTED_EVENTS:
            start_time = self.step_start_time if is_step else self.last_timed_event_time
            if seconds is None and start_time is not None and event_time >= start_time:
                seconds = event_time - start_time
            self.last_timed_event_time = event_time
            if is_step:
                self.step_start_time = event_time
        if is_step and seconds is not None:
            stats.add_step_durations([seconds])
        else:
            stats.add_events(event.event, 1, seconds)
        weight = 1 if event.samples is None else event.samples
        if weight and event.metrics:
            for name, value in event.metrics.items():
                stats.add_metric(name, value * weight, weight)
        return stats
