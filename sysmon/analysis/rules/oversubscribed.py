"""The job has more runnable threads than cores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_count, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import PERFORMANCE_KINDS, Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence

    class OversubscribedEvidence(Evidence, total=False):
        limit_cores: float
        threads: int
        runnable_threads: float


MIN_BUSY_FRACTION = Threshold(
    0.5, "fraction", "Of `cpu_limit_cores`. A job that uses less is waiting for other processes."
)
MIN_THREADS_PER_CORE = Threshold(
    1.25, "factor", "Runnable threads per core of `cpu_limit_cores`. A slight excess keeps the cores busy."
)
EXTRA_TRAINER_THREADS = Threshold(
    0.3, "threads", "Allowed beyond `MIN_THREADS_PER_CORE` in the trainers, for their background threads."
)
EXTRA_JOB_THREADS = Threshold(
    3.5, "threads", "Allowed beyond it in the whole job: a few extra loader workers are usual and harmless."
)


class OversubscribedDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        limit_cores = history.job.get("cpu_limit_cores")
        if not limit_cores:
            return None
        for window in history.get_windows():
            if finding := _check_window(history, window, limit_cores):
                return finding
        return None


def _check_window(history: RunHistory, window: CounterWindow, limit_cores: float) -> Finding | None:
    used_cores = window.get_rate(("cpu",))
    if used_cores < MIN_BUSY_FRACTION.value * limit_cores:
        return None
    waiting_threads = window.get_rate(("cpu_wait",))
    runnable_threads = used_cores + waiting_threads
    trainer_threads = window.get_rate(("trainer_cpu",)) + window.get_rate(("trainer_cpu_wait",))
    counted_threads = max(
        trainer_threads - EXTRA_TRAINER_THREADS.value, runnable_threads - EXTRA_JOB_THREADS.value
    )
    if counted_threads < MIN_THREADS_PER_CORE.value * max(1, limit_cores):
        return None
    fraction = waiting_threads / runnable_threads
    threads_per_rank = max(1, int(limit_cores) // max(1, len(history.job["ranks"])))
    message = (
        f"On average, {runnable_threads:.1f} of the job's "
        f"{format_count(history.max_thread_count, 'thread')} are runnable on "
        f"{format_count(limit_cores, 'core')}. They wait for a CPU {format_fraction(fraction)} of the time."
    )
    advice = (
        f"Set OMP_NUM_THREADS={threads_per_rank} or call `torch.set_num_threads({threads_per_rank})`, and "
        "use no more data loader workers than cores."
    )
    evidence: OversubscribedEvidence = {
        "limit_cores": limit_cores,
        "threads": history.max_thread_count,
        "runnable_threads": runnable_threads,
    }
    return create_time_finding(RULE.kind, fraction, message, advice, window=window, evidence=evidence)


RULE = Rule(
    kind="oversubscribed",
    description="The job has more runnable threads than cores.",
    schedule=Schedule.PERIODIC,
    detector=OversubscribedDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=PERFORMANCE_KINDS,
)
