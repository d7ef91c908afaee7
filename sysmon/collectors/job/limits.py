"""A job's resource limits and its usage of them. They are the trainers' limits, not the daemon's."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from sysmon.collectors.host.memory import parse_kibibyte_field
from sysmon.collectors.host.pressure import PressureCollector
from sysmon.collectors.job.cgroup import Cgroup, CgroupMemoryUsage, CpuThrottling
from sysmon.collectors.job.cgroup_membership import CgroupMembership, find_effective_limits
from sysmon.collectors.job.tracked_process import TrackedProcess
from sysmon.collectors.kernel_files import KernelFile, KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import compute_percent

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import MemorySection
    from sysmon.schema.record_types.job import JobSection

_REFRESH_INTERVAL_SECONDS = 5.0  # Limits rarely change, and reading them opens a file per ancestor.
_LIMIT_REACHED_FRACTION = 0.99  # The kernel charges memory in batches, so the peak stays below the limit.

ValueT = TypeVar("ValueT")
CountersT = TypeVar("CountersT", CgroupMemoryUsage, CpuThrottling)


class PressureSeconds(NamedTuple):
    """Each field is named after its cgroup file, such as `cpu.pressure`."""

    cpu: float | None = None
    memory: float | None = None
    io: float | None = None


class LimitsSample(NamedTuple):
    gauges: JobSection
    cgroup_usage: CgroupMemoryUsage | None  # Of the cgroups that directly contain the trainers.
    throttling: CpuThrottling | None
    quota_cgroups: list[Cgroup]  # The cgroups that `throttling` was read from.
    pressure_seconds: PressureSeconds
    has_reached_memory_limit: bool  # At any time so far. False if the kernel doesn't track the peak.
    memory_directories: list[str]  # Of the cgroups that `cgroup_usage` was read from.


class LimitsCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._missing_fields = missing_fields
        self._membership = CgroupMembership(kernel_paths, missing_fields)
        self._meminfo_file = KernelFile(f"{kernel_paths.proc}/meminfo")
        self._pressure_collectors: list[PressureCollector] = []
        self._next_refresh_time = 0.0
        self._cpu_quotas: dict[Cgroup, float] = {}
        self._memory_limits: dict[Cgroup, int] = {}
        self._memory_high_limits: dict[Cgroup, int] = {}
        self._allowed_cores: int | None = None
        self._initial_oom_kills: dict[Cgroup, int] = {}
        self._new_oom_kills: dict[Cgroup, int] = {}

    def read(
        self,
        trainers: list[TrackedProcess],
        live_processes: list[TrackedProcess],
        host_memory: MemorySection | None,
        now: float,
    ) -> LimitsSample:
        """After the last trainer has exited, this reads the last known cgroups."""
        has_changed_cgroup = self._membership.update_cgroups(trainers)
        if has_changed_cgroup:
            self._pressure_collectors = self._create_pressure_collectors()
        if trainers and (has_changed_cgroup or now >= self._next_refresh_time):
            self._next_refresh_time = now + _REFRESH_INTERVAL_SECONDS
            self._refresh_limits(live_processes)
        leaf_cgroups = {chain[0] for chain in self._membership.memory_chains or () if chain}
        usages = self._read_memory_usages(leaf_cgroups, live_processes)
        limit_usage = _sum_fields([usages[cgroup] for cgroup in self._memory_limits])
        high_usage = _sum_fields([usages[cgroup] for cgroup in self._memory_high_limits])
        high_bytes = sum(self._memory_high_limits.values())
        quota_cores = sum(self._cpu_quotas.values()) or None
        limit_cores = min(filter(None, (quota_cores, self._allowed_cores)), default=None)
        gauges: JobSection = {
            "cpu_limit_cores": None if self._membership.cpu_chains is None else limit_cores,
            "cpu_quota_cores": quota_cores,
            "cpu_allowed_cores": self._allowed_cores,
            **self._compute_memory_gauges(limit_usage, host_memory),
            "memory_high_bytes": high_bytes or None,
            "memory_high_available_bytes": _compute_available_bytes(high_bytes, high_usage),
            "oom_kills": self._count_oom_kills(leaf_cgroups),
        }
        return LimitsSample(
            gauges=gauges,
            cgroup_usage=_sum_fields([usages[cgroup] for cgroup in leaf_cgroups]),
            throttling=self._read_throttling(),
            quota_cgroups=list(self._cpu_quotas),
            pressure_seconds=PressureSeconds(*[collector.read() for collector in self._pressure_collectors]),
            has_reached_memory_limit=self._has_reached_memory_limit(usages),
            memory_directories=[cgroup.directory for cgroup in leaf_cgroups],
        )

    def _create_pressure_collectors(self) -> list[PressureCollector]:
        directory = self._membership.v2_directory
        if directory is None:
            self._missing_fields.add_reason(
                "job.pressure", "the job is not in a cgroup v2 below the root cgroup"
            )
            return []
        return [
            PressureCollector(f"{directory}/{resource}.pressure", "job.pressure", self._missing_fields)
            for resource in PressureSeconds._fields
        ]

    def _refresh_limits(self, live_processes: list[TrackedProcess]) -> None:
        memory_chains = self._membership.memory_chains or []
        outermost_cgroups = {chain[-1] for chain in memory_chains if chain}

        def read_memory_limit(cgroup: Cgroup) -> int | None:
            if cgroup in outermost_cgroups:
                return cgroup.read_hierarchical_memory_limit()
            return cgroup.read_memory_limit()

        self._cpu_quotas = find_effective_limits(self._membership.cpu_chains or [], Cgroup.read_quota_cores)
        self._memory_limits = find_effective_limits(memory_chains, read_memory_limit)
        self._memory_high_limits = find_effective_limits(memory_chains, Cgroup.read_memory_high)
        self._allowed_cores = _count_allowed_cores(live_processes) or None

    def _read_memory_usages(
        self, leaf_cgroups: set[Cgroup], live_processes: list[TrackedProcess]
    ) -> dict[Cgroup, CgroupMemoryUsage | None]:
        """Return the usage of `leaf_cgroups` and of each cgroup that has an effective memory limit."""
        usages = {}
        for cgroup in {*leaf_cgroups, *self._memory_limits, *self._memory_high_limits}:
            usage = self._read_or_none("job.memory_working_set_bytes", cgroup.read_memory_usage)
            if usage and cgroup.version == 1 and cgroup in self._memory_limits:
                usage = self._estimate_v1_slab(usage, live_processes)
            usages[cgroup] = usage
        return usages

    def _estimate_v1_slab(
        self, usage: CgroupMemoryUsage, live_processes: list[TrackedProcess]
    ) -> CgroupMemoryUsage:
        """Reduce cgroup v1's kernel memory to its reclaimable part, which v1 doesn't report.

        The job's page tables are subtracted, and the host's reclaimable slab is an upper bound.
        """
        meminfo = self._read_or_none("job.memory_available_bytes", self._meminfo_file.read) or b""
        host_slab_bytes = parse_kibibyte_field(meminfo, b"SReclaimable:") or 0
        page_table_bytes = sum(process.page_table_bytes for process in live_processes)
        slab_bytes = min(usage.reclaimable_slab_bytes - page_table_bytes, host_slab_bytes)
        return usage._replace(reclaimable_slab_bytes=max(0, slab_bytes))

    def _compute_memory_gauges(
        self, usage: CgroupMemoryUsage | None, host_memory: MemorySection | None
    ) -> JobSection:
        """Return the gauges of the cgroup limit, or those of the host if it has less memory than that."""
        if self._membership.memory_chains is None:
            return {
                "memory_limit_bytes": None,
                "memory_limit_source": None,
                "memory_working_set_bytes": None,
                "memory_available_bytes": None,
            }
        host_total_bytes = host_memory["total_bytes"] if host_memory else None
        host_available_bytes = host_memory["available_bytes"] if host_memory else None
        limit_bytes = sum(self._memory_limits.values())
        if not limit_bytes or (host_total_bytes and limit_bytes >= host_total_bytes):
            return {
                "memory_limit_bytes": host_total_bytes,
                "memory_limit_source": "host",
                "memory_working_set_bytes": host_memory["used_bytes"] if host_memory else None,
                "memory_available_bytes": host_available_bytes,
            }
        working_set_bytes = max(0, usage.usage_bytes - usage.inactive_cache_bytes) if usage else None
        available_bytes = _compute_available_bytes(limit_bytes, usage)
        if available_bytes and host_available_bytes:
            available_bytes = min(available_bytes, host_available_bytes)
        return {
            "memory_limit_bytes": limit_bytes,
            "memory_limit_source": "cgroup",
            "memory_working_set_bytes": working_set_bytes,
            "memory_available_bytes": available_bytes,
        }

    def _has_reached_memory_limit(self, usages: dict[Cgroup, CgroupMemoryUsage | None]) -> bool:
        for cgroup, limit_bytes in self._memory_limits.items():
            usage = usages[cgroup]
            if usage and usage.peak_bytes >= _LIMIT_REACHED_FRACTION * limit_bytes:
                return True
        return False

    def _read_throttling(self) -> CpuThrottling | None:
        if self._membership.cpu_chains is None:
            return None
        counters = [
            self._read_or_none("job.cpu_throttled_percent", cgroup.read_cpu_throttling)
            for cgroup in self._cpu_quotas
        ]
        return _sum_fields(counters) if counters else CpuThrottling()

    def _count_oom_kills(self, leaf_cgroups: set[Cgroup]) -> int | None:
        """Return the OOM kills since the run began. The kernel counts each in the victim's own cgroup."""
        for cgroup in leaf_cgroups:
            kill_count = self._read_or_none("job.oom_kills", cgroup.read_oom_kill_count)
            if kill_count is not None:
                initial_count = self._initial_oom_kills.setdefault(cgroup, kill_count)
                self._new_oom_kills[cgroup] = max(0, kill_count - initial_count)
        return sum(self._new_oom_kills.values()) if self._new_oom_kills else None

    def _read_or_none(self, field: str, read: Callable[[], ValueT]) -> ValueT | None:
        try:
            return read()
        except (OSError, ValueError) as error:
            self._missing_fields.add_reason(field, error)
            return None


