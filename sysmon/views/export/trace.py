"""Writes the Trace Event Format for Perfetto, with one process per node and one thread per rank."""

from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import orjson

from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.node_run import NodeRun
from sysmon.analysis.offline.record_filter import RecordFilter
from sysmon.analysis.offline.time_series import TimeSeriesPoint
from sysmon.protocol.json_values import JsonObject

_THREAD_IDS_PER_PROCESS = 1 << 12  # Each node has its own range, so that thread ids are unique in a trace.


def write_trace(runs: list[MergedRun], record_filter: RecordFilter, file: BinaryIO) -> None:
    """Write all `runs` as one trace, whose time 0 is the start of the earliest run."""
    start_time = min(run.start_time for run in runs)
    nodes = [(run, node) for run in runs for node in run.nodes]
    file.write(b'{"displayTimeUnit": "ms", "traceEvents": [')
    separator = b"\n"
    for pid, (run, node) in enumerate(nodes, 1):
        events = chain(
            [{"ph": "M", "name": "process_name", "args": {"name": f"{run.summary['run']} on {node.host}"}}],
            _iterate_instant_events(run, node, start_time),
            _iterate_time_series_events(node, record_filter, start_time, pid),
        )
        for event in events:
            file.write(separator + orjson.dumps({**event, "pid": pid}))
            separator = b",\n"
    file.write(b"\n]}\n")


def _iterate_instant_events(run: MergedRun, node: NodeRun, start_time: float) -> Iterator[JsonObject]:
    """Yield the node's findings and, on the first node, the run's failure."""
    for finding in node.summary["findings"]:
        detection_time = node.analyzer.detection_times[finding["kind"]] - node.clock_offset_seconds
        yield _create_instant_event(finding["kind"], detection_time - start_time, finding["message"])
    if run.failure_time and node is run.nodes[0]:
        yield _create_instant_event(
            run.summary["status"], run.failure_time - start_time, run.summary["verdict"]
        )


def _create_instant_event(name: str, elapsed_seconds: float, message: str) -> JsonObject:
    timestamp = _convert_to_microseconds(elapsed_seconds)
    return {"ph": "i", "s": "p", "name": name, "ts": timestamp, "args": {"message": message}}


def _iterate_time_series_events(
    node: NodeRun, record_filter: RecordFilter, start_time: float, pid: int
) -> Iterator[JsonObject]:
    """Yield a counter event for each change of a resource metric, and a span for each epoch and phase."""
    span_builder = _SpanBuilder(start_time, pid)
    previous_values: dict[str, float] = {}
    for point in node.iterate_points():
        if not record_filter.matches_position(point.epoch, point.phase):
            continue
        if point.kind == "snapshot":
            timestamp = _convert_to_microseconds(point.time - start_time)
            for name, value in point.values.items():
                if previous_values.get(name) != value:  # A counter keeps its value until the next event.
                    yield {"ph": "C", "name": name, "ts": timestamp, "args": {"value": value}}
            previous_values = point.values
        elif point.kind == "interval":
            yield from span_builder.add_interval(point)
    yield from span_builder.open_epochs.values()


class _SpanBuilder:
    """Converts the intervals of one node's ranks to epoch spans and phase spans."""

    def __init__(self, start_time: float, pid: int) -> None:
        self.open_epochs: dict[int, JsonObject] = {}  # The span of the current epoch, by thread id.
        self._start_time = start_time
        self._first_thread_id = pid * _THREAD_IDS_PER_PROCESS
        self._thread_ids: dict[int, int] = {}  # By rank.

    def add_interval(self, point: TimeSeriesPoint) -> Iterator[JsonObject]:
        """Yield the events that are complete after the interval `point`."""
        rank = point.details["rank"]
        if rank not in self._thread_ids:
            thread_id = self._thread_ids[rank] = self._first_thread_id + len(self._thread_ids)
            yield {"ph": "M", "name": "thread_name", "tid": thread_id, "args": {"name": f"rank {rank}"}}
        thread_id = self._thread_ids[rank]
        start = _convert_to_microseconds(point.time - self._start_time)
        end = _convert_to_microseconds(point.time + point.details["seconds"] - self._start_time)
        span = {"ph": "X", "ts": start, "dur": end - start, "tid": thread_id, "args": {"epoch": point.epoch}}
        if thread_id in self.open_epochs and self.open_epochs[thread_id]["args"]["epoch"] != point.epoch:
            yield self.open_epochs.pop(thread_id)
        if point.epoch is not None:
            epoch_span = self.open_epochs.setdefault(
                thread_id, {**span, "name": f"epoch {point.epoch}", "cat": "epoch"}
            )
            epoch_span["dur"] = end - epoch_span["ts"]
        if point.phase is not None:
            yield {**span, "name": point.phase, "cat": "phase"}


def _convert_to_microseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6))
