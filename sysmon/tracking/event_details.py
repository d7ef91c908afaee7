"""Builds the record details of client events and of terminations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.protocol.json_values import to_json_number
from sysmon.schema.event import Event
from sysmon.schema.records import format_timestamp
from sysmon.tracking.rank_state import RankState, Termination
from sysmon.tracking.run_state import RunEvent, RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.run import EndSection
    from sysmon.schema.record_types.tags import RecordDetails


def create_opening_events(
    run: RunState, rank: RankState, event: Event, run_event: RunEvent | None
) -> list[RunEvent]:
    """Return the events to record for `event`, which opened or adopted `run` and resulted in `run_event`."""
    if event.event == "run_start" and not run.root_processes:
        return [attach_event_details(run_event, event)] if run_event else []
    # The client's first record must describe the run, even if that record is not a `run_start`.
    if run.root_processes:
        name = "run_named"
    elif event.event == "run_resume":
        name = "run_resume"
    else:
        name = "run_open"
    position = run_event.position if run_event else rank.position
    details: RecordDetails = {"rank": rank.number, **get_run_description(event)}
    run_events = [RunEvent(name, run, position, details, skip_snapshot=True)]
    if run_event and run_event.name != "run_start":
        run_events.append(attach_event_details(run_event, event))
    return run_events


def attach_event_details(run_event: RunEvent, event: Event) -> RunEvent:
    """Return a copy of `run_event` that also has the details of `event`."""
    details = run_event.details | get_event_details(event)
    if run_event.name == "run_start":
        details |= get_run_description(event)
    return run_event._replace(details=details)


def get_event_details(event: Event) -> RecordDetails:
    details: RecordDetails = {} if event.time is None else {"event_time": format_timestamp(event.time)}
    if event.metrics:
        details["metrics"] = {name: to_json_number(value) for name, value in event.metrics.items()}
    if event.arrays:
        details["arrays"] = event.arrays
    if event.error and event.event != "run_end":
        details["error"] = event.error
    return details


def get_run_description(event: Event) -> RecordDetails:
    description: RecordDetails = {}
    if event.command is not None:
        description["command"] = event.command
    if event.epochs is not None:
        description["epochs"] = event.epochs
    if event.world_size is not None:
        description["world_size"] = event.world_size
    if event.tasks is not None:
        description["tasks"] = event.tasks
    if event.slurm_job_id is not None:
        description["slurm_job_id"] = event.slurm_job_id
    if event.config is not None:
        description["config"] = event.config
    return description


def create_end_event(
    run: RunState | None, termination: Termination, details: RecordDetails, name: str = "run_end"
) -> RunEvent:
    end: EndSection = {
        "status": termination.status,
        "error": termination.error,
        "cause": termination.cause,
        "exit_code": termination.exit_code,
        "signal": termination.signal,
        "rank": termination.rank,
    }
    if termination.task is not None:
        end["task"] = termination.task
    force_snapshot = termination.status in ("failed", "killed", "ended")
    return RunEvent(name, run, termination.position, {"end": end, **details}, force_snapshot=force_snapshot)


def create_rank_end_events(run: RunState, rank: RankState) -> list[RunEvent]:
    """Return a `rank_end` event if `rank` ended abnormally. It is for a `run` that stays open."""
    termination = rank.termination
    if not termination or termination.status == "finished" or termination.cause == "interpreter_exit":
        return []
    return [create_end_event(run, termination, {}, "rank_end")]