def _count_allowed_cores(processes: list[TrackedProcess]) -> int:
    """Return the size of the union of the CPU affinities of `processes`."""
    cores: set[int] = set()
    for process in processes:
        # OpenMP may pin each of a trainer's threads to a different core.
        thread_ids = list(process.schedstat_files) if process.is_trainer else [process.process_id.pid]
        for thread_id in thread_ids:
            with suppress(OSError):
                cores |= os.sched_getaffinity(thread_id)
    return len(cores)


def _compute_available_bytes(limit_bytes: int, usage: CgroupMemoryUsage | None) -> int | None:
    if usage is None:
        return None
    return max(0, limit_bytes - usage.usage_bytes + usage.cache_bytes + usage.reclaimable_slab_bytes)


def _sum_fields(rows: list[CountersT | None]) -> CountersT | None:
    """Return the field-wise sum of `rows`, or None if it is empty or contains None."""
    known_rows = [row for row in rows if row is not None]
    if not known_rows or len(known_rows) < len(rows):
        return None
    if len(known_rows) == 1:
        return known_rows[0]
    return type(known_rows[0])(*map(sum, zip(*known_rows, strict=True)))


def compute_limit_metrics(current: LimitsSample, previous: LimitsSample | None, seconds: float) -> JobSection:
    """Return the gauges of `current`, with throttling and pressure over the `seconds` since `previous`."""
    pressure = current.pressure_seconds
    previous_pressure = previous.pressure_seconds if previous else PressureSeconds()
    return {
        **current.gauges,
        "cpu_throttled_percent": _compute_throttled_percent(current, previous),
        "cpu_throttled_seconds": current.throttling.throttled_seconds if current.throttling else None,
        "cpu_pressure_percent": compute_percent(pressure.cpu, previous_pressure.cpu, seconds),
        "cpu_pressure_seconds": pressure.cpu,
        "memory_pressure_percent": compute_percent(pressure.memory, previous_pressure.memory, seconds),
        "memory_pressure_seconds": pressure.memory,
        "io_pressure_percent": compute_percent(pressure.io, previous_pressure.io, seconds),
        "io_pressure_seconds": pressure.io,
    }


def _compute_throttled_percent(current: LimitsSample, previous: LimitsSample | None) -> float | None:
    if not previous or previous.quota_cgroups != current.quota_cgroups:
        return None
    if not current.throttling or not previous.throttling:
        return None
    period_count = current.throttling.periods - previous.throttling.periods
    if not period_count:
        return 0
    return compute_percent(
        current.throttling.throttled_periods, previous.throttling.throttled_periods, period_count
    )
