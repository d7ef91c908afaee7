"""Estimates a job's memory, counting each page once, between the infrequent scans that measure sharing.

Only forks share anonymous pages, so a process counts in full except for what it inherited as a fork. Any
process may map files and shared memory, so those two are pooled over the job.
"""

import mmap
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from sysmon.collectors.job.cgroup import CgroupMemoryUsage
from sysmon.collectors.job.neighbors import NeighborProcesses, find_neighbors
from sysmon.collectors.job.smaps_scan import MIN_INTERVAL_SECONDS, SmapsScan, start_smaps_scan
from sysmon.collectors.job.tracked_process import ResidentMemory, TrackedProcess
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessId

# Enough for a typical first scan to complete within the sample that starts it.
_FIRST_SCAN_TIMEOUT_SECONDS = 0.1
# Neighbors within either bound, the second relative to the job, barely affect the cgroup's metrics.
_NEGLIGIBLE_NEIGHBOR_BYTES = 256 << 20
_NEGLIGIBLE_NEIGHBOR_FRACTION = 0.25
# If more than this fraction is inferred from a cgroup with large neighbors, the total is an upper bound.
_MAX_INFERRED_FRACTION = 0.05


class CopyOnWriteBaseline(NamedTuple):
    """A fork's state at the last scan, or when it was first seen."""

    inherited_bytes: int
    minor_faults: int  # Each later fault may have copied an inherited page.
    non_file_bytes: int


