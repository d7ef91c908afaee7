"""The maximum temperature of each chip. Some chips respond slowly, so this runs in the background."""

from __future__ import annotations

from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from sysmon.collectors.background import CollectTask
from sysmon.collectors.kernel_files import KernelPaths, list_directory, read_int, read_text

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import TemperatureSection

# Querying a hard disk prevents it from spinning down, and the GPU collector reads GPU temperatures.
_IGNORED_CHIPS = ("drivetemp", "amdgpu")


class _Chip(NamedTuple):
    name: str
    sensor_paths: list[str]


class TemperatureCollector:
    def __init__(self, kernel_paths: KernelPaths) -> None:
        self._kernel_paths = kernel_paths

    def list_tasks(self) -> dict[str, CollectTask[TemperatureSection]]:
        return self._tasks_by_chip

    @cached_property
    def _tasks_by_chip(self) -> dict[str, CollectTask[TemperatureSection]]:
        tasks: dict[str, CollectTask[TemperatureSection]] = {}
        for chip in self._find_hwmon_chips() or self._find_thermal_zones():
            label = chip.name
            if label in tasks:
                duplicate_count = sum(key.startswith(chip.name) for key in tasks)
                label = f"{chip.name}.{duplicate_count}"
            tasks[label] = partial(_read_max_temperature, label, chip.sensor_paths)
        return tasks

    def _find_hwmon_chips(self) -> list[_Chip]:
        chips = []
        hwmon_directory = f"{self._kernel_paths.sys}/class/hwmon"
        for entry in list_directory(hwmon_directory):
            directory = f"{hwmon_directory}/{entry}"
            name = read_text(f"{directory}/name") or entry
            sensors = [
                file_name
                for file_name in list_directory(directory)
                if file_name.startswith("temp") and file_name.endswith("_input")
            ]
            if not sensors or name in _IGNORED_CHIPS:
                continue
            # Intel's first sensor is already the maximum, and reading any other one interrupts a core.
            if name == "coretemp" and "temp1_input" in sensors:
                sensors = ["temp1_input"]
            chips.append(_Chip(name, [f"{directory}/{sensor}" for sensor in sensors]))
        return chips

    def _find_thermal_zones(self) -> list[_Chip]:
        directory = f"{self._kernel_paths.sys}/class/thermal"
        return [
            _Chip(read_text(f"{directory}/{zone}/type") or zone, [f"{directory}/{zone}/temp"])
            for zone in list_directory(directory)
            if zone.startswith("thermal_zone")
        ]


def _read_max_temperature(label: str, sensor_paths: list[str]) -> TemperatureSection | None:
    millidegrees = [value for value in map(read_int, sensor_paths) if value is not None]
    if not millidegrees:
        return None
    return {"sensor": label, "celsius": round(max(millidegrees) / 1000, 1), "age_seconds": 0.0}
