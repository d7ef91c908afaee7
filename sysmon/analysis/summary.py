"""Builds the summaries of a phase, an epoch and a run."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from sysmon.analysis.model.phase_tracker import EMPTY_SPAN_KEY
from sysmon.analysis.model.span_stats import (
    GPU_UTILIZATION_FIELD,
    HOST_GPU_UTILIZATION_FIELD,
    UNATTRIBUTED_GPU_SECONDS,
    SpanStats,
)
from sysmon.analysis.model.timeline import SpansByPhase, Timeline
from sysmon.analysis.model.verdict import determine_verdict
from sysmon.analysis.run_analyzer import RunAnalyzer

if TYPE_CHECKING:
    from sysmon.schema.record_types.run import PositionTags
    from sysmon.schema.record_types.summary import (
        EpochRow,
        EpochSummary,
        HostUsage,
        PhaseRow,
        PhaseSummary,
        RunOverview,
        RunSummary,
        RunSummaryExtras,
        RunTotals,
        SpanTotals,
    )

    class _OverviewWithEpochs(RunOverview, RunSummaryExtras, total=False):
        epochs: list[EpochSummary]


# GPU totals omit the time in which they were null. Beyond this fraction they would misrepresent the span.
_MAX_UNATTRIBUTED_GPU_FRACTION = 0.05
_MIN_RATE_SECONDS = 0.09  # The kernel counts CPU time in ticks of 10 ms.


def summarize_phase(phase: str | None, span: SpanStats) -> PhaseSummary:
    stats = span.step_stats
    return {
        "phase": phase,
        **_build_totals(span, [span]),
        "step_mean_seconds": _round_optional(stats.get_mean_seconds("step"), 7),
        "step_median_seconds": stats.get_step_percentile(0.5),
        "step_p95_seconds": stats.get_step_percentile(0.95),
        "step_worst_seconds": stats.step_worst_seconds,
        "events": {
            name: {"count": count, "seconds": _round_optional(seconds, 6)}
            for name, (count, seconds) in stats.events.items()
        },
        "metrics": span.get_metrics(),
    }


def summarize_epoch(epoch: int | None, spans: SpansByPhase) -> EpochSummary:
    reported_spans = _filter_reported_phases(spans)
    if epoch is None:  # Time outside any epoch and phase belongs to the run, not to this entry.
        counted_spans = list(reported_spans.values())
        other_span = SpanStats()
    else:
        counted_spans = list(spans.values())
        other_span = _get_unreported_span(spans)
    return {
        "epoch": epoch,
        **_build_totals(SpanStats.sum_spans(counted_spans), counted_spans),
        "other_seconds": round(other_span.seconds, 3),
        "metrics": other_span.get_metrics(),
        "phases": [summarize_phase(phase, span) for phase, span in reported_spans.items()],
    }


def summarize_run(analyzer: RunAnalyzer, *, is_running: bool = False) -> RunSummary:
    """`is_running` means that the recording is still being written."""
    timeline = analyzer.timeline
    status, verdict = determine_verdict(timeline, analyzer.termination, is_running=is_running)
    last_position: PositionTags = timeline.latest_record
    if status == "finished" and timeline.phase_tracker.last_position:
        last_position = timeline.phase_tracker.last_position
    extras: RunSummaryExtras = {}
    if timeline.merged_epoch_count:
        extras["epochs_left_out"] = timeline.merged_epoch_count
    return {
        "run": timeline.name,
        "run_id": timeline.run_id,
        "host": timeline.host,
        "started": timeline.start_timestamp,
        "status": status,
        "verdict": verdict,
        "end": timeline.end,
        "last": {
            "epoch": last_position["epoch"],
            "phase": last_position["phase"],
            "step": last_position["step"],
        },
        **timeline.metadata,
        "note_codes": list(timeline.latest_record.get("note_codes", ())),
        "memory_limit_bytes": timeline.job.get("memory_limit_bytes"),
        "cpu_limit_cores": timeline.job.get("cpu_limit_cores"),
        **summarize_timelines([timeline]),
        **extras,
        "findings": [finding.to_json() for finding in analyzer.findings],
    }


def summarize_run_overview(analyzer: RunAnalyzer) -> RunOverview:
    """Return the run's summary without its epochs, which have summary records of their own."""
    overview: _OverviewWithEpochs = {**summarize_run(analyzer)}
    del overview["epochs"]
    overview.pop("epochs_left_out", None)
    return overview


