"""The host's CPU utilization and load."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.host.pressure import PressureCollector, compute_pressure_metrics
from sysmon.collectors.kernel_files import KernelFile, KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import compute_percent

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import CpuSection

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class CpuTicks(NamedTuple):
    busy: int
    iowait: int
    steal: int
    total: int


class CpuSample(NamedTuple):
    total_ticks: CpuTicks
    core_ticks: dict[bytes, CpuTicks]
    load_averages: list[float]
    pressure_seconds: float | None


def parse_cpu_ticks(data: bytes) -> dict[bytes, CpuTicks]:
    """Parse the `cpu` and `cpuN` rows of /proc/stat. Guest time is already included in user time."""
    ticks_by_name = {}
    for line in data.split(b"\n"):
        if not line.startswith(b"cpu"):
            break
        name, user, nice, system, idle, iowait, irq, softirq, steal = line.split(None, 9)[:9]
        busy_ticks = int(user) + int(nice) + int(system) + int(irq) + int(softirq)
        iowait_ticks = int(iowait)
        steal_ticks = int(steal)
        total_ticks = busy_ticks + int(idle) + iowait_ticks + steal_ticks
        ticks_by_name[name] = CpuTicks(busy_ticks, iowait_ticks, steal_ticks, total_ticks)
    return ticks_by_name


class CpuCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._stat_file = KernelFile(f"{kernel_paths.proc}/stat")
        self._loadavg_file = KernelFile(f"{kernel_paths.proc}/loadavg")
        self._pressure_collector = PressureCollector(
            f"{kernel_paths.proc}/pressure/cpu", "cpu.pressure_percent", missing_fields
        )

    def read(self) -> CpuSample:
        core_ticks = parse_cpu_ticks(self._stat_file.read())
        load_averages = list(map(float, self._loadavg_file.read().split()[:3]))
        total_ticks = core_ticks.pop(b"cpu")
        return CpuSample(total_ticks, core_ticks, load_averages, self._pressure_collector.read())

    def compute_metrics(self, current: CpuSample, previous: CpuSample | None, seconds: float) -> CpuSection:
        ticks = current.total_ticks
        busy_percent = iowait_percent = steal_percent = per_core_percent = previous_pressure = None
        if previous:
            elapsed_ticks = ticks.total - previous.total_ticks.total
            busy_percent = compute_percent(ticks.busy, previous.total_ticks.busy, elapsed_ticks)
            iowait_percent = compute_percent(ticks.iowait, previous.total_ticks.iowait, elapsed_ticks)
            steal_percent = compute_percent(ticks.steal, previous.total_ticks.steal, elapsed_ticks)
            per_core_percent = [
                _compute_busy_percent(core_ticks, previous.core_ticks.get(name))
                for name, core_ticks in current.core_ticks.items()
            ]
            previous_pressure = previous.pressure_seconds
        return {
            "percent": busy_percent,
            "iowait_percent": iowait_percent,
            "steal_percent": steal_percent,
            "per_core_percent": per_core_percent,
            "cores": len(current.core_ticks),
            "load_1m": current.load_averages[0],
            "load_5m": current.load_averages[1],
            "load_15m": current.load_averages[2],
            "busy_seconds": ticks.busy / TICKS_PER_SECOND,
            "iowait_seconds": ticks.iowait / TICKS_PER_SECOND,
            "steal_seconds": ticks.steal / TICKS_PER_SECOND,
            **compute_pressure_metrics(current.pressure_seconds, previous_pressure, seconds),
        }


def _compute_busy_percent(current: CpuTicks, previous: CpuTicks | None) -> float | None:
    if previous is None:
        return None
    return compute_percent(current.busy, previous.busy, current.total - previous.total)
