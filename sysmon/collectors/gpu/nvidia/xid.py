"""Xid events: the driver's reports of errors in a GPU or in a program that runs on it."""

import ctypes
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from sysmon.collectors.gpu.nvidia.nvml_caller import NvmlCaller

_MAX_EVENTS_PER_POLL = 64  # A continuous stream of events must not block sampling.
NO_INSTANCE = 0xFFFFFFFF  # NVML's id for an event that is not attributable to one MIG instance.


class XidEvent(NamedTuple):
    number: int
    gpu_instance_id: int
    compute_instance_id: int


class XidMonitor:
    """NVML delivers only the events that occur after `register_device`."""

    def __init__(self, caller: NvmlCaller) -> None:
        self._event_set = caller.call_function("xid_errors", pynvml.nvmlEventSetCreate)
        self._caller = caller
        self._events_by_device: dict[int | None, list[XidEvent]] = {}  # By handle address.
        self._has_poll_succeeded = True

    def register_device(self, handle: Any) -> None:
        event_type = pynvml.nvmlEventTypeXidCriticalError
        if not self._event_set or not pynvml.nvmlDeviceGetSupportedEventTypes(handle) & event_type:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        pynvml.nvmlDeviceRegisterEvents(handle, event_type, self._event_set)
        self._events_by_device[_get_handle_address(handle)] = []

    def poll(self) -> None:
        self._events_by_device = {address: [] for address in self._events_by_device}
        self._has_poll_succeeded = bool(
            self._events_by_device and self._caller.call_function("xid_errors", self._drain_events)
        )

    def get_events(self, handle: Any) -> list[XidEvent] | None:
        """Return the GPU's events from the last poll, or None if it is unknown whether there were any."""
        events = self._events_by_device.get(_get_handle_address(handle))
        return events if events or self._has_poll_succeeded else None

    def _drain_events(self) -> bool:
        """Return True, which distinguishes success from the None of a failed `NvmlCaller.call_function`."""
        with suppress(pynvml.NVMLError_Timeout):
            for _ in range(_MAX_EVENTS_PER_POLL):
                event = pynvml.nvmlEventSetWait_v2(self._event_set, 0)
                xid = XidEvent(event.eventData, event.gpuInstanceId, event.computeInstanceId)
                self._events_by_device.get(_get_handle_address(event.device), []).append(xid)
        return True


def _get_handle_address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
