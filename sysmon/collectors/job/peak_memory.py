"""Estimates a job's peak memory since its last snapshot, from samples and the kernel's high-water marks."""

import mmap
from typing import NamedTuple

from sysmon.collectors.job.cgroup import CgroupMemoryUsage
from sysmon.collectors.job.tracked_process import TrackedProcess
from sysmon.collectors.process import ProcessId
from sysmon.protocol.limits import RSS_TOLERANCE


class _ProcessState(NamedTuple):
    """A process's values at the previous sample. Both sizes are 0 if it had exited."""

    minor_faults: int = 0
    children_minor_faults: int = 0
    peak_rss_bytes: int = 0
    memory_bytes: int = 0


_NEW_PROCESS_STATE = _ProcessState()


class PeakMemoryEstimator:
    """Each estimate is a value that the job is known to have reached, so the peak is a lower bound."""

    def __init__(self) -> None:
        self._peak_bytes = 0
        self._max_process_rss_bytes = 0
        self._max_child_rss_bytes = 0
        self._is_first_update = True
        self._previous_total_bytes = 0
        self._previous_written_bytes = 0
        self._previous_states: dict[ProcessId, _ProcessState] = {}
        self._previous_cgroup_usage: CgroupMemoryUsage | None = None

    def update_estimate(
        self,
        processes: list[TrackedProcess],
        cgroup_usage: CgroupMemoryUsage | None,
        written_bytes: int,
        *,
        has_oom_kill: bool,
    ) -> None:
        """`cgroup_usage` is None unless the job is alone in its cgroup. `written_bytes` is cumulative."""
        live_processes = [process for process in processes if process.stat.is_alive]
        total_bytes = sum(process.memory_bytes for process in live_processes)
        self.add_lower_bound(total_bytes)
        for process in live_processes:
            previous = self._previous_states.get(process.process_id, _NEW_PROCESS_STATE)
            if not self._is_first_update and process.peak_rss_bytes > previous.peak_rss_bytes:
                other_processes_bytes = min(
                    total_bytes - process.memory_bytes, self._previous_total_bytes - previous.memory_bytes
                )
                spike_bytes = process.peak_rss_bytes - sum(process.resident)
                self.add_lower_bound(other_processes_bytes + process.memory_bytes + spike_bytes)
            self._max_process_rss_bytes = max(self._max_process_rss_bytes, process.peak_rss_bytes)
        # The cgroup's peak also covers simultaneous spikes, and processes that lived between two samples.
        previous_usage = self._previous_cgroup_usage
        if cgroup_usage and previous_usage and cgroup_usage.peak_bytes > previous_usage.peak_bytes:
            new_written_bytes = written_bytes - self._previous_written_bytes
            spike_bytes = _compute_cgroup_spike(cgroup_usage, previous_usage, new_written_bytes)
            if not has_oom_kill:  # The fault count of an OOM-killed process may be lost.
                cgroup_faults = cgroup_usage.page_faults - previous_usage.page_faults
                spike_bytes = self._exclude_neighbors(spike_bytes, processes, cgroup_faults)
            self.add_lower_bound(total_bytes + spike_bytes)
        self._is_first_update = False
        self._previous_states = {process.process_id: _get_process_state(process) for process in processes}
        self._previous_total_bytes = total_bytes
        self._previous_cgroup_usage = cgroup_usage
        self._previous_written_bytes = written_bytes

    def _exclude_neighbors(
        self, spike_bytes: int, processes: list[TrackedProcess], cgroup_faults: int
    ) -> int:
        """Return the part of the cgroup's `spike_bytes` that the job's page faults can account for."""
        tracked_ids = {process.process_id for process in processes}
        live_ids = {process.process_id for process in processes if process.stat.is_alive}
        live_faults = 0
        exited_faults = 0
        exited_bytes = 0
        max_live_spike_bytes = 0
        for process_id, previous in self._previous_states.items():
            # The faults of a reaped child move to its parent, including those from before this interval.
            if process_id not in tracked_ids:
                exited_faults -= previous.minor_faults + previous.children_minor_faults
            if process_id not in live_ids:
                exited_bytes += previous.memory_bytes
        for process in processes:
            previous = self._previous_states.get(process.process_id, _NEW_PROCESS_STATE)
            faults = process.stat.minor_faults - previous.minor_faults
            exited_faults += process.stat.children_minor_faults - previous.children_minor_faults
            if process.stat.is_alive:
                live_faults += faults
                released_bytes = process.peak_rss_bytes - sum(process.resident)
                max_live_spike_bytes += min(faults * mmap.PAGESIZE, released_bytes)
            else:
                exited_faults += faults
        exited_faults = max(0, exited_faults)
        max_spike_bytes = exited_bytes + exited_faults * mmap.PAGESIZE
        # A single process's high-water mark is exact, so then only its children can have used more.
        if len(live_ids) > 1:
            max_spike_bytes += max_live_spike_bytes
        neighbor_faults = max(0, cgroup_faults - live_faults - exited_faults)
        return min(spike_bytes - neighbor_faults * mmap.PAGESIZE, max_spike_bytes)

    def add_lower_bound(self, memory_bytes: int) -> None:
        self._peak_bytes = max(self._peak_bytes, memory_bytes)

    def add_child_peak(self, resident_bytes: int) -> None:
        """Use a reaped child's peak RSS as a lower bound, unless a sample has already covered it.

        It includes the pages that a fork shares with its parent, so it is never added to the job's total.
        """
        if resident_bytes > self._max_process_rss_bytes * RSS_TOLERANCE:
            self.add_lower_bound(resident_bytes)
            self._max_child_rss_bytes = max(self._max_child_rss_bytes, resident_bytes)

    def add_max_process_rss(self, resident_bytes: int) -> None:
        """Use the `ru_maxrss` from reaping the job. If no sample has covered it, it is recent."""
        if resident_bytes > max(self._max_process_rss_bytes, self._max_child_rss_bytes):
            self.add_lower_bound(resident_bytes)

    def pop_peak_bytes(self) -> int:
        """Return the peak since the previous call, and restart from the job's current memory."""
        peak_bytes = max(self._peak_bytes, self._previous_total_bytes)
        self._peak_bytes = self._previous_total_bytes
        return peak_bytes


def _get_process_state(process: TrackedProcess) -> _ProcessState:
    stat = process.stat
    if not stat.is_alive:
        return _ProcessState(stat.minor_faults, stat.children_minor_faults)
    return _ProcessState(
        stat.minor_faults, stat.children_minor_faults, process.peak_rss_bytes, process.memory_bytes
    )


def _compute_cgroup_spike(current: CgroupMemoryUsage, previous: CgroupMemoryUsage, written_bytes: int) -> int:
    """Return the bytes by which the cgroup's peak exceeds its usage, excluding what may have been cache."""
    previous_cache_bytes = previous.cache_bytes + previous.reclaimable_slab_bytes
    dropped_cache_bytes = max(0, previous_cache_bytes - current.cache_bytes - current.reclaimable_slab_bytes)
    return current.peak_bytes - current.usage_bytes - dropped_cache_bytes - written_bytes
