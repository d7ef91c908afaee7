"""Anonymous memory of the largest processes that share the job's cgroup without belonging to the job."""

import heapq
import mmap
from collections.abc import Collection
from contextlib import suppress

from sysmon.collectors.kernel_files import KernelFile, KernelPaths, read_text
from sysmon.collectors.process import ProcessTable

# Each one costs a read of /proc/PID/statm per sample, and a few processes hold most of a cgroup's memory.
MAX_TRACKED_PROCESSES = 16


class NeighborProcesses:
    """The tracked processes, by their /proc/PID/statm. One that has exited counts as 0 bytes."""

    def __init__(self, statm_files: Collection[KernelFile] = ()) -> None:
        self._statm_files = list(statm_files)

    def read_anonymous_bytes(self) -> int:
        bytes_by_file = {file: _read_anonymous_bytes(file) for file in self._statm_files}
        # An exited process is dropped, because its pid may be reused.
        self._statm_files = [file for file, byte_count in bytes_by_file.items() if byte_count]
        return sum(bytes_by_file.values())


def find_neighbors(
    kernel_paths: KernelPaths, cgroup_directories: list[str], job_pids: Collection[int]
) -> NeighborProcesses:
    """Select the largest neighbors. This reads every process of the cgroups, so it runs in a scan."""
    listings = (read_text(f"{directory}/cgroup.procs") or "" for directory in cgroup_directories)
    cgroup_pids = {int(pid) for listing in listings for pid in listing.split()}
    process_table = ProcessTable(kernel_paths)
    stats = {}
    for pid in cgroup_pids.difference(job_pids):
        with suppress(OSError):
            if stat := process_table.read_stat(pid):
                stats[pid] = stat
    descendant_pids = set(job_pids)
    bytes_by_path = {}
    for pid in sorted(stats, key=lambda pid: (stats[pid].start_ticks, pid)):
        stat = stats[pid]
        if stat.parent_pid in descendant_pids:  # The job started it after `job_pids` was listed.
            descendant_pids.add(pid)
        elif not (stat.is_fork and stat.parent_pid in cgroup_pids):  # A fork repeats its parent's pages.
            path = f"{kernel_paths.proc}/{pid}/statm"
            bytes_by_path[path] = _read_anonymous_bytes(KernelFile(path))
    largest_paths = heapq.nlargest(MAX_TRACKED_PROCESSES, bytes_by_path, key=bytes_by_path.__getitem__)
    return NeighborProcesses(list(map(KernelFile, largest_paths)))


def _read_anonymous_bytes(statm_file: KernelFile) -> int:
    with suppress(OSError, ValueError):
        _, resident_pages, file_and_shared_pages, *_ = map(int, statm_file.read().split())
        return (resident_pages - file_and_shared_pages) * mmap.PAGESIZE
    return 0
