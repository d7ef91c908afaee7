"""The worker process that samples NVML on the daemon's schedule, until its stdin is closed."""

from __future__ import annotations

import ctypes
import logging
import os
import select
import signal
from time import monotonic
from typing import TYPE_CHECKING, cast

import orjson
import pynvml

from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.gpu.nvidia.device import NvmlDevice
from sysmon.collectors.gpu.nvidia.nvml_caller import NvmlCaller, is_permission_error
from sysmon.collectors.gpu.nvidia.xid import XidMonitor
from sysmon.worker_process import (
    PIPE_READ_BYTES,
    configure_worker_logging,
    create_report_function,
    dump_traceback_if_slow,
)

if TYPE_CHECKING:
    from sysmon.collectors.gpu.nvidia.messages import (
        DeviceMessage,
        InitErrorMessage,
        MissingReason,
        SampleMessage,
        ScheduleMessage,
    )
    from sysmon.schema.record_types.gpu import GpuInventory

log = logging.getLogger("sysmon")

_NO_DRIVER_ERRORS = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
_PR_SET_PDEATHSIG = 1
_STDIN_DESCRIPTOR = 0
# Below the defaults of `NvmlTimeouts`, so that the traceback is written before the worker is killed.
_SLOW_INIT_SECONDS = 10.0
_SLOW_SAMPLE_SECONDS = 3.0


def _configure_signals() -> None:
    # A worker that hangs in NVML would not notice that its stdin is closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A scheduler signals every process of a job, but the daemon keeps recording until the job has ended.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signal_number, signal.SIG_IGN)


def _create_init_error_message(error: pynvml.NVMLError) -> InitErrorMessage:
    return {
        "type": "init_error",
        "reason": str(error),
        "is_driver_missing": error.value in _NO_DRIVER_ERRORS,
        "is_denied": is_permission_error(error.value),
    }


def _read_inventory(system_caller: NvmlCaller, devices: list[NvmlDevice]) -> GpuInventory:
    # NVML encodes the version as major * 1000 + minor * 10.
    cuda_version = system_caller.call_function("cuda_version", pynvml.nvmlSystemGetCudaDriverVersion)
    return {
        "gpu_driver": system_caller.call_function("driver", pynvml.nvmlSystemGetDriverVersion),
        "cuda_version": cuda_version and f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
        "gpus": [device.read_inventory() for device in devices],
    }


def _read_devices(devices: list[NvmlDevice], xid_monitor: XidMonitor, now: float) -> list[DeviceMessage]:
    timer = CollectorTimer("NVML")
    xid_monitor.poll()
    timer.record_lap("xid")
    messages = []
    for index, device in enumerate(devices):
        messages.append(device.read(now))
        timer.record_lap(f"gpu{index}")
    timer.log_durations()
    return messages


def _wait_for_next_sample(schedule: ScheduleMessage) -> ScheduleMessage | None:
    """Block until a sample is due or requested. Return the latest schedule, or None if stdin is closed."""
    while True:
        timeout = (schedule["origin"] - monotonic()) % schedule["period"]
        readable, _, _ = select.select([_STDIN_DESCRIPTOR], [], [], timeout)
        if not readable:
            return schedule
        lines = os.read(_STDIN_DESCRIPTOR, PIPE_READ_BYTES).splitlines()
        if not lines:
            return None
        schedule = cast("ScheduleMessage", orjson.loads(lines[-1]))
        if schedule["sample_now"]:
            return schedule


def main() -> None:
    _configure_signals()
    configure_worker_logging()
    send_message = create_report_function()
    try:
        with dump_traceback_if_slow(_SLOW_INIT_SECONDS):
            pynvml.nvmlInit()
            device_count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.debug("cannot initialize NVML", exc_info=True)
        send_message(_create_init_error_message(error))
        return
    missing_reasons: dict[str, MissingReason] = {}
    system_caller = NvmlCaller(missing_reasons)
    xid_monitor = XidMonitor(system_caller)
    devices = [NvmlDevice(index, NvmlCaller(missing_reasons), xid_monitor) for index in range(device_count)]
    inventory: GpuInventory | None = _read_inventory(system_caller, devices)
    schedule: ScheduleMessage | None = {"origin": 0.0, "period": 1.0, "sample_now": False}
    while schedule:
        now = monotonic()
        with dump_traceback_if_slow(_SLOW_SAMPLE_SECONDS):
            gpus = _read_devices(devices, xid_monitor, now)
        message: SampleMessage = {
            "type": "sample",
            "read_time": now,
            "gpus": gpus,
            "missing": missing_reasons,
            "inventory": inventory,
        }
        send_message(message)
        inventory = None
        missing_reasons.clear()
        schedule = _wait_for_next_sample(schedule)


if __name__ == "__main__":
    main()
