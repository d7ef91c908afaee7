"""Estimates a run's throughput and remaining time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.span_stats import SpanStats
from sysmon.analysis.model.timeline import SpansByPhase, Timeline

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import ProgressRecord
    from sysmon.schema.record_types.run import ProgressSection

_AVERAGED_EPOCH_COUNT = 3  # Enough to smooth out noise, and few enough to follow a change of speed.


def estimate_progress(timeline: Timeline, record: ProgressRecord) -> ProgressSection:
    """Return the estimates as of `record`, the latest. Rates cover only this launch of a resumed run."""
    epoch = record["epoch"]
    phase = record["phase"]
    spans = timeline.get_epoch_spans(epoch)
    current_span = spans.get(phase) or SpanStats()
    earlier_epochs = [timeline.epochs[number] for number in timeline.epochs if number not in (None, epoch)]
    # The first epoch has the warm-up, and may have been resumed midway, so it is only a last resort.
    reference_epochs = earlier_epochs[1:][-_AVERAGED_EPOCH_COUNT:] or earlier_epochs
    previous_spans = reference_epochs[-1] if reference_epochs else {}
    phase_eta = _estimate_phase_eta(record["progress"], current_span)
    epoch_eta = _estimate_epoch_eta(phase_eta, phase, spans, previous_spans)

    if len(earlier_epochs) < 2 and phase_eta is not None and phase != "validate":
        batch_count = record["progress"]["batches"]
        assert batch_count is not None
        other_seconds = sum(span.seconds for name, span in previous_spans.items() if name != phase)
        epoch_durations = [current_span.seconds / _count_batches(current_span) * batch_count + other_seconds]
    else:
        epoch_durations = [sum(span.seconds for span in spans.values()) for spans in reference_epochs]
    rates = current_span.get_rates(current_span.step_count)
    return {
        "elapsed_seconds": round(timeline.now - timeline.start_time, 3),
        "steps_per_second": rates["steps_per_second"],
        "samples_per_second": rates["samples_per_second"],
        "epoch_eta_seconds": None if epoch_eta is None or epoch is None else round(epoch_eta, 1),
        "run_eta_seconds": _estimate_run_eta(timeline, record, epoch_eta, epoch_durations),
    }


def _count_batches(span: SpanStats) -> int:
    """With gradient accumulation, there are more data waits than steps."""
    data_wait_count, _ = span.step_stats.events.get("data_wait", (0, None))
    return max(span.step_count, data_wait_count // span.rank_count)


def _estimate_phase_eta(progress: ProgressSection, span: SpanStats) -> float | None:
    batch_count = progress.get("batches")
    if not batch_count:
        return None
    completed_count = _count_batches(span)
    if not completed_count:
        return None
    return max(0, batch_count - progress["batch"]) * span.seconds / completed_count


def _estimate_epoch_eta(
    phase_eta: float | None, phase: str | None, spans: SpansByPhase, previous_spans: SpansByPhase
) -> float | None:
    """A phase without an ETA of its own is assumed to last as long as in the previous epoch."""
    remaining_seconds = {
        name: max(0.0, previous_span.seconds - spans.get(name, SpanStats()).seconds)
        for name, previous_span in previous_spans.items()
    }
    if phase_eta is not None:
        remaining_seconds[phase] = phase_eta
    return sum(remaining_seconds.values()) if remaining_seconds else None


def _estimate_run_eta(
    timeline: Timeline, record: ProgressRecord, epoch_eta: float | None, epoch_durations: list[float]
) -> float | None:
    """Return the seconds until the last epoch or the last step ends, whichever comes first."""
    if timeline.end:
        return None
    estimates = []
    remaining_epochs = _count_remaining_epochs(timeline, record)
    if remaining_epochs is not None and epoch_eta is not None and epoch_durations:
        estimates.append(epoch_eta + remaining_epochs * sum(epoch_durations) / len(epoch_durations))
    last_step = record["progress"].get("last_step")
    if last_step and record["step"] is not None:
        completed_steps = record["step"] - (timeline.first_step or 0)
        startup_seconds = timeline.startup_span.seconds if timeline.startup_span else 0
        training_seconds = timeline.now - timeline.start_time - startup_seconds
        if completed_steps > 0:
            estimates.append(max(0, last_step - record["step"]) * training_seconds / completed_steps)
    return round(min(estimates), 1) if estimates else None


def _count_remaining_epochs(timeline: Timeline, record: ProgressRecord) -> int | None:
    """Return the number of epochs after the current one, or None if it is unknown."""
    epoch = record["epoch"]
    epoch_count = record["progress"].get("epochs")
    if epoch is None or not epoch_count:
        return None
    last_epoch = record["progress"]["last_epoch"]
    if last_epoch is None:
        first_epoch = next((number for number in timeline.epochs if number is not None), epoch)
        counts_from_one = first_epoch == 1 or epoch == epoch_count
        last_epoch = epoch_count if counts_from_one else epoch_count - 1
    return max(0, last_epoch - epoch)
