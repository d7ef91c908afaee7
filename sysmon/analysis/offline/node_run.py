"""The part of a run that one host recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.offline.rank_summary import summarize_ranks
from sysmon.analysis.offline.time_series import TimeSeriesPoint, TimeSeriesStore
from sysmon.analysis.run_analyzer import RunAnalyzer
from sysmon.analysis.summary import get_main_phase, summarize_run
from sysmon.protocol.json_values import to_json_text

if TYPE_CHECKING:
    from sysmon.schema.record_types.comparison import HardwareOverview
    from sysmon.schema.record_types.hardware import Inventory
    from sysmon.schema.record_types.summary import RunSummary


@dataclass(eq=False)
class NodeRun:
    """One run's analysis from one host's records in the recording at `path`."""

    analyzer: RunAnalyzer
    path: str
    hardware: Inventory
    time_series: TimeSeriesStore | None
    is_running: bool = False
    copy_paths: list[str] = field(default_factory=list)  # Other files with all or some of the same records.
    clock_offset_seconds: float = 0.0  # Positive if its clock is ahead of the first node's.

    @property
    def timeline(self) -> Timeline:
        return self.analyzer.timeline

    @property
    def host(self) -> str:
        return self.timeline.host

    @cached_property
    def summary(self) -> RunSummary:
        summary = summarize_run(self.analyzer, is_running=self.is_running)
        main_phase = get_main_phase(summary)
        summary["ranks"] = summarize_ranks(self.analyzer, main_phase["phase"] if main_phase else None)
        summary["file"] = to_json_text(self.path)
        return summary

    @cached_property
    def ranks(self) -> frozenset[int]:
        return frozenset(rank["rank"] for rank in self.summary["ranks"])

    @property
    def hardware_summary(self) -> HardwareOverview:
        cpu = self.hardware.get("cpu")
        memory = self.hardware.get("memory")
        operating_system = self.hardware.get("os")
        gpu_counts = Counter(gpu["name"] or "GPU" for gpu in self.hardware.get("gpus") or ())
        return {
            "cpu": cpu.get("model") if cpu else None,
            "logical_cores": cpu.get("logical_cores") if cpu else None,
            "memory_bytes": memory.get("total_bytes") if memory else None,
            "gpus": ", ".join(f"{count} x {name}" for name, count in gpu_counts.items()) or None,
            "gpu_driver": self.hardware.get("gpu_driver"),
            "cuda_version": self.hardware.get("cuda_version"),
            "system": operating_system.get("name") if operating_system else None,
            "kernel": operating_system.get("kernel") if operating_system else None,
        }

    def iterate_points(self) -> Iterator[TimeSeriesPoint]:
        """Return the points of the time series, with their times on the first node's clock."""
        points = iter(self.time_series or ())
        if not self.clock_offset_seconds:
            return points
        return (point._replace(time=point.time - self.clock_offset_seconds) for point in points)
