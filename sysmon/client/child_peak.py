"""The peak memory of the trainer's reaped child processes, which only the trainer can read."""

from contextlib import suppress
from math import inf
from resource import RUSAGE_CHILDREN, getrusage

from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.limits import RSS_TOLERANCE


class ChildPeakTracker:
    def __init__(self) -> None:
        # The baseline excludes children that exited before the run started.
        self._peak_kib = getrusage(RUSAGE_CHILDREN).ru_maxrss

    def read_increase(self) -> JsonObject:
        """Return the event field `child_peak_bytes`, or {} if the peak hasn't risen since the last call."""
        peak_kib = getrusage(RUSAGE_CHILDREN).ru_maxrss
        if peak_kib <= self._peak_kib:
            return {}
        self._peak_kib = peak_kib
        # A child started with vfork inherits the trainer's own peak, however long ago that was reached.
        if peak_kib <= _read_own_peak_kib() * RSS_TOLERANCE:
            return {}
        return {"child_peak_bytes": peak_kib * 1024}


def _read_own_peak_kib() -> float:
    """Return VmHWM, or infinity if it is unknown. `ru_maxrss` includes the peak of the trainer's launcher."""
    with suppress(OSError), open("/proc/self/status", "rb") as status_file:
        for line in status_file:
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1])
    return inf
