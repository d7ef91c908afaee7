"""Supervises the NVML worker process: starts it, enforces its timeouts, and restarts it after a failure."""

from __future__ import annotations

import math
import os
import select
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, cast

from sysmon.collectors.debug_log import TracebackLogger
from sysmon.collectors.gpu.device_info import NVIDIA, GpuInfo, GpuProcess, GpuSample
from sysmon.collectors.missing_fields import MissingFields
from sysmon.errors import describe_error
from sysmon.worker_process import WorkerProcess

if TYPE_CHECKING:
    from sysmon.collectors.gpu.nvidia.messages import (
        DeviceMessage,
        InitErrorMessage,
        SampleMessage,
        ScheduleMessage,
        WorkerMessage,
    )
    from sysmon.schema.record_types.gpu import GpuInventory

NVML_LIBRARY = "libnvidia-ml.so.1"
_MAX_RETRY_SECONDS = 60.0
# The worker samples this long before each interval snapshot, so that the snapshot has current values.
_LEAD_SECONDS = 0.05
_MIN_PERIOD_SECONDS = 0.1  # NVML updates its metrics at most ten times per second.
_MAX_PERIOD_SECONDS = 1.0  # A snapshot that an event triggers between intervals needs recent values too.
# `refresh_sample` blocks the sampling loop, so these bound its duration and its frequency.
_REFRESH_TIMEOUT_SECONDS = 0.2
_MIN_REFRESH_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class NvmlTimeouts:
    start_seconds: float = 60.0  # Without persistence mode, the driver takes seconds per GPU to initialize.
    read_seconds: float = 5.0
    retry_seconds: float = 1.0


def has_driver(environ: Mapping[str, str]) -> bool:
    """Return whether NVML may be available, without loading it."""
    if os.path.exists("/dev/nvidiactl"):
        return True
    library_directories = filter(None, environ.get("LD_LIBRARY_PATH", "").split(":"))
    if any(os.path.exists(f"{directory}/{NVML_LIBRARY}") for directory in library_directories):
        return True
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
        return NVML_LIBRARY.encode() in cache.read()
    return False


