"""Aggregates one run's records into a span per epoch and phase. Every second belongs to exactly one span."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from sysmon.analysis.model.counter_window import ROUNDING_ERROR_SECONDS
from sysmon.analysis.model.phase_tracker import EMPTY_SPAN_KEY, PhaseTracker, SpanKey
from sysmon.analysis.model.resource_usage import measure_usage
from sysmon.analysis.model.run_clock import RunClock
from sysmon.analysis.model.span_stats import SpanStats
from sysmon.analysis.model.timeline_update import CoalescedBoundary, TimelineUpdate
from sysmon.protocol.event_names import BOUNDARY_EVENTS, EPOCH_GROUP
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.records import get_event_name, parse_unix_seconds
from sysmon.schema.transitions import Transition, decode_transitions

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.records import ProgressRecord, Record, SnapshotRecord, TimelineRecord
    from sysmon.schema.record_types.run import EndSection, RunDescription

SpansByPhase = dict[str | None, SpanStats]

_NO_SPANS: SpansByPhase = {}
# A bounded timeline keeps these epochs separate: the first ones show the warm-up, the last ones give the ETA.
_RETAINED_FIRST_EPOCHS = 2
_RETAINED_LAST_EPOCHS = 7
# Bounds the epochs that have steps or rows from a rank that is ahead, or that no boundary ever starts.
_MAX_UNENTERED_EPOCHS = 1024
# The names in records. The events with which a client opens a run are `event_routing.RUN_OPENING_EVENTS`.
_RUN_START_EVENTS = ("run_start", "run_open")
_RUN_DESCRIPTION_EVENTS = (*_RUN_START_EVENTS, "run_named", "run_resume")


def is_run_start(record: Record) -> bool:
    """Return whether `record` starts a new run, even if an earlier run had the same id."""
    event = get_event_name(record)
    return event in _RUN_START_EVENTS


class Timeline:
    """With `bounded`, all but the first and the last few epochs are merged, which bounds memory."""

    def __init__(self, first_record: TimelineRecord, *, bounded: bool) -> None:
        assert first_record["run_id"] is not None and first_record["run"] is not None
        self.run_id = first_record["run_id"]
        self.host = first_record["host"]
        self.name = first_record["run"]
        self.start_timestamp = first_record["time"]
        self.metadata: RunDescription = {}
        self.tasks: set[int] = set()  # The launch's tasks that ran on this host, each under `sysmon run`.
        self.epochs: dict[int | None, SpansByPhase] = {}
        self.merged_spans: SpansByPhase = {}  # The sum of the epochs that were removed from `epochs`.
        self.merged_epoch_count = 0
        self.startup_span: SpanStats | None = None  # None until training starts.
        self.entry_times: dict[SpanKey, float] = {}  # When each span first started. Aligns nodes' clocks.
        self.latest_record = first_record  # A metrics record never replaces it.
        self.first_step: int | None = None  # The step number from which this launch started.
        self.job: JobSection = {}  # Of the latest snapshot.
        self.end: EndSection | None = None
        self.now = parse_unix_seconds(first_record["time"])
        self.clock = RunClock(self.now, first_record.get("clock_shift_seconds", 0.0))
        self.start_time = self._get_event_time(first_record)
        self.phase_tracker = PhaseTracker(self.start_time)
        self._is_bounded = bounded
        self._late_numbered_epoch: int | None = None  # The last epoch that got its number only at its end.
        self._unnumbered_ranks: set[str] = set()  # These may still report its steps without the number.
        self._previous_snapshot: SnapshotRecord | None = None
        self._snapshot_time = self.now
        self._seconds_since_snapshot: dict[SpanKey, float] = {}
        self._unentered_epochs: dict[int, None] = {}  # They have steps or rows, but have not started.
        self._merged_range = range(0)  # From the lowest to the highest epoch in `merged_spans`.

    @property
    def failure_cause(self) -> str | None:
        """The cause that was identified in the exception that ended the run, if any."""
        return self.end.get("cause") if self.end else None

    def process_record(self, record: TimelineRecord) -> TimelineUpdate:
        tracker = self.phase_tracker
        previous_key = tracker.span_key
        event = get_event_name(record)
        event_key = (record["epoch"], record["phase"])
        self._advance_clock(record, event)
        if record["type"] == "metrics":
            span = self._get_or_create_span(event_key)
            span.add_logged_metrics(record.get("metrics", {}), record.get("group"))
            return TimelineUpdate(record, None, previous_key, previous_key, tracker.span_start_time)

        transitions = decode_transitions(record)
        boundaries = self._replay_transitions(transitions) if transitions else []
        # The tags of these records may be those of a rank that lags behind the run's boundaries.
        if event == "rank_end" or (event == "activity" and transitions):
            event_key = tracker.span_key
        self._update_metadata(record, event)
        step_stats = self._add_activity(record, event, event_key[0])
        if record["type"] == "snapshot":
            self._distribute_usage(record)
        self._update_position(record, event, event_key)
        if event in BOUNDARY_EVENTS and "metrics" in record:
            self._get_or_create_span(event_key).add_logged_metrics(record["metrics"], EPOCH_GROUP)
        if self._is_bounded and len(self.epochs) > _RETAINED_FIRST_EPOCHS + _RETAINED_LAST_EPOCHS:
            self._merge_old_epochs()
        step_count = 0
        for stats in step_stats:
            step_count += stats.step_count
        return TimelineUpdate(
            record,
            event,
            previous_key,
            tracker.span_key,
            tracker.span_start_time,
            step_stats,
            step_count,
            transitions,
            boundaries,
        )

    def get_epoch_spans(self, epoch: int | None) -> SpansByPhase:
        """Return the spans of `epoch`, including the elapsed time of the open one."""
        spans = dict(self.epochs.get(epoch, {}))
        current_epoch, phase = self.phase_tracker.registered_key
        if epoch == current_epoch:
            span = spans.get(phase) or SpanStats()
            spans[phase] = replace(span, seconds=span.seconds + self.now - self.phase_tracker.span_start_time)
        return spans

    def _advance_clock(self, record: TimelineRecord, event: str | None) -> None:
        previous_time = self.now
        self.now = self.clock.advance_time(
            parse_unix_seconds(record["time"]),
            record.get("clock_shift_seconds", 0.0),
            is_new_daemon=event == "run_resume",
        )
        key = self.phase_tracker.registered_key
        self._seconds_since_snapshot[key] = (
            self._seconds_since_snapshot.get(key, 0.0) + self.now - previous_time
        )

    def _get_event_time(self, record: TimelineRecord) -> float:
        if "event_time" in record:
            return self.clock.convert_event_time(parse_unix_seconds(record["event_time"]))
        return self.now

    def _replay_transitions(self, transitions: list[Transition]) -> list[CoalescedBoundary]:
        tracker = self.phase_tracker
        boundaries = []
        for unix_seconds, _, event, epoch, phase, step in transitions:
            if event is None:
                continue
            previous_key = tracker.span_key
            next_key = (epoch, phase)
            time = max(tracker.span_start_time, self.clock.convert_transition_time(unix_seconds))
            tracker.update_last_position(next_key if event.endswith("_start") else previous_key, step)
            if event == "epoch_start" and epoch is not None and epoch not in self.epochs:
                self.epochs[epoch] = {}
                # A metrics record may precede the record with the earlier boundaries. Restore the order.
                for later_epoch in self._unentered_epochs:
                    if later_epoch > epoch:
                        self.epochs[later_epoch] = self.epochs.pop(later_epoch)
            # `_advance_clock` attributed all the time until `now` to the span that this boundary ends.
            key = tracker.registered_key
            seconds = min(self.now - time, self._seconds_since_snapshot.get(key, 0.0))
            self._seconds_since_snapshot[key] = self._seconds_since_snapshot.get(key, 0.0) - seconds
            self._enter_span(next_key, time)
            key = tracker.registered_key
            self._seconds_since_snapshot[key] = self._seconds_since_snapshot.get(key, 0.0) + seconds
            boundaries.append(CoalescedBoundary(event, time, previous_key, next_key, step))
        return boundaries

    def _update_metadata(self, record: ProgressRecord, event: str | None) -> None:
        assert record["run"] is not None
        self.name = record["run"]
        self.latest_record = record
        if event in _RUN_DESCRIPTION_EVENTS:
            self.metadata |= _extract_run_description(record)
        if "task" in record:
            self.tasks.add(int(record["task"]))

    def _add_activity(self, record: ProgressRecord, event: str | None, epoch: int | None) -> list[StepStats]:
        """Add the record's `activity` to the spans, and return it decoded."""
        if event == "epoch_start" and epoch is not None:
            self.epochs.setdefault(epoch, {})
        step_stats = list(map(StepStats.from_json, record.get("activity", ())))
        if event == "epoch_end" and epoch not in self.epochs:
            self._assign_epoch_number(record, epoch)
            for stats in step_stats:  # Coalesced phases have no earlier record to carry their activity.
                if stats.epoch is None and stats.phase is not None:
                    stats.epoch = epoch
        if self.first_step is None and record["step"] is not None:
            step_count = sum(max(stats.steps_by_rank.values(), default=0) for stats in step_stats)
            self.first_step = record["step"] - step_count
        for stats in step_stats:
            self._add_step_stats(stats)
        return step_stats

    def _update_position(self, record: ProgressRecord, event: str | None, event_key: SpanKey) -> None:
        tracker = self.phase_tracker
        tracker.update_last_position(event_key, record["step"])
        if event == "run_end":
            self.end = record["end"]
        next_key = tracker.get_key_after_event(record, event, event_key)
        if next_key != tracker.span_key:
            self._enter_span(next_key, self._get_event_time(record))

    def _enter_span(self, span_key: SpanKey, start_time: float) -> None:
        tracker = self.phase_tracker
        start_time = max(start_time, tracker.span_start_time)
        self._get_or_create_span(tracker.span_key).seconds += start_time - tracker.span_start_time
        if self.startup_span is None:
            self.startup_span = self.epochs[None].pop(None)
            if self.startup_span.get_metrics():
                self.epochs[None][None] = self.startup_span.pop_metrics()
            self._seconds_since_snapshot = {}
        tracker.enter_span(span_key, start_time)
        if not self._is_bounded:
            self.entry_times.setdefault(span_key, start_time)
        self._get_or_create_span(span_key)
        if self._unentered_epochs and span_key[0] is not None:
            self._unentered_epochs.pop(span_key[0], None)

    def _add_step_stats(self, stats: StepStats) -> None:
        span_key = (stats.epoch, stats.phase)
        if stats.epoch is not None:
            self._unnumbered_ranks -= stats.steps_by_rank.keys()
        elif (
            self._unnumbered_ranks
            and self._unnumbered_ranks >= stats.steps_by_rank.keys()
            and stats.phase is not None
            and stats.phase in self.epochs.get(self._late_numbered_epoch, ())
        ):
            span_key = (self._late_numbered_epoch, stats.phase)
        # A training loop may report steps without any epoch or phase.
        if self.startup_span is None and span_key == EMPTY_SPAN_KEY and stats.step_count:
            seconds_per_rank = (stats.get_total_seconds("step") or 0) / max(1, len(stats.steps_by_rank))
            self._enter_span(EMPTY_SPAN_KEY, self.now - seconds_per_rank)
        self._get_or_create_span(span_key).add_step_stats(stats)

    def _distribute_usage(self, snapshot: SnapshotRecord) -> None:
        """Distribute the usage since the previous snapshot among the spans, in proportion to their time."""
        total_seconds = self.now - self._snapshot_time
        amounts, peaks = measure_usage(self._previous_snapshot, snapshot, total_seconds)
        seconds_by_span = self._seconds_since_snapshot or {self.phase_tracker.registered_key: 0.0}
        self.job = snapshot["job"] or {}
        self._previous_snapshot = snapshot
        self._snapshot_time = self.now
        self._seconds_since_snapshot = {}
        for span_key, seconds in seconds_by_span.items():
            fraction = seconds / total_seconds if total_seconds else 1 / len(seconds_by_span)
            self._get_or_create_span(span_key).add_usage(amounts, fraction, seconds, peaks)
        # Time that belongs to no span was spent before training started.
        startup_seconds = total_seconds - sum(seconds_by_span.values())
        if self.startup_span and startup_seconds > ROUNDING_ERROR_SECONDS:
            self.startup_span.add_usage(amounts, startup_seconds / total_seconds, startup_seconds, peaks)

    def _assign_epoch_number(self, record: ProgressRecord, epoch: int | None) -> None:
        """Move the phases that have no epoch to `epoch`, which is first reported at its end."""
        unnumbered_spans = self.epochs.get(None, {})
        self.epochs[epoch] = {
            phase: unnumbered_spans.pop(phase) for phase in list(unnumbered_spans) if phase is not None
        }
        self._late_numbered_epoch = epoch
        job = get_job(record) or self.job
        ranks = {str(rank["rank"]) for rank in job.get("ranks", ())}
        self._unnumbered_ranks = ranks if len(ranks) > 1 else set()
        self._seconds_since_snapshot = {
            (epoch if phase else span_epoch, phase): seconds
            for (span_epoch, phase), seconds in self._seconds_since_snapshot.items()
        }
        tracker = self.phase_tracker
        if tracker.span_key[1] is not None:
            tracker.enter_span((epoch, tracker.span_key[1]), tracker.span_start_time)

    def _get_or_create_span(self, span_key: SpanKey) -> SpanStats:
        epoch, phase = span_key
        if span := self.epochs.get(epoch, _NO_SPANS).get(phase):
            return span
        phase = self.phase_tracker.register_phase(phase)
        spans = self.epochs.get(epoch)
        if spans is None:
            if epoch is not None and int(epoch) in self._merged_range:  # From a slower rank or a device.
                spans = self.merged_spans
            else:
                spans = self.epochs[epoch] = {}
                if epoch is not None:
                    self._unentered_epochs[epoch] = None
        return spans.get(phase) or spans.setdefault(phase, SpanStats())

    def _merge_old_epochs(self) -> None:
        """Merge all but the first and the last few epochs that were entered."""
        while len(self._unentered_epochs) > _MAX_UNENTERED_EPOCHS:
            del self._unentered_epochs[next(iter(self._unentered_epochs))]
        entered_epochs = [
            epoch for epoch in self.epochs if epoch is not None and epoch not in self._unentered_epochs
        ]
        for epoch in entered_epochs[_RETAINED_FIRST_EPOCHS:-_RETAINED_LAST_EPOCHS]:
            if epoch == self.phase_tracker.span_key[0]:
                continue
            self.merged_epoch_count += 1
            number = int(epoch)
            merged_range = self._merged_range or range(number, number + 1)
            self._merged_range = range(min(merged_range.start, number), max(merged_range.stop, number + 1))
            for phase, span in self.epochs.pop(epoch).items():
                self.merged_spans.setdefault(phase, SpanStats()).add_span(span)


def get_job(record: TimelineRecord) -> JobSection:
    """Return the record's `job` section, which is empty unless the record is a snapshot that has one."""
    return (record.get("job") or {}) if record["type"] == "snapshot" else {}


def _extract_run_description(record: ProgressRecord) -> RunDescription:
    description: RunDescription = {}
    if "command" in record:
        description["command"] = record["command"]
    for key in ("world_size", "tasks", "slurm_job_id"):
        if key in record:
            description[key] = record[key]
    if "config" in record:
        description["config"] = record["config"]
    return description
