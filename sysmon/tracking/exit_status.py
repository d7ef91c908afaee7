"""Decides which runs receive a command's exit status, and derives each run's final termination."""

from sysmon.collectors.process import ProcessId
from sysmon.protocol.position import Position
from sysmon.schema.event import Event
from sysmon.tracking.launcher_registry import LauncherState
from sysmon.tracking.rank_state import RankState, Termination
from sysmon.tracking.run_state import RunState

_STATUSES_BY_SEVERITY = ("finished", "ended", "unknown", "failed", "killed")


def get_reported_termination(event: Event) -> Termination:
    """Return the termination in a client's `run_end`. An exit handler cannot read the exit status."""
    termination = Termination.from_event(event)
    if event.at_exit and termination.status == "finished":
        return Termination("ended", cause="interpreter_exit")
    return termination


def assign_command(launcher: LauncherState, run: RunState, runs: list[RunState]) -> None:
    """Decide whether `run`, in which a rank has just ended, stays open for `launcher`'s exit status.

    The status goes to the command's last open run, and to each run that ended together with its process.
    """
    command = launcher.command
    if command is None or not run.have_ranks_ended(command):
        return
    exited_processes = get_exited_processes(run)
    successor_runs = [
        other
        for other in runs
        for rank in other.ranks.values()
        if rank.command == command
        and rank.is_monitored
        and not rank.termination
        and rank.process not in exited_processes
    ]
    if successor_runs or launcher.is_released:
        run.commands.discard(command)
    else:
        run.commands.add(command)
    if successor_runs:
        successor_runs[-1].commands.add(command)


def get_exited_processes(run: RunState) -> set[ProcessId]:
    """Return the processes whose exit ended a rank of `run`, as opposed to an explicit close."""
    ranks = run.ranks.values()
    return {rank.process for rank in ranks if rank.process and _get_status(rank) in ("ended", "killed")}


def has_command(run: RunState, command: ProcessId | None) -> bool:
    """Return whether the exit of `command` affects `run`."""
    return command in run.get_processes() or any(
        rank.command == command and not rank.termination for rank in run.ranks.values()
    )


def apply_exit_status(launcher: LauncherState, run: RunState, termination: Termination) -> None:
    """Apply the command's exit status, `termination`, to `run` and to its ranks that lack a status."""
    ranks = [rank for rank in run.ranks.values() if rank.command == launcher.command]
    is_closed_cleanly = bool(ranks) and all(_get_status(rank) == "finished" for rank in ranks)
    if termination.status == "failed" and is_closed_cleanly and launcher.has_failed_run:
        termination = Termination("finished")  # The other run accounts for the exit code.
    for rank in ranks:
        is_command = rank.process == launcher.command and termination.status != "unknown"
        if _get_status(rank) == "ended" and (is_command or termination.status == "finished"):
            run.end_rank(rank, termination)
    run.end_command(launcher.command, termination._replace(task=launcher.task_index))


def get_final_termination(run: RunState) -> Termination:
    """Return the termination of `run`, with `finished` or `killed` only where there is evidence for it."""
    termination = _merge_terminations(run)
    command_status = run.command_termination.status if run.command_termination else None
    if command_status == "finished":
        # A rank that exits between phases without `run_end` may have called `os._exit(0)`.
        is_ambiguous = (
            termination.status == "killed" and not termination.signal and termination.position.phase is None
        )
        return termination._replace(status="ended") if is_ambiguous else termination
    unconfirmed_terminations = [
        rank.termination for rank in run.ranks.values() if rank.termination and _get_status(rank) == "ended"
    ]
    if termination.status != "finished" or not unconfirmed_terminations:
        return termination
    cause = unconfirmed_terminations[0].cause
    is_lost_with_launcher = command_status == "unknown" and cause is None
    return termination._replace(status="unknown" if is_lost_with_launcher else "ended", cause=cause)


def _merge_terminations(run: RunState) -> Termination:
    """Combine the position of the first rank to fail with the exit status of the command, if any."""
    termination = run.first_failure or Termination("finished", position=_get_final_position(run))
    command = run.command_termination
    if not command:
        return termination
    has_rank_statuses = bool(run.ranks) and all(rank.termination for rank in run.ranks.values())
    if command.status in ("ended", "unknown") and has_rank_statuses:
        status = termination.status
    else:
        status = max(termination.status, command.status, key=_STATUSES_BY_SEVERITY.index)
    return termination._replace(
        status=status,
        exit_code=command.exit_code,
        signal=command.signal or termination.signal,
        task=None if command.status == "finished" else command.task,
    )


def _get_final_position(run: RunState) -> Position:
    """Return the last position of the rank with the lowest number."""
    rank = next(iter(run.ranks.values()), None)
    if rank is None:
        return Position()
    return rank.termination.position if rank.termination else rank.position


def _get_status(rank: RankState) -> str | None:
    return rank.termination.status if rank.termination else None
