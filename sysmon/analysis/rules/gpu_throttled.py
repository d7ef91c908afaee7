"""Temperature or the power supply throttles a loaded GPU. Its own power cap, and idle clocks, are normal."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model import snapshot_counters
from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.snapshot_counters import HARDWARE_THROTTLE_REASONS
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.gpu import GpuSection

    class GpuThrottledEvidence(Evidence, total=False):
        gpu: str | None
        reasons: list[str]
        temperature_celsius: float | None


MIN_THROTTLED_TIME = Threshold(20, "percent", "Of wall time. Brief throttling at load peaks costs little.")


class GpuThrottledDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        for window in history.get_windows():
            for gpu in history.gpus:
                throttled_percent = window.get_mean(("heat", gpu["uuid"])) or 0
                if throttled_percent >= MIN_THROTTLED_TIME.value:
                    return _create_finding(gpu, throttled_percent / 100, window)
        return None


def _create_finding(gpu: GpuSection, fraction: float, window: CounterWindow) -> Finding:
    temperature = formatting.format_number(gpu["temperature_celsius"])
    clock = formatting.format_number(gpu["sm_clock_mhz"])
    message = (
        f"GPU {gpu['index']} is under load and throttled by temperature or power supply for "
        f"{format_fraction(fraction)} of the time (threshold: {MIN_THROTTLED_TIME.value}%). It is at "
        f"{temperature} °C and {clock} MHz."
    )
    advice = "Check the GPU's cooling and power supply, or report the node to the administrator."
    evidence: GpuThrottledEvidence = {
        "gpu": gpu["uuid"],
        "reasons": sorted(HARDWARE_THROTTLE_REASONS.intersection(gpu["throttle_reasons"] or ())),
        "temperature_celsius": gpu["temperature_celsius"],
    }
    finding = create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)
    return finding._replace(severity="warning")  # A throttled GPU still works, so the time is not all lost.


RULE = Rule(
    kind="gpu_throttled",
    description="Temperature or the power supply throttles a loaded GPU. Always a warning.",
    schedule=Schedule.PERIODIC,
    detector=GpuThrottledDetector,
    thresholds=collect_thresholds(globals() | vars(snapshot_counters)),
    symptoms=("straggler", "slowdown"),
)
