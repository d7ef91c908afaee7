"""The host's disk I/O. Only whole disks count, because partitions and stacked devices repeat their I/O."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.host.pressure import PressureCollector, compute_pressure_metrics
from sysmon.collectors.kernel_files import KernelFile, KernelPaths, list_directory
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import compute_percent, compute_total_rate

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import DiskSection

SECTOR_BYTES = 512
# Devices backed by memory or by a file, and the hidden paths of a multipath NVMe disk.
_IGNORED_DEVICE_PATTERN = re.compile(r"(loop|z?ram|fd|sr|zd)\d+|nvme\d+c\d+n\d+")
# The columns of /proc/diskstats, counted from the one after the device name.
_SECTORS_READ_COLUMN = 2
_SECTORS_WRITTEN_COLUMN = 6
_BUSY_MILLISECONDS_COLUMN = 9


class DiskCounters(NamedTuple):
    read_bytes: int
    write_bytes: int
    busy_milliseconds: int


class DiskSample(NamedTuple):
    disks: dict[bytes, DiskCounters]
    pressure_seconds: float | None


def is_physical_disk(name: str, kernel_paths: KernelPaths) -> bool:
    directory = f"{kernel_paths.sys}/block/{name.replace('/', '!')}"
    return (
        not _IGNORED_DEVICE_PATTERN.fullmatch(name)
        and os.path.isdir(directory)
        and not list_directory(f"{directory}/slaves")
    )


class DiskCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._kernel_paths = kernel_paths
        self._missing_fields = missing_fields
        self._diskstats_file = KernelFile(f"{kernel_paths.proc}/diskstats")
        self._pressure_collector = PressureCollector(
            f"{kernel_paths.proc}/pressure/io", "disk.pressure_percent", missing_fields
        )
        self._is_physical_by_name: dict[bytes, bool] = {}

    def read(self) -> DiskSample:
        disks = {}
        for line in self._diskstats_file.read().splitlines():
            _, _, name, counters = line.split(None, 3)
            if name not in self._is_physical_by_name:
                self._is_physical_by_name[name] = is_physical_disk(name.decode(), self._kernel_paths)
            if self._is_physical_by_name[name]:
                columns = counters.split()
                disks[name] = DiskCounters(
                    int(columns[_SECTORS_READ_COLUMN]) * SECTOR_BYTES,
                    int(columns[_SECTORS_WRITTEN_COLUMN]) * SECTOR_BYTES,
                    int(columns[_BUSY_MILLISECONDS_COLUMN]),
                )
        if not disks:
            self._missing_fields.add_reason(
                "disk.read_bytes", "no physical disk is visible in /proc/diskstats"
            )
        return DiskSample(disks, self._pressure_collector.read())

    def compute_metrics(
        self, current: DiskSample, previous: DiskSample | None, seconds: float
    ) -> DiskSection:
        read_pairs = []
        write_pairs = []
        busy_percents = []
        previous_disks = previous.disks if previous else {}
        for name, disk in current.disks.items():
            if baseline := previous_disks.get(name):
                read_pairs.append((disk.read_bytes, baseline.read_bytes))
                write_pairs.append((disk.write_bytes, baseline.write_bytes))
                percent = compute_percent(disk.busy_milliseconds, baseline.busy_milliseconds, seconds * 1000)
                if percent is not None:
                    busy_percents.append(percent)
        disks = current.disks.values()
        previous_pressure = previous.pressure_seconds if previous else None
        return {
            "read_bytes_per_second": compute_total_rate(read_pairs, seconds),
            "write_bytes_per_second": compute_total_rate(write_pairs, seconds),
            "busy_percent": max(busy_percents, default=None),
            "read_bytes": sum(disk.read_bytes for disk in disks) if disks else None,
            "write_bytes": sum(disk.write_bytes for disk in disks) if disks else None,
            **compute_pressure_metrics(current.pressure_seconds, previous_pressure, seconds),
        }
