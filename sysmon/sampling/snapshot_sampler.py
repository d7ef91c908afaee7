"""Samples the host, the GPUs and each run's job, and builds snapshot records from the samples."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sysmon.collectors.gpu.collector import GpuCollector
from sysmon.collectors.host.host import HostCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import MIN_WINDOW_SECONDS
from sysmon.protocol.position import Position
from sysmon.sampling.job_sampler import JobSampler
from sysmon.schema.records import format_timestamp
from sysmon.tracking.run_state import RunEvent, RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import HostSections
    from sysmon.schema.record_types.records import SampleSections, SnapshotAnnotations, SnapshotRecord
    from sysmon.schema.record_types.run import WorkSections
    from sysmon.schema.record_types.tags import SnapshotTags

# A snapshot without a daemon computes its rates from two samples that are this far apart.
_RATE_WINDOW_SECONDS = 0.25
# Its time limits for sources that can hang: the host's background collectors, and NVML's initialization.
_COLLECTOR_TIMEOUT_SECONDS = 1.0
_GPU_STARTUP_TIMEOUT_SECONDS = 15


class SnapshotSampler:
    def __init__(
        self,
        host_name: str,
        kernel_paths: KernelPaths,
        environ: Mapping[str, str],
        on_gpu_failure: Callable[[str], None],
    ) -> None:
        self.missing_fields = MissingFields()
        self.gpu_collector = GpuCollector(kernel_paths, environ, self.missing_fields, on_gpu_failure)
        self._host_name = host_name
        self._kernel_paths = kernel_paths
        self._host_collector = HostCollector(kernel_paths, self.missing_fields)
        self._job_samplers: WeakKeyDictionary[RunState, JobSampler] = WeakKeyDictionary()
        self._host_sample: SampleSections | None = None
        self._sample_time = 0.0  # Unix time.
        self._is_interval_sample = False

    def poll_collectors(self, now: float, timeout: float = 0.0) -> None:
        """Poll the GPU and the background collectors, waiting up to `timeout` seconds for each."""
        self.gpu_collector.poll(now, timeout)
        self._host_collector.refresh_if_due(now, timeout)

    def invalidate_sample(self) -> None:
        """Discard the cached host sample, which all snapshots share until this call."""
        self._host_sample = None

    def sample_host(self, *, is_interval: bool) -> SampleSections:
        """Take a host sample, and cache it for the next snapshots."""
        now = time.monotonic()
        self._sample_time = time.time()
        self._is_interval_sample = is_interval
        host_sections: HostSections = self._host_collector.collect_metrics(now, is_periodic=is_interval)
        # `cpu` and `memory` are listed so that they precede `gpus` and `job` in the record.
        self._host_sample = {
            "cpu": host_sections["cpu"],
            "memory": host_sections["memory"],
            "gpus": self.gpu_collector.get_latest_metrics(now),
            "job": None,
            **host_sections,
        }
        return self._host_sample

    def get_next_sample_time(self, run: RunState) -> float:
        """Return the monotonic time at which to sample the job of `run`, unless a snapshot does so first."""
        if job_sampler := self._job_samplers.get(run):
            return job_sampler.next_sample_time
        return 0.0 if run.get_processes() else math.inf

    def sample_job(self, run: RunState) -> JobSampler | None:
        """Sample the job of `run`, and return its sampler. Return None if `run` has no process."""
        job_sampler = self._job_samplers.get(run)
        if job_sampler is None:
            if not run.root_processes and not run.has_monitored_rank:
                return None
            job_sampler = self._job_samplers[run] = JobSampler(self._kernel_paths)
        host_sample = self._get_host_sample()
        job_sampler.sample_job(run, host_sample, is_interval=self._is_interval_sample)
        return job_sampler

    def build_snapshot(self, run_event: RunEvent) -> SnapshotRecord:
        """Return the snapshot that `run_event` triggers, and drain the activity of its run."""
        host_sample = self._get_host_sample()
        if run_event.force_snapshot:
            self.gpu_collector.nvidia.refresh_sample()
            host_sample["gpus"] = self.gpu_collector.get_latest_metrics(time.monotonic())
        tags: SnapshotTags = run_event.get_tags()
        sample_sections = host_sample.copy()  # The snapshots of other runs share `host_sample`.
        work_sections: WorkSections = {}
        missing_reasons = self.missing_fields.drain_reasons()
        if run_event.name in ("phase_end", "epoch_end"):
            self._host_collector.schedule_refresh()
        if run := run_event.run:
            if job_sampler := self.sample_job(run):
                gpus = host_sample["gpus"]
                gpu_infos = self.gpu_collector.gpu_infos
                sample_sections["job"] = job_sampler.build_job_section(run, gpu_infos, gpus or [])
                if gpus:
                    sample_sections["gpus"] = [job_sampler.gpu_collector.annotate_in_job(gpu) for gpu in gpus]
                missing_reasons |= job_sampler.missing_fields.drain_reasons()
            work_sections = run.drain_activity(run_event.position)
        annotations: SnapshotAnnotations = {"missing": missing_reasons} if missing_reasons else {}
        return {
            "type": "snapshot",
            "time": format_timestamp(self._sample_time),
            "host": self._host_name,
            "trigger": run_event.name,
            **tags,
            **sample_sections,
            **work_sections,
            **annotations,
        }

    def get_denied_fields(self) -> set[str]:
        """Return the fields of the host and of all jobs that are missing because of a permission error."""
        return self.missing_fields.denied_fields.union(
            *(job_sampler.missing_fields.denied_fields for job_sampler in self._job_samplers.values())
        )

    def _get_host_sample(self) -> SampleSections:
        return self._host_sample or self.sample_host(is_interval=False)


def take_single_snapshot(
    host_name: str, environ: Mapping[str, str], run: RunState | None = None
) -> tuple[SnapshotRecord, set[str]]:
    """Take a snapshot without a daemon. Return it and the fields that a permission error left null."""
    sampler = SnapshotSampler(host_name, KernelPaths(), environ, on_gpu_failure=lambda reason: None)
    try:
        sampler.poll_collectors(time.monotonic(), timeout=_COLLECTOR_TIMEOUT_SECONDS)
        sampler.gpu_collector.nvidia.set_schedule(time.monotonic(), MIN_WINDOW_SECONDS)
        sampler.gpu_collector.nvidia.wait_for_first_sample(_GPU_STARTUP_TIMEOUT_SECONDS)
        sampler.sample_host(is_interval=False)
        if run:
            sampler.sample_job(run)
        time.sleep(_RATE_WINDOW_SECONDS)
        sampler.invalidate_sample()
        record = sampler.build_snapshot(RunEvent("snapshot", run, Position(), {}))
        return record, sampler.get_denied_fields()
    finally:
        sampler.gpu_collector.nvidia.close()