class JobMemoryEstimator:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self.total = ResidentMemory()
        self.is_upper_bound = False
        self.may_include_neighbors = False  # Much of `total` is inferred from a cgroup that others use too.
        self.is_cgroup_exclusive = False  # Other processes in the job's cgroup have negligible memory.
        self._kernel_paths = kernel_paths
        self._missing_fields = missing_fields
        self._scan: Future[SmapsScan] | None = None
        self._next_scan_time = 0.0
        self._cgroup_usage_at_scan: CgroupMemoryUsage | None = None
        self._is_first_update = True
        self._fork_baselines: dict[ProcessId, CopyOnWriteBaseline] = {}
        # By how much each pool exceeded the largest mapping of one process, at the last scan.
        self._pool_excess = ResidentMemory()
        self._neighbors = NeighborProcesses()
        # Anonymous bytes in the cgroup that belong neither to the job nor to `_neighbors`.
        self._untracked_bytes: int | None = None

    def update_estimate(
        self,
        live_processes: list[TrackedProcess],
        cgroup_usage: CgroupMemoryUsage | None,
        cgroup_directories: list[str],
        now: float,
    ) -> None:
        """Set `total`, and the `memory_bytes` and `non_file_bytes` of each of `live_processes`."""
        # The first process is the oldest, so it is not a fork of another process in the job.
        forks = [process for process in live_processes[1:] if process.stat.is_fork]
        self._poll_scan(live_processes, forks, cgroup_usage, cgroup_directories, now)
        self._update_fork_baselines(live_processes, forks)
        anonymous_bytes = 0
        for process in live_processes:
            baseline = self._fork_baselines.get(process.process_id)
            inherited_bytes = baseline.inherited_bytes if baseline else 0
            process.memory_bytes = max(0, process.resident.anonymous - inherited_bytes)
            anonymous_bytes += process.memory_bytes
        anonymous_bytes += self._estimate_copied_bytes(forks, anonymous_bytes, cgroup_usage)
        shared_bytes = self._distribute_pooled_bytes(live_processes, attrgetter("shared"))
        for process in live_processes:
            process.non_file_bytes = process.memory_bytes
        file_bytes = self._distribute_pooled_bytes(live_processes, attrgetter("file"))
        self.total = ResidentMemory(anonymous_bytes, shared_bytes, file_bytes)

    def _poll_scan(
        self,
        live_processes: list[TrackedProcess],
        forks: list[TrackedProcess],
        cgroup_usage: CgroupMemoryUsage | None,
        cgroup_directories: list[str],
        now: float,
    ) -> None:
        """Start a scan if one is due, and apply the results of one that has completed."""
        is_first_update = self._is_first_update
        self._is_first_update = False
        if len(live_processes) < 2:
            self.is_upper_bound = False
            self._pool_excess = ResidentMemory()
        elif not self._scan and now >= self._next_scan_time:
            # These processes started before the first sample, so it is unknown what they share.
            self.is_upper_bound |= is_first_update
            pids = [process.process_id.pid for process in live_processes]
            find_job_neighbors = partial(find_neighbors, self._kernel_paths, cgroup_directories, pids)
            with suppress(RuntimeError):  # The thread limit is reached.
                self._scan = start_smaps_scan(live_processes, now, find_job_neighbors)
                self._cgroup_usage_at_scan = cgroup_usage
                if is_first_update:
                    wait([self._scan], _FIRST_SCAN_TIMEOUT_SECONDS)
        if not self._scan or not self._scan.done():
            return
        future, self._scan = self._scan, None
        try:
            scan = future.result()
        except Exception as error:
            self._next_scan_time = now + MIN_INTERVAL_SECONDS
            self.is_upper_bound = True
            self._missing_fields.add_reason("job.memory_bytes", error)
            return
        self._next_scan_time = scan.next_scan_time
        self.is_upper_bound = scan.error is not None
        if scan.error:
            self._missing_fields.add_reason("job.memory_bytes", scan.error)
        elif scan.results:
            self._apply_scan_results(scan, {fork.process_id for fork in forks})

    def _apply_scan_results(self, scan: SmapsScan, fork_ids: set[ProcessId]) -> None:
        results = scan.results.values()
        total = ResidentMemory._make(map(sum, zip(*(result.proportional for result in results), strict=True)))
        largest = ResidentMemory._make(map(max, zip(*(result.resident for result in results), strict=True)))
        self._pool_excess = ResidentMemory(
            shared=max(0, total.shared - largest.shared), file=max(0, total.file - largest.file)
        )
        shared_bytes_by_fork = {
            process_id: max(0, result.resident.anonymous - result.private_bytes)
            for process_id, result in scan.results.items()
            # A fork that has exited since the scan still shared its pages during the scan.
            if process_id in fork_ids or (process_id in self._fork_baselines and result.resident.anonymous)
        }
        # Pages that the parent has copied or freed since the fork are shared only among the forks.
        shared_bytes = sum(shared_bytes_by_fork.values())
        resident_bytes = sum(result.resident.anonymous for result in results)
        duplicate_bytes = max(0, resident_bytes - total.anonymous)
        inherited_fraction = min(1.0, duplicate_bytes / (shared_bytes or 1))
        if self._cgroup_usage_at_scan:
            job_bytes = resident_bytes - int(inherited_fraction * shared_bytes)
            self._neighbors = scan.neighbors
            self._untracked_bytes = (
                self._cgroup_usage_at_scan.anonymous_bytes - job_bytes - scan.neighbor_bytes
            )
        for process_id, fork_shared_bytes in shared_bytes_by_fork.items():
            result = scan.results[process_id]
            self._fork_baselines[process_id] = CopyOnWriteBaseline(
                int(fork_shared_bytes * inherited_fraction), result.minor_faults, result.resident.non_file
            )

    def _update_fork_baselines(
        self, live_processes: list[TrackedProcess], forks: list[TrackedProcess]
    ) -> None:
        """Assume that a fork that has not been scanned shares all of its parent's anonymous memory."""
        previous_baselines, self._fork_baselines = self._fork_baselines, {}
        if self.is_upper_bound:
            return
        bytes_by_pid = {process.process_id.pid: process.resident.anonymous for process in live_processes}
        for fork in forks:
            baseline = previous_baselines.get(fork.process_id)
            if baseline is None:
                inherited_bytes = min(fork.resident.anonymous, bytes_by_pid.get(fork.stat.parent_pid, 0))
                baseline = CopyOnWriteBaseline(inherited_bytes, 0, inherited_bytes)
            self._fork_baselines[fork.process_id] = baseline

    def _estimate_copied_bytes(
        self, forks: list[TrackedProcess], anonymous_bytes: int, cgroup_usage: CgroupMemoryUsage | None
    ) -> int:
        """Return the bytes that `forks` have copied on write, which only the cgroup's usage reveals.

        `anonymous_bytes` is the job's total without them. They are added to the forks' `memory_bytes`.
        """
        tracked_bytes = self._neighbors.read_anonymous_bytes()
        if cgroup_usage is None:
            return 0
        if not forks:
            self._untracked_bytes = cgroup_usage.anonymous_bytes - anonymous_bytes - tracked_bytes
        if self._untracked_bytes is None:
            return 0
        neighbor_bytes = self._untracked_bytes + tracked_bytes
        negligible_bytes = max(_NEGLIGIBLE_NEIGHBOR_FRACTION * anonymous_bytes, _NEGLIGIBLE_NEIGHBOR_BYTES)
        self.is_cgroup_exclusive = neighbor_bytes <= negligible_bytes
        unexplained_bytes = max(0, cgroup_usage.anonymous_bytes - neighbor_bytes - anonymous_bytes)
        copied_bytes = _distribute_bytes(unexplained_bytes, self._compute_max_copied_bytes(forks))
        self.may_include_neighbors = (
            not self.is_cgroup_exclusive and copied_bytes > _MAX_INFERRED_FRACTION * anonymous_bytes
        )
        return copied_bytes

    def _compute_max_copied_bytes(self, forks: list[TrackedProcess]) -> dict[TrackedProcess, int]:
        """Return an upper bound for each fork, from its page faults since its baseline."""
        max_bytes_by_fork = {}
        for fork in forks:
            if baseline := self._fork_baselines.get(fork.process_id):
                faulted_bytes = (fork.stat.minor_faults - baseline.minor_faults) * mmap.PAGESIZE
                # Large neighbors may cause the cgroup's growth, so exclude the faults of new allocations.
                if not self.is_cgroup_exclusive:
                    faulted_bytes -= max(0, fork.resident.non_file - baseline.non_file_bytes)
                max_bytes_by_fork[fork] = min(baseline.inherited_bytes, max(0, faulted_bytes))
        return max_bytes_by_fork

    def _distribute_pooled_bytes(
        self, live_processes: list[TrackedProcess], get_bytes: Callable[[ResidentMemory], int]
    ) -> int:
        """Add the pool that `get_bytes` selects to the processes' `memory_bytes`. Return the bytes added.

        Trainers have priority, so that their memory doesn't drop whenever workers start.
        """
        trainer_bytes: dict[TrackedProcess, int] = {}
        worker_bytes: dict[TrackedProcess, int] = {}
        for process in live_processes:
            group = trainer_bytes if process.is_trainer else worker_bytes
            group[process] = get_bytes(process.resident)
        sizes = [*trainer_bytes.values(), *worker_bytes.values()]
        if self.is_upper_bound:
            pool_bytes = sum(sizes)
        else:
            pool_bytes = max(sizes, default=0) + get_bytes(self._pool_excess)
        added_bytes = _distribute_bytes(pool_bytes, trainer_bytes)
        return added_bytes + _distribute_bytes(pool_bytes - added_bytes, worker_bytes)


def _distribute_bytes(byte_count: int, max_bytes_by_process: dict[TrackedProcess, int]) -> int:
    """Add `byte_count` to the processes' `memory_bytes`, in proportion to and up to each one's maximum.

    Return the bytes added.
    """
    capacity_bytes = sum(max_bytes_by_process.values())
    if not capacity_bytes or not byte_count:
        return 0
    byte_count = min(byte_count, capacity_bytes)
    added_bytes = 0
    for process, max_bytes in max_bytes_by_process.items():
        process_bytes = max_bytes * byte_count // capacity_bytes
        process.memory_bytes += process_bytes
        added_bytes += process_bytes
    return added_bytes
