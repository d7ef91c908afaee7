"""Reads the metrics, processes and MIG instances of one NVIDIA GPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import pynvml

from sysmon.collectors.gpu.device_info import NVIDIA, create_null_gpu_section
from sysmon.collectors.gpu.nvidia.nvml_caller import NvmlCaller
from sysmon.collectors.gpu.nvidia.profiling_metrics import ProfilingMetricsReader
from sysmon.collectors.gpu.nvidia.xid import NO_INSTANCE, XidEvent, XidMonitor

if TYPE_CHECKING:
    from sysmon.collectors.gpu.nvidia.messages import DeviceMessage
    from sysmon.schema.record_types.gpu import GpuHardware, GpuSection, MigInstanceSection

# Listing processes can take milliseconds, under a lock that the trainer's own calls need.
PROCESS_LIST_INTERVAL_SECONDS = 10.0
# A process that starts or exits changes the used memory by at least its CUDA context, which is larger
# than this. The list is then read early, at most once per _MIN_PROCESS_LIST_INTERVAL_SECONDS.
_CONTEXT_BYTES = 64 << 20
_MIN_PROCESS_LIST_INTERVAL_SECONDS = 1.0
# By bit index in NVML's mask.
_THROTTLE_REASONS = (
    "idle",
    "application_clocks",
    "power_cap",
    "hardware_slowdown",
    "sync_boost",
    "software_thermal",
    "hardware_thermal",
    "power_brake",
    "display_clocks",
    "board_limit",
    "reliability",
)
_HOST_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_HOST_MEMORY_TOLERANCE_BYTES = 2**20  # A GPU total this close to the host's total is the host's.


class MigInstance(NamedTuple):
    handle: Any
    caller: NvmlCaller
    gpu_instance_id: int | None
    compute_instance_id: int | None

    def is_source_of(self, event: XidEvent) -> bool:
        is_same_compute_instance = event.compute_instance_id in (NO_INSTANCE, self.compute_instance_id)
        return event.gpu_instance_id == self.gpu_instance_id and is_same_compute_instance


class NvmlDevice:
    def __init__(self, index: int, caller: NvmlCaller, xid_monitor: XidMonitor) -> None:
        self._index = index
        self._caller = caller
        self._handle = caller.call_function("uuid", pynvml.nvmlDeviceGetHandleByIndex, index)
        self._uuid: str | None = self._query_device("uuid", pynvml.nvmlDeviceGetUUID)
        self._name: str | None = self._query_device("name", pynvml.nvmlDeviceGetName)
        device_node = f"nvidia{self._query_device('in_job', pynvml.nvmlDeviceGetMinorNumber)}"
        self._device_node = device_node if os.path.exists(f"/dev/{device_node}") else None
        self._profiling_reader = (
            None if self._handle is None else ProfilingMetricsReader(self._handle, caller)
        )
        self._xid_monitor = xid_monitor
        self._query_device("xid_errors", xid_monitor.register_device)
        self._is_mig_enabled = False
        self._mig_instances: dict[str, MigInstance] = {}  # By UUID.
        self._processes: list[tuple[str, int, int | None]] | None = None  # As in `DeviceMessage`.
        self._next_process_list_time = 0.0
        self._earliest_process_list_time = 0.0
        self._used_bytes_at_process_list: int | None = None

    def read_inventory(self) -> GpuHardware:
        pci_info = self._query_device("pci_bus_id", pynvml.nvmlDeviceGetPciInfo)
        memory = self._read_memory()
        return {
            "uuid": self._uuid,
            "index": self._index,
            "vendor": NVIDIA,
            "name": self._name,
            "pci_bus_id": pci_info.busId if pci_info else None,
            "memory_total_bytes": memory.total if memory else None,
        }

    def read(self, now: float) -> DeviceMessage:
        if self._handle is not None:  # Without a handle, no call would set the fault again.
            self._caller.fault = None
        self._uuid = self._uuid or self._query_device("uuid", pynvml.nvmlDeviceGetUUID)
        metrics = create_null_gpu_section(self._uuid, self._index)
        if utilization := self._query_device("utilization_percent", pynvml.nvmlDeviceGetUtilizationRates):
            metrics["utilization_percent"] = utilization.gpu
            metrics["memory_bus_busy_percent"] = utilization.memory
        if memory := self._read_memory():
            metrics["memory_used_bytes"] = memory.used
            metrics["memory_total_bytes"] = memory.total
        self._update_processes_if_due(now, memory.used if memory else 0)
        if self._mig_instances:
            metrics["mig_instances"] = [
                _read_instance_metrics(uuid, instance) for uuid, instance in self._mig_instances.items()
            ]
        self._add_sensor_metrics(metrics)
        if self._profiling_reader:
            for field, value in self._profiling_reader.read().items():
                metrics[field] = value
        self._add_health_metrics(metrics)
        metrics["fault"] = self._caller.fault  # Last, because any call above may set it.
        return {
            "metrics": metrics,
            "name": self._name,
            "device_node": self._device_node,
            "processes": self._processes,
            "new_xids": self._group_new_xids(),
        }

    def _add_sensor_metrics(self, metrics: GpuSection) -> None:
        metrics["power_watts"] = _convert_from_milli(
            self._query_device("power_watts", pynvml.nvmlDeviceGetPowerUsage)
        )
        metrics["power_limit_watts"] = _convert_from_milli(
            self._query_device("power_limit_watts", pynvml.nvmlDeviceGetEnforcedPowerLimit)
        )
        metrics["energy_joules"] = _convert_from_milli(
            self._query_device("energy_joules", pynvml.nvmlDeviceGetTotalEnergyConsumption)
        )
        metrics["temperature_celsius"] = self._call_first_supported(
            "temperature_celsius",
            lambda: pynvml.nvmlDeviceGetTemperatureV(self._handle, pynvml.NVML_TEMPERATURE_GPU),
            lambda: pynvml.nvmlDeviceGetTemperature(self._handle, pynvml.NVML_TEMPERATURE_GPU),
        )
        metrics["sm_clock_mhz"] = self._query_device(
            "sm_clock_mhz", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM
        )
        metrics["memory_clock_mhz"] = self._query_device(
            "memory_clock_mhz", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM
        )

    def _add_health_metrics(self, metrics: GpuSection) -> None:
        metrics["throttle_reasons"] = self._read_throttle_reasons()
        metrics["ecc_corrected_errors"] = self._read_ecc_error_count(
            "ecc_corrected_errors", pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
        )
        metrics["ecc_uncorrected_errors"] = self._read_ecc_error_count(
            "ecc_uncorrected_errors", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        )

    def _group_new_xids(self) -> dict[str, list[int]]:
        """Return the Xid numbers of the last poll, by the UUID of the GPU or MIG instance."""
        events = self._xid_monitor.get_events(self._handle)
        if events is None:
            return {}
        xids_by_uuid = {}
        if self._uuid:
            xids_by_uuid[self._uuid] = [event.number for event in events if self._affects_whole_gpu(event)]
        for uuid, instance in self._mig_instances.items():
            if instance.gpu_instance_id is not None:
                xids_by_uuid[uuid] = [event.number for event in events if instance.is_source_of(event)]
        return xids_by_uuid

    def _affects_whole_gpu(self, event: XidEvent) -> bool:
        """Without the instances' ids an event cannot be attributed to one, so it counts for the GPU."""
        instance_ids = [instance.gpu_instance_id for instance in self._mig_instances.values()]
        return event.gpu_instance_id == NO_INSTANCE or not instance_ids or None in instance_ids

    def _update_processes_if_due(self, now: float, used_bytes: int) -> None:
        previous_bytes = self._used_bytes_at_process_list
        has_changed = previous_bytes is not None and abs(used_bytes - previous_bytes) >= _CONTEXT_BYTES
        due_time = self._earliest_process_list_time if has_changed else self._next_process_list_time
        if now < due_time:
            return
        self._used_bytes_at_process_list = used_bytes
        self._earliest_process_list_time = now + _MIN_PROCESS_LIST_INTERVAL_SECONDS
        # The list can lag behind the memory value, so a change is followed by one more early read.
        self._next_process_list_time = (
            self._earliest_process_list_time if has_changed else now + PROCESS_LIST_INTERVAL_SECONDS
        )
        self._update_mig_instances()
        self._processes = self._list_processes()

    def _update_mig_instances(self) -> None:
        modes = self._query_device("mig_instances", pynvml.nvmlDeviceGetMigMode)
        if not modes:
            return
        current_mode, _pending_mode = modes
        if self._is_mig_enabled != bool(current_mode):
            self._is_mig_enabled = bool(current_mode)
            self._caller.clear_unsupported_calls()
        self._mig_instances = self._find_mig_instances() if self._is_mig_enabled else {}

    def _list_processes(self) -> list[tuple[str, int, int | None]] | None:
        """Return the processes on the GPU or on its MIG instances, or None if any list is unavailable."""
        devices = [(uuid, instance.handle, instance.caller) for uuid, instance in self._mig_instances.items()]
        if not devices and self._uuid:
            devices = [(self._uuid, self._handle, self._caller)]
        processes_by_uuid = {
            uuid: caller.call_function("processes", pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
            for uuid, handle, caller in devices
        }
        if not processes_by_uuid or None in processes_by_uuid.values():
            return None
        return [
            (uuid, process.pid, process.usedGpuMemory)
            for uuid, processes in processes_by_uuid.items()
            for process in processes
        ]

    def _find_mig_instances(self) -> dict[str, MigInstance]:
        instances = {}
        slot_count = self._query_device("mig_instances", pynvml.nvmlDeviceGetMaxMigDeviceCount) or 0
        for slot in range(slot_count):
            caller = self._caller.create_instance_caller()
            handle = caller.call_function("mig_instances", _get_mig_handle, self._handle, slot)
            if not handle:
                continue
            if uuid := caller.call_function("mig_instances.uuid", pynvml.nvmlDeviceGetUUID, handle):
                instances[uuid] = MigInstance(
                    handle,
                    caller,
                    caller.call_function(
                        "mig_instances.xid_errors", pynvml.nvmlDeviceGetGpuInstanceId, handle
                    ),
                    caller.call_function(
                        "mig_instances.xid_errors", pynvml.nvmlDeviceGetComputeInstanceId, handle
                    ),
                )
        return instances

    def _read_memory(self) -> Any:
        if self._handle is None:
            return None
        return _read_memory_info(self._handle, self._caller, "memory_used_bytes")

    def _read_throttle_reasons(self) -> list[str] | None:
        mask = self._call_first_supported(
            "throttle_reasons",
            lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle),
            lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle),
        )
        if mask is None:
            return None
        bits = (bit for bit in range(mask.bit_length()) if mask & (1 << bit))
        return [_THROTTLE_REASONS[bit] if bit < len(_THROTTLE_REASONS) else hex(1 << bit) for bit in bits]

    def _read_ecc_error_count(self, field: str, error_type: int) -> Any:
        return self._query_device(
            field, pynvml.nvmlDeviceGetTotalEccErrors, error_type, pynvml.NVML_VOLATILE_ECC
        )

    def _query_device(self, field: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._call_first_supported(field, lambda: function(self._handle, *arguments))

    def _call_first_supported(self, field: str, *calls: Callable[[], Any]) -> Any:
        return None if self._handle is None else self._caller.call_first_supported(field, *calls)


def _read_memory_info(handle: Any, caller: NvmlCaller, field: str) -> Any:
    # Version 2 excludes the memory that the driver reserves, as nvidia-smi does.
    memory = caller.call_first_supported(
        field,
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2),
        lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
    )
    # A GPU that shares the host's RAM either rejects the call or returns the host's values.
    if memory and abs(memory.total - _HOST_MEMORY_BYTES) < _HOST_MEMORY_TOLERANCE_BYTES:
        caller.report_missing(field, "the GPU shares the host's memory")
        return None
    return memory


def _read_instance_metrics(uuid: str, instance: MigInstance) -> MigInstanceSection:
    memory = _read_memory_info(instance.handle, instance.caller, "mig_instances.memory_used_bytes")
    return {
        "uuid": uuid,
        "in_job": None,
        "memory_used_bytes": memory.used if memory else None,
        "memory_total_bytes": memory.total if memory else None,
        "xid_errors": None,
    }


def _get_mig_handle(handle: Any, slot: int) -> Any:
    try:
        return pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NO_PERMISSION):
            return None  # The slot is empty, or belongs to another container.
        raise


def _convert_from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000
