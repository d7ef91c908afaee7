"""AMD GPUs, from sysfs. A read may block on the GPU's firmware, so this runs in the background."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Literal, NamedTuple

from sysmon.collectors.background import BackgroundCollector, CollectTask, start_refresh_thread
from sysmon.collectors.gpu.device_info import AMD, GpuInfo, GpuProcess, GpuSample, create_null_gpu_section
from sysmon.collectors.kernel_files import KernelPaths, list_directory, read_int, read_text
from sysmon.collectors.missing_fields import MissingFields

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuHardware

_DeviceField = Literal[
    "utilization_percent", "memory_used_bytes", "memory_total_bytes", "memory_bus_busy_percent"
]
_HwmonField = Literal[
    "power_watts", "power_limit_watts", "temperature_celsius", "sm_clock_mhz", "memory_clock_mhz"
]


class _HwmonSensor(NamedTuple):
    file_names: list[str]  # In order of preference.
    divisor: int  # Converts the file's value to the field's unit.


_PCI_VENDOR_ID = "0x1002"
_DEVICE_FILES: dict[_DeviceField, str] = {
    "utilization_percent": "gpu_busy_percent",
    "memory_used_bytes": "mem_info_vram_used",
    "memory_total_bytes": "mem_info_vram_total",
    "memory_bus_busy_percent": "mem_busy_percent",
}
_HWMON_SENSORS: dict[_HwmonField, _HwmonSensor] = {
    "power_watts": _HwmonSensor(["power1_average", "power1_input"], 10**6),
    "power_limit_watts": _HwmonSensor(["power1_cap"], 10**6),
    "temperature_celsius": _HwmonSensor(["temp1_input", "temp2_input"], 1000),
    "sm_clock_mhz": _HwmonSensor(["freq1_input"], 10**6),
    "memory_clock_mhz": _HwmonSensor(["freq2_input"], 10**6),
}


class _KfdNode(NamedTuple):
    """A GPU's node in KFD, ROCm's compute driver. ROCm numbers GPUs in the order of these nodes."""

    node_index: float = math.inf
    gpu_id: str | None = None
    unique_id: int = 0


class _AmdDevice(NamedTuple):
    kfd_node: _KfdNode
    directory: str  # The PCI device's directory in sysfs.


class EnergyIntegrator:
    """Integrates one GPU's power by the trapezoidal rule, because amdgpu's hwmon has no energy counter."""

    def __init__(self) -> None:
        self._joules = 0.0
        self._previous_time: float | None = None
        self._previous_watts = 0.0

    def add_sample(self, now: float, watts: float) -> float:
        """Return the joules since the first sample."""
        if self._previous_time is not None:
            self._joules += (now - self._previous_time) * (self._previous_watts + watts) / 2
        self._previous_time = now
        self._previous_watts = watts
        return self._joules


class AmdCollector:
    def __init__(
        self, kernel_paths: KernelPaths, missing_fields: MissingFields, clock: Callable[[], float] = monotonic
    ) -> None:
        self.inventory: list[GpuHardware] = []
        self._missing_fields = missing_fields
        self._clock = clock
        self._kfd_directory = f"{kernel_paths.sys}/class/kfd/kfd"
        self._gpu_infos: list[GpuInfo] = []
        tasks: dict[str, CollectTask[GpuSample]] = {}
        for index, device in enumerate(self._find_devices(f"{kernel_paths.sys}/class/drm")):
            info = _read_gpu_info(device)
            self._gpu_infos.append(info)
            self.inventory.append(_read_inventory_entry(index, info, device))
            tasks[info.uuid] = partial(self._read_sample, index, info, device, EnergyIntegrator())
        self._background_collector = BackgroundCollector("gpus", lambda: tasks, missing_fields)

    def start_refresh(self, timeout: float = 0.0) -> None:
        """Start reading the GPUs in a thread, and wait up to `timeout` seconds for it."""
        if not self.inventory:
            return
        thread = start_refresh_thread([self._background_collector])
        if thread and timeout:
            thread.join(timeout)

    def get_latest_samples(self, now: float) -> list[GpuSample]:
        """Include GPUs that have never responded, because omitting one would shift the others' indexes."""
        results = self._background_collector.get_latest_results(now) or []
        results_by_uuid = {sample.info.uuid: (sample, age_seconds) for sample, age_seconds in results}
        samples = []
        for index, info in enumerate(self._gpu_infos):
            if info.uuid in results_by_uuid:
                sample, age_seconds = results_by_uuid[info.uuid]
                samples.append(
                    GpuSample(sample.info, {**sample.metrics, "index": index, "age_seconds": age_seconds})
                )
            else:
                samples.append(GpuSample(info, create_null_gpu_section(info.uuid, index)))
        return samples

    def _find_devices(self, drm_directory: str) -> list[_AmdDevice]:
        """Return the AMD GPUs in ROCm's order."""
        kfd_nodes = self._read_kfd_nodes()
        devices = []
        for name in list_directory(drm_directory):
            directory = f"{drm_directory}/{name}/device"
            if re.fullmatch(r"card\d+", name) and read_text(f"{directory}/vendor") == _PCI_VENDOR_ID:
                kfd_node = kfd_nodes.get(_find_render_device(directory), _KfdNode())
                devices.append(_AmdDevice(kfd_node, os.path.realpath(directory)))
        return sorted(devices, key=lambda device: (device.kfd_node.node_index, device.directory))

    def _read_kfd_nodes(self) -> dict[str, _KfdNode]:
        """Return the KFD nodes by the name of their render device."""
        nodes = {}
        nodes_directory = f"{self._kfd_directory}/topology/nodes"
        for name in filter(str.isdecimal, list_directory(nodes_directory)):
            directory = f"{nodes_directory}/{name}"
            properties = dict(re.findall(r"(?m)^(\w+) (\d+)$", read_text(f"{directory}/properties") or ""))
            nodes[f"renderD{properties.get('drm_render_minor')}"] = _KfdNode(
                int(name), read_text(f"{directory}/gpu_id"), int(properties.get("unique_id", 0))
            )
        return nodes

    def _read_sample(
        self, index: int, info: GpuInfo, device: _AmdDevice, energy_integrator: EnergyIntegrator
    ) -> GpuSample:
        info = info._replace(processes=self._read_gpu_processes(info.uuid, device.kfd_node))
        metrics = create_null_gpu_section(info.uuid, index)
        if _is_suspended(device.directory):
            self._missing_fields.add_reason(f"gpus: {info.uuid}", "the GPU is runtime-suspended")
            energy_integrator.add_sample(self._clock(), 0)
            return GpuSample(info, metrics)
        for device_field, file_name in _DEVICE_FILES.items():
            metrics[device_field] = self._read_metric(device_field, device.directory, [file_name])
        hwmon_name = next(iter(list_directory(f"{device.directory}/hwmon")), "")
        for hwmon_field, sensor in _HWMON_SENSORS.items():
            value = self._read_metric(
                hwmon_field, f"{device.directory}/hwmon/{hwmon_name}", sensor.file_names
            )
            metrics[hwmon_field] = None if value is None else value / sensor.divisor
        if metrics["power_watts"] is None:
            self._missing_fields.add_reason(
                "gpus.energy_joules",
                "the amdgpu driver reports no power for this GPU, so its energy is unknown",
            )
        else:
            metrics["energy_joules"] = energy_integrator.add_sample(self._clock(), metrics["power_watts"])
        return GpuSample(info, metrics)

    def _read_metric(self, field: str, directory: str, file_names: list[str]) -> int | None:
        """Return the value of the first readable file. A percentage outside 0 to 100 is None."""
        values = (read_int(f"{directory}/{name}") for name in file_names)
        value = next((value for value in values if value is not None), None)
        if value is None or (field.endswith("percent") and not 0 <= value <= 100):
            self._missing_fields.add_reason(
                f"gpus.{field}", "the amdgpu driver does not report this metric for this GPU"
            )
            return None
        return value

    def _read_gpu_processes(self, uuid: str, kfd_node: _KfdNode) -> tuple[GpuProcess, ...] | None:
        """Return the processes that have memory on the GPU, or None if the list would be incomplete."""
        if not kfd_node.gpu_id:
            return None
        processes = []
        for pid in filter(str.isdecimal, list_directory(f"{self._kfd_directory}/proc")):
            path = f"{self._kfd_directory}/proc/{pid}/vram_{kfd_node.gpu_id}"
            memory_bytes = read_int(path)
            if memory_bytes is None and os.path.exists(path):
                return None
            if memory_bytes:
                processes.append(GpuProcess(uuid, int(pid), memory_bytes))
        return tuple(processes)


