"""The GPU sections of snapshots and of the hardware record."""

from typing import Literal, TypedDict


class MigInstanceSection(TypedDict):
    """An entry of a snapshot's `gpus[].mig_instances`."""

    uuid: str
    in_job: bool | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    xid_errors: dict[str, int] | None


class _RequiredGpuSection(TypedDict):
    uuid: str | None
    index: int
    in_job: bool | None
    utilization_percent: float | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    power_watts: float | None
    energy_joules: float | None
    power_limit_watts: float | None
    temperature_celsius: float | None
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    memory_bus_busy_percent: float | None
    sm_active_percent: float | None
    tensor_active_percent: float | None
    pcie_sent_bytes_per_second: float | None
    pcie_received_bytes_per_second: float | None
    nvlink_sent_bytes_per_second: float | None
    nvlink_received_bytes_per_second: float | None
    throttle_reasons: list[str] | None
    ecc_corrected_errors: int | None
    ecc_uncorrected_errors: int | None
    xid_errors: dict[str, int] | None
    fault: Literal["lost", "reset_required"] | None
    age_seconds: float | None


class GpuSection(_RequiredGpuSection, total=False):
    """An entry of a snapshot's `gpus`."""

    mig_instances: list[MigInstanceSection]


class GpuHardware(TypedDict):
    """An entry of the hardware record's `gpus`."""

    uuid: str | None
    index: int
    vendor: str
    name: str | None
    pci_bus_id: str | None
    memory_total_bytes: int | None


class GpuInventory(TypedDict, total=False):
    """The keys of the hardware record that the GPU collector provides."""

    gpus: list[GpuHardware] | None
    gpu_driver: str | None
    cuda_version: str | None
