"""Combines the host's NVIDIA and AMD GPUs under the same field names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.gpu.amd import AmdCollector
from sysmon.collectors.gpu.device_info import GpuInfo, GpuSample, create_null_gpu_section
from sysmon.collectors.gpu.nvidia.collector import NvidiaCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuInventory, GpuSection

_STALE_SECONDS = 3.0  # Older metrics would be mistaken for current ones.


class _EnergyCounter(NamedTuple):
    last_joules: float = 0  # The driver's counter at the previous sample.
    total_joules: float = 0  # The sum of its increases.


class GpuCollector:
    def __init__(
        self,
        kernel_paths: KernelPaths,
        environ: Mapping[str, str],
        missing_fields: MissingFields,
        on_failure: Callable[[str], None],
    ) -> None:
        self.nvidia = NvidiaCollector(environ, missing_fields, on_failure)
        self.gpu_infos: list[GpuInfo] = []  # As of the last `get_latest_metrics`.
        self.is_stale = False  # Whether a GPU's metrics were stale at the last `get_latest_metrics`.
        self._amd = AmdCollector(kernel_paths, missing_fields)
        self._energy_counters: dict[str, _EnergyCounter] = {}  # By UUID.

    @property
    def inventory(self) -> GpuInventory | None:
        """None until it is known whether there are NVIDIA GPUs."""
        nvidia_inventory = self.nvidia.inventory
        if nvidia_inventory and self._amd.inventory:
            return {**nvidia_inventory, "gpus": (nvidia_inventory["gpus"] or []) + self._amd.inventory}
        return nvidia_inventory

    def poll(self, now: float, timeout: float = 0.0) -> None:
        self.nvidia.poll(now)
        self._amd.start_refresh(timeout)

    def get_latest_metrics(self, now: float) -> list[GpuSection] | None:
        """Return each GPU's latest metrics, or None while it is unknown whether there are GPUs."""
        timer = CollectorTimer("GPU")
        nvidia_samples = self.nvidia.get_latest_samples(now)
        timer.record_lap("nvidia")
        samples = (nvidia_samples or []) + self._amd.get_latest_samples(now)
        timer.record_lap("amd")
        if samples:
            timer.log_durations()
        self.is_stale = any(map(_is_stale, samples))
        samples = list(map(_drop_stale_metrics, samples))
        # While NVML initializes, a CPU's integrated AMD graphics would be mistaken for the job's GPU.
        self.gpu_infos = [sample.info for sample in samples] if self.nvidia.inventory else []
        if nvidia_samples is None and not samples:
            return None
        return [self._accumulate_energy(sample.metrics) for sample in samples]

    def _accumulate_energy(self, metrics: GpuSection) -> GpuSection:
        """Return `metrics` with an `energy_joules` that never decreases."""
        uuid = metrics["uuid"]
        joules = metrics["energy_joules"]
        if not uuid or joules is None:
            return metrics
        # The driver's counter decreases at a driver reload or a GPU reset, and not necessarily to zero.
        counter = self._energy_counters.get(uuid, _EnergyCounter())
        total_joules = counter.total_joules + max(0, joules - counter.last_joules)
        self._energy_counters[uuid] = _EnergyCounter(joules, total_joules)
        return {**metrics, "energy_joules": round(total_joules, 3)}


def _is_stale(sample: GpuSample) -> bool:
    return (sample.metrics["age_seconds"] or 0) > _STALE_SECONDS


def _drop_stale_metrics(sample: GpuSample) -> GpuSample:
    """If `sample` is stale, retain only the GPU's identity, its Xid counts and the age."""
    if not _is_stale(sample):
        return sample
    metrics = create_null_gpu_section(sample.metrics["uuid"], sample.metrics["index"])
    metrics["xid_errors"] = sample.metrics["xid_errors"]
    metrics["age_seconds"] = sample.metrics["age_seconds"]
    return GpuSample(sample.info._replace(processes=None), metrics)
