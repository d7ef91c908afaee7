"""Tracks the processes of a job and their resource usage, including that of exited processes."""

import os
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from sysmon.collectors.job.tracked_process import TrackedProcess, UsageCounters
from sysmon.collectors.kernel_files import KernelFile, KernelPaths, read_text
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessId, ProcessTable

# The interval at which descendants and descriptor limits are read even if the host has no new pid.
_FULL_REFRESH_INTERVAL_SECONDS = 5.0
_NEWEST_PID_COLUMN = 4  # In /proc/loadavg.
# A process appears in /proc shortly after its pid is allocated, so a new pid triggers two searches.
_SEARCHES_PER_NEW_PID = 2


def has_children_files(kernel_paths: KernelPaths) -> bool:
    """Return whether the kernel lists each thread's children, which avoids a scan of all processes."""
    return os.path.exists(f"{kernel_paths.proc}/thread-self/children")


class ProcessTree:
    """A process that was seen in the tree stays in it until it is reaped, even as an orphan."""

    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self.tracked_processes: dict[int, TrackedProcess] = {}  # By pid, parents before their children.
        # By the `trainer_id` and `is_trainer` of the exited processes.
        self.exited_usage: dict[tuple[ProcessId | None, bool], UsageCounters] = {}
        self._kernel_paths = kernel_paths
        self._missing_fields = missing_fields
        self._root_ids: set[ProcessId] = set()
        self._loadavg_file = KernelFile(f"{kernel_paths.proc}/loadavg")
        self._newest_pids: deque[bytes] = deque(maxlen=_SEARCHES_PER_NEW_PID)
        self._next_full_refresh_time = 0.0
        self._has_children_files = has_children_files(kernel_paths)
        self._subreaper_children: dict[int, set[int]] = {}  # Each subreaper's children that aren't orphans.

    def add_subreaper(self, pid: int) -> None:
        """Register the process `pid`, which adopts the job's orphans and no others."""
        self._subreaper_children[pid] = self._read_child_pids(pid)

    def update_processes(
        self, root_ids: Collection[ProcessId], trainer_ids: Collection[ProcessId], now: float
    ) -> None:
        new_roots = []
        is_full_refresh = now >= self._next_full_refresh_time or not self._root_ids.issuperset(root_ids)
        if is_full_refresh:
            self._next_full_refresh_time = now + _FULL_REFRESH_INTERVAL_SECONDS
            new_roots = self._add_root_processes(root_ids)
        if self._has_new_pids() or is_full_refresh:
            self._discover_orphans()
            self._discover_descendants()
        self._assign_trainers(trainer_ids)
        counted_usage_by_parent = self._account_reaped_processes(self._poll_processes())
        for pid, process in self.tracked_processes.items():
            process.accumulate_usage(counted_usage_by_parent.get(pid))
            process.update_gauges(is_full_refresh=is_full_refresh)
        # A root may be a shell that ran other commands before it executed the trainer.
        for process in new_roots:
            process.reaped_usage = UsageCounters()

    def _add_root_processes(self, root_ids: Collection[ProcessId]) -> list[TrackedProcess]:
        """Track the processes in `root_ids`, and return those that were not tracked before."""
        new_roots = []
        for root_id in set(root_ids) - self._root_ids:
            process = self._open_untracked_process(root_id.pid)
            if process and process.process_id == root_id:
                self.tracked_processes[root_id.pid] = process
                new_roots.append(process)
            self._root_ids.add(root_id)
        return new_roots

    def _read_child_pids(self, pid: int) -> set[int]:
        children = read_text(f"{self._kernel_paths.proc}/{pid}/task/{pid}/children") or ""
        return set(map(int, children.split()))

    def _open_untracked_process(self, pid: int) -> TrackedProcess | None:
        """Return None if `pid` is already tracked, or if there is no such process."""
        if pid not in self.tracked_processes:
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError, ValueError):
                return TrackedProcess(self._kernel_paths.proc, pid, self._missing_fields)
        return None

    def _has_new_pids(self) -> bool:
        """Return whether the host's newest pid has changed recently, or is unknown."""
        try:
            newest_pid = self._loadavg_file.read().split()[_NEWEST_PID_COLUMN]
        except (OSError, IndexError):
            return True
        is_unchanged = self._newest_pids.count(newest_pid) == _SEARCHES_PER_NEW_PID
        self._newest_pids.append(newest_pid)
        return not is_unchanged or newest_pid == b"0"

    def _discover_orphans(self) -> None:
        for subreaper_pid, initial_children in self._subreaper_children.items():
            for pid in self._read_child_pids(subreaper_pid) - initial_children:
                if orphan := self._open_untracked_process(pid):
                    self.tracked_processes[pid] = orphan

    def _discover_descendants(self) -> None:
        pids_by_parent = None
        if not self._has_children_files:
            pids_by_parent = ProcessTable(self._kernel_paths).group_pids_by_parent()
        daemon_pid = os.getpid()
        queue = list(self.tracked_processes.values())
        for process in queue:
            process.update_threads()
            pid = process.process_id.pid
            child_pids = process.list_child_pids() if pids_by_parent is None else pids_by_parent.get(pid, [])
            for child_pid in child_pids:
                child = None if child_pid == daemon_pid else self._open_untracked_process(child_pid)
                if child and child.stat.parent_pid == pid:
                    self.tracked_processes[child_pid] = child
                    queue.append(child)
        queue.sort(key=lambda process: process.process_id.start_ticks)
        self.tracked_processes = {process.process_id.pid: process for process in queue}

    def _assign_trainers(self, trainer_ids: Collection[ProcessId]) -> None:
        for process in self.tracked_processes.values():
            if process.process_id in trainer_ids:
                process.trainer_id = process.process_id
            elif parent := self.tracked_processes.get(process.stat.parent_pid):
                process.trainer_id = parent.trainer_id
            elif process.trainer_id not in trainer_ids:
                process.trainer_id = None

    def _poll_processes(self) -> list[TrackedProcess]:
        """Poll every tracked process. Remove and return those that have been reaped."""
        reaped_processes: list[TrackedProcess] = []
        # A child that is reaped during a pass may or may not be in its parent's counters, so repeat.
        while reaped_pids := [pid for pid, process in self.tracked_processes.items() if not process.poll()]:
            reaped_processes.extend(self.tracked_processes.pop(pid) for pid in reaped_pids)
        return reaped_processes

    def _account_reaped_processes(self, processes: list[TrackedProcess]) -> dict[int, UsageCounters]:
        """Add `processes` to `exited_usage`. Return the usage that their parents inherit, by parent pid."""
        usage_by_parent: dict[int, UsageCounters] = {}
        # Newest first, so that a child's usage propagates through a parent that was reaped too.
        for process in sorted(processes, key=_get_start_order, reverse=True):
            children_usage = usage_by_parent.pop(process.process_id.pid, UsageCounters())
            sibling_usage = usage_by_parent.get(process.stat.parent_pid, UsageCounters())
            usage_by_parent[process.stat.parent_pid] = process.inheritable_usage.add(children_usage).add(
                sibling_usage
            )
            self._add_exited_usage(process.trainer_id, process.self_usage, is_trainer=process.is_trainer)
            self._add_exited_usage(process.trainer_id, process.reaped_usage, is_trainer=False)
        return usage_by_parent

    def _add_exited_usage(
        self, trainer_id: ProcessId | None, usage: UsageCounters, *, is_trainer: bool
    ) -> None:
        key = (trainer_id, is_trainer)
        self.exited_usage[key] = self.exited_usage.get(key, UsageCounters()).add(usage)


def _get_start_order(process: TrackedProcess) -> tuple[int, int]:
    return process.process_id.start_ticks, process.process_id.pid
