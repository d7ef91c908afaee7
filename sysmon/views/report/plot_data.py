"""Converts a run's charts to the JSON that page.js plots, in readable units."""

from collections.abc import Sequence
from typing import NamedTuple

from sysmon import formatting
from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.protocol.json_values import JsonObject
from sysmon.schema.fields import get_unit
from sysmon.views.report.charts import Chart, RunCharts

_MAX_TITLE_LENGTH = 60
_MAX_LIMIT_RATIO = 5  # A limit further above the data would flatten the lines, so it is not drawn.
_MIN_TIME_AXIS_UNITS = 5  # The time axis uses the largest unit that still gives several ticks.
_MAX_SECONDS_IN_MILLISECONDS = 2  # Milliseconds keep the tick labels of shorter durations integral.


class _Unit(NamedTuple):
    name: str
    size: float  # In the field's own unit.


def build_plot_data(run: MergedRun, charts: RunCharts) -> JsonObject:
    duration_seconds = run.end_time - run.start_time
    time_unit = _choose_time_unit(duration_seconds)
    markers = [
        {"x": _scale_time(marker.seconds, time_unit), "label": marker.kind, "isFailure": False}
        for marker in charts.finding_markers
    ]
    if run.failure_time:
        failure_x = _scale_time(run.failure_time - run.start_time, time_unit)
        markers.append({"x": failure_x, "label": run.summary["status"].replace("_", " "), "isFailure": True})
    phase_indexes = {
        phase["phase"]: index for index, phase in enumerate(run.summary["phases"]) if phase["phase"]
    }
    return {
        "timeUnit": time_unit.name,
        "duration": _scale_time(duration_seconds, time_unit),
        "groups": [
            [_convert_chart(chart, time_unit) for chart in group]
            for group in (charts.resources, charts.metrics)
            if group
        ],
        # Arrays instead of objects, because there can be thousands of intervals.
        "phaseIntervals": [
            [
                _scale_time(start, time_unit),
                _scale_time(end, time_unit),
                epoch,
                phase_indexes.get(phase or ""),
            ]
            for start, end, epoch, phase in charts.phase_intervals
        ],
        "markers": markers,
    }


def _convert_chart(chart: Chart, time_unit: _Unit) -> JsonObject:
    max_value = max(series.max_magnitude for series in chart.series)
    visible_limit = None
    note = None
    if chart.limit:
        note = f"limit {formatting.format_field_value(chart.unit, chart.limit)}"
        if chart.limit <= _MAX_LIMIT_RATIO * max_value:
            visible_limit = chart.limit
        else:
            note += ", above the axis range"
    unit = _choose_value_unit(chart.unit, max(max_value, visible_limit or 0))
    return {
        "title": formatting.truncate_text(chart.title, _MAX_TITLE_LENGTH),
        "unit": unit.name,
        "lines": [
            {
                "name": formatting.truncate_text(series.name),
                "x": [_scale_time(seconds, time_unit) for seconds in series.times],
                "y": _scale_values(series.values, unit),
                "band": [_scale_values(edge, unit) for edge in series.band],
            }
            for series in chart.series
        ],
        "limit": visible_limit / unit.size if visible_limit else None,
        "note": note,
    }


def _scale_time(seconds: float, unit: _Unit) -> float:
    """Convert to `unit`, and round to reduce the size of the page."""
    return float(f"{seconds / unit.size:.6g}")


def _scale_values(values: Sequence[float | None], unit: _Unit) -> list[float | None]:
    """Convert to `unit`, and round to reduce the size of the page."""
    return [float(f"{value / unit.size:.5g}") if value else value for value in values]


def _choose_time_unit(duration_seconds: float) -> _Unit:
    for unit in (_Unit("hours", 3600), _Unit("minutes", 60)):
        if duration_seconds > _MIN_TIME_AXIS_UNITS * unit.size:
            return unit
    return _Unit("seconds", 1)


def _choose_value_unit(field_suffix: str, max_value: float) -> _Unit:
    if field_suffix.startswith("bytes"):
        name, size = formatting.get_byte_unit(max_value)
        return _Unit(f"{name}/s" if field_suffix == "bytes_per_second" else name, size)
    if field_suffix == "seconds":
        return _Unit("ms", 1e-3) if max_value < _MAX_SECONDS_IN_MILLISECONDS else _Unit("s", 1)
    return _Unit(get_unit(field_suffix) or "", 1)
