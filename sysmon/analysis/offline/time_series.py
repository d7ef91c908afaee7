"""Stores one node's run as a sequence of points, from which charts and exports are built."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from sysmon.analysis.model.phase_tracker import EMPTY_SPAN_KEY, SpanKey
from sysmon.analysis.model.snapshot_metrics import extract_snapshot_metrics
from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.model.timeline_update import TimelineUpdate
from sysmon.schema.records import parse_unix_seconds
from sysmon.store.spool import Spool, SpoolFile

if TYPE_CHECKING:
    from typing import TypedDict

    from sysmon.schema.record_types.records import (
        MetricsRecord,
        ProgressRecord,
        SnapshotRecord,
        TimelineRecord,
    )

    class PointDetails(TypedDict, total=False):
        """The keys that are present depend on the point's `kind`."""

        steps: int
        samples: int | None
        step_seconds: float | None  # The mean per step.
        data_wait_seconds: float | None  # The mean per step.
        weights: dict[str, float]  # The weight of each mean in `values`.
        group: str | None
        rank: int
        seconds: float


class TimeSeriesPoint(NamedTuple):
    """`kind` determines the contents of `values` and `details`.

    snapshot: `values` has the resource metrics.
    steps: `values` has the training metrics' means over some steps, and `details` their counts and durations.
    logged_row: `values` has a row from `run.log`, and `details` its `group` and `rank`.
    interval: the `rank` in `details` was in `epoch` and `phase` for `seconds`, starting at `time`.
    break: recording resumed after a period without records.
    """

    kind: Literal["snapshot", "steps", "logged_row", "interval", "break"]
    time: float
    epoch: int | None
    phase: str | None
    step: int | None
    values: dict[str, float]
    details: PointDetails


class TimeSeriesStore:
    """Spools the points to disk as plain tuples, since the spool's `marshal` rejects a NamedTuple."""

    def __init__(self, spool_file: SpoolFile) -> None:
        self._spool = Spool(spool_file)
        self._open_intervals: dict[int, tuple[float, SpanKey]] = {}  # The start time and the span, by rank.
        self._lead_rank = 0
        self._has_rank_transitions = False
        self._max_memory_peak = 0.0
        self._latest_time = 0.0  # No later point may precede it, except for an interval.

    def __iter__(self) -> Iterator[TimeSeriesPoint]:
        return map(TimeSeriesPoint._make, self._spool)

    def process_record(self, record: TimelineRecord, timeline: Timeline, update: TimelineUpdate) -> None:
        """Add the points of `record`, for which `timeline` has already returned `update`."""
        now = timeline.now
        if record["type"] == "metrics":
            self._add_logged_row(record, now)
            return
        position = (record["epoch"], record["phase"], record["step"])
        if record["type"] == "event" and record.get("event") == "run_resume":
            self._spool.append(("break", now, *position, {}, {}))
        self._add_steps(record, timeline, update)
        self._latest_time = now
        if record["type"] == "snapshot":
            self._spool.append(("snapshot", now, *position, self._extract_metrics(record), {}))
        self._update_intervals(record, timeline, update)
        if timeline.end:
            self.close(now)

    def close(self, end_time: float) -> None:
        """End all open intervals at `end_time`, and flush the spool."""
        for rank in list(self._open_intervals):
            self._update_rank_position(rank, end_time, EMPTY_SPAN_KEY)
        self._spool.flush()

    def _add_logged_row(self, record: MetricsRecord, time: float) -> None:
        self._latest_time = time
        values = {name: float(value) for name, value in record.get("metrics", {}).items()}
        details: PointDetails = {"group": record.get("group")}
        if "rank" in record:
            details["rank"] = record["rank"]
        self._spool.append(
            ("logged_row", time, record["epoch"], record["phase"], record["step"], values, details)
        )

    def _add_steps(self, record: ProgressRecord, timeline: Timeline, update: TimelineUpdate) -> None:
        # The steps of a span that ended before this record belong at the time and step of that end.
        span_ends = {
            boundary.previous_key: (boundary.time, boundary.step) for boundary in update.coalesced_boundaries
        }
        span_ends.pop(update.span_key, None)
        for stats in update.step_stats:
            if not stats.step_count and not stats.metrics:  # Metrics from a GPU arrive after their steps.
                continue
            details: PointDetails = {
                "steps": max(stats.steps_by_rank.values(), default=stats.step_count),
                "samples": stats.samples,
                "step_seconds": stats.get_mean_seconds("step"),
                "data_wait_seconds": stats.get_mean_seconds("data_wait"),
                "weights": {name: weight for name, (_, weight) in stats.metrics.items()},
            }
            end_time, last_step = span_ends.get((stats.epoch, stats.phase), (timeline.now, record["step"]))
            self._latest_time = max(self._latest_time, end_time)
            values = stats.get_metric_means()
            self._spool.append(
                ("steps", self._latest_time, stats.epoch, stats.phase, last_step, values, details)
            )

    def _update_intervals(self, record: ProgressRecord, timeline: Timeline, update: TimelineUpdate) -> None:
        for transition in update.transitions:
            time = timeline.clock.convert_transition_time(transition.unix_seconds)
            self._update_rank_position(transition.rank, time, (transition.epoch, transition.phase))
            self._has_rank_transitions |= transition.event is None
        for move in record.get("moves", ()):
            time = timeline.clock.convert_event_time(parse_unix_seconds(move["time"]))
            self._update_rank_position(move["rank"], time, (move["epoch"], move["phase"]))
        self._has_rank_transitions |= "moves" in record
        # Without transitions per rank, the run's own position is that of the rank that reports it.
        if update.span_key != update.key_before_event and not self._has_rank_transitions:
            self._lead_rank = record.get("rank", self._lead_rank)
            self._update_rank_position(self._lead_rank, update.span_start_time, update.span_key)
        if record["type"] == "snapshot" and record.get("trigger") == "rank_end":
            ended_rank = record["end"]["rank"]
            if ended_rank is not None:
                self._update_rank_position(ended_rank, timeline.now, EMPTY_SPAN_KEY)

    def _extract_metrics(self, snapshot: SnapshotRecord) -> dict[str, float]:
        metrics = extract_snapshot_metrics(snapshot)
        # The peak in a job's final snapshot may date from any time, so it is kept only as a new maximum.
        peak_bytes = metrics.get("memory_peak_bytes", 0)
        if peak_bytes <= self._max_memory_peak and not metrics.get("memory_bytes"):
            metrics.pop("memory_peak_bytes", None)
        self._max_memory_peak = max(peak_bytes, self._max_memory_peak)
        return metrics

    def _update_rank_position(self, rank: int, time: float, span_key: SpanKey) -> None:
        """End the rank's open interval at `time`, and start another unless `span_key` is empty."""
        if rank in self._open_intervals:
            start_time, previous_key = self._open_intervals.pop(rank)
            time = max(time, start_time)
            details: PointDetails = {"rank": rank, "seconds": time - start_time}
            self._spool.append(("interval", start_time, *previous_key, None, {}, details))
        if span_key != EMPTY_SPAN_KEY:
            self._open_intervals[rank] = (time, span_key)
