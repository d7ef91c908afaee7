"""The state from which a launcher restarts a daemon that died.

The daemon keeps it in an unnamed temporary file of mode 0600, which other users cannot open. Each launcher
holds that file open through /proc, so the contents outlive the daemon and nothing remains on disk.
"""

import io
import logging
import os
import pickle
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from time import monotonic

from sysmon.collectors.process import ProcessId
from sysmon.protocol.boundary_rate import BoundaryRateLimiter
from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.protocol.position import Position
from sysmon.schema.records import VERSION
from sysmon.tracking.activity_buffer import ActivityBuffer
from sysmon.tracking.launcher_registry import LauncherState
from sysmon.tracking.peer import Peer
from sysmon.tracking.rank_state import PhaseProgress, RankState, Termination
from sysmon.tracking.run_state import RunState

log = logging.getLogger("sysmon")

# Runs and ranks are saved when they open or end. In between only positions change, and a trainer resends
# its position when it reconnects.
SAVE_INTERVAL_SECONDS = 1.0


@dataclass
class SavedState:
    output_path: str
    socket_path: str
    is_socket_directory_private: bool  # The daemon removes the directory when it exits.
    start_timestamp: str  # The timestamp of the first daemon's start.
    runs: list[RunState] = field(default_factory=list)
    launchers: list[LauncherState] = field(default_factory=list)


# The classes that a saved state may contain. Loading one can call nothing else.
_STATE_CLASSES: tuple[type, ...] = (
    ActivityBuffer,
    BoundaryRateLimiter,
    Counter,
    GpuEnvironment,
    LauncherState,
    Peer,
    PhaseProgress,
    Position,
    ProcessId,
    RankState,
    RunState,
    SavedState,
    Termination,
)


def _build_header() -> bytes:
    """Return a line with sysmon's version, and the names of the state classes and of their attributes.

    sysmon may be upgraded while a job runs. `pickle` would restore objects with outdated attribute names
    without an error, and the daemon would fail when it uses them.
    """
    layout = [
        (cls.__module__, cls.__name__, *cls.__annotations__, *getattr(cls, "__slots__", ()))
        for cls in _STATE_CLASSES
    ]
    return f"sysmon {VERSION} {layout}\n".encode()


_HEADER = _build_header()


class _StateUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, class_name: str) -> type:
        for cls in _STATE_CLASSES:
            if (cls.__module__, cls.__name__) == (module_name, class_name):
                return cls
        raise pickle.UnpicklingError(f"{module_name}.{class_name} is not allowed in a saved state")


def parse_state(data: bytes) -> SavedState | None:
    """Parse the contents of a `StateFile`. Warn and return None if they are incompatible or corrupt."""
    if not data.startswith(_HEADER):
        _warn_ignored("was written by another version of sysmon")
        return None
    try:
        state = _StateUnpickler(io.BytesIO(data[len(_HEADER) :])).load()
    except Exception:  # A corrupt pickle can raise almost any exception.
        log.debug("cannot unpickle the saved state", exc_info=True)
        state = None
    if not isinstance(state, SavedState):
        _warn_ignored("is corrupt")
        return None
    return state


def _warn_ignored(cause: str) -> None:
    log.warning(
        "ignoring the previous daemon's saved state, which %s; recording continues as a new run", cause
    )


class StateFile:
    """The file with the daemon's state. The constructor raises `OSError` if it cannot be created."""

    def __init__(self, state: SavedState) -> None:
        self._state = state
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (open until the daemon exits)
        self.descriptor = self._file.fileno()
        self._saved_at = 0.0
        self.save_runs(state.runs, state.launchers)

    @property
    def is_stale(self) -> bool:
        return monotonic() - self._saved_at >= SAVE_INTERVAL_SECONDS

    def save_runs(self, runs: list[RunState], launchers: list[LauncherState]) -> None:
        """Overwrite the file. Bytes left over from a longer state are harmless: a pickle marks its end."""
        self._saved_at = monotonic()
        data = _HEADER + pickle.dumps(replace(self._state, runs=runs, launchers=launchers))
        try:
            os.pwrite(self.descriptor, data, 0)
        except OSError:  # A full disk prevents a restart, but must not stop this daemon.
            log.debug("cannot write the state file", exc_info=True)
