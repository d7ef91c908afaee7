"""Combines the host collectors into one sample."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sysmon.collectors.background import BackgroundCollector, start_refresh_thread
from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.host.cpu import CpuCollector
from sysmon.collectors.host.disk import DiskCollector
from sysmon.collectors.host.filesystems import FilesystemCollector
from sysmon.collectors.host.memory import MemoryCollector
from sysmon.collectors.host.network import NetworkCollector
from sysmon.collectors.host.rdma import RdmaCollector
from sysmon.collectors.host.temperatures import TemperatureCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import RateBaselines

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import (
        FilesystemSection,
        HostSections,
        RdmaSection,
        TemperatureSection,
    )

    AgedSectionT = TypeVar("AgedSectionT", FilesystemSection, RdmaSection, TemperatureSection)

BACKGROUND_INTERVAL_SECONDS = 5.0
# Without it, timer jitter would postpone a refresh by a whole sampling interval.
_REFRESH_TOLERANCE_SECONDS = 0.1

SampleT = TypeVar("SampleT")
SectionT = TypeVar("SectionT")
SectionT_co = TypeVar("SectionT_co", covariant=True)


class Collector(Protocol[SampleT, SectionT_co]):
    def read(self) -> SampleT:
        """Return the current counters and gauges."""

    def compute_metrics(self, current: SampleT, previous: SampleT | None, seconds: float) -> SectionT_co:
        """Return the snapshot's section, with rates over the `seconds` since `previous`."""


class HostCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._missing_fields = missing_fields
        self._cpu = CpuCollector(kernel_paths, missing_fields)
        self._memory = MemoryCollector(kernel_paths, missing_fields)
        self._disk = DiskCollector(kernel_paths, missing_fields)
        self._network = NetworkCollector(kernel_paths, missing_fields)
        self._filesystems: BackgroundCollector[FilesystemSection] = BackgroundCollector(
            "filesystems", FilesystemCollector(kernel_paths).list_tasks, missing_fields
        )
        self._temperatures: BackgroundCollector[TemperatureSection] = BackgroundCollector(
            "temperatures", TemperatureCollector(kernel_paths).list_tasks, missing_fields
        )
        self._rdma: BackgroundCollector[RdmaSection] = BackgroundCollector(
            "rdma", RdmaCollector(kernel_paths, missing_fields).list_tasks, missing_fields
        )
        self._next_refresh_time = -math.inf
        self._baselines: RateBaselines[dict[str, Any]] = RateBaselines()  # Samples by section name.

    def refresh_if_due(self, now: float, timeout: float = 0.0) -> None:
        """Start a refresh of the background collectors if one is due, and wait up to `timeout` seconds."""
        if now < self._next_refresh_time:
            return
        self._next_refresh_time = now + BACKGROUND_INTERVAL_SECONDS - _REFRESH_TOLERANCE_SECONDS
        thread = start_refresh_thread([self._filesystems, self._temperatures, self._rdma])
        if thread and timeout:
            thread.join(timeout)

    def schedule_refresh(self) -> None:
        """Make a refresh due at once, because a job writes its files at the end of a phase or an epoch."""
        self._next_refresh_time = -math.inf

    def collect_metrics(self, now: float, *, is_periodic: bool) -> HostSections:
        timer = CollectorTimer("host")
        samples: dict[str, Any] = {}  # Filled by `collect_section`.
        baseline, seconds = self._baselines.add_sample(now, samples, is_periodic=is_periodic)
        previous_samples = baseline or {}

        def collect_section(name: str, collector: Collector[SampleT, SectionT]) -> SectionT | None:
            try:
                sample = samples[name] = collector.read()
                return collector.compute_metrics(sample, previous_samples.get(name), seconds)
            except Exception as error:
                self._missing_fields.add_reason(name, error)
                return None
            finally:
                timer.record_lap(name)

        sections: HostSections = {
            "window_seconds": round(seconds, 4) if seconds else None,
            "cpu": collect_section("cpu", self._cpu),
            "memory": collect_section("memory", self._memory),
            "disk": collect_section("disk", self._disk),
            "network": collect_section("network", self._network),
            "filesystems": _get_latest_sections(self._filesystems, now),
            "temperatures": _get_latest_sections(self._temperatures, now),
            "rdma": _get_latest_sections(self._rdma, now),
        }
        timer.log_durations()
        return sections


def _get_latest_sections(
    collector: BackgroundCollector[AgedSectionT], now: float
) -> list[AgedSectionT] | None:
    """Return copies of the results of `collector`, with `age_seconds` as of `now`."""
    results = collector.get_latest_results(now)
    if results is None:
        return None
    return [{**section, "age_seconds": age_seconds} for section, age_seconds in results]
