"""Tracks the commands that launchers (`sysmon run`) execute, and the runs that each command belongs to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.protocol.position import Position
from sysmon.schema.event import Event
from sysmon.tracking import background_jobs, exit_status
from sysmon.tracking.event_details import create_end_event, create_rank_end_events, get_run_description
from sysmon.tracking.event_routing import DEFAULT_RUN_NAME
from sysmon.tracking.launcher_registry import LauncherRegistry, LauncherState
from sysmon.tracking.liveness import LivenessMonitor
from sysmon.tracking.peer import Peer
from sysmon.tracking.rank_state import Termination
from sysmon.tracking.run_state import RunEvent, RunState
from sysmon.tracking.run_table import RunTable, generate_run_id

if TYPE_CHECKING:
    from sysmon.schema.record_types.tags import RecordDetails


class CommandTracker:
    def __init__(
        self,
        process_table: ProcessTable,
        run_table: RunTable,
        launchers: LauncherRegistry,
        liveness: LivenessMonitor,
    ) -> None:
        self._process_table = process_table
        self._run_table = run_table
        self._launchers = launchers
        self._liveness = liveness

    def apply_launcher_event(
        self, launcher: LauncherState, event: Event, process: ProcessId | None
    ) -> list[RunEvent]:
        """Apply the start or the exit status of the command of `launcher`, or a signal that it was sent."""
        if event.event == "run_start" and process:
            return self._start_command(launcher, event, process)
        runs = [run for run in self._run_table.runs if launcher.command in run.get_processes()]
        if event.event != "run_end":
            return _apply_signal(runs, event)
        launcher.pending_termination = Termination.from_event(event)
        for run in runs:
            if run.root_processes:
                run.largest_process_bytes = max(run.largest_process_bytes, event.largest_process_bytes or 0)
        return []

    def transfer_command(self, peer: Peer, next_run: RunState, process: ProcessId | None) -> list[RunEvent]:
        """Move the command that contains `peer` to `next_run`, from each run in which its ranks have ended.

        `process` is the trainer that starts `next_run`.
        """
        command = self._launchers.find_enclosing_command(peer)
        if command is None:
            return []
        run_events = []
        for run in list(self._run_table.runs):
            if run is next_run or command not in run.commands or not run.have_ranks_ended(command):
                continue
            # Each run has its own connection, so the start of one may be read after the exit that ended both.
            if process in exit_status.get_exited_processes(run):
                continue
            run.commands.remove(command)
            next_run.commands.add(command)
            if command in run.root_processes and all(rank.command != command for rank in run.ranks.values()):
                # The command is a task with a run of its own.
                next_run.root_processes[command] = run.root_processes.pop(command)
            run_events += self._run_table.close_if_ended(run)
        return run_events

    def detect_exits(self) -> bool:
        """Detect the exits that launchers cannot report. Return whether any command has exited."""
        launchers = self._launchers.active_launchers
        for launcher in launchers:
            if not launcher.pending_termination:
                launcher.pending_termination = launcher.infer_termination(self._process_table)
        return any(launcher.pending_termination for launcher in launchers)

    def end_exited_commands(self) -> list[RunEvent]:
        """Apply the `pending_termination` of each launcher to its runs."""
        run_events = []
        for launcher in self._launchers.active_launchers:
            if launcher.pending_termination:
                run_events += self._end_command(launcher, launcher.pending_termination)
        return run_events

    def _start_command(self, launcher: LauncherState, event: Event, command: ProcessId) -> list[RunEvent]:
        """Add `command` to the run of the launch's other tasks, or open a run that a trainer can adopt."""
        if launcher.command == command:  # A launcher repeats `run_start` after it restarts the daemon.
            return []
        launcher.command = command
        launcher.task_index = event.rank
        details: RecordDetails = {} if event.rank is None else {"task": event.rank}
        run = next((run for run in self._run_table.runs if run.root_processes and run.commands), None)
        if run:
            run_event = RunEvent("task_start", run, run.position, details, skip_snapshot=True)
        else:
            run = RunState(
                generate_run_id(),
                event.run or DEFAULT_RUN_NAME,
                launcher.peer.uid,
                is_adoptable=True,
                launch_id=event.run_id,
            )
            run_event = RunEvent("run_start", run, Position(), get_run_description(event) | details)
            self._run_table.runs.append(run)
        run.commands.add(command)
        run.root_processes[command] = launcher.peer.pid
        if event.gpus:
            run.gpu_environments.append(event.gpus)
        return [run_event]

    def _end_command(self, launcher: LauncherState, termination: Termination) -> list[RunEvent]:
        command = launcher.command
        runs = [run for run in self._run_table.runs if command and exit_status.has_command(run, command)]
        run_events = []
        if not runs and not launcher.is_released:
            run_events.append(create_end_event(None, termination, {}))
        jobs = []
        if command and termination.status == "finished":
            jobs = background_jobs.find_background_jobs(self._process_table, launcher.peer.pid, command, runs)
        for run in runs:
            continues_in_background = command and jobs and not background_jobs.has_ended(run, command)
            if not continues_in_background:
                run_events += self._apply_exit_status(launcher, run, termination)
            elif run.root_processes:
                run.root_processes |= dict.fromkeys(jobs, launcher.peer.pid)

        launcher.is_released = True
        launcher.pending_termination = None
        launcher.background_jobs = jobs
        if not jobs:
            launcher.command = None
        elif all(other.is_released for other in self._launchers.active_launchers):
            background_jobs.detach_stderr()
        return run_events

    def _apply_exit_status(
        self, launcher: LauncherState, run: RunState, termination: Termination
    ) -> list[RunEvent]:
        """End the command of `launcher` in `run`, and the ranks that run in the command's own process."""
        ranks = [
            rank for rank in run.ranks.values() if rank.process == launcher.command and not rank.termination
        ]
        for rank in ranks:
            is_unknown = termination.status == "unknown"
            run.end_rank(rank, self._liveness.infer_termination(rank) if is_unknown else termination)
        exit_status.apply_exit_status(launcher, run, termination)
        if run_end_events := self._run_table.close_if_ended(run):
            return run_end_events
        return [run_event for rank in ranks for run_event in create_rank_end_events(run, rank)]


def _apply_signal(runs: list[RunState], event: Event) -> list[RunEvent]:
    """Return one `signal` event per run, although every task of a launch reports the same signal."""
    run_events = []
    details: RecordDetails = {"notice": {"signal": event.signal, "cause": event.cause}}
    for run in runs:
        if run.termination_signal != (event.signal, event.cause):
            run.termination_signal = (event.signal, event.cause)
            run_events.append(RunEvent("signal", run, run.position, details, force_snapshot=True))
    return run_events
