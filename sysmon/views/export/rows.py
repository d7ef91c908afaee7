"""Produces the rows of the `records`, `ranks` and `epochs` tables of the CSV and Parquet exports."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.record_filter import RecordFilter
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.step_stats import StepStats
from sysmon.store.columns import TAG_FIELDS, split_into_rows

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record
    from sysmon.schema.record_types.run import ActivityEntry

_EXCLUDED_RECORD_TYPES = ("header", "hardware", "summary")
# These fields are omitted because they would need a column for each rank of a cluster.
_PER_RANK_FIELDS = ("steps_by_rank", "seconds_by_rank", "moves", "transitions")


def iterate_record_rows(records: Iterable[Record]) -> Iterator[JsonObject]:
    """Yield one row per record, and one per entry of its `activity`."""
    for record in records:
        if record["type"] in _EXCLUDED_RECORD_TYPES:
            continue
        for row_type, row in split_into_rows({**record}):
            for name in _PER_RANK_FIELDS:
                row.pop(name, None)
            yield {"type": row_type, **row}


def iterate_rank_rows(records: Iterable[Record]) -> Iterator[JsonObject]:
    """Yield one row per rank for each entry of a record's `activity`."""
    for record in records:
        if record["type"] in ("snapshot", "event"):
            for entry in record.get("activity", ()):
                yield from _split_by_rank(record, entry)


def _split_by_rank(record: Mapping[str, object], entry: ActivityEntry) -> Iterator[JsonObject]:
    tags = {name: record.get(name) for name in TAG_FIELDS}
    tags |= {"epoch": entry["epoch"], "phase": entry["phase"]}
    step_stats = StepStats.from_json(entry)
    event_names = step_stats.seconds_by_rank or step_stats.events
    for rank, step_count in step_stats.steps_by_rank.items():
        durations = {f"{name}_seconds": step_stats.get_rank_seconds(name, rank) for name in event_names}
        yield {**tags, "rank": int(rank), "steps": step_count, **durations}


def iterate_epoch_rows(runs: Iterable[MergedRun], record_filter: RecordFilter) -> Iterator[JsonObject]:
    """Yield one row per epoch and phase, as in the table of `sysmon summary`."""
    for run in runs:
        summary = run.summary
        tags = {"run": summary["run"], "run_id": summary["run_id"], "status": summary["status"]}
        for epoch, phase in record_filter.filter_phases(summary):
            yield {**tags, "epoch": epoch, **phase}
