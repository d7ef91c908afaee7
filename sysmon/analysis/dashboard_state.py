"""The current state of the runs and the host, from the latest records of a recording.

It recomputes nothing: rates, findings and summaries are those that the live analysis recorded.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.snapshot_metrics import extract_snapshot_metrics
from sysmon.analysis.model.timeline import is_run_start
from sysmon.analysis.run_analyzer import sort_findings
from sysmon.formatting import MetricKey, qualify_metric_names
from sysmon.protocol.limits import MAX_NAME_COUNT, MAX_UNIX_SECONDS
from sysmon.schema.records import format_timestamp, get_event_name, parse_unix_seconds

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.literals import MetricValue
    from sysmon.schema.record_types.records import (
        FindingRecord,
        ProgressRecord,
        Record,
        RunSummaryRecord,
        SnapshotRecord,
        SummaryRecord,
        TimelineRecord,
    )
    from sysmon.schema.record_types.run import ProgressSection

    _RunRecord = TimelineRecord | FindingRecord | SummaryRecord

HISTORY_LENGTH = 300  # In snapshots. Enough for a sparkline across a wide terminal.
_MAX_ENDED_RUNS = 16  # Bounds the memory use of a long-running daemon.
_ENDED_RUN_RETENTION_SECONDS = 600.0  # How long an ended run is displayed beside later runs.
_START_TIME_TOLERANCE_SECONDS = 0.01  # A start time is derived from rounded values.


class _TimedValue(NamedTuple):
    timestamp: str
    value: MetricValue


@dataclass
class RunStatus:
    """The current state of one run, or of the host."""

    name: str = ""
    latest_time: str = ""  # The timestamp of its latest record of any type.
    start_time: float = 0.0
    latest_record: ProgressRecord | None = None
    snapshot: SnapshotRecord | None = None  # The latest in which the job had processes.
    history: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=HISTORY_LENGTH))
    final_summary: RunSummaryRecord | None = None
    _has_interval_snapshots: bool = False
    _metrics: dict[MetricKey, _TimedValue] = field(default_factory=dict)
    _rates_by_phase: dict[str | None, ProgressSection] = field(default_factory=dict)
    _finding_records: dict[str, FindingRecord] = field(default_factory=dict)  # By kind.

    @property
    def job(self) -> JobSection:
        return (self.snapshot.get("job") or {}) if self.snapshot else {}

    @property
    def gpus(self) -> list[GpuSection]:
        return (self.snapshot.get("gpus") or []) if self.snapshot else []

    @property
    def progress(self) -> ProgressSection:
        return (self.latest_record.get("progress") or {}) if self.latest_record else {}

    @property
    def rates(self) -> ProgressSection:
        """The last known throughput of the current phase, for which records have none before a step."""
        phase = self.latest_record.get("phase") if self.latest_record else None
        return self._rates_by_phase.get(phase, {})

    @property
    def metrics(self) -> dict[str, MetricValue]:
        """The latest value of each metric, by display name, in order of first appearance."""
        display_names = qualify_metric_names(self._metrics)
        latest: dict[str, _TimedValue] = {}
        for key, timed_value in self._metrics.items():
            name = display_names[key]  # Several keys may share one name.
            if name not in latest or timed_value.timestamp >= latest[name].timestamp:
                latest[name] = timed_value
        return {name: timed_value.value for name, timed_value in latest.items()}

    @property
    def findings(self) -> list[Finding]:
        """Most severe first. After the run's end they come from its summary, which has the final values."""
        if self.final_summary:
            return [Finding.from_json(entry) for entry in self.final_summary["findings"]]
        return sort_findings(
            {kind: Finding.from_json(record) for kind, record in self._finding_records.items()}
        )

    def process_record(self, record: _RunRecord) -> None:
        """Snapshots and events must arrive in order. Other records may arrive in any order."""
        timestamp = record["time"]
        if record["type"] == "finding":
            previous = self._finding_records.get(record["kind"], record)
            if timestamp >= previous["time"]:
                self._finding_records[record["kind"]] = record
        elif record["type"] == "summary" and record["scope"] == "run":
            self.final_summary = record
        elif record["type"] in ("snapshot", "event"):
            self.latest_record = record
            self._update_rates(record)
            if record["type"] == "snapshot":
                self._update_snapshot(record)
        if timestamp >= self.latest_time:
            self.name = record["run"] or ""
            self.latest_time = timestamp
        self._update_metrics(record)

    def _update_rates(self, record: ProgressRecord) -> None:
        progress = self.progress
        rates: ProgressSection = {}
        for key in ("samples_per_second", "steps_per_second"):
            if progress.get(key):
                rates[key] = progress[key]
        phase = record.get("phase")
        if rates and (phase in self._rates_by_phase or len(self._rates_by_phase) < MAX_NAME_COUNT):
            self._rates_by_phase[phase] = rates

    def _update_snapshot(self, snapshot: SnapshotRecord) -> None:
        if self.snapshot and snapshot["job"] and snapshot["job"].get("processes") == 0:
            return
        self.snapshot = snapshot
        # After the first interval snapshot the history accepts no other kind, so that it is evenly spaced.
        is_interval_snapshot = snapshot["trigger"] == "interval"
        if is_interval_snapshot or not self._has_interval_snapshots:
            self._has_interval_snapshots = is_interval_snapshot
            self.history.append(extract_snapshot_metrics(snapshot))

    def _update_metrics(self, record: _RunRecord) -> None:
        if record["type"] in ("snapshot", "event"):
            for entry in record.get("activity", ()):
                for name, metric in entry.get("metrics", {}).items():
                    self._set_metric((entry.get("phase"), name), metric["mean"], record["time"])
        if record["type"] == "finding" or (record["type"] == "summary" and record["scope"] == "run"):
            return
        phase = record["phase"] if "phase" in record else None
        for name, value in record.get("metrics", {}).items():
            self._set_metric((phase, name), value, record["time"])

    def _set_metric(self, key: MetricKey, value: MetricValue, timestamp: str) -> None:
        previous = self._metrics.get(key)
        is_accepted = timestamp >= previous.timestamp if previous else len(self._metrics) < MAX_NAME_COUNT
        if is_accepted:
            self._metrics[key] = _TimedValue(timestamp, value)


