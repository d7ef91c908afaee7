"""The host's memory and swap."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.host.pressure import PressureCollector, compute_pressure_metrics
from sysmon.collectors.kernel_files import KIBIBYTE, KernelFile, KernelPaths, parse_keyed_int
from sysmon.collectors.missing_fields import MissingFields

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import MemoryLevels, MemorySection


class MemorySample(NamedTuple):
    gauges: MemoryLevels
    pressure_seconds: float | None


def parse_kibibyte_field(data: bytes, key: bytes) -> int | None:
    """Return the value of the `kB` field `key`, in bytes."""
    kibibytes = parse_keyed_int(data, key)
    return None if kibibytes is None else kibibytes * KIBIBYTE


def parse_meminfo(data: bytes) -> MemoryLevels:
    total_bytes = parse_kibibyte_field(data, b"MemTotal:")
    available_bytes = parse_kibibyte_field(data, b"MemAvailable:")
    swap_total_bytes = parse_kibibyte_field(data, b"SwapTotal:")
    swap_free_bytes = parse_kibibyte_field(data, b"SwapFree:")
    return {
        "total_bytes": total_bytes,
        # Not total - free - cached: the kernel counts shared memory as cache, but cannot reclaim it.
        "used_bytes": _subtract_clamped(total_bytes, available_bytes),
        "available_bytes": available_bytes,
        "cached_bytes": parse_kibibyte_field(data, b"Cached:"),
        "shared_bytes": parse_kibibyte_field(data, b"Shmem:"),
        "swap_total_bytes": swap_total_bytes,
        "swap_used_bytes": _subtract_clamped(swap_total_bytes, swap_free_bytes),
    }


def _subtract_clamped(total_bytes: int | None, unused_bytes: int | None) -> int | None:
    if total_bytes is None or unused_bytes is None:
        return None
    return max(0, total_bytes - unused_bytes)


class MemoryCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._meminfo_file = KernelFile(f"{kernel_paths.proc}/meminfo")
        self._pressure_collector = PressureCollector(
            f"{kernel_paths.proc}/pressure/memory", "memory.pressure_percent", missing_fields
        )

    def read(self) -> MemorySample:
        return MemorySample(parse_meminfo(self._meminfo_file.read()), self._pressure_collector.read())

    def compute_metrics(
        self, current: MemorySample, previous: MemorySample | None, seconds: float
    ) -> MemorySection:
        previous_pressure = previous.pressure_seconds if previous else None
        pressure = compute_pressure_metrics(current.pressure_seconds, previous_pressure, seconds)
        return {**current.gauges, **pressure}