def summarize_timelines(timelines: list[Timeline]) -> RunTotals:
    """Return the totals of a run with one timeline per node. Durations are those of the first."""
    epochs = _merge_node_epochs(timelines)
    phases = _sum_phases(timelines, epochs)
    startup_span = SpanStats.merge_nodes([timeline.startup_span or SpanStats() for timeline in timelines])
    all_spans = [*phases.values(), startup_span]
    other_span = _get_unreported_span(epochs.get(None, {}))
    shutdown_seconds = _get_shutdown_seconds(timelines[0]) if other_span.seconds else 0
    reported_phases = _filter_reported_phases(phases)
    gap_seconds = 0 if None in reported_phases else _get_unreported_span(phases).seconds - shutdown_seconds
    return {
        **_build_totals(SpanStats.sum_spans(all_spans), all_spans),
        "startup_seconds": round(startup_span.seconds, 3),
        "other_seconds": round(other_span.seconds - shutdown_seconds, 3),
        "gap_seconds": round(gap_seconds, 3),
        "shutdown_seconds": round(shutdown_seconds, 3),
        "metrics": other_span.get_metrics(),
        "phases": [summarize_phase(phase, span) for phase, span in reported_phases.items()],
        "epochs": [summarize_epoch(epoch, epochs[epoch]) for epoch in _list_reported_epochs(epochs)],
    }


def get_main_phase(run: RunSummary) -> PhaseSummary | None:
    """Return the phase that has the training steps, or None if no phase has steps."""
    phases = [phase for phase in run["phases"] if phase["steps"]]
    return max(phases, key=lambda phase: (phase["phase"] == "train", phase["duration_seconds"]), default=None)


def list_phase_rows(epoch: EpochSummary) -> list[PhaseRow]:
    """Return a row per phase, and one for any metrics that were logged outside the phases."""
    if not epoch["phases"]:
        epoch_row: EpochRow = {**epoch, "phase": None}
        return [epoch_row]
    rows: list[PhaseRow] = list(epoch["phases"])
    if epoch["metrics"]:
        rows.append({"phase": None, "duration_seconds": epoch["other_seconds"], "metrics": epoch["metrics"]})
    return rows


def _merge_node_epochs(timelines: list[Timeline]) -> dict[int | None, SpansByPhase]:
    epochs = dict.fromkeys(
        epoch for timeline in timelines for epoch in (*timeline.epochs, timeline.phase_tracker.span_key[0])
    )
    return {
        epoch: _merge_node_phases([timeline.get_epoch_spans(epoch) for timeline in timelines])
        for epoch in epochs
    }


def _merge_node_phases(nodes: list[SpansByPhase]) -> SpansByPhase:
    phases = dict.fromkeys(phase for spans in nodes for phase in spans)
    return {
        phase: SpanStats.merge_nodes([spans[phase] for spans in nodes if phase in spans]) for phase in phases
    }


def _sum_phases(timelines: list[Timeline], epochs: dict[int | None, SpansByPhase]) -> SpansByPhase:
    """Return each phase's sum over all epochs, in order of first occurrence."""
    groups: dict[str | None, list[SpanStats]] = {
        phase: [] for timeline in timelines for phase in timeline.phase_tracker.phases
    }
    for spans in (timelines[0].merged_spans, *epochs.values()):
        for phase, span in spans.items():
            groups[phase].append(span)
    return {phase: _sum_epochs(spans) for phase, spans in groups.items() if spans}


def _sum_epochs(spans: list[SpanStats]) -> SpanStats:
    """Each metric is that of the last epoch that had it, since a mean over all epochs says little."""
    latest_metrics = {name: float(value) for span in spans for name, value in span.get_metrics().items()}
    return replace(SpanStats.sum_spans(spans), reported_metrics=latest_metrics)


def _get_shutdown_seconds(timeline: Timeline) -> float:
    """Return the time from the end of the last epoch or phase to the end of the run, or 0."""
    if timeline.end and timeline.startup_span and timeline.phase_tracker.span_key == EMPTY_SPAN_KEY:
        return timeline.now - timeline.phase_tracker.span_start_time
    return 0


