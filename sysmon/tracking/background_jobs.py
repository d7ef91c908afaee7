"""Selects the orphans that the daemon keeps recording after a launcher's command has exited successfully."""

import logging
import os
import time

from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.tracking.orphans import MAX_LAUNCH_SECONDS, find_orphans, get_process_age
from sysmon.tracking.run_state import RunState

log = logging.getLogger("sysmon")

_STDERR_DESCRIPTOR = 2


def has_started_after(process: ProcessId, run: RunState) -> bool:
    """Return whether `process` started after the last event of `run`."""
    return run.last_event_time is None or get_process_age(process) < time.monotonic() - run.last_event_time


def find_background_jobs(
    process_table: ProcessTable, launcher_pid: int, command: ProcessId, runs: list[RunState]
) -> list[ProcessId]:
    """Return the orphans of `command` that contain a trainer or may still start one."""
    ranks = [rank for run in runs for rank in run.ranks.values()]
    if any(rank.process == command for rank in ranks):  # The orphans of a trainer are its helpers.
        return []
    trainer_ancestors = {
        ancestor
        for rank in ranks
        if rank.process and not rank.termination
        for ancestor in process_table.list_ancestry(rank.process.pid)
    }
    ended_runs = [run for run in runs if has_ended(run, command)]
    return [
        orphan
        for orphan in find_orphans(process_table, launcher_pid, command, os.getpid())
        if orphan in trainer_ancestors
        or (
            get_process_age(orphan) < MAX_LAUNCH_SECONDS
            and all(has_started_after(orphan, run) for run in ended_runs)
        )
    ]


def has_ended(run: RunState, command: ProcessId) -> bool:
    """Return whether `run` had trainers, and all those under `command` have ended."""
    return bool(run.ranks) and run.have_ranks_ended(command)


def detach_stderr() -> None:
    """Close the daemon's stderr, so that a caller that captures the launcher's output gets EOF."""
    log.warning("the command exited but left background processes; recording continues until they exit")
    with open(os.devnull, "wb") as null_file:
        os.dup2(null_file.fileno(), _STDERR_DESCRIPTOR)
