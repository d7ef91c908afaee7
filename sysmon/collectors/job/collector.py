"""Builds a snapshot's `job` section."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Literal, NamedTuple

from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.host.cpu import TICKS_PER_SECOND
from sysmon.collectors.job.limits import LimitsCollector, LimitsSample, compute_limit_metrics
from sysmon.collectors.job.memory import JobMemoryEstimator
from sysmon.collectors.job.peak_memory import PeakMemoryEstimator
from sysmon.collectors.job.process_tree import ProcessTree
from sysmon.collectors.job.shm import ShmCollector
from sysmon.collectors.job.tracked_process import TrackedProcess, UsageCounters
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessId
from sysmon.collectors.rates import RateBaselines, compute_rate

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import MemorySection
    from sysmon.schema.record_types.job import JobSection, ProcessGroupSection

# A `ProcessId` is the key of one trainer together with its workers.
ProcessGroupKey = ProcessId | Literal["job", "trainer", "workers"]
# The time that the kernel may take to free the memory of an OOM-killed process.
_OOM_RELEASE_TIMEOUT_SECONDS = 20.0


class JobMetrics(NamedTuple):
    job: JobSection
    by_trainer: dict[ProcessId, ProcessGroupSection]


class _JobSample(NamedTuple):
    usage: dict[ProcessGroupKey, UsageCounters]
    limits: LimitsSample


class _OomPeak(NamedTuple):
    kill_time: float
    peak_bytes: int  # The job's memory at the kill, provided that it is alone in its cgroup.


class JobCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self.peak_estimator = PeakMemoryEstimator()
        self.process_tree = ProcessTree(kernel_paths, missing_fields)
        self._memory_estimator = JobMemoryEstimator(kernel_paths, missing_fields)
        self._missing_fields = missing_fields
        self._limits_collector = LimitsCollector(kernel_paths, missing_fields)
        self._shm_collector = ShmCollector(kernel_paths, missing_fields)
        self._baselines: RateBaselines[_JobSample] = RateBaselines()
        self._has_io_counters = True
        self._has_wait_counters = True
        self._trainer_ids: set[ProcessId] = set()
        self._oom_kill_count = 0
        self._max_attainable_bytes = 0  # The job's memory plus the available memory, at the last sample.
        self._pending_oom_peak: _OomPeak | None = None

    def read(
        self,
        root_ids: Collection[ProcessId],
        trainer_ids: Collection[ProcessId],
        host_memory: MemorySection | None,
        now: float,
        *,
        is_periodic: bool,
    ) -> JobMetrics:
        """Sample the job, which is `root_ids` and their descendants. `trainer_ids` is a subset of them."""
        timer = CollectorTimer("job")
        self.process_tree.update_processes(root_ids, trainer_ids, now)
        processes = list(self.process_tree.tracked_processes.values())
        live_processes = [process for process in processes if process.stat.is_alive]
        live_trainers = [process for process in live_processes if process.is_trainer]
        timer.record_lap("processes")
        limits = self._limits_collector.read(live_trainers, live_processes, host_memory, now)
        timer.record_lap("limits")
        estimator = self._memory_estimator
        estimator.update_estimate(live_processes, limits.cgroup_usage, limits.memory_directories, now)
        timer.record_lap("memory")
        members, usage = self._group_processes(trainer_ids)
        timer.record_lap("groups")
        self._update_peak(processes, limits, usage["job"].write_bytes, now)
        timer.record_lap("peak")
        shm_metrics = self._shm_collector.read(live_trainers)
        timer.record_lap("shm")

        # A joining rank's counters include all its earlier usage, which must not appear in a rate.
        if self._trainer_ids != set(trainer_ids):
            self._trainer_ids = set(trainer_ids)
            self._baselines = RateBaselines()
        if live_processes:
            self._has_io_counters = all(process.has_io_counters for process in live_processes)
            self._has_wait_counters = all(process.has_wait_counters for process in live_processes)
        else:
            self._missing_fields.add_reason("job.memory_bytes", "every process of the job has exited")
        previous, seconds = self._baselines.add_sample(
            now, _JobSample(usage, limits), is_periodic=is_periodic
        )
        previous_usage = previous.usage if previous else {}
        sections = {}
        for key in usage:
            section = self._compute_group_metrics(members[key], usage[key], previous_usage.get(key), seconds)
            # A live job without child processes has 0 bytes in them. An exited process has no value.
            if not members["job" if key == "workers" else key]:
                section["memory_bytes"] = None
                section["memory_file_bytes"] = None
            sections[key] = section
        job: JobSection = {
            **sections["job"],
            **self._compute_io_metrics(usage["job"], previous_usage.get("job"), seconds),
            "memory_is_upper_bound": estimator.is_upper_bound or estimator.may_include_neighbors,
            **compute_limit_metrics(limits, previous.limits if previous else None, seconds),
            **shm_metrics,
            "trainer": sections["trainer"],
            "workers": sections["workers"],
        }
        timer.record_lap("metrics")
        timer.log_durations()
        return JobMetrics(job, {trainer_id: sections[trainer_id] for trainer_id in trainer_ids})

    def _update_peak(
        self, processes: list[TrackedProcess], limits: LimitsSample, written_bytes: int, now: float
    ) -> None:
        oom_kill_count = limits.gauges["oom_kills"] or 0
        has_oom_kill = oom_kill_count > self._oom_kill_count
        self._oom_kill_count = oom_kill_count
        is_cgroup_exclusive = self._memory_estimator.is_cgroup_exclusive
        cgroup_usage = limits.cgroup_usage if is_cgroup_exclusive else None
        self.peak_estimator.update_estimate(processes, cgroup_usage, written_bytes, has_oom_kill=has_oom_kill)
        # An OOM kill at the cgroup's limit implies that the job used all memory that was available before.
        if has_oom_kill and limits.has_reached_memory_limit:
            limit_bytes = limits.gauges["memory_limit_bytes"] or 0
            self._pending_oom_peak = _OomPeak(now, min(self._max_attainable_bytes, limit_bytes))
        # Until the kernel has freed the victim's memory, that memory appears to belong to a neighbor.
        if self._pending_oom_peak and is_cgroup_exclusive:
            if now < self._pending_oom_peak.kill_time + _OOM_RELEASE_TIMEOUT_SECONDS:
                self.peak_estimator.add_lower_bound(self._pending_oom_peak.peak_bytes)
            self._pending_oom_peak = None
        available_bytes = limits.gauges["memory_available_bytes"] or 0
        self._max_attainable_bytes = sum(self._memory_estimator.total) + available_bytes

    def _group_processes(
        self, trainer_ids: Collection[ProcessId]
    ) -> tuple[dict[ProcessGroupKey, list[TrackedProcess]], dict[ProcessGroupKey, UsageCounters]]:
        """Return each group's live processes, and its total usage including that of exited processes."""
        keys: list[ProcessGroupKey] = ["job", "trainer", "workers", *trainer_ids]
        members: dict[ProcessGroupKey, list[TrackedProcess]] = {key: [] for key in keys}
        usages: dict[ProcessGroupKey, list[UsageCounters]] = {key: [UsageCounters()] for key in keys}

        def get_group_keys(trainer_id: ProcessId | None, is_trainer: bool) -> tuple[ProcessGroupKey, ...]:
            if trainer_id is None or trainer_id not in trainer_ids:
                return ("job",)  # A launcher such as torchrun is neither a trainer nor a worker.
            return ("job", trainer_id, "trainer" if is_trainer else "workers")

        for (trainer_id, is_trainer), usage in self.process_tree.exited_usage.items():
            for key in get_group_keys(trainer_id, is_trainer):
                usages[key].append(usage)
        for process in self.process_tree.tracked_processes.values():
            for key in get_group_keys(process.trainer_id, process.is_trainer):
                usages[key].append(process.self_usage)
                if process.stat.is_alive:
                    members[key].append(process)
            if any(process.reaped_usage):
                for key in get_group_keys(process.trainer_id, is_trainer=False):
                    usages[key].append(process.reaped_usage)
        totals = {key: UsageCounters._make(map(sum, zip(*rows, strict=True))) for key, rows in usages.items()}
        return members, totals

    def _compute_group_metrics(
        self,
        processes: list[TrackedProcess],
        usage: UsageCounters,
        previous: UsageCounters | None,
        seconds: float,
    ) -> ProcessGroupSection:
        open_files, open_files_limit = _find_highest_descriptor_usage(processes)
        previous_ticks = previous.cpu_ticks if previous else None
        return {
            "processes": len(processes),
            "threads": sum(process.stat.thread_count for process in processes),
            "cpu_seconds": usage.cpu_ticks / TICKS_PER_SECOND,
            "cpu_cores": compute_rate(usage.cpu_ticks, previous_ticks, seconds * TICKS_PER_SECOND, digits=2),
            "cpu_wait_seconds": round(usage.wait_nanoseconds / 1e9, 3) if self._has_wait_counters else None,
            "memory_bytes": sum(process.memory_bytes for process in processes),
            "memory_file_bytes": sum(process.memory_bytes - process.non_file_bytes for process in processes),
            "open_files": open_files,
            "open_files_limit": open_files_limit,
            "major_faults": usage.major_faults,
            "read_bytes": usage.read_bytes if self._has_io_counters else None,
            "write_bytes": usage.write_bytes if self._has_io_counters else None,
        }

    def _compute_io_metrics(
        self, usage: UsageCounters, previous: UsageCounters | None, seconds: float
    ) -> JobSection:
        read_rate = write_rate = None
        if previous and self._has_io_counters:
            read_rate = compute_rate(usage.read_bytes, previous.read_bytes, seconds)
            write_rate = compute_rate(usage.write_bytes, previous.write_bytes, seconds)
        return {
            "read_bytes_per_second": read_rate,
            "write_bytes_per_second": write_rate,
            "disk_read_bytes": usage.disk_read_bytes if self._has_io_counters else None,
            "disk_write_bytes": usage.disk_write_bytes if self._has_io_counters else None,
        }


def _find_highest_descriptor_usage(processes: list[TrackedProcess]) -> tuple[int | None, int | None]:
    """Return the open files and the limit of the process nearest to its limit, which is per process."""
    usages = [
        (process.open_files, process.open_files_limit)
        for process in processes
        if process.open_files and process.open_files_limit
    ]
    return max(usages, key=lambda usage: usage[0] / usage[1], default=(None, None))