def _list_reported_epochs(epochs: dict[int | None, SpansByPhase]) -> list[int | None]:
    """Work outside any epoch comes last."""
    reported_epochs: list[int | None] = [epoch for epoch in epochs if epoch is not None]
    if _filter_reported_phases(epochs.get(None, {})):
        reported_epochs.append(None)
    return reported_epochs


def _filter_reported_phases(spans: SpansByPhase) -> SpansByPhase:
    """Time outside any phase gets an entry only if it has steps or data waits."""
    return {
        phase: span
        for phase, span in spans.items()
        if phase is not None or span.step_count or span.data_wait_seconds
    }


def _get_unreported_span(spans: SpansByPhase) -> SpanStats:
    """Return the span outside any phase if it gets no entry, and otherwise an empty span."""
    if None in spans and None not in _filter_reported_phases(spans):
        return spans[None]
    return SpanStats()


def _build_totals(total: SpanStats, spans: list[SpanStats]) -> SpanTotals:
    """`total` is the sum of `spans`."""
    step_count = sum(span.step_count for span in spans)
    data_wait_seconds, data_wait_percent = _sum_data_wait(spans)
    usage = total.usage_totals
    totals: SpanTotals = {
        "duration_seconds": round(total.seconds, 3),
        "steps": step_count,
        "samples": total.step_stats.samples,
        **total.get_rates(step_count),
        "data_wait_seconds": _round_optional(data_wait_seconds, 4),
        "data_wait_percent": _round_optional(data_wait_percent, 2),
        "cpu_seconds": _round_optional(usage.get("cpu_seconds"), 3),
        "cpu_cores": _get_cores(total, "cpu_seconds"),
        "memory_peak_bytes": total.peaks.get("memory_peak_bytes"),
        "gpu_memory_peak_bytes": total.peaks.get("gpu_memory_peak_bytes"),
        "gpu_utilization_percent": total.get_mean(GPU_UTILIZATION_FIELD, 1),
        "gpu_energy_joules": _round_optional(usage.get("gpu_energy_joules"), 1),
        "read_bytes": round(usage["read_bytes"]) if "read_bytes" in usage else None,
        "write_bytes": round(usage["write_bytes"]) if "write_bytes" in usage else None,
        **_get_host_usage(total),
    }
    if usage.get(UNATTRIBUTED_GPU_SECONDS, 0) > _MAX_UNATTRIBUTED_GPU_FRACTION * total.seconds:
        totals["gpu_memory_peak_bytes"] = None
        totals["gpu_utilization_percent"] = None
        totals["gpu_energy_joules"] = None
    return totals


def _sum_data_wait(spans: list[SpanStats]) -> tuple[float | None, float | None]:
    """Return the data wait in seconds, and as a percentage of the spans in which it was measured."""
    wait_seconds = []
    measured_seconds = []
    for span in spans:
        if (seconds := span.data_wait_seconds) is not None:
            wait_seconds.append(seconds)
            measured_seconds.append(span.seconds)
    if not wait_seconds:
        return None, None
    if not sum(measured_seconds):
        return sum(wait_seconds), None
    return sum(wait_seconds), min(100, 100 * sum(wait_seconds) / sum(measured_seconds))


def _get_host_usage(span: SpanStats) -> HostUsage:
    """Return no keys unless the run has no process to measure."""
    if "host_memory_peak_bytes" not in span.peaks:
        return {}
    return {
        "host_cpu_seconds": _round_optional(span.usage_totals.get("host_cpu_seconds"), 3),
        "host_cpu_cores": _get_cores(span, "host_cpu_seconds"),
        "host_memory_peak_bytes": span.peaks["host_memory_peak_bytes"],
        "host_gpu_memory_peak_bytes": span.peaks.get("host_gpu_memory_peak_bytes"),
        "host_gpu_utilization_percent": span.get_mean(HOST_GPU_UTILIZATION_FIELD, 1),
        "host_gpu_energy_joules": _round_optional(span.usage_totals.get("host_gpu_energy_joules"), 1),
    }


def _get_cores(span: SpanStats, counter_name: str) -> float | None:
    return span.get_mean(counter_name, 2) if span.seconds >= _MIN_RATE_SECONDS else None


def _round_optional(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
