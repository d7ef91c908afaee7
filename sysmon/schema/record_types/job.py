"""A snapshot's `job` section."""

from typing import Literal, TypedDict

from sysmon.schema.record_types.run import RankProgress


class ProcessGroupSection(TypedDict):
    """A snapshot's `job.trainer` or `job.workers`."""

    processes: int
    threads: int
    cpu_seconds: float
    cpu_cores: float | None
    cpu_wait_seconds: float | None
    memory_bytes: int | None
    memory_file_bytes: int | None
    open_files: int | None
    open_files_limit: int | None
    major_faults: int
    read_bytes: int | None
    write_bytes: int | None


class TorchMemoryFields(TypedDict, total=False):
    """The keys of `job` and `job.ranks` that come from PyTorch's allocator."""

    torch_allocated_bytes: int
    torch_reserved_bytes: int
    torch_peak_bytes: int


class OptionalProcessFields(TypedDict, total=False):
    """The keys of `ProcessGroupSection` where the processes may not have been measured."""

    processes: int | None
    threads: int
    cpu_seconds: float | None
    cpu_cores: float | None
    cpu_wait_seconds: float | None
    memory_bytes: int | None
    memory_file_bytes: int | None
    open_files: int | None
    open_files_limit: int | None
    major_faults: int
    read_bytes: int | None
    write_bytes: int | None


class RankSection(RankProgress, OptionalProcessFields, TorchMemoryFields):
    """An entry of a snapshot's `job.ranks`."""


class JobSection(OptionalProcessFields, TorchMemoryFields, total=False):
    """A snapshot's `job`, or the subset of it that one collector provides."""

    trainer: ProcessGroupSection
    workers: ProcessGroupSection
    ranks: list[RankSection]
    read_bytes_per_second: float | None
    write_bytes_per_second: float | None
    disk_read_bytes: int | None
    disk_write_bytes: int | None
    memory_peak_bytes: int | None
    memory_is_upper_bound: bool
    memory_limit_bytes: int | None
    memory_limit_source: Literal["cgroup", "host"] | None
    memory_working_set_bytes: int | None
    memory_available_bytes: int | None
    memory_high_bytes: int | None
    memory_high_available_bytes: int | None
    oom_kills: int | None
    shm_used_bytes: int | None
    shm_total_bytes: int | None
    cpu_limit_cores: float | None
    cpu_quota_cores: float | None
    cpu_allowed_cores: int | None
    cpu_throttled_percent: float | None
    cpu_throttled_seconds: float | None
    cpu_pressure_percent: float | None
    cpu_pressure_seconds: float | None
    memory_pressure_percent: float | None
    memory_pressure_seconds: float | None
    io_pressure_percent: float | None
    io_pressure_seconds: float | None
    gpu_count: int | None
    gpu_utilization_percent: float | None
    gpu_memory_bytes: int | None
    gpu_power_watts: float | None
    gpu_energy_joules: float | None
    gpu_ecc_uncorrected_errors: int | None
    gpu_null_reason: Literal["shared", "inaccessible"]
    gpu_memory_preallocated: bool | None
