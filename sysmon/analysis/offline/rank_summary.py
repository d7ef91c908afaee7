"""Summarizes each rank of a node."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.span_stats import SpanStats
from sysmon.analysis.run_analyzer import RunAnalyzer
from sysmon.protocol.step_stats import StepStats

if TYPE_CHECKING:
    from sysmon.schema.record_types.summary import RankSummary

_MEAN_SECONDS_DIGITS = 7  # As in a phase summary's `step_mean_seconds`.


def summarize_ranks(analyzer: RunAnalyzer, main_phase: str | None) -> list[RankSummary]:
    """Step counts and durations cover `main_phase`. Peak memory is the maximum over all snapshots."""
    timeline = analyzer.timeline
    main_phase_spans = (spans[main_phase] for spans in timeline.epochs.values() if main_phase in spans)
    step_stats = SpanStats.sum_spans(main_phase_spans).step_stats
    latest_sections = {section["rank"]: section for section in timeline.job.get("ranks", ())}
    ranks = sorted({*latest_sections, *map(int, step_stats.steps_by_rank)})
    summaries: list[RankSummary] = []
    for rank in ranks:
        latest = latest_sections.get(rank)
        rank_key = str(rank) if len(ranks) > 1 else None
        summaries.append(
            {
                "rank": rank,
                "host": timeline.host,
                "status": latest.get("status") if latest else None,
                "epoch": latest.get("epoch") if latest else None,
                "phase": latest.get("phase") if latest else None,
                "step": latest.get("step") if latest else None,
                "steps": step_stats.steps_by_rank.get(str(rank), 0),
                "step_mean_seconds": _get_mean_seconds(step_stats, "step", rank_key),
                "data_wait_mean_seconds": _get_mean_seconds(step_stats, "data_wait", rank_key),
                "forward_mean_seconds": _get_mean_seconds(step_stats, "forward_pass", rank_key),
                "backward_mean_seconds": _get_mean_seconds(step_stats, "backward_pass", rank_key),
                "cpu_seconds": latest.get("cpu_seconds") if latest else None,
                "memory_peak_bytes": analyzer.history.peak_memory_by_rank.get(rank),
            }
        )
    return summaries


def _get_mean_seconds(step_stats: StepStats, event_name: str, rank_key: str | None) -> float | None:
    """Return the event's mean duration on one rank. `rank_key` is None if the node has only that rank."""
    if rank_key is None:
        mean_seconds = step_stats.get_mean_seconds(event_name)
    else:
        total_seconds = step_stats.seconds_by_rank.get(event_name, {}).get(rank_key)
        step_count = step_stats.steps_by_rank.get(rank_key)
        mean_seconds = total_seconds / step_count if total_seconds and step_count else None
    return round(mean_seconds, _MEAN_SECONDS_DIGITS) if mean_seconds else None
