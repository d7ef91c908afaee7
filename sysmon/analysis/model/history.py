"""The state of a run that several rules read. Its size is independent of the run's length."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from sysmon.analysis.model.counter_window import CounterSample, CounterWindow, DownsampledSeries
from sysmon.analysis.model.pause_tracker import PauseTracker
from sysmon.analysis.model.snapshot_counters import extract_counters, extract_gauges
from sysmon.analysis.model.stall_detector import StallDetector
from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.model.timeline_update import TimelineUpdate
from sysmon.analysis.model.window_tracker import WindowTracker
from sysmon.protocol.event_names import BOUNDARY_EVENTS
from sysmon.protocol.step_stats import StepStats

if TYPE_CHECKING:
    from sysmon.analysis.model.counter_window import AccumulatedEvent, CounterKey, SnapshotCounter
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.records import SnapshotRecord

ACCUMULATED_EVENTS: tuple[AccumulatedEvent, ...] = (
    "step",
    "data_wait",
    "forward_pass",
    "backward_pass",
    "gradient_calculation",
    "first_batch",
)
# A lookup narrows a trainer's event name to the type that `CounterKey` requires.
_ACCUMULATED_EVENT_BY_NAME: dict[str, AccumulatedEvent] = {event: event for event in ACCUMULATED_EVENTS}
_LATE_EVENT_SECONDS = 1.0  # An event that is recorded this long after it occurred was reported retroactively.
# A long run's trends need only some of its interval snapshots, and skipping the others saves CPU time.
_TARGET_SAMPLES_PER_RUN = 100
_MAX_SAMPLE_SPACING_SECONDS = 10.0


class RunHistory:
    """State that only one rule needs belongs in that rule's `Detector`."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.stall_detector = StallDetector(timeline)
        self.snapshot: SnapshotRecord | None = None  # The latest.
        self.gpus: list[GpuSection] = []  # The job's GPUs in `snapshot`.
        self.job: JobSection = {}  # Of the latest snapshot in which a trainer was alive.
        self.has_new_job = False  # Whether the latest record replaced `job`.
        self.is_sample_skipped = False  # Whether the latest record's counters and gauges were not sampled.
        self.peak_memory_by_rank: dict[int, int] = {}
        self.max_thread_count = 0
        self.has_rank_exited = False
        self.is_terminating = False  # Whether a rank has exited after the first step.
        self.is_unwinding = False  # Whether an exception is closing the open phases and epochs.
        self._pause_tracker = PauseTracker()
        self._totals: defaultdict[CounterKey, float] = defaultdict(float)
        self._previous_counters: dict[SnapshotCounter, float | None] = {}
        self._accumulated_until = timeline.now  # The end of the time that the "in" counters cover.
        self._last_sample_time = timeline.now
        self._windows = WindowTracker(self._create_sample())

    @property
    def has_steps(self) -> bool:
        return self._windows.has_steps

    @property
    def last_progress_time(self) -> float:
        return self._windows.latest_sample.time

    @property
    def epoch_series(self) -> DownsampledSeries:
        return self._windows.epoch_series

    @property
    def time_series(self) -> DownsampledSeries:
        return self._windows.time_series

    @property
    def snapshot_job(self) -> JobSection:
        """The `job` of the latest snapshot, even if its trainer has exited."""
        return (self.snapshot["job"] or {}) if self.snapshot else {}

    def process_update(self, update: TimelineUpdate) -> None:
        record = update.record
        self.is_sample_skipped = False
        self.has_new_job = False
        if record["type"] == "metrics":
            return
        now = self.timeline.now
        self._accumulate_ended_phases(update)
        for stats in update.step_stats:
            self._accumulate_step_stats(stats)
        has_progress = update.step_count > 0 or not self._windows.has_steps
        is_pause_over = self._pause_tracker.process_record(record, now, has_progress=has_progress)
        self.stall_detector.process_update(update, record, self._pause_tracker)
        if record["type"] == "snapshot":
            self._store_snapshot(record)
        if not is_pause_over and self._can_skip_sample(update):
            self.is_sample_skipped = True
            return

        self._accumulate_phase_time(update.span_key[1], now)
        self._count_boundary(update.event, record["phase"])
        if record["type"] == "snapshot":
            self._accumulate_snapshot(record)
        self._update_exit_state(update)
        if update.event == "run_resume":  # Steps may have been lost with the previous daemon.
            self.restart_windows()
        if is_pause_over:
            self._exclude_pause()
        elif self._can_end_window(update):
            self._windows.add_sample(self._create_sample(), has_new_steps=update.step_count > 0)

    def restart_windows(self) -> None:
        """Discard the windows, in which a stall's one long step would look like a slow rank or loader."""
        self._windows.restart_windows(self.timeline.now)

    def get_windows(self) -> list[CounterWindow]:
        """Return the window after the warm-up, and then a long run's recent one. Empty for a short run."""
        return self._windows.get_windows(has_ended=self.timeline.end is not None)

    def get_run_window(self) -> CounterWindow | None:
        """Return the first of `get_windows`, if any."""
        return next(iter(self.get_windows()), None)

    def get_epoch_samples(self) -> list[CounterSample]:
        """Return the start of each epoch, and the end of the last one if the run finished."""
        end = self.timeline.end
        return self._windows.get_epoch_samples(has_finished=bool(end and end.get("status") == "finished"))

    def _can_skip_sample(self, update: TimelineUpdate) -> bool:
        if update.event != "interval" or update.step_count <= 0 or update.span_key != update.previous_key:
            return False
        now = self.timeline.now
        spacing = min((now - self.timeline.start_time) / _TARGET_SAMPLES_PER_RUN, _MAX_SAMPLE_SPACING_SECONDS)
        return now < self._last_sample_time + spacing and self._windows.is_steady

    def _can_end_window(self, update: TimelineUpdate) -> bool:
        # The steps that arrive with a rank's exit may have ended long before it.
        if self.is_terminating or self.is_unwinding or self._pause_tracker.is_excluding:
            return False
        # The time since a phase end that is reported late is not yet known to be a gap.
        if update.event == "phase_end" and self.timeline.now - update.span_start_time > _LATE_EVENT_SECONDS:
            return False
        return (
            update.step_count > 0
            or not self._windows.has_steps
            or update.event in ("epoch_start", "phase_start", "phase_end")
        )

    def _update_exit_state(self, update: TimelineUpdate) -> None:
        if update.event in ("rank_end", "run_end"):
            self.has_rank_exited = True
            self.is_terminating |= self._windows.has_steps
        if update.event in BOUNDARY_EVENTS or update.step_count > 0:
            self.is_unwinding = "error" in update.record

    def _create_sample(self) -> CounterSample:
        timeline = self.timeline
        return CounterSample(
            timeline.now,
            timeline.phase_tracker.span_key[0],
            timeline.latest_record["step"],
            dict(self._totals),
            self.stall_detector.inactive_seconds,
        )

    def _exclude_pause(self) -> None:
        """Discard all that was accumulated since the latest sample, and remove that time from the windows."""
        now = self.timeline.now
        sample = self._windows.latest_sample
        self._totals = defaultdict(float, sample.totals)
        self._totals["paused",] += now - sample.time
        self._totals["before_pause",] += sample.inactive_seconds
        self._windows.skip_to(sample._replace(time=now, totals=dict(self._totals), inactive_seconds=0.0))

    def _accumulate_ended_phases(self, update: TimelineUpdate) -> None:
        for boundary in update.coalesced_boundaries:
            phase = boundary.previous_key[1]
            self._accumulate_phase_time(phase, boundary.time)
            self._count_boundary(boundary.event, phase)
        phase = update.key_before_event[1]
        if phase != update.span_key[1]:
            self._accumulate_phase_time(phase, update.span_start_time)

    def _accumulate_phase_time(self, phase: str | None, end_time: float) -> None:
        phase = self.timeline.phase_tracker.register_phase(phase)
        self._totals["in", phase] += end_time - self._accumulated_until
        self._accumulated_until = end_time

    def _count_boundary(self, event: str | None, phase: str | None) -> None:
        if event in ("epoch_start", "phase_start"):
            self._totals["starts",] += 1
        elif event == "phase_end" and phase == "checkpoint":
            self._totals["checkpoints",] += 1

    def _accumulate_step_stats(self, stats: StepStats) -> None:
        totals = self._totals
        phase = self.timeline.phase_tracker.register_phase(stats.phase)
        if step_count := stats.step_count:
            totals["steps", phase] += step_count
            totals["timed", phase] += sum(stats.step_histogram.values())
            totals["samples", phase] += stats.samples or 0
        for name, (_, total_seconds) in stats.events.items():
            event = _ACCUMULATED_EVENT_BY_NAME.get(name)
            if event and total_seconds is not None:
                totals["seconds", phase, event] += total_seconds
        for rank, rank_step_count in stats.steps_by_rank.items():
            totals["rank", phase, "steps", rank] += rank_step_count
        for name, seconds_by_rank in stats.seconds_by_rank.items():
            if event := _ACCUMULATED_EVENT_BY_NAME.get(name):
                for rank, seconds in seconds_by_rank.items():
                    totals["rank", phase, event, rank] += seconds

    def _store_snapshot(self, snapshot: SnapshotRecord) -> None:
        self.snapshot = snapshot
        self.gpus = [gpu for gpu in snapshot["gpus"] if gpu["in_job"]] if snapshot["gpus"] else []
        job: JobSection = snapshot["job"] or {}
        trainer = job.get("trainer")
        if trainer and trainer["processes"]:
            self.job = job
            self.has_new_job = True

    def _accumulate_snapshot(self, snapshot: SnapshotRecord) -> None:
        seconds = self.timeline.now - self._last_sample_time
        self._last_sample_time = self.timeline.now
        counters = extract_counters(snapshot)
        for name, value in counters.items():
            previous_value = self._previous_counters.get(name)
            if value is not None and previous_value is not None:
                self._totals[name,] += max(0, value - previous_value)
        self._previous_counters = counters
        if not self.has_new_job:
            return
        for rank in self.job["ranks"]:
            memory_bytes = rank.get("memory_bytes") or 0
            if memory_bytes > self.peak_memory_by_rank.get(rank["rank"], 0):
                self.peak_memory_by_rank[rank["rank"]] = memory_bytes
        self.max_thread_count = max(self.max_thread_count, self.job["threads"])
        for key, gauge in extract_gauges(self.job, self.gpus):
            if gauge is not None:
                self._totals["level", key] += gauge * seconds
                self._totals["known", key] += seconds
