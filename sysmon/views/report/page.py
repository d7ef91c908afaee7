"""Renders the report from the template page.html. Jinja's autoescaping covers all user-defined text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from sysmon import formatting
from sysmon.analysis.model.verdict import FAILURE_STATUSES
from sysmon.analysis.offline.comparison import get_flat_config
from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.summary import get_main_phase
from sysmon.protocol.note_codes import list_notes
from sysmon.schema.records import VERSION
from sysmon.views import tables
from sysmon.views.report.charts import build_charts
from sysmon.views.report.plot_data import build_plot_data
from sysmon.views.summary import format_stacks

if TYPE_CHECKING:
    from sysmon.schema.record_types.summary import RunSummary

_BUCKET_COUNT = 1500  # More than a chart's width in pixels.
# These limits bound the size of the page.
MAX_RUNS = 20
_MAX_POINTS = 200_000  # For all runs together. A point takes about 16 bytes.
_MAX_TABLE_ROWS = 600
_MAX_TABLE_METRICS = 12
_STATUS_CSS_CLASSES = {"finished": "success", **dict.fromkeys(FAILURE_STATUSES, "critical")}


def render_report(runs: list[MergedRun]) -> str:
    """Return the HTML page for `runs`, which are ordered oldest first. The page shows the newest first."""
    newest_first = runs[::-1]
    detailed_runs = newest_first[:MAX_RUNS]
    overview = tables.build_sweep_table([run.summary for run in newest_first]) if len(runs) > 1 else None
    template = _create_environment().get_template("page.html")
    return template.render(
        runs=[_build_run_context(run, _MAX_POINTS // len(detailed_runs)) for run in detailed_runs],
        overview=overview,
        omitted_run_count=len(runs) - len(detailed_runs),
        max_rows=_MAX_TABLE_ROWS,
        plotly=Markup(get_plotlyjs()),
        version=VERSION,
    )


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = formatting.escape_unprintable
    environment.filters["duration"] = formatting.format_duration
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _build_run_context(run: MergedRun, max_points: int) -> dict[str, object]:
    summary = run.summary
    charts = build_charts(run, _BUCKET_COUNT, max_points)
    return {
        **summary,
        "status_class": _STATUS_CSS_CLASSES.get(summary["status"], "info"),
        "stacks": [format_stacks(finding) for finding in summary["findings"]],
        "tiles": _build_tiles(summary),
        "time_components": tables.get_wall_time_breakdown(summary),
        "charts": charts,
        "notes": list_notes(summary),
        "plot_data": build_plot_data(run, charts),
        "epoch_table": tables.build_epoch_table(summary, _MAX_TABLE_METRICS),
        "node_table": tables.build_node_table(summary["nodes"]),
        "rank_table": tables.build_rank_table(summary["ranks"]),
        "hardware": {
            formatting.format_field_label(name): formatting.format_field_value(name, value)
            for name, value in run.nodes[0].hardware_summary.items()
            if value
        },
        "flat_config": get_flat_config(summary),
    }


def _build_tiles(run: RunSummary) -> dict[str, str]:
    """Return the formatted headline values that are known, by title."""
    main_phase: tables.Row = get_main_phase(run) or {}
    tiles: list[tuple[str, tables.Row, str]] = [
        ("wall time", run, "duration_seconds"),
        ("samples/s", main_phase, "samples_per_second"),
        ("median step time", main_phase, "step_median_seconds"),
        ("data wait", main_phase, "data_wait_percent"),
        ("peak memory", run, "memory_peak_bytes"),
        ("mean CPU cores", run, "cpu_cores"),
        ("GPU utilization", run, "gpu_utilization_percent"),
        ("GPU energy", run, "gpu_energy_joules"),
    ]
    return {
        title: formatting.format_field_value(field_name, source[field_name])
        for title, source, field_name in tiles
        if source.get(field_name) is not None
    }
