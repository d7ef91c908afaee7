"""Classifies the processes in the GPU driver's lists as the job's own or foreign."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from sysmon.collectors.gpu.device_info import GpuInfo, GpuProcess
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"
# CUDA and ROCm open these when they initialize. NVML, which monitoring libraries use, does not.
_COMPUTE_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")


def is_in_host_pid_namespace(kernel_paths: KernelPaths) -> bool:
    """Drivers report host pids. In a container, such a pid may belong to an unrelated process."""
    with suppress(OSError):
        return os.readlink(f"{kernel_paths.proc}/self/ns/pid") == _INITIAL_PID_NAMESPACE
    return False


class ProcessMatch(NamedTuple):
    """Pids are the driver's. A listed pid that is in neither set could not be classified."""

    job_pids: frozenset[int] = frozenset()
    foreign_pids: frozenset[int] = frozenset()
    has_excess_processes: bool = False  # The job's GPUs have more processes than the job can account for.


class ProcessMatcher:
    """A pid stays the job's own while the driver lists it, because a list can outlive its processes."""

    def __init__(self, kernel_paths: KernelPaths) -> None:
        self.has_host_pids = is_in_host_pid_namespace(kernel_paths)
        self._kernel_paths = kernel_paths
        self._match = ProcessMatch()
        self._previous_pids: frozenset[int] = frozenset()
        self._previous_inputs: object = None

    def match_processes(
        self,
        gpu_infos: list[GpuInfo],
        pids: Collection[int],
        rank_count: int,
        job_uuids: set[str],
        candidate_uuids: set[str],
    ) -> ProcessMatch:
        """`job_uuids` are the GPUs known to be the job's; `candidate_uuids` are others that it may use."""
        processes = [process for info in gpu_infos for process in info.processes or ()]
        if self.has_host_pids:
            listed_pids = frozenset(process.pid for process in processes)
            job_pids = listed_pids & {*pids, *self._previous_pids, *self._match.job_pids}
            self._match = ProcessMatch(job_pids, listed_pids - job_pids)
            self._previous_pids = frozenset(pids)
            return self._match
        # Counting reads every descriptor of the job, so it is repeated only when its inputs change.
        entries = sorted((process.uuid, process.pid) for process in processes)
        inputs = (entries, set(job_uuids), set(candidate_uuids))
        if inputs != self._previous_inputs:
            self._previous_inputs = inputs
            has_device_nodes = any(info.device_node for info in gpu_infos)  # WSL has none.
            client_count = self._count_clients(pids) if processes and pids and has_device_nodes else None
            process_count = len(pids) or rank_count  # Ranks in another pid namespace are not in `pids`.
            self._match = self._match_by_count(
                processes, client_count, process_count, job_uuids, candidate_uuids
            )
        return self._match

    def _match_by_count(
        self,
        processes: list[GpuProcess],
        client_count: int | None,
        process_count: int,
        job_uuids: set[str],
        candidate_uuids: set[str],
    ) -> ProcessMatch:
        """Compare the number of listed processes with `client_count`, or `process_count` if that is None."""
        listed_pids = frozenset(process.pid for process in processes)
        job_pids = listed_pids & self._match.job_pids
        foreign_pids = listed_pids - job_pids if client_count == 0 else listed_pids & self._match.foreign_pids
        max_count = max(len(job_pids), process_count if client_count is None else client_count)
        uuid_sets = [job_uuids | candidate_uuids, job_uuids] if client_count else [job_uuids]
        for uuids in uuid_sets:
            possible_processes = [
                process for process in processes if process.uuid in uuids and process.pid not in foreign_pids
            ]
            if _count_processes(possible_processes) <= max_count:
                return ProcessMatch(job_pids | {process.pid for process in possible_processes}, foreign_pids)
        return ProcessMatch(job_pids, foreign_pids, has_excess_processes=True)

    def _count_clients(self, pids: Collection[int]) -> int | None:
        """Return how many of `pids` have initialized CUDA or ROCm, or None if /proc denies access."""
        try:
            client_pids = {pid for pid in pids if self._has_compute_device_open(pid)}
        except PermissionError:
            return None
        # A fork inherits its parent's descriptors, but cannot use the parent's context or create its own.
        stats = map(ProcessTable(self._kernel_paths).read_stat, client_pids)
        return sum(not (stat and stat.is_fork and stat.parent_pid in client_pids) for stat in stats)

    def _has_compute_device_open(self, pid: int) -> bool:
        directory = f"{self._kernel_paths.proc}/{pid}/fd"
        with suppress(FileNotFoundError, ProcessLookupError):
            for descriptor in os.listdir(directory):
                with suppress(FileNotFoundError):
                    if os.readlink(f"{directory}/{descriptor}") in _COMPUTE_DEVICES:
                        return True
        return False


def _count_processes(processes: list[GpuProcess]) -> int:
    """Some sandboxes report every process under one pid, so the entries of each GPU are counted too."""
    entry_counts = Counter(process.uuid for process in processes)
    return max(len({process.pid for process in processes}), *entry_counts.values(), 0)
