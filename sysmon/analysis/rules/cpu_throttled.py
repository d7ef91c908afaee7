"""The cgroup's CPU quota throttles the job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_count, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import PERFORMANCE_KINDS, Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class CpuThrottledEvidence(Evidence, total=False):
        quota_cores: float
        threads: int
        throttled_periods_percent: float
        throttled_seconds: float


MIN_THROTTLED_PERIODS = Threshold(
    25, "percent", "Of scheduler periods in which the quota ran out. Fewer come from harmless bursts."
)
MIN_THROTTLED_FRACTION = Threshold(
    0.2, "fraction", "Of CPU time plus throttled time. A period may be throttled only briefly."
)


class CpuThrottledDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        quota_cores = history.job.get("cpu_quota_cores")
        if not quota_cores:
            return None
        for window in history.get_windows():
            if finding := _check_window(window, quota_cores, history.max_thread_count):
                return finding
        return None


def _check_window(window: CounterWindow, quota_cores: float, thread_count: int) -> Finding | None:
    periods_percent = window.get_mean(("throttled",)) or 0
    throttled_seconds = window.get_delta(("throttled",))
    runnable_seconds = throttled_seconds + window.get_delta(("cpu",))
    if periods_percent < MIN_THROTTLED_PERIODS.value or runnable_seconds <= 0:
        return None
    if throttled_seconds < MIN_THROTTLED_FRACTION.value * runnable_seconds:
        return None
    fraction = throttled_seconds / runnable_seconds
    message = (
        f"The CPU quota of {format_count(quota_cores, 'core')} throttles the job for about "
        f"{format_fraction(fraction)} of the time (threshold: "
        f"{format_fraction(MIN_THROTTLED_FRACTION.value)}). It was exhausted in {periods_percent:.0f}% of "
        f"scheduler periods, and the job has {format_count(thread_count, 'thread')}."
    )
    advice = (
        f"Raise the quota, or set OMP_NUM_THREADS={max(1, int(quota_cores))} and use fewer data loader "
        "workers. Libraries size their thread pools by the host's core count, not by the quota."
    )
    evidence: CpuThrottledEvidence = {
        "quota_cores": quota_cores,
        "threads": thread_count,
        "throttled_periods_percent": round(periods_percent, 1),
        "throttled_seconds": throttled_seconds,
    }
    return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


RULE = Rule(
    kind="cpu_throttled",
    description="The cgroup's CPU quota throttles the job.",
    schedule=Schedule.PERIODIC,
    detector=CpuThrottledDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("oversubscribed", "cpu_contention", *PERFORMANCE_KINDS),
)
