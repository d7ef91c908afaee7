"""The sections of the hardware record."""

from typing import TypedDict

from sysmon.schema.record_types.gpu import GpuInventory


class OsHardware(TypedDict):
    """The hardware record's `os`."""

    name: str | None
    kernel: str
    architecture: str


class MachineHardware(TypedDict):
    """The hardware record's `machine`."""

    vendor: str | None
    model: str | None


class CpuHardware(TypedDict):
    """The hardware record's `cpu`."""

    model: str | None
    vendor: str | None
    physical_cores: int | None
    logical_cores: int | None
    frequency_mhz: int | None
    l1_data_cache_bytes: int | None
    l1_instruction_cache_bytes: int | None
    l2_cache_bytes: int | None
    l3_cache_bytes: int | None
    flags: str | None


class MemoryHardware(TypedDict):
    """The hardware record's `memory`."""

    total_bytes: int
    swap_total_bytes: int


class DiskHardware(TypedDict):
    """An entry of the hardware record's `disks`."""

    name: str
    model: str | None
    size_bytes: int | None
    rotational: bool | None


class FilesystemHardware(TypedDict):
    """An entry of the hardware record's `filesystems`."""

    mount: str
    type: str
    device: str | None


class NetworkHardware(TypedDict):
    """An entry of the hardware record's `network`."""

    name: str
    up: bool
    speed_mbps: int | None
    mtu_bytes: int


class HostInventory(TypedDict, total=False):
    """The keys of the hardware record that the inventory worker provides, once it has reported."""

    os: OsHardware | None
    machine: MachineHardware | None
    cpu: CpuHardware | None
    memory: MemoryHardware | None
    disks: list[DiskHardware] | None
    filesystems: list[FilesystemHardware] | None
    network: list[NetworkHardware] | None


class Inventory(HostInventory, GpuInventory):
    """The hardware record without its `type`, `time` and `host`."""
