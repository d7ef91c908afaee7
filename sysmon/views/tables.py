"""Builds the tables of formatted cells that the terminal views and the HTML report share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.cells import cell_len

from sysmon import formatting
from sysmon.analysis.offline.comparison import find_differing_keys, get_flat_config
from sysmon.analysis.summary import get_main_phase, list_phase_rows
from sysmon.views.alignment import align_left, align_right

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import MetricValue
    from sysmon.schema.record_types.summary import NodeSummary, RankSummary, RunSummary

CellFormatter = Callable[[Any], str]
Row = Mapping[str, object]

# These limits keep a row within the width of a terminal.
_MAX_EPOCH_METRICS = 4
_MAX_SWEEP_METRICS = 3
_MAX_CONFIG_COLUMNS = 4


class Column(NamedTuple):
    """The row key that a column shows, and how to format its value."""

    name: str
    formatter: CellFormatter = formatting.escape_unprintable

    @property
    def is_text(self) -> bool:
        return self.formatter is formatting.escape_unprintable

    def format_cell(self, row: Row) -> str:
        value = row.get(self.name)
        return formatting.UNKNOWN_TEXT if value is None else self.formatter(value)


class Table(NamedTuple):
    """Formatted cells. rich's table is too slow for a run with thousands of epochs."""

    titles: list[str]
    is_text: list[bool]  # Per column. Text is left-aligned, and numbers are right-aligned.
    rows: list[list[str]]

    def format_lines(self) -> list[str]:
        """Return the title line, followed by one line per row."""
        rows = [self.titles, *self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        aligners = [align_left if is_text else align_right for is_text in self.is_text]
        lines = []
        for row in rows:
            cells = [align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)]
            lines.append("  ".join(cells).rstrip())
        return lines


class TimeComponent(NamedTuple):
    """One part of a run's wall time."""

    label: str
    seconds: float
    phase_index: int | None = None  # The index in the summary's `phases`.


_STEPS_COLUMN = Column("steps", "{:,}".format)
_USAGE_COLUMNS = {
    "time": Column("duration_seconds", formatting.format_duration),
    "steps": _STEPS_COLUMN,
    "samples/s": Column("samples_per_second", formatting.format_number),
    "step": Column("step_median_seconds", formatting.format_duration),
    "wait": Column("data_wait_percent", formatting.format_percent),
    "cores": Column("cpu_cores", "{:.1f}".format),
    "peak mem": Column("memory_peak_bytes", formatting.format_bytes),
    "read": Column("read_bytes", formatting.format_bytes),
    "gpu": Column("gpu_utilization_percent", formatting.format_percent),
    "gpu mem": Column("gpu_memory_peak_bytes", formatting.format_bytes),
    "energy": Column("gpu_energy_joules", formatting.format_energy),
    "host cores": Column("host_cpu_cores", "{:.1f}".format),
    "host mem": Column("host_memory_peak_bytes", formatting.format_bytes),
    "host gpu": Column("host_gpu_utilization_percent", formatting.format_percent),
    "host gpu mem": Column("host_gpu_memory_peak_bytes", formatting.format_bytes),
    "host energy": Column("host_gpu_energy_joules", formatting.format_energy),
}


def _select_usage_columns(*field_names: str) -> dict[str, Column]:
    titles = {column.name: title for title, column in _USAGE_COLUMNS.items()}
    return {titles[name]: _USAGE_COLUMNS[titles[name]] for name in field_names}


def build_table(columns: dict[str, Column], rows: Sequence[Row], required_column_count: int = 1) -> Table:
    """Format `rows` with `columns`, which are keyed by title.

    After the first `required_column_count` columns, a column with only zeros and nulls is omitted.
    """
    visible_columns = {
        title: column
        for index, (title, column) in enumerate(columns.items())
        if index < required_column_count or any(row.get(column.name) for row in rows)
    }
    return Table(
        titles=[formatting.escape_unprintable(title) for title in visible_columns],
        is_text=[column.is_text for column in visible_columns.values()],
        rows=[[column.format_cell(row) for column in visible_columns.values()] for row in rows],
    )


def build_epoch_table(run: RunSummary, max_metrics: int = _MAX_EPOCH_METRICS) -> Table:
    """Return one row per epoch and phase, followed by each phase's totals if there are several epochs."""
    rows: list[Row] = [
        {
            **phase,
            "epoch": epoch["epoch"],
            "metrics": formatting.format_metrics(phase["metrics"], max_metrics),
        }
        for epoch in run["epochs"]
        for phase in list_phase_rows(epoch)
    ]
    if len(run["epochs"]) > 1:
        rows += [{**phase, "epoch": "all", "metrics": ""} for phase in run["phases"]]
    columns = {
        "epoch": Column("epoch", str),
        "phase": Column("phase"),
        **_USAGE_COLUMNS,
        "metrics": Column("metrics"),
    }
    return build_table(columns, rows, required_column_count=2)


