"""Updates a run and one of its ranks with an event, and decides whether the event gets a record."""

from time import monotonic, time

from sysmon.protocol.event_names import (
    BOUNDARY_EVENTS,
    CLIENT_STATE_EVENTS,
    COUNTED_EVENTS,
    EPOCH_GROUP,
    LOG_EVENT,
    TIMED_EVENTS,
)
from sysmon.protocol.note_codes import DESCRIPTIONS as NOTE_DESCRIPTIONS
from sysmon.protocol.position import Position
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.event import Event
from sysmon.schema.transitions import Transition
from sysmon.tracking.rank_state import RankState
from sysmon.tracking.run_state import RunEvent, RunState

# A deferred (`quiet`) event is read within this time. One that seems older was timed with another clock.
_MAX_DEFERRED_DELAY_SECONDS = 1.0
# Bounds the memory of `boundary_counts` if a trainer keeps generating phase names.
_MAX_BOUNDARY_KINDS = 256
_EVENTS_WITHOUT_STATS = BOUNDARY_EVENTS | CLIENT_STATE_EVENTS | {LOG_EVENT}


def apply_rank_event(run: RunState, rank: RankState, event: Event, event_time: float) -> RunEvent | None:
    """Apply `event` at the Unix time `event_time`. Return None if it needs no record of its own."""
    name = event.event
    previous = rank.position
    position = rank.update_position(event, event_time)
    current = rank.position
    _update_run_fields(run, event, event_time)

    is_new_boundary = name in BOUNDARY_EVENTS and _register_boundary(run, rank, name, position.phase)
    # An end event for another epoch or phase than the current one needs the tags of its own record.
    is_coalesced = (
        event.may_coalesce
        and rank.should_coalesce(event)
        and (
            name.endswith("_start") or (position.epoch, position.phases) == (previous.epoch, previous.phases)
        )
    )
    coalesced_boundary = name if is_new_boundary and is_coalesced else None
    has_moved = (current.epoch, current.phase) != (previous.epoch, previous.phase)
    if coalesced_boundary or (has_moved and run.is_distributed):
        transition = Transition(
            round(event_time, 6), rank.number, coalesced_boundary, current.epoch, current.phase, current.step
        )
        run.activity.add_transition(transition, is_coalesced=is_coalesced)
        run.is_snapshot_pending |= is_coalesced

    if event.tally:
        _accumulate_step_stats(run, rank, event.tally)
    elif name not in _EVENTS_WITHOUT_STATS:
        _accumulate_step_stats(run, rank, rank.create_step_stats(event, position, event_time))
    if event.batch is not None or event.batches is not None:
        rank.set_phase_progress(event, position.phase)

    if name == LOG_EVENT:
        return _create_log_event(run, rank, event.at or position, event.group)
    if name in CLIENT_STATE_EVENTS or (name in COUNTED_EVENTS and rank is not run.lead_rank):
        return None
    if name in BOUNDARY_EVENTS and not is_new_boundary:
        return None
    if is_coalesced:
        return _create_log_event(run, rank, position, EPOCH_GROUP) if event.metrics else None
    always_record = name in BOUNDARY_EVENTS or bool(event.arrays)
    return RunEvent(name, run, position, {"rank": rank.number}, always_record=always_record)


def _update_run_fields(run: RunState, event: Event, event_time: float) -> None:
    """Update the fields of `run` that do not depend on which rank sent `event`."""
    run.world_size = event.world_size or run.world_size
    run.child_peak_bytes = max(run.child_peak_bytes, event.child_peak_bytes or 0)
    delay_seconds = min(max(0.0, time() - event_time), _MAX_DEFERRED_DELAY_SECONDS) if event.quiet else 0
    run.last_event_time = max(run.last_event_time or 0, monotonic() - delay_seconds)
    run.recorded_inactive_seconds = 0
    if event.note in NOTE_DESCRIPTIONS and event.note not in run.note_codes:
        run.note_codes += (event.note,)
    if event.epochs or event.last_step or event.last_epoch is not None:
        run.planned_totals = {
            "epochs": event.epochs,
            "last_epoch": event.last_epoch,
            "last_step": event.last_step,
        }


def _register_boundary(run: RunState, rank: RankState, event_name: str, phase: str | None) -> bool:
    """Count a boundary. Return whether `rank` is the lead rank, and no earlier lead rank has passed it."""
    key = (event_name, phase)
    if key not in rank.boundary_counts and len(rank.boundary_counts) >= _MAX_BOUNDARY_KINDS:
        return rank is run.lead_rank
    rank.boundary_counts[key] += 1
    if rank is not run.lead_rank or rank.boundary_counts[key] <= run.boundary_counts[key]:
        return False
    run.boundary_counts[key] = rank.boundary_counts[key]
    return True


def _accumulate_step_stats(run: RunState, rank: RankState, stats: StepStats) -> None:
    rank.accumulate_step_stats(stats)
    if step_count := stats.step_count:
        stats.steps_by_rank = {str(rank.number): step_count}
    if len(run.ranks) > 1:
        stats.seconds_by_rank = {
            name: {str(rank.number): seconds}
            for name in TIMED_EVENTS
            if (seconds := stats.get_total_seconds(name)) is not None
        }
    run.activity.add_step_stats(stats)


def _create_log_event(run: RunState, rank: RankState, position: Position, group: str | None) -> RunEvent:
    return RunEvent(LOG_EVENT, run, position, {"rank": rank.number, "group": group}, skip_snapshot=True)
