"""Writes a directory per run, with its config as YAML and its metrics as CSV files."""

import os
from collections import defaultdict

import yaml

from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.record_filter import RecordFilter
from sysmon.analysis.offline.time_series import TimeSeriesPoint
from sysmon.errors import SysmonError
from sysmon.protocol.json_values import JsonObject
from sysmon.schema.records import format_timestamp
from sysmon.store.atomic_output import OutputWriter
from sysmon.store.spool import Spool, SpoolFile
from sysmon.views.export.columnar_table import ColumnarTable
from sysmon.views.export.csv import write_csv
from sysmon.views.export.file_names import FileNameAllocator

_MAX_GROUPS = 1000  # Each group becomes a file.
_STEPS_GROUP = ""  # The key of the step metrics. A logged group cannot have an empty name.
_STEPS_FILE_STEM = "loss"


def write_logdir(
    runs: list[MergedRun], record_filter: RecordFilter, output_directory: str, writer: OutputWriter
) -> None:
    """Write a single run into `output_directory`, or several runs into one subdirectory each."""
    directory_names = FileNameAllocator()
    for run in runs:
        run_directory = output_directory
        if len(runs) > 1:
            run_directory = os.path.join(output_directory, directory_names.allocate_name(run.summary["run"]))
        _write_run(run, record_filter, run_directory, writer)


def _write_run(run: MergedRun, record_filter: RecordFilter, directory: str, writer: OutputWriter) -> None:
    rows_by_group = _group_rows(run, record_filter)
    with writer.open_file(os.path.join(directory, "cfg.yaml")) as file:
        config = run.summary.get("config") or {}
        yaml.safe_dump(config, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
    file_names = FileNameAllocator(_STEPS_FILE_STEM)
    for group, rows in rows_by_group.items():
        stem = _STEPS_FILE_STEM if group == _STEPS_GROUP else file_names.allocate_name(group or "log")
        with writer.open_file(os.path.join(directory, f"{stem}.csv")) as file:
            write_csv(ColumnarTable(rows), file)


def _group_rows(run: MergedRun, record_filter: RecordFilter) -> dict[str | None, Spool]:
    spool_file = SpoolFile()
    rows_by_group: defaultdict[str | None, Spool] = defaultdict(lambda: Spool(spool_file))
    for node, point in run.iterate_points():
        if point.kind not in ("steps", "logged_row"):
            continue
        if not record_filter.matches_position(point.epoch, point.phase):
            continue
        host = node.host if len(run.nodes) > 1 else None
        rows_by_group[point.details.get("group", _STEPS_GROUP)].append(_build_row(point, host))
        if len(rows_by_group) > _MAX_GROUPS:
            raise SysmonError(
                f"Run {run.summary['run']!r} has more than {_MAX_GROUPS:,} metric groups, and "
                "`--format logdir` writes one file per group. Use `--format csv`."
            )
    return dict(rows_by_group)


def _build_row(point: TimeSeriesPoint, host: str | None) -> JsonObject:
    row: JsonObject = {
        "time": format_timestamp(point.time),
        "epoch": point.epoch,
        "phase": point.phase,
        "step": point.step,
    }
    if point.kind == "steps":
        row["steps"] = point.details["steps"]
        row["samples"] = point.details["samples"]
    else:
        row["rank"] = point.details.get("rank")
        row["group"] = point.details["group"]
    if host is not None:
        row["host"] = host
    # A metric whose name collides with one of the columns above gets a prefix.
    return row | {f"metrics.{name}" if name in row else name: value for name, value in point.values.items()}
