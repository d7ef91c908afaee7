"""Identifies processes by pid and start time, because a pid alone can be reused."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sysmon.collectors.kernel_files import KernelFile, KernelPaths, list_directory

_PF_EXITING = 0x4
_PF_FORKNOEXEC = 0x40


class ProcessId(NamedTuple):
    pid: int
    start_ticks: int  # Clock ticks after boot.


class ProcStat(NamedTuple):
    """The fields of /proc/PID/stat that sysmon uses."""

    parent_pid: int
    start_ticks: int
    is_alive: bool
    is_reaped: bool
    is_fork: bool  # It has not called `exec` since the fork, so it may share memory with its parent.
    thread_count: int
    cpu_ticks: int
    minor_faults: int
    major_faults: int
    children_cpu_ticks: int  # The `children_` fields cover reaped children and their reaped descendants.
    children_minor_faults: int
    children_major_faults: int


def parse_proc_stat(data: bytes) -> ProcStat:
    # The command name, in parentheses, may contain any character. The names below are those of proc(5).
    fields = data[data.rindex(b")") + 2 :].split(None, 20)[:20]
    state, ppid, _, _, _, _, flags, minflt, cminflt, majflt, cmajflt, utime, stime, cutime, cstime = fields[
        :15
    ]
    _, _, num_threads, _, starttime = fields[15:]
    flag_bits = int(flags)
    return ProcStat(
        int(ppid),
        int(starttime),
        state not in b"ZX" and not flag_bits & _PF_EXITING,
        state == b"X",
        bool(flag_bits & _PF_FORKNOEXEC),
        int(num_threads),
        int(utime) + int(stime),
        int(minflt),
        int(majflt),
        int(cutime) + int(cstime),
        int(cminflt),
        int(cmajflt),
    )


class ProcessTable:
    """Queries the processes that are visible in the daemon's procfs."""

    def __init__(self, kernel_paths: KernelPaths) -> None:
        self._proc_directory = kernel_paths.proc

    def read_stat(self, pid: int) -> ProcStat | None:
        """Return None if there is no such process. Other errors are raised: they don't imply an exit."""
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, ValueError):
            return parse_proc_stat(KernelFile(f"{self._proc_directory}/{pid}/stat").read())
        return None

    def find_process(self, pid: int) -> ProcessId | None:
        stat = self.read_stat(pid)
        return ProcessId(pid, stat.start_ticks) if stat else None

    def is_alive(self, process: ProcessId) -> bool:
        try:
            stat = self.read_stat(process.pid)
        except OSError:  # For example, the daemon has reached its descriptor limit.
            return True
        return stat is not None and stat.is_alive and stat.start_ticks == process.start_ticks

    def list_ancestry(self, pid: int) -> list[ProcessId]:
        """Return the process `pid` and its ancestors, nearest first."""
        ancestry = []
        with suppress(OSError):
            while pid and (stat := self.read_stat(pid)):
                ancestry.append(ProcessId(pid, stat.start_ticks))
                pid = stat.parent_pid
        return ancestry

    def group_pids_by_parent(self) -> dict[int, list[int]]:
        """Return the child pids by parent pid. The cost is linear in the host's process count."""
        pids_by_parent: dict[int, list[int]] = {}
        for pid in self._iterate_pids():
            if stat := self.read_stat(pid):
                pids_by_parent.setdefault(stat.parent_pid, []).append(pid)
        return pids_by_parent

    def read_owner_uid(self, pid: int) -> int | None:
        """Return the effective user id of `pid`, or None if it cannot be read."""
        uids = self._read_status_values(pid, b"Uid:")
        return uids[1] if uids else None

    def translate_pid(self, pid: int, sender: int) -> int | None:
        """Translate `pid` from the pid namespace of the process `sender` to that of the daemon.

        The namespaces differ when `sender` is in a container.
        """
        sender_pids = self._read_status_values(sender, b"NSpid:")  # One per namespace, outermost first.
        if len(sender_pids) <= 1:
            return pid
        if sender_pids[-1] == pid:
            return sender
        namespace = self._read_pid_namespace(sender)
        namespace_depth = len(sender_pids) - 1
        for candidate in self._iterate_pids():
            has_same_pid = self._read_status_values(candidate, b"NSpid:")[namespace_depth:] == [pid]
            if has_same_pid and namespace and self._read_pid_namespace(candidate) == namespace:
                return candidate
        return None

    def _iterate_pids(self) -> Iterator[int]:
        return (int(name) for name in list_directory(self._proc_directory) if name.isdigit())

    def _read_pid_namespace(self, pid: int) -> str | None:
        with suppress(OSError):
            return os.readlink(f"{self._proc_directory}/{pid}/ns/pid")
        return None

    def _read_status_values(self, pid: int, key: bytes) -> list[int]:
        """Return the integers on the line `key` of /proc/PID/status."""
        try:
            status = KernelFile(f"{self._proc_directory}/{pid}/status").read()
        except OSError:
            return []
        _, _, after_key = status.partition(b"\n" + key)
        values, _, _ = after_key.partition(b"\n")
        return list(map(int, values.split()))
