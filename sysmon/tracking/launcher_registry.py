"""The launchers (`sysmon run` processes) of a daemon: a single one, or one per task on this host."""

from dataclasses import dataclass, field

from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.tracking.peer import Peer
from sysmon.tracking.rank_state import Termination


@dataclass(eq=False)
class LauncherState:
    peer: Peer
    command: ProcessId | None = None  # Set from the command's start until its termination is recorded.
    pending_termination: Termination | None = None  # The command's, until it is applied to the runs.
    task_index: int | None = None  # The index of the launcher among the tasks of the launch.
    is_released: bool = False  # The daemon has allowed the launcher to exit.
    background_jobs: list[ProcessId] = field(default_factory=list)  # They replace a command that has exited.
    has_failed_run: bool = False  # A run of the command has ended as `failed` or `killed`.

    @property
    def is_active(self) -> bool:
        """Whether the launcher has a command, or may still start one."""
        return bool(self.command) or (self.peer.is_connected and not self.is_released)

    def infer_termination(self, process_table: ProcessTable) -> Termination | None:
        """Return the command's termination if it has exited and the launcher cannot report that."""
        if self.background_jobs:
            return None if any(map(process_table.is_alive, self.background_jobs)) else Termination("ended")
        if not self.command or self.peer.is_connected:
            return None
        # After a daemon restart, a launcher that is still alive is about to reconnect.
        is_alive = any(map(process_table.is_alive, [self.command, *self.peer.ancestry[:1]]))
        return None if is_alive else Termination("unknown")

    def contains_peer(self, peer: Peer) -> bool:
        """Return whether `peer` descends from the command. Assume so if its ancestry is not visible."""
        if not self.command or self.peer.uid != peer.uid:
            return False
        return not peer.ancestry or any(
            root in peer.ancestry for root in (self.command, *self.background_jobs)
        )


class LauncherRegistry:
    def __init__(self) -> None:
        self._launchers_by_peer: dict[Peer, LauncherState] = {}

    def __bool__(self) -> bool:
        return bool(self._launchers_by_peer)

    @property
    def active_launchers(self) -> list[LauncherState]:
        return [launcher for launcher in self._launchers_by_peer.values() if launcher.is_active]

    def register_peer(self, peer: Peer) -> None:
        """Add `peer` as a launcher, or reconnect it if it was restored from a previous daemon."""
        launcher = self._find_by_process(peer) or LauncherState(peer)
        self._launchers_by_peer.pop(launcher.peer, None)
        launcher.peer = peer
        self._launchers_by_peer[peer] = launcher

    def restore_launcher(self, launcher: LauncherState) -> None:
        launcher.peer.is_connected = False
        self._launchers_by_peer[launcher.peer] = launcher

    def find_by_command(self, command: ProcessId | None) -> LauncherState | None:
        return next(
            (launcher for launcher in self.active_launchers if command and launcher.command == command), None
        )

    def find_by_peer(self, peer: Peer) -> LauncherState | None:
        return self._launchers_by_peer.get(peer)

    def find_enclosing_command(self, peer: Peer) -> ProcessId | None:
        """Return the command that contains `peer`: the first one, if its ancestry is not visible."""
        return next(
            (launcher.command for launcher in self.active_launchers if launcher.contains_peer(peer)), None
        )

    def _find_by_process(self, peer: Peer) -> LauncherState | None:
        """Return the active launcher that runs in the same process as `peer`."""
        for launcher in self.active_launchers:
            if peer.ancestry and launcher.peer.ancestry[:1] == peer.ancestry[:1]:
                return launcher
        return None
