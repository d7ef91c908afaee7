"""Determines the process and the run that an event belongs to."""

from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.errors import InvalidEventError
from sysmon.protocol.event_names import BOUNDARY_EVENTS, COUNTED_EVENTS, LOG_EVENT
from sysmon.schema.event import Event
from sysmon.tracking.background_jobs import has_started_after
from sysmon.tracking.launcher_registry import LauncherRegistry
from sysmon.tracking.peer import ROOT_UID, Peer
from sysmon.tracking.run_state import RunState

DEFAULT_RUN_NAME = "default"
RUN_OPENING_EVENTS = ("run_start", "run_resume")
_TRAINING_EVENTS = BOUNDARY_EVENTS | COUNTED_EVENTS | {LOG_EVENT}


def resolve_event_process(process_table: ProcessTable, peer: Peer, event: Event) -> ProcessId | None:
    """Return the process of `event.pid`, or None if it is not visible to the daemon.

    Raises `InvalidEventError` if it belongs to another user, or if a live `peer` opens a run for a process
    that does not exist.
    """
    if event.pid is None or not peer.ancestry:
        return None
    pid = process_table.translate_pid(event.pid, peer.pid)
    process = process_table.find_process(pid) if pid else None
    owner_uid = process_table.read_owner_uid(process.pid) if process else None
    if owner_uid is None:
        if event.event in RUN_OPENING_EVENTS and process_table.is_alive(peer.ancestry[0]):
            raise InvalidEventError(f'"pid": process {event.pid} does not exist; send the PID of the trainer')
        return None
    if peer.uid not in (owner_uid, ROOT_UID):
        raise InvalidEventError(
            f'"pid": process {event.pid} belongs to another user; send the event as that user or as root'
        )
    return process


def find_run(
    runs: list[RunState], launchers: LauncherRegistry, peer: Peer, event: Event, process: ProcessId | None
) -> RunState | None:
    """Return the run in `runs` that `event` belongs to. Only runs of the user of `peer` can match."""
    user_runs = [run for run in reversed(runs) if run.uid == peer.uid]
    if event.run_id:
        return _find_run_by_id(user_runs, peer, event)
    candidates = [run for run in user_runs if event.run in (None, run.name)]
    for run in candidates:
        if process and process in run.get_processes():
            return run
    if peer.run in candidates:
        return peer.run
    for ancestor in peer.ancestry:
        for run in candidates:
            if ancestor in run.get_processes():
                return run
    if event.run is None and user_runs and launchers.find_enclosing_command(peer):
        return user_runs[0]
    run_name = event.run or DEFAULT_RUN_NAME
    return next((run for run in candidates if run.name == run_name), None)


def is_relaunch(run: RunState, event: Event, process: ProcessId | None) -> bool:
    """Return whether the `run_start` `event` starts a new run, as opposed to adding a rank to `run`."""
    has_failed = run.first_failure is not None and not run.lead_rank
    if process and has_failed and has_started_after(process, run):
        return True  # An elastic restart may assign other ranks to this node.
    return (event.rank or 0) in run.ranks and not run.is_adoptable


def needs_run(event: Event) -> bool:
    """Return whether `event` opens a run if none matches it. An untagged custom event applies to the host."""
    if event.event == "run_end":
        return False
    tags = (event.run, event.run_id, event.rank, event.epoch, event.phase, event.step, event.tally)
    return event.event in _TRAINING_EVENTS or any(tag is not None for tag in tags)


def _find_run_by_id(runs: list[RunState], peer: Peer, event: Event) -> RunState | None:
    for run in runs:
        if event.run_id in (run.client_run_id, run.id):
            return run
    if not event.rank:
        return None
    # Lightning's rank 0 starts the other ranks, and may have chosen its `run_id` before it knew of them.
    return next((run for run in runs if run.name == event.run and _is_child_of_rank_zero(peer, run)), None)


def _is_child_of_rank_zero(peer: Peer, run: RunState) -> bool:
    rank_zero = run.ranks.get(0)
    return rank_zero is not None and len(peer.ancestry) > 1 and rank_zero.process == peer.ancestry[1]
