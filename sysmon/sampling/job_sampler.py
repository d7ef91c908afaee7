"""Samples the processes of one run, and schedules the next sample."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.gpu.device_info import GpuInfo
from sysmon.collectors.job.collector import JobCollector, JobMetrics
from sysmon.collectors.job.gpu_preallocation import PreallocationDetector
from sysmon.collectors.job.gpus import JobGpuCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessId
from sysmon.tracking.rank_state import RankState
from sysmon.tracking.run_state import RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import (
        JobSection,
        OptionalProcessFields,
        RankSection,
        TorchMemoryFields,
    )
    from sysmon.schema.record_types.records import SampleSections

log = logging.getLogger("sysmon")

# Applies even if snapshots are rare: only a sample collects memory scans and discovers new processes.
_MAX_SAMPLE_INTERVAL_SECONDS = 1.5
# Near the memory limit, sampling is as fast as this interval and this CPU budget allow.
_MIN_SAMPLE_INTERVAL_SECONDS = 0.1
_FAST_SAMPLING_BUDGET_CORES = 0.02
# A job is near its memory limit if less than this fraction of the limit is available, or if its growth
# would exhaust the available memory within this time, which is too short for two regular samples.
_NEAR_LIMIT_FRACTION = 0.1
_NEAR_LIMIT_SECONDS = 2
# This many fast samples are all recorded. Later ones must differ from the last record by this fraction of
# the limit, so that a job that stays near its limit does not fill the recording.
_INITIAL_FAST_RECORD_COUNT = 50
_MIN_RECORDED_CHANGE_FRACTION = 0.005
# Every `job` section starts with these keys, even if the job could not be sampled.
_LEADING_FIELDS: JobSection = {
    "processes": None,
    "cpu_seconds": None,
    "cpu_cores": None,
    "cpu_limit_cores": None,
    "cpu_throttled_percent": None,
    "memory_bytes": None,
    "memory_peak_bytes": None,
    "memory_limit_bytes": None,
}


class _MemorySample(NamedTuple):
    time: float  # Monotonic.
    available_bytes: int
    limit_bytes: int


class JobSampler:
    def __init__(self, kernel_paths: KernelPaths) -> None:
        self.missing_fields = MissingFields()
        self.next_sample_time = math.inf  # Monotonic.
        self.gpu_collector = JobGpuCollector(kernel_paths, self.missing_fields)
        self._job_collector = JobCollector(kernel_paths, self.missing_fields)
        self._preallocation_detector = PreallocationDetector(self.missing_fields)
        self._kernel_paths = kernel_paths
        self._tracked_commands: set[ProcessId] = set()
        self._job_metrics = JobMetrics({}, {})
        # The host sample and the number of root processes at the last job sample.
        self._host_sample: SampleSections | None = None
        self._sampled_root_count = 0
        self._memory_sample: _MemorySample | None = None
        self._fast_sample_count = 0  # The number of consecutive samples near the memory limit.
        self._recorded_available_bytes = 0
        self._recorded_oom_kill_count = 0

    @property
    def has_new_oom_kill(self) -> bool:
        """Whether `oom_kills` has increased since the last snapshot. The verdict needs the kill's time."""
        return (self._job_metrics.job.get("oom_kills") or 0) > self._recorded_oom_kill_count

    @property
    def needs_memory_snapshot(self) -> bool:
        """Whether the last sample, taken near the memory limit, should get an extra snapshot."""
        if not self._fast_sample_count or not self._memory_sample:
            return False
        if self._fast_sample_count <= _INITIAL_FAST_RECORD_COUNT:
            return True
        change_bytes = abs(self._memory_sample.available_bytes - self._recorded_available_bytes)
        return change_bytes >= _MIN_RECORDED_CHANGE_FRACTION * self._memory_sample.limit_bytes

    def sample_job(self, run: RunState, host_sample: SampleSections, *, is_interval: bool) -> None:
        """Sample the processes of `run`: once per `host_sample`, and again if a rank has joined since."""
        trainers = {rank.process for rank in run.ranks.values() if rank.process}
        roots = trainers | set(run.root_processes)
        self._update_commands(run)
        if host_sample is self._host_sample and len(roots) == self._sampled_root_count:
            return
        self._host_sample = host_sample
        self._sampled_root_count = len(roots)
        self._job_metrics = JobMetrics({}, {})
        if not roots:
            self.missing_fields.add_reason("job", "the trainer is outside the daemon's PID namespace")
            return
        start_time = monotonic()
        try:
            self._job_metrics = self._job_collector.read(
                roots, trainers or roots, host_sample["memory"], start_time, is_periodic=is_interval
            )
        except Exception as error:
            log.debug("cannot sample the job of run %s", run.id, exc_info=True)
            self.missing_fields.add_reason("job", error)
        self._schedule_next_sample(start_time, monotonic() - start_time)

    def build_job_section(
        self, run: RunState, gpu_infos: list[GpuInfo], gpu_sections: list[GpuSection]
    ) -> JobSection:
        """Return a snapshot's `job`, and start a new interval for `memory_peak_bytes`."""
        job: JobSection = _LEADING_FIELDS | self._job_metrics.job
        if self._job_metrics.job:
            peak_estimator = self._job_collector.peak_estimator
            peak_estimator.add_child_peak(run.child_peak_bytes)
            run.child_peak_bytes = 0
            peak_estimator.add_max_process_rss(run.largest_process_bytes)
            job["memory_peak_bytes"] = peak_estimator.pop_peak_bytes() or None
        self._recorded_oom_kill_count = job.get("oom_kills") or 0
        self._recorded_available_bytes = self._memory_sample.available_bytes if self._memory_sample else 0
        if gpu_infos:
            job |= self._read_gpu_fields(run, gpu_infos, gpu_sections)
        return {
            **job,
            **_build_allocator_fields(_sum_allocator_bytes(run)),
            "ranks": [self._build_rank_section(rank) for rank in run.ranks.values()],
        }

    def _update_commands(self, run: RunState) -> None:
        """Make the job collector track the orphans of exactly the `root_processes` of `run`."""
        commands = set(run.root_processes)
        if self._tracked_commands - commands:  # A task has moved to a run of its own.
            self._job_collector = JobCollector(self._kernel_paths, self.missing_fields)
            self._tracked_commands = set()
        for command in commands - self._tracked_commands:
            self._job_collector.process_tree.add_subreaper(run.root_processes[command])
            self._tracked_commands.add(command)

    def _read_gpu_fields(
        self, run: RunState, gpu_infos: list[GpuInfo], gpu_sections: list[GpuSection]
    ) -> JobSection:
        environments = [rank.gpu_environment for rank in run.ranks.values() if rank.gpu_environment]
        # With several tasks, some may have no connected rank, and their GPUs belong to the job too.
        if not environments or len(run.gpu_environments) > 1:
            environments += run.gpu_environments
        processes = self._job_collector.process_tree.tracked_processes
        fields: JobSection = self.gpu_collector.read(gpu_infos, gpu_sections, environments, processes)
        annotated_sections = [self.gpu_collector.annotate_in_job(section) for section in gpu_sections]
        preallocation_fields: JobSection = self._preallocation_detector.read_fields(
            annotated_sections, processes.values(), _uses_torch_cuda(run)
        )
        return fields | preallocation_fields

    def _build_rank_section(self, rank: RankState) -> RankSection:
        process_fields: OptionalProcessFields = {}
        if rank.process in self._job_metrics.by_trainer:
            process_fields = {**self._job_metrics.by_trainer[rank.process]}
        allocator_bytes = rank.gpu_environment.allocator if rank.gpu_environment else ()
        return {**rank.get_progress(), **process_fields, **_build_allocator_fields(allocator_bytes)}

    def _schedule_next_sample(self, now: float, cost_seconds: float) -> None:
        """Set `next_sample_time` after a sample that started at `now` and took `cost_seconds`."""
        available_bytes = self._job_metrics.job.get("memory_available_bytes")
        limit_bytes = self._job_metrics.job.get("memory_limit_bytes")
        previous = self._memory_sample
        self._memory_sample = None
        if available_bytes is not None and limit_bytes:
            self._memory_sample = _MemorySample(now, available_bytes, limit_bytes)
        interval_seconds = _MAX_SAMPLE_INTERVAL_SECONDS
        if self._memory_sample and _is_near_limit(self._memory_sample, previous):
            self._fast_sample_count += 1
            budget_interval_seconds = cost_seconds / _FAST_SAMPLING_BUDGET_CORES
            interval_seconds = min(
                interval_seconds, max(_MIN_SAMPLE_INTERVAL_SECONDS, budget_interval_seconds)
            )
        else:
            self._fast_sample_count = 0
        self.next_sample_time = now + interval_seconds