def _find_render_device(directory: str) -> str:
    """Return the name of the GPU's render node, or an empty string if it has none."""
    return next((name for name in list_directory(f"{directory}/drm") if name.startswith("renderD")), "")


def _is_suspended(directory: str) -> bool:
    """Return whether the GPU is runtime-suspended. Querying such a GPU would resume it."""
    return read_text(f"{directory}/power/runtime_status") == "suspended"


def _has_compute_partitions(directory: str) -> bool:
    """Return whether the GPU has several compute partitions. `SPX` is the mode with only one."""
    if _is_suspended(directory):
        return False
    return read_text(f"{directory}/current_compute_partition") not in (None, "SPX")


def _read_gpu_info(device: _AmdDevice) -> GpuInfo:
    directory = device.directory
    pci_bus_id = os.path.basename(directory)
    unique_id = f"{device.kfd_node.unique_id:016x}"
    if not device.kfd_node.unique_id and not _is_suspended(directory):
        unique_id = read_text(f"{directory}/unique_id") or ""
    name = read_text(f"{directory}/product_name")
    if not name:
        pci_device_id = read_text(f"{directory}/device")
        name = f"AMD GPU {pci_device_id or pci_bus_id}"
    render_device = _find_render_device(directory)
    has_device_node = render_device and os.path.exists(f"/dev/dri/{render_device}")
    return GpuInfo(
        uuid=f"GPU-{unique_id if unique_id.strip('0') else pci_bus_id}",
        vendor=AMD,
        name=name,
        device_node=render_device if has_device_node else None,
        has_compute_partitions=_has_compute_partitions(directory),
    )


def _read_inventory_entry(index: int, info: GpuInfo, device: _AmdDevice) -> GpuHardware:
    return {
        "uuid": info.uuid,
        "index": index,
        "vendor": AMD,
        "name": info.name,
        "pci_bus_id": os.path.basename(device.directory),
        "memory_total_bytes": read_int(f"{device.directory}/mem_info_vram_total"),
    }