class NvidiaCollector:
    """Only `wait_for_first_sample` and `refresh_sample` block. `on_failure` is called once per outage."""

    def __init__(
        self,
        environ: Mapping[str, str],
        missing_fields: MissingFields,
        on_failure: Callable[[str], None],
        timeouts: NvmlTimeouts = NvmlTimeouts(),
    ) -> None:
        self.inventory: GpuInventory | None = None  # None until it is known whether there are GPUs.
        self._environ = environ
        self._missing_fields = missing_fields
        self._on_failure = on_failure
        self._timeouts = timeouts
        self._worker: WorkerProcess | None = None
        self._killed_worker: WorkerProcess | None = None
        self._schedule: ScheduleMessage = {"origin": 0.0, "period": _MAX_PERIOD_SECONDS, "sample_now": False}
        self._deadline = -math.inf  # For the worker's next message.
        self._next_start_time = -math.inf
        self._last_read_time = -math.inf
        self._last_refresh_time = -math.inf
        self._retry_seconds = timeouts.retry_seconds
        self._samples: list[GpuSample] | None = None
        self._is_failing = False
        self._traceback_logger = TracebackLogger()
        self._xid_counts: dict[str, Counter[str]] = {}  # By UUID. Stored here to survive a worker restart.

    def set_schedule(self, origin: float, interval: float) -> None:
        """Sample just before each time `origin + n * interval`, and at equal steps in between."""
        period = _MAX_PERIOD_SECONDS
        if interval:
            samples_per_interval = math.ceil(interval / _MAX_PERIOD_SECONDS)
            period = max(_MIN_PERIOD_SECONDS, interval / samples_per_interval)
        self._schedule = {"origin": origin - _LEAD_SECONDS, "period": period, "sample_now": False}
        if self._worker:
            self._worker.send(self._schedule)

    def poll(self, now: float) -> None:
        if self._worker:
            self._receive_messages(self._worker, now)
        elif now >= self._next_start_time:
            self._start_worker(now)

    def get_latest_samples(self, now: float) -> list[GpuSample] | None:
        """Return each GPU's latest sample, or None while it is unknown whether there are GPUs."""
        self.poll(now)
        if not self._samples:
            return self._samples
        age_seconds = round(max(0.0, now - self._last_read_time), 3)
        return [GpuSample(info, {**metrics, "age_seconds": age_seconds}) for info, metrics in self._samples]

    def wait_for_first_sample(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the first sample, or until it is known that there is none."""
        self._wait_until(lambda: self._samples is not None, timeout)
        if self._samples is None:
            self._missing_fields.add_reason("gpus", f"NVML did not respond within {timeout:g} s")

    def refresh_sample(self) -> None:
        """Request a new sample and wait briefly for it, because a GPU fault can end a job immediately."""
        if not self._worker or not self._samples:
            return
        now = monotonic()
        if now > self._last_refresh_time + _MIN_REFRESH_INTERVAL_SECONDS:
            self._last_refresh_time = now
            request: ScheduleMessage = {**self._schedule, "sample_now": True}
            self._worker.send(request)
            self._wait_until(lambda: self._last_read_time >= now, _REFRESH_TIMEOUT_SECONDS)

    def close(self) -> None:
        if self._worker:
            self._worker.kill()
            self._killed_worker = self._worker
            self._worker = None

    def _wait_until(self, condition: Callable[[], bool], timeout: float) -> None:
        deadline = monotonic() + timeout
        self.poll(monotonic())
        while self._worker and not condition():
            remaining_seconds = deadline - monotonic()
            if remaining_seconds <= 0:
                return
            select.select([self._worker.output], [], [], remaining_seconds)
            self.poll(monotonic())

    def _start_worker(self, now: float) -> None:
        # A worker that is blocked inside the driver cannot be killed, and a second one would block too.
        if self._killed_worker and self._killed_worker.process.poll() is None:
            return
        if not has_driver(self._environ):
            self._handle_missing_driver(now)
            return
        try:
            self._worker = WorkerProcess("sysmon.collectors.gpu.nvidia.nvml_worker", self._environ)
        except OSError as error:
            self._traceback_logger.log_once("gpus", error)
            reason = f"cannot start the NVML worker process: {describe_error(error)}"
            self._handle_failure(reason, now, is_denied=isinstance(error, PermissionError))
            return
        self._worker.send(self._schedule)
        self._deadline = now + self._timeouts.start_seconds

    def _receive_messages(self, worker: WorkerProcess, now: float) -> None:
        for message in cast("list[WorkerMessage]", worker.receive()):
            if message["type"] == "init_error":
                self._handle_init_error(message, now)
                return
            self._handle_sample(message, now)
        if worker.is_at_eof:
            self._handle_failure("the NVML worker process crashed", now)
        elif now > self._deadline:
            self._handle_failure("an NVML call timed out", now)

    def _handle_init_error(self, message: InitErrorMessage, now: float) -> None:
        reason = f"NVML: {message['reason']}"
        # A missing driver is a failure only if it has reported GPUs before.
        if message["is_driver_missing"] and not self._samples:
            self._missing_fields.add_reason("gpus", reason)
            self._handle_missing_driver(now)
        else:
            self._handle_failure(reason, now, is_denied=message["is_denied"])

    def _handle_sample(self, message: SampleMessage, now: float) -> None:
        if message["inventory"] is None:  # The worker has survived beyond its first sample.
            self._is_failing = False
            self._retry_seconds = self._timeouts.retry_seconds
        else:
            self.inventory = message["inventory"]
        for field, entry in message["missing"].items():
            self._missing_fields.add_reason(
                f"gpus.{field}", f"NVML: {entry['reason']}", is_denied=entry["is_denied"]
            )
        self._samples = list(map(self._process_device_message, message["gpus"]))
        self._last_read_time = message["read_time"]
        self._deadline = now + self._schedule["period"] + self._timeouts.read_seconds

    def _process_device_message(self, message: DeviceMessage) -> GpuSample:
        """Accumulate the Xid counts of `message`, and convert it to a sample."""
        for uuid, xid_numbers in message["new_xids"].items():
            self._xid_counts.setdefault(uuid, Counter()).update(map(str, xid_numbers))
        metrics = message["metrics"]
        metrics["xid_errors"] = self._get_xid_counts(metrics["uuid"])
        instances = metrics.get("mig_instances", [])
        for instance in instances:
            instance["xid_errors"] = self._get_xid_counts(instance["uuid"])
        processes = message["processes"]
        info = GpuInfo(
            uuid=metrics["uuid"] or "",
            vendor=NVIDIA,
            name=message["name"],
            device_node=message["device_node"],
            mig_uuids=tuple(instance["uuid"] for instance in instances),
            processes=None if processes is None else tuple(map(GpuProcess._make, processes)),
        )
        return GpuSample(info, metrics)

    def _get_xid_counts(self, uuid: str | None) -> dict[str, int] | None:
        return dict(self._xid_counts[uuid]) if uuid in self._xid_counts else None

    def _handle_missing_driver(self, now: float) -> None:
        self.close()
        self._samples = []
        self.inventory = {"gpus": []}
        self._next_start_time = now + _MAX_RETRY_SECONDS

    def _handle_failure(self, reason: str, now: float, *, is_denied: bool = False) -> None:
        """Kill the worker, and schedule a restart with exponential backoff."""
        self.close()
        self._next_start_time = now + self._retry_seconds
        self._retry_seconds = min(self._retry_seconds * 2, _MAX_RETRY_SECONDS)
        self.inventory = self.inventory or {"gpus": None}
        self._missing_fields.add_reason("gpus", reason, is_denied=is_denied)
        if not self._is_failing:
            self._is_failing = True
            self._on_failure(reason)