def _is_near_limit(sample: _MemorySample, previous: _MemorySample | None) -> bool:
    if sample.available_bytes < _NEAR_LIMIT_FRACTION * sample.limit_bytes:
        return True
    if previous is None:
        return False
    elapsed_seconds = max(sample.time - previous.time, _MIN_SAMPLE_INTERVAL_SECONDS)
    growth_bytes_per_second = (previous.available_bytes - sample.available_bytes) / elapsed_seconds
    return sample.available_bytes < _NEAR_LIMIT_SECONDS * growth_bytes_per_second


def _sum_allocator_bytes(run: RunState) -> list[int]:
    """Sum `GpuEnvironment.allocator` over the running ranks, or over all ranks once they have ended."""
    ranks = [rank for rank in run.ranks.values() if rank.gpu_environment]
    running_ranks = [rank for rank in ranks if not rank.termination]
    # A rank without allocator values has not initialized CUDA.
    rows = [
        rank.gpu_environment.allocator
        for rank in running_ranks or ranks
        if rank.gpu_environment and rank.gpu_environment.allocator
    ]
    return [sum(column) for column in zip(*rows, strict=True)]


def _build_allocator_fields(byte_counts: Sequence[int]) -> TorchMemoryFields:
    """Return the fields for `byte_counts`, which is empty or laid out as `GpuEnvironment.allocator`."""
    if not byte_counts:
        return {}
    allocated, reserved, peak = byte_counts
    return {"torch_allocated_bytes": allocated, "torch_reserved_bytes": reserved, "torch_peak_bytes": peak}


def _uses_torch_cuda(run: RunState) -> bool | None:
    """Return whether any rank has allocated CUDA memory through PyTorch.

    The result is None until a rank enters an epoch or a phase: `run_start` may precede CUDA's initialization.
    """
    ranks = [rank for rank in run.ranks.values() if rank.gpu_environment]
    if any(rank.gpu_environment and any(rank.gpu_environment.allocator) for rank in ranks):
        return True
    event_names = {name for rank in ranks for name, _ in rank.boundary_counts}
    return False if event_names & {"epoch_start", "phase_start"} else None
