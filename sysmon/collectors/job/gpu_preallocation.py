"""Whether a job's GPU memory is a TensorFlow or JAX pool, whose size does not indicate how much is in use."""

from __future__ import annotations

import math
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Final

from sysmon.collectors.job.scan_thread import start_scan_thread
from sysmon.collectors.job.tracked_process import TrackedProcess
from sysmon.collectors.missing_fields import MissingFields
from sysmon.protocol.gpu_environment import FULL_MEMORY_FRACTION

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuSection, MigInstanceSection
    from sysmon.schema.record_types.job import JobSection

_FIELD: Final = "gpu_memory_preallocated"
# JAX loads its plugin when it initializes a GPU. The other libraries are loaded by a mere import.
_JAX_PLUGINS = (b"/xla_cuda_plugin.so", b"/xla_rocm_plugin.so")
_POOL_LIBRARIES = (b"/libtensorflow_framework.so", b"/jaxlib/xla_extension.so", *_JAX_PLUGINS)
_TORCH_LIBRARIES = (b"/libtorch_cuda.so", b"/libtorch_hip.so")
# A scan takes a few milliseconds per process, and a job rarely loads another framework.
_SCAN_INTERVAL_SECONDS = 30.0
# Enough for a typical first scan to complete within the snapshot that starts it.
_FIRST_SCAN_TIMEOUT_SECONDS = 0.05


class PreallocationDetector:
    """Reads /proc/PID/maps in a thread, because that waits for the process's memory map lock."""

    def __init__(self, missing_fields: MissingFields) -> None:
        self._missing_fields = missing_fields
        self._libraries: set[bytes] | None = None
        self._scan: Future[set[bytes] | None] | None = None
        self._scanned_at = -math.inf

    def read_fields(
        self, gpus: list[GpuSection], processes: Collection[TrackedProcess], uses_torch_cuda: bool | None
    ) -> JobSection:
        """Return the job's field, or nothing unless one of its `gpus` is nearly full.

        `uses_torch_cuda` is None if no trainer has reported it.
        """
        if not any(map(_has_nearly_full_device, gpus)):
            self._libraries = None
            self._scan = None
            self._scanned_at = -math.inf
            return {}
        if uses_torch_cuda:
            return {_FIELD: False}
        self._update_libraries(processes)
        libraries = self._libraries
        if libraries is None:
            self._missing_fields.add_reason(
                f"job.{_FIELD}", "the memory maps of the job's processes have not been read"
            )
            return {_FIELD: None}
        has_pool_library = not libraries.isdisjoint(_POOL_LIBRARIES)
        may_use_torch = uses_torch_cuda is None and not libraries.isdisjoint(_TORCH_LIBRARIES)
        if has_pool_library and may_use_torch and libraries.isdisjoint(_JAX_PLUGINS):
            self._missing_fields.add_reason(
                f"job.{_FIELD}", "PyTorch is loaded too, and has not reported its GPU memory"
            )
            return {_FIELD: None}
        return {_FIELD: has_pool_library}

    def _update_libraries(self, processes: Collection[TrackedProcess]) -> None:
        if not self._scan and monotonic() - self._scanned_at >= _SCAN_INTERVAL_SECONDS:
            # Forked workers have their parent's libraries, and there may be hundreds of them.
            paths = [
                f"{process.proc_directory}/maps"
                for process in processes
                if process.stat.is_alive and (process.is_trainer or not process.stat.is_fork)
            ]
            with suppress(RuntimeError):  # The thread limit is reached.
                self._scan = start_scan_thread("maps", lambda: _find_libraries(paths))
                self._scanned_at = monotonic()
                wait([self._scan], _FIRST_SCAN_TIMEOUT_SECONDS if self._libraries is None else 0)
        if self._scan and self._scan.done():
            future, self._scan = self._scan, None
            try:
                libraries = future.result()
            except Exception as error:
                self._missing_fields.add_reason(f"job.{_FIELD}", error)
                return
            if libraries is not None:
                self._libraries = libraries


def _has_nearly_full_device(gpu: GpuSection) -> bool:
    """Return whether the job's part of `gpu`, which is a MIG instance or the whole GPU, is nearly full."""
    if instances := gpu.get("mig_instances"):
        return any(map(_is_nearly_full, instances))
    return _is_nearly_full(gpu)


def _is_nearly_full(device: GpuSection | MigInstanceSection) -> bool:
    total_bytes = device["memory_total_bytes"]
    if not device["in_job"] or not total_bytes:
        return False
    return (device["memory_used_bytes"] or 0) / total_bytes >= FULL_MEMORY_FRACTION


def _find_libraries(paths: list[str]) -> set[bytes] | None:
    """Return the framework libraries in the memory maps at `paths`, or None if none is readable."""
    libraries: set[bytes] = set()
    has_read_maps = False
    for path in paths:
        with suppress(OSError), open(path, "rb") as file:
            maps = file.read()
            has_read_maps |= bool(maps)  # Those of an exiting process are empty.
            libraries.update(name for name in (*_POOL_LIBRARIES, *_TORCH_LIBRARIES) if name in maps)
    return libraries if has_read_maps else None
