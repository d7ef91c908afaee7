"""Renders one frame of `sysmon top`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from sysmon import formatting
from sysmon.analysis.dashboard_state import RunStatus
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.verdict import FAILURE_STATUSES
from sysmon.views.tables import Column, Row, build_table
from sysmon.views.tail import format_progress
from sysmon.views.top import widgets
from sysmon.views.top.widgets import create_text

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.records import SnapshotRecord

_SEVERITY_COLORS = {"info": "cyan", "warning": "yellow", "critical": "red"}
# These limits fit a run with 8 GPUs and 8 ranks on a terminal of 80 columns and 24 rows.
_MAX_OTHER_RUNS = 4
_MAX_VERDICT_LINES = 3
_MAX_BRIEF_VERDICT_LINES = 2
_MAX_METRICS = 32
_MAX_METRIC_LINES = 3
_MIN_ROWS_TO_WRAP_METRICS = 30
_MAX_LINES_PER_FINDING = 4
_MAX_RESERVED_FINDING_ROWS = 3
_MAX_PHASE_WIDTH = 13
_MAX_UTILIZATION_WIDTH = 5
_GAUGE_ROW_COUNT = 2

_GPU_COLUMNS = {
    "gpu": Column("index", str),
    "util": Column("utilization", str),
    "memory": Column("memory", str),
    "W": Column("power_watts", "{:.0f}".format),
    "C": Column("temperature_celsius", "{:.0f}".format),
}
_RANK_COLUMNS = {
    "rank": Column("rank", str),
    "epoch": Column("epoch", str),
    "phase": Column("phase"),
    "step": Column("step", str),
    "cores": Column("cpu_cores", "{:.1f}".format),
    "memory": Column("memory_bytes", formatting.format_bytes),
}


class FrameRenderer:
    """Lays out at most `height` lines for the width and the encoding of `console`."""

    def __init__(self, console: Console, height: int) -> None:
        self._console = console
        self._height = height

    def render_frame(self, title: str, warning: str | None, runs: list[RunStatus], host: RunStatus) -> Text:
        """Show the first of `runs` in full, and only the headings of the others."""
        header = [create_text(title, "dim")]
        if warning:
            header.append(create_text(warning, "bold reverse red"))
        footer = self._render_other_runs(runs[1:])
        available_rows = self._height - len(header) - len(footer)
        body = self._render_body(runs[0] if runs else None, host, available_rows)
        lines = (header + body[:available_rows] + footer)[: self._height]
        options = self._console.options
        for line in lines:
            line.truncate(options.max_width, overflow="crop" if options.ascii_only else "ellipsis")
        return Text("\n", no_wrap=True).join(lines)

    def _render_other_runs(self, runs: list[RunStatus]) -> list[Text]:
        lines = []
        for run in runs[:_MAX_OTHER_RUNS]:
            lines += self._render_heading(run, is_brief=True)
        if len(runs) > _MAX_OTHER_RUNS:
            lines.append(create_text(f"and {len(runs) - _MAX_OTHER_RUNS} more runs", "dim"))
        return lines

    def _render_body(self, run: RunStatus | None, host: RunStatus, available_rows: int) -> list[Text]:
        """Show the host's resources if there is no run, or if the run has no snapshot."""
        if run and (run.snapshot or not host.snapshot):
            return self._render_run(run, available_rows)
        lines = (
            self._render_run(run, available_rows // 2) if run else [create_text("No run is being recorded.")]
        )
        table_rows = available_rows - len(lines) - _GAUGE_ROW_COUNT
        return lines + self._render_gauges(host) + widgets.render_table(_format_gpu_table(host), table_rows)

    def _render_run(self, run: RunStatus, available_rows: int) -> list[Text]:
        lines = self._render_heading(run) + self._render_gauges(run)
        if metrics := run.metrics:
            max_lines = _MAX_METRIC_LINES if available_rows >= _MIN_ROWS_TO_WRAP_METRICS else 1
            metrics_text = formatting.format_metrics(metrics, _MAX_METRICS)
            lines += widgets.wrap_text(self._console, metrics_text, "", max_lines)
        findings = run.findings
        reserved_rows = min(len(findings), _MAX_RESERVED_FINDING_ROWS) + 1
        lines += widgets.render_table_pair(
            self._console,
            _format_gpu_table(run),
            _format_rank_table(run),
            max_rows=available_rows - len(lines) - reserved_rows,
        )
        return lines + self._render_findings(findings, available_rows - len(lines))

    def _render_findings(self, findings: list[Finding], available_rows: int) -> list[Text]:
        """Wrap each finding only so far that every later finding still has one row."""
        lines: list[Text] = []
        for number, finding in enumerate(findings, 1):
            unreserved_rows = available_rows - len(lines) - (len(findings) - number)
            max_lines = max(1, min(_MAX_LINES_PER_FINDING, unreserved_rows))
            text = f"{finding.severity.upper()} {finding.kind}: {finding.message} {finding.advice}"
            lines += widgets.wrap_text(self._console, text, _SEVERITY_COLORS[finding.severity], max_lines)
        return lines

    def _render_heading(self, run: RunStatus, *, is_brief: bool = False) -> list[Text]:
        """Return the verdict of a run that has ended, or the position and progress of an active run."""
        if summary := run.final_summary:
            style = "bold red" if summary["status"] in FAILURE_STATUSES else "bold green"
            max_lines = _MAX_BRIEF_VERDICT_LINES if is_brief else _MAX_VERDICT_LINES
            return widgets.wrap_text(self._console, f"{run.name}: {summary['verdict']}", style, max_lines)
        first_line = self._render_position(run)
        if is_brief and (findings := run.findings):
            most_severe = findings[0]
            first_line += create_text(f"  {most_severe.kind}", _SEVERITY_COLORS[most_severe.severity])
        progress = run.progress
        label = "  ".join(format_progress(progress | run.rates))
        if batch_count := progress.get("batches"):
            bar = widgets.render_progress_bar(self._console, progress["batch"], batch_count, label)
            return [first_line, bar]
        return [first_line, create_text(label)] if label else [first_line]

    def _render_position(self, run: RunStatus) -> Text:
        progress = run.progress
        fields = [formatting.format_position(run.latest_record or {}) or "starting"]
        if progress.get("epochs"):
            fields.append(f"of {progress['epochs']} epochs")
        if progress.get("elapsed_seconds") is not None:
            fields.append(f"for {formatting.format_duration(round(progress['elapsed_seconds']))}")
        name = create_text(run.name, "bold")
        name.truncate(self._console.width // 3)
        return name + create_text("  " + "  ".join(fields))

    def _render_gauges(self, status: RunStatus) -> list[Text]:
        """Return the CPU and memory sparklines of the job, or of the host if the job has no processes."""
        if not status.snapshot:
            return []
        if status.job.get("processes"):
            return self._render_job_gauges(status, status.job)
        return self._render_host_gauges(status, status.snapshot)

    def _render_host_gauges(self, status: RunStatus, snapshot: SnapshotRecord) -> list[Text]:
        memory = snapshot.get("memory")
        total_bytes = memory.get("total_bytes") if memory else None
        cpu_history = _get_history(status, "host_cpu_percent")
        memory_history = _get_history(status, "host_memory_bytes")
        cpu_label = f"host cpu {formatting.format_percent(_get_latest_value(cpu_history))}"
        memory_label = f"host mem {formatting.format_usage(_get_latest_value(memory_history), total_bytes)}"
        return [
            widgets.render_sparkline(self._console, cpu_label, cpu_history, limit=100),
            widgets.render_sparkline(
                self._console, memory_label, memory_history, total_bytes, highlight_near_limit=True
            ),
        ]

    def _render_job_gauges(self, run: RunStatus, job: JobSection) -> list[Text]:
        cpu_limit = job["cpu_limit_cores"]
        memory_limit = job["memory_limit_bytes"]
        cpu_history = _get_history(run, "cpu_cores")
        if summary := run.final_summary:
            cpu_label = f"mean {formatting.format_cores(summary['cpu_cores'], cpu_limit)} cores"
            memory_label = f"peak {formatting.format_bytes(summary['memory_peak_bytes'])}"
        else:
            cpu_label = f"cores {formatting.format_cores(_get_latest_value(cpu_history), cpu_limit)}"
            if job["cpu_throttled_percent"]:
                cpu_label += f" throttled {formatting.format_percent(job['cpu_throttled_percent'])}"
            memory_label = f"mem   {formatting.format_bytes(job['memory_bytes'])}"
        memory_label += f" of {formatting.format_bytes(memory_limit)}"
        memory_history = _get_history(run, "memory_peak_bytes")
        return [
            widgets.render_sparkline(self._console, cpu_label, cpu_history, cpu_limit),
            widgets.render_sparkline(
                self._console, memory_label, memory_history, memory_limit, highlight_near_limit=True
            ),
        ]


def _get_history(status: RunStatus, metric_name: str) -> list[float | None]:
    return [sample.get(metric_name) for sample in status.history]


def _get_latest_value(history: list[float | None]) -> float | None:
    return next((value for value in reversed(history) if value is not None), None)


def _format_gpu_table(status: RunStatus) -> list[str]:
    rows: list[Row] = []
    for gpu in status.gpus:
        if gpu["in_job"] is False:
            continue
        utilization = gpu.get("fault") or formatting.format_percent(gpu["utilization_percent"])
        rows.append(
            {
                **gpu,
                "utilization": formatting.escape_unprintable(utilization)[:_MAX_UTILIZATION_WIDTH],
                "memory": formatting.format_usage(gpu["memory_used_bytes"], gpu["memory_total_bytes"]),
            }
        )
    return build_table(_GPU_COLUMNS, rows).format_lines() if rows else []


def _format_rank_table(run: RunStatus) -> list[str]:
    # Unlike `run.job`, the latest record also has the final status of the ranks.
    record = run.latest_record
    latest_job = record.get("job") if record and record["type"] == "snapshot" else None
    rows: list[Row] = []
    for rank in (latest_job or run.job).get("ranks") or ():
        is_running = rank["status"] == "running"
        phase = formatting.truncate_text(rank["phase"], _MAX_PHASE_WIDTH) if is_running else rank["status"]
        rows.append({**rank, "phase": phase})
    return build_table(_RANK_COLUMNS, rows, required_column_count=4).format_lines() if rows else []
