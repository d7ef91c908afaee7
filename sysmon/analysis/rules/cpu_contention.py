"""Other processes or other virtual machines use the job's cores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_count, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import PERFORMANCE_KINDS, Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class CpuContentionEvidence(Evidence, total=False):
        job_cores: float
        other_cores: float
        waiting_threads: float
        stolen_cores: float


MIN_WAIT_FRACTION = Threshold(
    0.25,
    "fraction",
    "Of runnable time spent waiting for a core, or stolen. Some waiting is normal on any host.",
)
MIN_CORES = Threshold(
    0.3, "cores", "Minimum for the waiting, and for the usage of others. Less is background noise."
)
MAX_USED_FRACTION = Threshold(
    0.8, "fraction", "Of `cpu_limit_cores`. A job that uses more is waiting for its own threads."
)
MIN_EXPLAINED_FRACTION = Threshold(
    0.5, "fraction", "Of the cores that the job lacks. Other processes must use this much to be the cause."
)


class CpuContentionDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        limit_cores = history.job.get("cpu_limit_cores")
        for window in history.get_windows():
            if finding := _check_other_processes(window, limit_cores) or _check_steal_time(window):
                return finding
        return None


def _check_other_processes(window: CounterWindow, limit_cores: float | None) -> Finding | None:
    job_cores = window.get_rate(("cpu",))
    if not limit_cores or job_cores >= MAX_USED_FRACTION.value * limit_cores:
        return None
    waiting_threads = max(0.0, window.get_rate(("cpu_wait",)) - window.get_rate(("throttled",)))
    runnable_threads = job_cores + waiting_threads
    if waiting_threads < max(MIN_CORES.value, MIN_WAIT_FRACTION.value * runnable_threads):
        return None
    other_cores = window.get_rate(("host_cpu",)) - job_cores
    missing_cores = min(waiting_threads, limit_cores - job_cores)
    if other_cores < max(MIN_CORES.value, MIN_EXPLAINED_FRACTION.value * missing_cores):
        return None
    fraction = waiting_threads / runnable_threads
    message = (
        f"The job's threads wait for a CPU {format_fraction(fraction)} of the time (threshold: "
        f"{format_fraction(MIN_WAIT_FRACTION.value)}). The job uses {job_cores:.1f} of "
        f"{format_count(limit_cores, 'core')}, and other processes use {other_cores:.1f}."
    )
    advice = (
        "Find the other processes with `top`, and stop or move them, or request exclusive cores from the "
        "scheduler."
    )
    evidence: CpuContentionEvidence = {
        "job_cores": job_cores,
        "other_cores": other_cores,
        "waiting_threads": waiting_threads,
    }
    return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


def _check_steal_time(window: CounterWindow) -> Finding | None:
    job_cores = window.get_rate(("cpu",))
    stolen_cores = window.get_rate(("stolen",))
    requested_cores = stolen_cores + window.get_rate(("host_cpu",))
    if job_cores < MIN_CORES.value or requested_cores <= 0:
        return None
    if stolen_cores < MIN_WAIT_FRACTION.value * requested_cores:
        return None
    fraction = stolen_cores / requested_cores
    message = (
        f"CPU steal time is {format_fraction(fraction)} (threshold: "
        f"{format_fraction(MIN_WAIT_FRACTION.value)}): the hypervisor gives {stolen_cores:.1f} cores to "
        "other virtual machines."
    )
    advice = "Use an instance with dedicated cores. On a burstable instance, check the CPU credits."
    evidence: CpuContentionEvidence = {"job_cores": job_cores, "stolen_cores": stolen_cores}
    return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


RULE = Rule(
    kind="cpu_contention",
    description="The job waits for cores that other processes or other virtual machines use.",
    schedule=Schedule.PERIODIC,
    detector=CpuContentionDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=PERFORMANCE_KINDS,
)
