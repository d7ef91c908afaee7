"""The vendor-neutral description of a GPU, which is used to attribute it to a job."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuSection

NVIDIA = "NVIDIA"
AMD = "AMD"


def create_null_gpu_section(uuid: str | None, index: int) -> GpuSection:
    """Return an entry of a snapshot's `gpus` with null metrics. Every vendor reports all these keys."""
    return {
        "uuid": uuid,
        "index": index,
        "in_job": None,
        "utilization_percent": None,
        "memory_used_bytes": None,
        "memory_total_bytes": None,
        "power_watts": None,
        "energy_joules": None,
        "power_limit_watts": None,
        "temperature_celsius": None,
        "sm_clock_mhz": None,
        "memory_clock_mhz": None,
        "memory_bus_busy_percent": None,
        "sm_active_percent": None,
        "tensor_active_percent": None,
        "pcie_sent_bytes_per_second": None,
        "pcie_received_bytes_per_second": None,
        "nvlink_sent_bytes_per_second": None,
        "nvlink_received_bytes_per_second": None,
        "throttle_reasons": None,
        "ecc_corrected_errors": None,
        "ecc_uncorrected_errors": None,
        "xid_errors": None,
        "fault": None,
        "age_seconds": None,
    }


class GpuProcess(NamedTuple):
    """A process that the driver lists for a GPU."""

    uuid: str  # Of the GPU or the MIG instance.
    pid: int  # In the driver's pid namespace.
    memory_bytes: int | None


class GpuInfo(NamedTuple):
    uuid: str  # Empty if the driver reports none. Such a GPU still shifts the indexes of the others.
    vendor: str
    name: str | None
    device_node: str | None = None  # The name of its node under /dev, if there is one.
    mig_uuids: tuple[str, ...] = ()
    processes: tuple[GpuProcess, ...] | None = None  # None if they are unknown.
    has_compute_partitions: bool = False  # AMD only.


class GpuSample(NamedTuple):
    """What a vendor's collector returns for one GPU."""

    info: GpuInfo
    metrics: GpuSection
