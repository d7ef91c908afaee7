"""Detects ranks that exit without sending `run_end`."""

from weakref import WeakSet

from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.schema.event import Event
from sysmon.tracking.peer import Peer
from sysmon.tracking.rank_state import RankState, Termination


class LivenessMonitor:
    def __init__(self, process_table: ProcessTable) -> None:
        self._process_table = process_table
        # Ranks whose client sends `run_end` at every interpreter exit. Its absence is evidence of a kill.
        self._ranks_with_exit_handler: WeakSet[RankState] = WeakSet()

    def monitor_rank(self, rank: RankState, peer: Peer, event: Event, process: ProcessId | None) -> None:
        """Monitor `rank` through `process`, or through the connection of `peer` if `process` is None."""
        rank.process = process
        rank.liveness_peer = peer if not process and (peer.is_subscribed or peer.pid) else None
        if peer.is_subscribed and event.run_id:  # Only sysmon's own client subscribes and sends a `run_id`.
            self._ranks_with_exit_handler.add(rank)

    def has_exited(self, rank: RankState) -> bool:
        """Return whether `rank` has no termination yet, although its process or connection is gone."""
        if rank.termination:
            return False
        if rank.process:
            return not self._process_table.is_alive(rank.process)
        return rank.liveness_peer is not None and not rank.liveness_peer.is_connected

    def infer_termination(self, rank: RankState) -> Termination:
        """Return the termination of a rank that exited without a `run_end` or a known exit status."""
        return Termination("killed" if rank in self._ranks_with_exit_handler else "ended")
