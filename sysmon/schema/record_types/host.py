"""The sections of a snapshot that describe the whole host."""

from typing import TypedDict


class PressureFields(TypedDict):
    """The keys that a snapshot's `cpu`, `memory` and `disk` share."""

    pressure_percent: float | None
    pressure_seconds: float | None


class CpuSection(PressureFields):
    """A snapshot's `cpu`."""

    percent: float | None
    iowait_percent: float | None
    steal_percent: float | None
    per_core_percent: list[float | None] | None
    cores: int
    load_1m: float
    load_5m: float
    load_15m: float
    busy_seconds: float
    iowait_seconds: float
    steal_seconds: float


class MemoryLevels(TypedDict):
    """The keys of a snapshot's `memory` that come from /proc/meminfo."""

    total_bytes: int | None
    used_bytes: int | None
    available_bytes: int | None
    cached_bytes: int | None
    shared_bytes: int | None
    swap_total_bytes: int | None
    swap_used_bytes: int | None


class MemorySection(MemoryLevels, PressureFields):
    """A snapshot's `memory`."""


class DiskSection(PressureFields):
    """A snapshot's `disk`."""

    read_bytes_per_second: float | None
    write_bytes_per_second: float | None
    busy_percent: float | None
    read_bytes: int | None
    write_bytes: int | None


class TrafficFields(TypedDict):
    """The keys that a snapshot's `network` and `rdma` share."""

    received_bytes_per_second: float | None
    sent_bytes_per_second: float | None
    received_bytes: int | None
    sent_bytes: int | None


class NetworkSection(TrafficFields):
    """A snapshot's `network`."""

    errors: int | None
    drops: int | None


class RdmaSection(TrafficFields):
    """An entry of a snapshot's `rdma`."""

    port: str
    age_seconds: float


class FilesystemSpace(TypedDict):
    """The keys of a snapshot's `filesystems[]` that come from statvfs."""

    total_bytes: int
    used_bytes: int
    free_bytes: int


class FilesystemSection(FilesystemSpace):
    """An entry of a snapshot's `filesystems`."""

    mount: str
    age_seconds: float


class TemperatureSection(TypedDict):
    """An entry of a snapshot's `temperatures`."""

    sensor: str
    celsius: float
    age_seconds: float


class HostSections(TypedDict):
    """The keys of a snapshot that the host collector provides."""

    window_seconds: float | None
    cpu: CpuSection | None
    memory: MemorySection | None
    disk: DiskSection | None
    network: NetworkSection | None
    filesystems: list[FilesystemSection] | None
    temperatures: list[TemperatureSection] | None
    rdma: list[RdmaSection] | None
