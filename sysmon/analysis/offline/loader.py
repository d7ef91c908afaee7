"""Loads and analyzes the runs in recording files."""

from __future__ import annotations

import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.node_grouping import group_nodes_by_launch
from sysmon.analysis.offline.node_run import NodeRun
from sysmon.analysis.offline.time_series import TimeSeriesStore
from sysmon.analysis.run_analyzer import RunAnalyzer
from sysmon.analysis.stream_analyzer import StreamAnalyzer
from sysmon.errors import RecordingError, SysmonError
from sysmon.schema.record_guard import MalformedRecordError, RecordGuard
from sysmon.schema.records import DEFAULT_INTERVAL_SECONDS, get_event_name, parse_unix_seconds
from sysmon.store.discovery import expand_recording_paths, is_being_written
from sysmon.store.reader import ProgressCallback, iterate_records, reread_records
from sysmon.store.spool import SpoolFile

if TYPE_CHECKING:
    from sysmon.schema.record_types.hardware import Inventory
    from sysmon.schema.record_types.records import Record, SnapshotRecord
    from sysmon.schema.record_types.summary import RunSummary

# An active run may lack records for this many intervals plus a margin, which tolerates one late snapshot.
_TIMEOUT_INTERVAL_COUNT = 2
_TIMEOUT_MARGIN_SECONDS = 1
_REMOTE_WRITE_DELAY_SECONDS = 10  # Allows for another host's clock offset and network file system caches.
_MAX_LISTED_RUNS = 8  # Keeps an error message short.


def load_runs(
    paths: Iterable[str], progress: ProgressCallback | None = None, *, with_time_series: bool = False
) -> list[MergedRun]:
    """Return every run in the files and directories `paths`, oldest first.

    `with_time_series` costs additional time, and space in a temporary file.
    """
    spool_file = SpoolFile() if with_time_series else None
    file_paths = expand_recording_paths(paths)
    nodes = []
    for path in file_paths:
        nodes += _RecordingLoader(path, spool_file).load_nodes(progress)
    with guard_recordings(file_paths):
        return _merge_nodes(nodes)


@contextmanager
def guard_recordings(paths: Iterable[str]) -> Iterator[None]:
    """Convert an exception in the block to RecordingError if a recording in `paths` has a malformed record.

    The loader accepts an invalid value that it only stores, so all code that uses its runs needs this guard.
    """
    try:
        yield
    except Exception as error:
        for path in expand_recording_paths(paths):
            try:
                RecordGuard(partial(reread_records, path)).raise_if_malformed(error)
            except MalformedRecordError as violation:
                raise RecordingError(
                    f"Cannot process {path} because of a malformed record: {violation}. "
                    "Correct or delete that record."
                ) from error
        raise


def filter_runs_by_name(runs: list[MergedRun], names: Collection[str]) -> list[MergedRun]:
    """Return the runs whose name or id is in `names`, or all runs if `names` is empty."""
    for name in names:
        if not any(run.matches_name(name) for run in runs):
            raise SysmonError(
                f"No run has the name or id {name!r}. Available runs: {_format_run_names(runs)}"
            )
    return [run for run in runs if not names or any(map(run.matches_name, names))]


def _format_run_names(runs: list[MergedRun]) -> str:
    names = list(dict.fromkeys(run.summary["run"] for run in reversed(runs)))
    if len(names) > _MAX_LISTED_RUNS:
        names[_MAX_LISTED_RUNS:] = ["..."]
    return ", ".join(names) or "none"


def _merge_nodes(nodes: list[NodeRun]) -> list[MergedRun]:
    return sorted(map(MergedRun, group_nodes_by_launch(nodes)), key=lambda run: run.summary["started"])


class _RecordingLoader:
    """Analyzes one recording. Malformed records and runs are skipped with a warning."""

    def __init__(self, path: str, spool_file: SpoolFile | None) -> None:
        self._path = path
        self._spool_file = spool_file
        self._guard = RecordGuard(partial(reread_records, path))
        self._stream_analyzer = StreamAnalyzer(live=False)
        self._nodes: dict[RunAnalyzer, NodeRun] = {}
        # The runs of one daemon share this dict, because its hardware record may follow their end.
        self._hardware: Inventory = {}
        self._last_interval_snapshot: SnapshotRecord | None = None
        self._interval_seconds = DEFAULT_INTERVAL_SECONDS

    def load_nodes(self, progress: ProgressCallback | None) -> list[NodeRun]:
        self._process_records(progress)
        valid_nodes = []
        for node in self._nodes.values():
            try:
                self._guard.compute_result(partial(self._finalize_node, node))
            except MalformedRecordError as error:
                warnings.warn(
                    f"{self._path}: skipped a run because of a malformed record: {error}", stacklevel=2
                )
            else:
                valid_nodes.append(node)
        return valid_nodes

    def _process_records(self, progress: ProgressCallback | None) -> None:
        malformed_count = 0
        first_error = None
        for record in iterate_records(self._path, progress):
            try:
                self._guard.process_record(self._process_record, record)
            except MalformedRecordError as error:
                malformed_count += 1
                first_error = first_error or str(error)
        if malformed_count:
            warnings.warn(
                f"{self._path}: skipped {malformed_count} malformed record(s). First error: {first_error}",
                stacklevel=2,
            )

    def _process_record(self, record: Record) -> None:
        self._stream_analyzer.process_record(record)
        if record["type"] in ("snapshot", "event", "metrics"):
            if record["type"] == "snapshot" and record.get("trigger") == "interval":
                self._last_interval_snapshot = record
            if analyzer := self._stream_analyzer.last_analyzer:
                node = self._nodes.get(analyzer) or self._add_node(analyzer)
                if node.time_series:
                    node.time_series.process_record(record, analyzer.timeline, analyzer.latest_update)
        elif record["type"] == "header":
            self._hardware = {}
            self._interval_seconds = float(record.get("interval_seconds", self._interval_seconds))
        elif record["type"] == "hardware":
            inventory: Inventory = record
            self._hardware.update(inventory)

    def _add_node(self, analyzer: RunAnalyzer) -> NodeRun:
        time_series = TimeSeriesStore(self._spool_file) if self._spool_file else None
        self._nodes[analyzer] = NodeRun(analyzer, self._path, self._hardware, time_series)
        return self._nodes[analyzer]

    def _finalize_node(self, node: NodeRun) -> RunSummary:
        """Complete `node`, and compute its summary, where some recorded values are first used."""
        node.is_running = self._is_running(node.timeline)
        if node.time_series:
            node.time_series.close(node.timeline.now)
        return node.summary

    def _is_running(self, timeline: Timeline) -> bool:
        last_record_time = parse_unix_seconds(timeline.latest_record["time"])
        if timeline.end or get_event_name(timeline.latest_record) == "daemon_stop":
            return False
        deadline = (
            last_record_time + _TIMEOUT_INTERVAL_COUNT * self._interval_seconds + _TIMEOUT_MARGIN_SECONDS
        )
        # A daemon records interval snapshots for each active run, so a later one means that it lost this run.
        if (
            self._last_interval_snapshot
            and parse_unix_seconds(self._last_interval_snapshot["time"]) > deadline
        ):
            return False
        # For a recording from another host, its age is the only evidence.
        is_recent = time.time() < deadline + _REMOTE_WRITE_DELAY_SECONDS
        return is_being_written(self._path, timeline.host, is_recent=is_recent)