class DashboardState:
    def __init__(self, history_length: int = HISTORY_LENGTH) -> None:
        self._history_length = history_length
        self.host_status = self._create_status()
        self.latest_record: Record | None = None
        self.interval_seconds: float | None = None
        self._runs: dict[tuple[str, str], RunStatus] = {}  # By host and run id.

    def process_record(self, record: Record) -> None:
        """Process the next record at the end of the recording."""
        self.latest_record = record
        if record["type"] == "header":
            self.interval_seconds = record.get("interval_seconds")
        elif record["type"] in ("snapshot", "event", "metrics", "finding", "summary"):
            if run_id := record.get("run_id"):
                self._process_run_record((record["host"], run_id), record)
            elif record["type"] == "snapshot":
                self.host_status.process_record(record)

    def process_earlier_record(self, record: Record) -> None:
        """Process a header, finding or summary that precedes the records given to `process_record`."""
        if record["type"] == "header":
            if self.interval_seconds is None:
                self.interval_seconds = record.get("interval_seconds")
        elif record["type"] in ("finding", "summary"):
            key = (record["host"], record.get("run_id") or "")
            if run := self._runs.get(key):
                if _is_from_same_launch(record, run):
                    run.process_record(record)
            elif record["type"] == "summary" and record["scope"] == "run":
                self._restore_ended_run(key, record)

    def get_active_runs(self) -> list[RunStatus]:
        return [
            run
            for run in self._runs.values()
            if run.latest_record and not run.final_summary and get_event_name(run.latest_record) != "run_end"
        ]

    def get_displayed_runs(self) -> list[RunStatus]:
        """Return the active runs and then the recently ended runs, each newest first."""
        runs = sorted(self._runs.values(), key=lambda run: (bool(run.final_summary), -run.start_time))
        newest_time = max((parse_unix_seconds(run.latest_time) for run in runs), default=0)
        cutoff_time = newest_time - _ENDED_RUN_RETENTION_SECONDS
        return [run for run in runs if parse_unix_seconds(run.latest_time) >= cutoff_time]

    def get_earliest_start_time(self) -> str:
        """Return the earliest start timestamp of the displayed runs, or "" if it is unknown."""
        start_time = min((run.start_time for run in self.get_displayed_runs()), default=None)
        # A malformed `elapsed_seconds` can give a time that has no timestamp.
        if start_time is None or not 0 <= start_time < MAX_UNIX_SECONDS:
            return ""
        return format_timestamp(start_time)

    def _create_status(self) -> RunStatus:
        return RunStatus(history=deque(maxlen=self._history_length))

    def _process_run_record(self, key: tuple[str, str], record: _RunRecord) -> None:
        if key not in self._runs or is_run_start(record):
            self._runs.pop(key, None)  # A relaunch moves to the end of the eviction order.
            self._runs[key] = self._create_status()
        run = self._runs[key]
        run.process_record(record)
        if not run.start_time and record["type"] in ("snapshot", "event"):
            elapsed_seconds = run.progress.get("elapsed_seconds")
            if elapsed_seconds is not None:
                run.start_time = parse_unix_seconds(record["time"]) - elapsed_seconds
        if run.final_summary:
            self._evict_ended_runs()

    def _evict_ended_runs(self) -> None:
        ended_keys = [key for key, run in self._runs.items() if run.final_summary]
        for key in ended_keys[:-_MAX_ENDED_RUNS]:
            del self._runs[key]

    def _restore_ended_run(self, key: tuple[str, str], summary: RunSummaryRecord) -> None:
        """Display the run that `summary` ends, if no known run has a later record."""
        if all(run.latest_time < summary["time"] for run in self._runs.values()):
            ended_run = RunStatus(
                name=summary["run"],
                latest_time=summary["time"],
                start_time=parse_unix_seconds(summary["time"]),
                final_summary=summary,
            )
            self._runs = {key: ended_run}


def _is_from_same_launch(record: FindingRecord | SummaryRecord, run: RunStatus) -> bool:
    """An earlier or later launch may have the same run id."""
    timestamp = record["time"]
    if record["type"] == "summary" and record["scope"] == "run":
        timestamp = record.get("started") or timestamp
    is_after_start = parse_unix_seconds(timestamp) + _START_TIME_TOLERANCE_SECONDS >= run.start_time
    return is_after_start and record["time"] <= run.latest_time
