"""The job is near its memory limit, or near `memory.high`, above which the kernel throttles it."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds
from sysmon.analysis.model.timeline_update import TimelineUpdate

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.job import JobSection

    class MemoryPressureEvidence(Evidence, total=False):
        available_bytes: int
        limit_bytes: int
        high_bytes: int
        job_bytes: int
        workers_bytes: int
        waiting_percent: float | None


WARNING_AVAILABLE_FRACTION = Threshold(
    0.1, "fraction", "Of the limit or of `memory.high`. With less available, the page cache is being evicted."
)
CRITICAL_AVAILABLE_FRACTION = Threshold(0.03, "fraction", "Of the limit. With less, an OOM kill is imminent.")
CRITICAL_WAITING_TIME = Threshold(
    50,
    "percent",
    "Of wall time spent waiting for memory under `memory.high`, which throttles but never kills.",
)
MAIN_CONSUMER_FRACTION = Threshold(
    0.5,
    "fraction",
    "Of the usage. The advice addresses other processes or workers if they use more than this.",
)
OOM_RELEASE_TIME = Threshold(
    20, "seconds", "The kernel may take this long to free an OOM-killed process's memory, which has no owner."
)


class MemoryPressureDetector(Detector):
    def __init__(self) -> None:
        self._oom_kill_count = 0
        self._oom_kill_time = -inf
        self._seconds_since_oom_kill = inf  # As of `history.job`.

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        if not history.has_new_job:
            return
        oom_kill_count = history.job.get("oom_kills") or 0
        if oom_kill_count > self._oom_kill_count:
            self._oom_kill_time = history.timeline.now
        self._oom_kill_count = oom_kill_count
        self._seconds_since_oom_kill = history.timeline.now - self._oom_kill_time

    def detect_finding(self, history: RunHistory) -> Finding | None:
        return _check_limit(history.job, self._seconds_since_oom_kill) or _check_memory_high(history.job)


def _check_limit(job: JobSection, seconds_since_oom_kill: float) -> Finding | None:
    available_bytes = job.get("memory_available_bytes")
    limit_bytes = job.get("memory_limit_bytes")
    if available_bytes is None or not limit_bytes:
        return None
    if available_bytes >= WARNING_AVAILABLE_FRACTION.value * limit_bytes:
        return None
    workers_bytes = job["workers"]["memory_bytes"]
    assert job["memory_bytes"] is not None and workers_bytes is not None
    used_bytes = limit_bytes - available_bytes
    # Libraries that another cgroup loaded count toward the job's `memory_bytes`, but not toward its limit.
    job_bytes = min(job["memory_bytes"], used_bytes)
    if job_bytes < MAIN_CONSUMER_FRACTION.value * used_bytes:
        if seconds_since_oom_kill < OOM_RELEASE_TIME.value:
            return None
        advice = "Other processes or shared memory use most of it. Stop those processes, or move the job."
    elif workers_bytes > MAIN_CONSUMER_FRACTION.value * job_bytes:
        advice = (
            "Raise the memory limit, or run fewer child processes. For a DataLoader, lower `num_workers` "
            "and `prefetch_factor`."
        )
    else:
        advice = "Raise the memory limit, reduce the batch size, or keep less data in memory."
    limit_name = (
        "the cgroup's memory limit" if job["memory_limit_source"] == "cgroup" else "the host's memory"
    )
    workers_clause = ""
    if workers_bytes:
        workers_clause = f", of which child processes use {formatting.format_bytes(workers_bytes)}"
    message = (
        f"Only {formatting.format_bytes(available_bytes)} of {limit_name} "
        f"({formatting.format_bytes(limit_bytes)}) is available. The job uses "
        f"{formatting.format_bytes(job_bytes)}{workers_clause}."
    )
    evidence: MemoryPressureEvidence = {
        "available_bytes": available_bytes,
        "limit_bytes": limit_bytes,
        "job_bytes": job_bytes,
        "workers_bytes": workers_bytes,
    }
    is_critical = available_bytes < CRITICAL_AVAILABLE_FRACTION.value * limit_bytes
    return Finding(RULE.kind, "critical" if is_critical else "warning", message, advice, evidence)


def _check_memory_high(job: JobSection) -> Finding | None:
    available_bytes = job.get("memory_high_available_bytes")
    high_bytes = job.get("memory_high_bytes")
    if available_bytes is None or not high_bytes:
        return None
    if available_bytes >= WARNING_AVAILABLE_FRACTION.value * high_bytes:
        return None
    job_bytes = job["memory_bytes"]
    assert job_bytes is not None
    waiting_percent = job.get("memory_pressure_percent")
    waiting_clause = ""
    if waiting_percent:
        waiting_clause = f", and waits for memory {formatting.format_percent(waiting_percent)} of the time"
    message = (
        f"Only {formatting.format_bytes(available_bytes)} is available below the cgroup's `memory.high` "
        f"({formatting.format_bytes(high_bytes)}), above which the kernel throttles the job. The job uses "
        f"{formatting.format_bytes(job_bytes)}{waiting_clause}."
    )
    advice = "Raise `memory.high` (`MemoryHigh=` in systemd), or reduce the cgroup's memory usage."
    evidence: MemoryPressureEvidence = {
        "available_bytes": available_bytes,
        "high_bytes": high_bytes,
        "job_bytes": job_bytes,
        "waiting_percent": waiting_percent,
    }
    is_critical = (waiting_percent or 0) >= CRITICAL_WAITING_TIME.value
    return Finding(RULE.kind, "critical" if is_critical else "warning", message, advice, evidence)


RULE = Rule(
    kind="memory_pressure",
    description="Little memory is available under the job's limit, or under its cgroup's `memory.high`.",
    schedule=Schedule.EVERY_RECORD,
    detector=MemoryPressureDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("stall", "slowdown"),
)
