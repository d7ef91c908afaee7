"""Collects the evidence about how a run ended: OOM kills, SIGTERM, and the memory usage at the first exit."""

from __future__ import annotations

from collections import deque
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.model.timeline_update import TimelineUpdate

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.run import EndSection, PositionTags

OOM_KILL_WINDOW_SECONDS = 2.0  # An exit this close to an OOM kill in its cgroup is attributed to it.
WORKER_KILL_WINDOW_SECONDS = 20.0  # A loader may take this long to notice, and the trainer to unwind.
_MAX_EXIT_SECONDS = 60.0  # A large process takes seconds to exit.
_MAX_MEMORY_SAMPLES = 64


class ExitSnapshot(NamedTuple):
    """The job's state when its first rank exited."""

    time: float
    seconds_since_oom_kill: float  # Since the kernel last killed a process in the cgroup, or infinity.
    memory_peak_bytes: int
    job: JobSection
    lacks_exit_status: bool  # The process vanished, and nothing showed whether it was killed.


class TerminationSignal(NamedTuple):
    """The first SIGTERM that `sysmon run` received, with the most specific known cause."""

    time: float
    position: PositionTags
    cause: str | None


class _MemorySample(NamedTuple):
    time: float
    peak_bytes: int
    job: JobSection


class TerminationTracker:
    def __init__(self) -> None:
        self.first_exit: ExitSnapshot | None = None
        self.oom_kill_count = 0
        self.termination_signal: TerminationSignal | None = None
        self._oom_kill_time: float | None = None
        self._trainer_count = 0
        self._exit_start_time = -inf  # When the number of trainers last decreased.
        # Plain tuples of a `_MemorySample`'s fields, which are cheaper to create for every snapshot.
        self._memory_samples: deque[tuple[float, int, JobSection]] = deque(maxlen=_MAX_MEMORY_SAMPLES)

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        record = update.record
        if record["type"] == "metrics":
            return
        if record["type"] == "snapshot":
            if "notice" in record:
                self._add_signal(record["notice"]["cause"], history.timeline)
            if job := record.get("job"):
                self._add_job(job, history)
        if update.event in ("rank_end", "run_end") and not self.first_exit:
            self.first_exit = self._create_exit_snapshot(record["end"], history.timeline.now)

    def _add_signal(self, cause: str | None, timeline: Timeline) -> None:
        if self.termination_signal is None:
            # The trainer may have received the signal first, and have left its epoch and phase already.
            position = timeline.phase_tracker.last_position
            assert position is not None
            self.termination_signal = TerminationSignal(timeline.now, position, cause)
        elif cause not in (None, "slurm") or not self.termination_signal.cause:
            self.termination_signal = self.termination_signal._replace(cause=cause)

    def _add_job(self, job: JobSection, history: RunHistory) -> None:
        now = history.timeline.now
        oom_kill_count = job.get("oom_kills") or 0
        if oom_kill_count > self.oom_kill_count:
            self.oom_kill_count = oom_kill_count
            self._oom_kill_time = now
        if self.first_exit:
            return
        trainer = job.get("trainer")
        trainer_count = (trainer.get("processes") or 0) if trainer else 0
        if trainer_count < self._trainer_count:
            self._exit_start_time = now
        self._trainer_count = trainer_count
        self._memory_samples.append((now, job.get("memory_peak_bytes") or 0, history.job))

    def _create_exit_snapshot(self, end: EndSection, now: float) -> ExitSnapshot:
        seconds_since_oom_kill = inf
        reference_time = now
        if self._oom_kill_time is not None:
            seconds_since_oom_kill = abs(now - self._oom_kill_time)
            if now - self._exit_start_time < _MAX_EXIT_SECONDS:
                seconds_at_exit_start = abs(self._exit_start_time - self._oom_kill_time)
                seconds_since_oom_kill = min(seconds_since_oom_kill, seconds_at_exit_start)
            # Include the samples from just before the kill, which freed a worker's memory.
            if seconds_since_oom_kill < WORKER_KILL_WINDOW_SECONDS:
                reference_time = self._oom_kill_time
        all_samples = list(map(_MemorySample._make, self._memory_samples))
        start_time = reference_time - OOM_KILL_WINDOW_SECONDS
        samples = [sample for sample in all_samples if sample.time >= start_time] or all_samples[-1:]
        jobs = [sample.job for sample in samples] or [{}]
        return ExitSnapshot(
            time=now,
            seconds_since_oom_kill=seconds_since_oom_kill,
            memory_peak_bytes=max((sample.peak_bytes for sample in samples), default=0),
            job=max(jobs, key=lambda job: job.get("memory_bytes") or 0),
            lacks_exit_status=end["status"] in ("ended", "unknown") and not end.get("cause"),
        )
