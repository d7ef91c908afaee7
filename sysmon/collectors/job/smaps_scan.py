"""Reads proportional set sizes (PSS) in a thread, because that walks page tables under the mmap lock."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from sysmon.collectors.job.neighbors import NeighborProcesses
from sysmon.collectors.job.scan_thread import start_scan_thread
from sysmon.collectors.job.tracked_process import ResidentMemory, TrackedProcess, parse_memory_status
from sysmon.collectors.kernel_files import KIBIBYTE, KernelFile, parse_keyed_int
from sysmon.collectors.process import ProcessId, parse_proc_stat

# A scan's cost grows with the job's memory, so the interval is chosen to keep within this budget.
CPU_BUDGET_CORES = 0.0025
MIN_INTERVAL_SECONDS = 2.0


class SmapsResult(NamedTuple):
    resident: ResidentMemory
    proportional: ResidentMemory  # Each page divided among the processes that map it.
    private_bytes: int  # A lower bound of the anonymous bytes that no other process maps.
    minor_faults: int


def scan_process(proc_directory: str) -> SmapsResult:
    rollup = KernelFile(f"{proc_directory}/smaps_rollup").read()
    resident, _ = parse_memory_status(KernelFile(f"{proc_directory}/status").read())
    sizes = [parse_keyed_int(rollup, key) for key in (b"Pss_Anon:", b"Pss_Shmem:", b"Pss_File:")]
    if None in sizes:  # Before Linux 5.3 there is only the total, which is split in proportion to RSS.
        total_size = parse_keyed_int(rollup, b"Pss:") or 0
        sizes = [total_size * resident_bytes // (sum(resident) or 1) for resident_bytes in resident]
    proportional = ResidentMemory._make((size or 0) * KIBIBYTE for size in sizes)
    dirty_bytes = (parse_keyed_int(rollup, b"Private_Dirty:") or 0) * KIBIBYTE
    private_bytes = max(0, min(dirty_bytes - proportional.shared, proportional.anonymous))
    stat = parse_proc_stat(KernelFile(f"{proc_directory}/stat").read())
    return SmapsResult(resident, proportional, private_bytes, stat.minor_faults)


class SmapsScan(NamedTuple):
    """The outcome of one pass over a job's processes."""

    start_time: float
    cpu_seconds: float
    results: dict[ProcessId, SmapsResult]
    error: OSError | None  # Of the last running process that could not be read.
    neighbors: NeighborProcesses
    neighbor_bytes: int  # Their anonymous memory when the pass began.

    @property
    def next_scan_time(self) -> float:
        """The earliest time at which another pass stays within CPU_BUDGET_CORES."""
        return self.start_time + max(MIN_INTERVAL_SECONDS, self.cpu_seconds / CPU_BUDGET_CORES)


def start_smaps_scan(
    processes: list[TrackedProcess], now: float, find_neighbors: Callable[[], NeighborProcesses]
) -> Future[SmapsScan]:
    """Raise RuntimeError if the thread limit is reached."""
    directories = {process.process_id: process.proc_directory for process in processes}
    return start_scan_thread("smaps", lambda: _scan_processes(directories, now, find_neighbors))


def _scan_processes(
    directories: dict[ProcessId, str], start_time: float, find_neighbors: Callable[[], NeighborProcesses]
) -> SmapsScan:
    neighbors = find_neighbors()
    neighbor_bytes = neighbors.read_anonymous_bytes()
    results = {}
    last_error = None
    for process_id, proc_directory in directories.items():
        try:
            results[process_id] = scan_process(proc_directory)
        except (ProcessLookupError, ValueError):  # The process has exited.
            pass
        except OSError as error:
            if _is_running(proc_directory):
                last_error = error
    return SmapsScan(start_time, time.thread_time(), results, last_error, neighbors, neighbor_bytes)


def _is_running(proc_directory: str) -> bool:
    try:
        return parse_proc_stat(KernelFile(f"{proc_directory}/stat").read()).is_alive
    except (OSError, ValueError):
        return False
