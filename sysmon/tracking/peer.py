"""The process at the other end of a connection to the daemon."""

from dataclasses import dataclass

from sysmon.collectors.process import ProcessId
from sysmon.tracking.run_state import RunState

ROOT_UID = 0


@dataclass(eq=False)
class Peer:
    """A client's credentials as reported by the kernel, and the state of its connection."""

    uid: int
    pid: int  # 0 if the process is outside the daemon's PID namespace.
    ancestry: list[ProcessId]  # The process, then its ancestors. Empty if it exited before the lookup.
    # The last run and rank that the peer named. They are the defaults for its later events.
    run: RunState | None = None
    rank: int | None = None
    is_subscribed: bool = False  # The peer has requested the list of snapshot triggers.
    is_connected: bool = True
