"""Applies each event to its run, and opens and closes runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.errors import InvalidEventError
from sysmon.protocol.position import Position
from sysmon.schema.event import Event
from sysmon.tracking import event_routing, exit_status
from sysmon.tracking.command_tracker import CommandTracker
from sysmon.tracking.event_details import (
    attach_event_details,
    create_opening_events,
    create_rank_end_events,
    get_event_details,
)
from sysmon.tracking.event_routing import DEFAULT_RUN_NAME, RUN_OPENING_EVENTS
from sysmon.tracking.launcher_registry import LauncherRegistry
from sysmon.tracking.liveness import LivenessMonitor
from sysmon.tracking.pause_detector import PauseDetector
from sysmon.tracking.peer import Peer
from sysmon.tracking.rank_events import apply_rank_event
from sysmon.tracking.rank_state import RankState, Termination
from sysmon.tracking.run_state import RunEvent, RunState
from sysmon.tracking.run_table import RunTable, generate_run_id
from sysmon.tracking.saved_state import SavedState, StateFile

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import JoinResult

log = logging.getLogger("sysmon")

# These limits bound the memory that clients can make the daemon use.
MAX_RUNS = 1024
MAX_RUNS_PER_USER = 256
MAX_RANKS = 1024  # Of one run, on this node.
_STATE_SAVING_EVENTS = (*RUN_OPENING_EVENTS, "run_end")


class RunTracker:
    """Turns the events of clients and launchers into the `RunEvent`s to record."""

    def __init__(self, process_table: ProcessTable) -> None:
        self.launchers = LauncherRegistry()
        self._process_table = process_table
        self._run_table = RunTable(max_closed_count=MAX_RUNS)
        self._liveness = LivenessMonitor(process_table)
        self._commands = CommandTracker(process_table, self._run_table, self.launchers, self._liveness)
        self._pause_detector = PauseDetector(process_table)
        self._state_file: StateFile | None = None

    @property
    def runs(self) -> list[RunState]:
        """The open runs, oldest first."""
        return self._run_table.runs

    @property
    def has_active_processes(self) -> bool:
        """Whether a launcher's command, or a trainer that outlived one, is still running."""
        return bool(self.launchers.active_launchers) or any(run.has_monitored_rank for run in self.runs)

    def add_launcher(self, peer: Peer) -> JoinResult:
        """Register `peer` as a launcher, and return the fields of the reply to its `join` request."""
        self.launchers.register_peer(peer)
        return {"state_descriptor": self._state_file.descriptor} if self._state_file else {}

    def restore_state(self, state: SavedState) -> list[RunEvent]:
        """Resume the runs and commands in `state`, and start saving the state for the next restart."""
        self._run_table.runs = state.runs
        for launcher in state.launchers:
            self.launchers.restore_launcher(launcher)
        for run in self.runs:
            if run.last_event_time:
                run.last_event_time = time.monotonic()  # Events may have been lost while no daemon ran.
            for rank in run.ranks.values():
                rank.liveness_peer = None
        try:
            self._state_file = StateFile(state)
        except OSError:  # The launcher reports the missing file if it has to restart the daemon.
            log.debug("cannot create the state file", exc_info=True)
        return [RunEvent("run_resume", run, run.position, {}, skip_snapshot=True) for run in self.runs]

    def apply_event(self, peer: Peer, event: Event) -> list[RunEvent]:
        """Apply `event` from `peer`. Raises `InvalidEventError`, with no state changed, to reject it."""
        process = event_routing.resolve_event_process(self._process_table, peer, event)
        if launcher := self.launchers.find_by_peer(peer):
            run_events = self._commands.apply_launcher_event(launcher, event, process)
        else:
            run_events = self._apply_client_event(peer, event, process)
        if event.event in _STATE_SAVING_EVENTS:
            self._save_state()
        return run_events

    def poll_run_events(self, drain_input: Callable[[], None]) -> list[RunEvent]:
        """Return the terminations and pauses that no client reports.

        `drain_input` must apply all events that have been sent but not yet read.
        """
        run_events = self._end_exited_processes(drain_input)
        if run_events or (self._state_file and self._state_file.is_stale):
            self._save_state()
        return run_events + self._pause_detector.check_runs(self.runs)

    def _save_state(self) -> None:
        if self._state_file:
            launchers = [launcher for launcher in self.launchers.active_launchers if launcher.command]
            self._state_file.save_runs(self.runs, launchers)

    def _apply_client_event(self, peer: Peer, event: Event, process: ProcessId | None) -> list[RunEvent]:
        run_events: list[RunEvent] = []
        run = event_routing.find_run(self.runs, self.launchers, peer, event, process)
        if run and event.event == "run_start" and event_routing.is_relaunch(run, event, process):
            run_events = self._close_superseded_run(run)
            run = None
        if not run and event.guest and (not process or self._run_table.is_closed(event.run_id)):
            raise InvalidEventError("the run of this event has already ended; start a new run")
        if not run and not event_routing.needs_run(event):
            return [RunEvent(event.event, None, Position(), get_event_details(event), always_record=False)]

        is_new_run = False
        if not run or (run.is_adoptable and event.event in RUN_OPENING_EVENTS):
            run = self._open_run(peer, event)
            is_new_run = True
        if self._pause_detector.is_overdue:
            run_events += self._pause_detector.check_runs(self.runs)
        self._pause_detector.observe_event(run, event)
        if is_new_run or (event.event == "run_start" and not event.guest):
            run_events += self._commands.transfer_command(peer, run, process)
        run_events += self._apply_to_run(run, peer, event, process, is_new_run=is_new_run)
        if run.activity.is_full and run in self.runs:
            run_events.append(RunEvent("activity", run, run.position, {}, skip_snapshot=True))
        return run_events

    def _open_run(self, peer: Peer, event: Event) -> RunState:
        """Adopt the run that the launcher of `peer` opened for its command, or else create a run."""
        command = self.launchers.find_enclosing_command(peer)
        for run in self.runs:
            if run.is_adoptable and command in run.commands:
                run.is_adoptable = False
                run.name = event.run or run.name
                run.client_run_id = event.run_id
                return run
        user_run_count = sum(run.uid == peer.uid for run in self.runs)
        if len(self.runs) >= MAX_RUNS or user_run_count >= MAX_RUNS_PER_USER:
            raise InvalidEventError(
                f"too many open runs (limit: {MAX_RUNS_PER_USER} per user, {MAX_RUNS} in total); "
                "send run_end for the runs that have finished"
            )
        run_id = event.run_id
        if not run_id or self._run_table.is_id_used(run_id):
            run_id = generate_run_id()
        run = RunState(run_id, event.run or DEFAULT_RUN_NAME, peer.uid, client_run_id=event.run_id)
        self.runs.append(run)
        return run

    def _close_superseded_run(self, run: RunState) -> list[RunEvent]:
        """Close `run` at a relaunch, unless it has a monitored rank: that process may still be training."""
        if not run.has_monitored_rank:
            for rank in run.ranks.values():
                if not rank.termination:
                    run.end_rank(rank, Termination("unknown"))
        return self._run_table.close_if_ended(run)

    def _apply_to_run(
        self, run: RunState, peer: Peer, event: Event, process: ProcessId | None, *, is_new_run: bool
    ) -> list[RunEvent]:
        rank = self._bind_rank(run, peer, event)
        if event.event in RUN_OPENING_EVENTS and event.pid is not None and (is_new_run or not event.guest):
            self._liveness.monitor_rank(rank, peer, event, process)
        if not rank.is_monitored:
            rank.termination = None
        run_event = apply_rank_event(run, rank, event, time.time() if event.time is None else event.time)
        if event.event == "run_end":
            return self._apply_run_end(run, rank, peer, event)
        if is_new_run:
            return create_opening_events(run, rank, event, run_event)
        if run_event is None or run_event.name == "run_start":  # The run already has its first record.
            return []
        return [attach_event_details(run_event, event)]

    def _bind_rank(self, run: RunState, peer: Peer, event: Event) -> RankState:
        """Return the rank of `event`, and make it and `run` the defaults for later events of `peer`."""
        named_rank = event.rank
        if named_rank is None and peer.run is run:
            named_rank = peer.rank
        rank_number = named_rank or 0
        if rank_number not in run.ranks:
            if len(run.ranks) >= MAX_RANKS:
                raise InvalidEventError(
                    f"cannot add rank {rank_number}: a run is limited to {MAX_RANKS} ranks per node; "
                    'check the "rank" values that are sent'
                )
            run.add_rank(RankState(rank_number, command=self.launchers.find_enclosing_command(peer)))
        peer.run = run
        peer.rank = named_rank
        return run.ranks[rank_number]

    def _apply_run_end(self, run: RunState, rank: RankState, peer: Peer, event: Event) -> list[RunEvent]:
        """End `rank` and the other ranks in its process, or all ranks if `peer` has named none."""
        if event.error and not run.first_failure:
            # The error may be only a consequence of another rank's death.
            other_ranks = (other for other in run.ranks.values() if other is not rank)
            run.already_dead_rank = next(filter(self._liveness.has_exited, other_ranks), None)
        for other in run.ranks.values():
            is_same_process = rank.process is not None and other.process == rank.process
            if not other.termination and (other is rank or is_same_process or peer.rank is None):
                self._end_rank(run, other, exit_status.get_reported_termination(event))
        run_end_events = self._run_table.close_if_ended(run, get_event_details(event))
        return run_end_events or create_rank_end_events(run, rank)

    def _end_exited_processes(self, drain_input: Callable[[], None]) -> list[RunEvent]:
        """End the ranks and commands whose process has exited."""
        exited_ranks = [
            (run, rank) for run in self.runs for rank in run.ranks.values() if self._has_unreported_exit(rank)
        ]
        has_exited_command = self._commands.detect_exits()
        if not exited_ranks and not has_exited_command:
            return []
        drain_input()  # A `run_end` may still be in a socket buffer.
        run_events = []
        for run, rank in exited_ranks:
            if not rank.termination and run in self.runs:
                self._end_rank(run, rank, self._liveness.infer_termination(rank))
                run_events += self._run_table.close_if_ended(run) or create_rank_end_events(run, rank)
        return run_events + self._commands.end_exited_commands()

    def _has_unreported_exit(self, rank: RankState) -> bool:
        """Return whether `rank` has exited, unless it is a command whose launcher will report the status."""
        return self._liveness.has_exited(rank) and not self.launchers.find_by_command(rank.process)

    def _end_rank(self, run: RunState, rank: RankState, termination: Termination) -> None:
        run.end_rank(rank, termination)
        if launcher := self.launchers.find_by_command(rank.command):
            launcher.has_failed_run |= termination.status in ("failed", "killed")
            exit_status.assign_command(launcher, run, self.runs)