def build_rank_table(ranks: list[RankSummary]) -> Table:
    columns = {
        "rank": Column("rank", str),
        "host": Column("host"),
        "status": Column("status"),
        "last seen": Column("position"),
        "steps": _STEPS_COLUMN,
        "mean step": Column("step_mean_seconds", formatting.format_duration),
        "wait": Column("data_wait_mean_seconds", formatting.format_duration),
        "forward": Column("forward_mean_seconds", formatting.format_duration),
        "backward": Column("backward_mean_seconds", formatting.format_duration),
        "CPU time": Column("cpu_seconds", formatting.format_duration),
        **_select_usage_columns("memory_peak_bytes"),
    }
    rows = [{**rank, "position": formatting.format_position(rank) or None} for rank in ranks]
    return build_table(columns, rows)


def build_node_table(nodes: list[NodeSummary]) -> Table:
    columns = {
        "node": Column("host"),
        "ranks": Column("ranks"),
        "status": Column("status"),
        "last seen": Column("last"),
        **_select_usage_columns(
            "duration_seconds",
            "samples_per_second",
            "data_wait_percent",
            "cpu_cores",
            "memory_peak_bytes",
            "gpu_utilization_percent",
            "gpu_energy_joules",
        ),
        "file": Column("file"),
    }
    rows = [
        {
            **node,
            "ranks": ",".join(formatting.format_ranges(node["ranks"])),
            "last": formatting.format_position(node["last"]),
        }
        for node in nodes
    ]
    return build_table(columns, rows)


def build_sweep_table(runs: list[RunSummary]) -> Table:
    """Return one row per run, with a column for each config key whose value differs between runs."""
    configs = [get_flat_config(run) for run in runs]
    config_keys = find_differing_keys(configs)[:_MAX_CONFIG_COLUMNS]
    columns = {
        "run": Column("run"),
        "status": Column("status"),
        # The trailing space prevents a collision between a config key and a built-in title.
        **{f"{key} ": Column(f"config.{key}") for key in config_keys},
        **_select_usage_columns(
            "duration_seconds",
            "samples_per_second",
            "step_median_seconds",
            "data_wait_percent",
            "memory_peak_bytes",
        ),
        "finding": Column("finding"),
        "metrics": Column("metrics"),
        "id": Column("run_id"),
        "file": Column("file"),
    }
    rows = [_build_sweep_row(run, config, config_keys) for run, config in zip(runs, configs, strict=True)]
    return build_table(columns, rows)


def _build_sweep_row(run: RunSummary, config: Mapping[str, object], config_keys: list[str]) -> Row:
    finding_kinds = (finding["kind"] for finding in run["findings"] if finding["severity"] != "info")
    main_phase: Row = get_main_phase(run) or {}
    row = {
        **main_phase,
        "run": run["run"],
        "run_id": run["run_id"],
        "status": f"{run['status']} (incomplete)" if run["notes"] else run["status"],
        "duration_seconds": run["duration_seconds"],
        "memory_peak_bytes": run["memory_peak_bytes"],
        "file": run["file"],
        "finding": next(finding_kinds, None),
        "metrics": formatting.format_metrics(_get_last_metrics(run), _MAX_SWEEP_METRICS) or None,
    }
    for key in config_keys:
        if config.get(key) is not None:
            row[f"config.{key}"] = formatting.truncate_text(config[key])
    return row


def _get_last_metrics(run: RunSummary) -> dict[str, MetricValue]:
    """Return the final metrics by display name. Each phase's first metric precedes any phase's second."""
    metrics_by_scope = [(phase["phase"], phase["metrics"]) for phase in run["phases"]]
    if run["epochs"]:
        metrics_by_scope.append((None, run["epochs"][-1]["metrics"]))
    metrics_by_scope.append((None, run["metrics"]))
    entries = [
        (index, (phase, name), value)
        for phase, metrics in metrics_by_scope
        for index, (name, value) in enumerate(metrics.items())
    ]
    display_names = formatting.qualify_metric_names(key for _, key, _ in entries)
    entries.sort(key=lambda entry: entry[0])
    return {display_names[key]: value for _, key, value in entries}


def get_wall_time_breakdown(run: RunSummary) -> list[TimeComponent]:
    """Return the nonzero components of the run's wall time."""
    components = [TimeComponent("startup", run["startup_seconds"])]
    for index, phase in enumerate(run["phases"]):
        components.append(TimeComponent(phase["phase"] or "no phase", phase["duration_seconds"], index))
    components.append(TimeComponent("gaps", run["gap_seconds"]))
    components.append(TimeComponent("shutdown", run["shutdown_seconds"]))
    return [component for component in components if component.seconds]
