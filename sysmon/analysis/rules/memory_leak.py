"""Memory usage grows steadily."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, NamedTuple

from sysmon import formatting
from sysmon.analysis.model.counter_window import CounterSample, CounterWindow, split_into_windows
from sysmon.analysis.model.finding import Finding, add_window
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import MIB, Threshold, collect_thresholds
from sysmon.analysis.model.timeline_update import TimelineUpdate

if TYPE_CHECKING:
    from sysmon.analysis.model.counter_window import MemorySource
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.job import JobSection, ProcessGroupSection
    from sysmon.schema.record_types.literals import Severity

MIN_GROWTH = Threshold(48 * MIB, "bytes", "Less is within an allocator's normal variation.")
MIN_GROWTH_FRACTION = Threshold(0.1, "fraction", "Of the initial usage, since the variation grows with it.")
MIN_WORKER_GROWTH = Threshold(
    96 * MIB,
    "bytes",
    "Replaces `MIN_GROWTH` for workers, which keep copies of pages that the trainer rewrites.",
)
TRAINER_NOISE_FACTOR = Threshold(
    3, "factor", "Growth must be this multiple of the trainer's largest drop: a heap varies by tens of MiB."
)
WORKER_NOISE_FACTOR = Threshold(
    2,
    "factor",
    "Growth must be this multiple of the workers' largest jump: a scan finds their copies at once.",
)
MAX_NOISE = Threshold(256 * MIB, "bytes", "Caps both noise factors, so that one large change hides no leak.")
MIN_FINAL_RATE_FRACTION = Threshold(
    0.6,
    "fraction",
    "Of the slowest middle window's growth rate. If the last is slower, a cache is filling up.",
)
MIN_RATE_FRACTION = Threshold(
    0.25,
    "fraction",
    "Of the fastest window's growth rate. If another is slower, the growth is a single jump.",
)
SMALL_GROWTH = Threshold(512 * MIB, "bytes", "A trainer's heap may drift upward by this much, but unevenly.")
SMALL_GROWTH_MIN_RATE_FRACTION = Threshold(
    0.42, "fraction", "Replaces `MIN_RATE_FRACTION` for a trainer's growth below `SMALL_GROWTH`."
)
MAX_WINDOW_FRACTION = Threshold(
    0.5, "fraction", "Of the measured time. A longer window is one step that loads much data, and so a jump."
)
MIN_DURATION = Threshold(
    30,
    "seconds",
    "Shorter growth may still level off, and is reported only near the limit or at the run's end.",
)
NEAR_LIMIT_FACTOR = Threshold(
    4, "factor", "`MIN_DURATION` is waived if the limit is reached within this multiple of the measured time."
)
LONG_DURATION = Threshold(
    1800,
    "seconds",
    "Replaces `MIN_DURATION` before the first step or within the first epoch: data may be loading.",
)
WITHIN_EPOCH_NEAR_LIMIT_FACTOR = Threshold(
    0.25, "factor", "Replaces `NEAR_LIMIT_FACTOR` for growth within an epoch, which may be freed at its end."
)
CRITICAL_TIME_FACTOR = Threshold(
    10, "factor", "Critical if the limit is reached within this multiple of the measured time."
)
MIN_WINDOWS = Threshold(
    4, "count", "Epochs or parts of the run that are compared. Fewer can't show that growth is steady."
)


class _Source(NamedTuple):
    location: str  # The evidence's `where`.
    subject: str
    advice: str


_GPU_ADVICE = "Look for tensors that are stored across steps, and detach them or move them to the CPU."
_SOURCES: dict[MemorySource, _Source] = {
    "trainer": _Source(
        "trainer",
        "The trainer's memory",
        "Look for a list or cache that grows, such as losses stored without `.item()`.",
    ),
    "workers": _Source(
        "workers",
        "The memory of the trainer's child processes",
        "If they are DataLoader workers, look for a cache in the dataset, and store its index in arrays "
        "instead of lists: a forked worker copies each Python object that it reads.",
    ),
    "allocator": _Source("gpu", "GPU memory in tensors", _GPU_ADVICE),
    "gpu": _Source("gpu", "GPU memory", _GPU_ADVICE),
}


class MemoryLeakDetector(Detector):
    def __init__(self) -> None:
        # The largest changes in bytes between two snapshots during training, which measure the noise.
        self._max_trainer_drop = 0
        self._max_worker_jump = 0
        # Includes the drops that no step has followed yet: Python frees much memory as it exits.
        self._pending_trainer_drop = 0
        self._previous_job: JobSection | None = None
        self._was_training = False  # Before the latest record.

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        if update.step_count > 0:
            self._max_trainer_drop = self._pending_trainer_drop
        if history.has_new_job:
            if self._previous_job and self._was_training:
                self._measure_noise(self._previous_job, history.job)
            self._previous_job = history.job
        if not history.is_sample_skipped:
            self._was_training = history.has_steps and not history.is_terminating

    def detect_finding(self, history: RunHistory) -> Finding | None:
        """Whole epochs are compared where there are enough, so that a sawtooth shows no growth."""
        findings = [
            *self._check_samples(history, history.get_epoch_samples(), by_epoch=True),
            *self._check_samples(history, history.time_series.samples, by_epoch=False),
        ]
        return max(findings, key=lambda finding: finding.evidence["growth_bytes"], default=None)

    def _measure_noise(self, previous_job: JobSection, job: JobSection) -> None:
        drop = _get_increase(job["trainer"], previous_job["trainer"])
        self._pending_trainer_drop = max(self._pending_trainer_drop, drop)
        if previous_job["workers"]["processes"] == job["workers"]["processes"]:
            jump = _get_increase(previous_job["workers"], job["workers"])
            self._max_worker_jump = max(self._max_worker_jump, jump)

    def _check_samples(
        self, history: RunHistory, samples: list[CounterSample], *, by_epoch: bool
    ) -> list[Finding]:
        findings = []
        min_count = int(MIN_WINDOWS.value)
        for subset in (samples, samples[len(samples) // 2 :]):  # A leak may start late in the run.
            windows = split_into_windows(subset, min_count + 1) or split_into_windows(subset, min_count)
            if not windows:
                continue
            for source in _SOURCES:
                if finding := self._check_source(history, windows, source, by_epoch=by_epoch):
                    findings.append(finding)
        return findings

    def _check_source(
        self, history: RunHistory, windows: list[CounterWindow], source: MemorySource, *, by_epoch: bool
    ) -> Finding | None:
        means = [mean for window in windows if (mean := window.get_mean(("memory", source))) is not None]
        if len(means) < len(windows):
            return None
        growth_bytes = means[-1] - means[0]
        if growth_bytes < self._get_min_growth_bytes(source, means[0]):
            return None
        rates = _get_growth_rates(windows, means)
        # While the run lasts, later epochs will show whether a slower last window was noise.
        noise_bytes = self._max_trainer_drop if history.timeline.end and source == "trainer" else 0
        if rates[-1] + noise_bytes / windows[-1].seconds < MIN_FINAL_RATE_FRACTION.value * min(rates[1:-1]):
            return None
        is_small = source == "trainer" and growth_bytes < SMALL_GROWTH.value
        min_rate_fraction = SMALL_GROWTH_MIN_RATE_FRACTION if is_small else MIN_RATE_FRACTION
        if min(rates) < min_rate_fraction.value * max(rates):
            return None
        full_window = CounterWindow(windows[0].start, windows[-1].end)
        longest_seconds = max(window.seconds for window in windows[:-1])
        if not by_epoch and longest_seconds > MAX_WINDOW_FRACTION.value * full_window.seconds:
            return None
        rate = (rates[-2] + rates[-1]) / 2
        available_bytes = _get_available_bytes(history, source)
        remaining_seconds = None if available_bytes is None else available_bytes / rate
        if not _is_growth_conclusive(history, full_window.seconds, remaining_seconds, by_epoch=by_epoch):
            return None
        return _create_finding(_SOURCES[source], full_window, means, rate, remaining_seconds)

    def _get_min_growth_bytes(self, source: MemorySource, initial_bytes: float) -> float:
        noise_bytes = 0.0
        if source == "trainer":
            noise_bytes = TRAINER_NOISE_FACTOR.value * self._max_trainer_drop
        elif source == "workers":
            noise_bytes = max(WORKER_NOISE_FACTOR.value * self._max_worker_jump, MIN_WORKER_GROWTH.value)
        noise_bytes = min(noise_bytes, MAX_NOISE.value)
        return max(MIN_GROWTH.value, MIN_GROWTH_FRACTION.value * initial_bytes, noise_bytes)


def _get_increase(first: ProcessGroupSection, second: ProcessGroupSection) -> int:
    assert first["memory_bytes"] is not None and second["memory_bytes"] is not None
    return second["memory_bytes"] - first["memory_bytes"]


def _get_growth_rates(windows: list[CounterWindow], means: list[float]) -> list[float]:
    """Return the bytes per second between the midpoints of consecutive windows."""
    midpoints = [window.start.time + window.seconds / 2 for window in windows]
    return [
        (means[index] - means[index - 1]) / (midpoints[index] - midpoints[index - 1])
        for index in range(1, len(windows))
    ]


def _is_growth_conclusive(
    history: RunHistory, seconds: float, remaining_seconds: float | None, *, by_epoch: bool
) -> bool:
    end = history.timeline.end
    epoch_count = len(history.epoch_series.samples)
    remaining_factor = inf if remaining_seconds is None else remaining_seconds / seconds
    is_fatal = remaining_factor < 1 and end is not None and end["status"] != "finished"
    if not history.has_steps:
        return is_fatal or seconds >= LONG_DURATION.value
    if epoch_count and not by_epoch:
        return (
            is_fatal
            or remaining_factor < WITHIN_EPOCH_NEAR_LIMIT_FACTOR.value
            or (epoch_count == 1 and seconds >= LONG_DURATION.value)
        )
    return seconds >= MIN_DURATION.value or end is not None or remaining_factor < NEAR_LIMIT_FACTOR.value


def _get_available_bytes(history: RunHistory, source: MemorySource) -> int | None:
    if source in ("trainer", "workers"):
        values = (history.job.get("memory_available_bytes"), history.job.get("memory_high_available_bytes"))
        return min((value for value in values if value is not None), default=None)
    free_bytes = [
        gpu["memory_total_bytes"] - gpu["memory_used_bytes"]
        for gpu in history.gpus
        if gpu["memory_total_bytes"] and gpu["memory_used_bytes"] is not None
    ]
    return min(free_bytes, default=None)


def _create_finding(
    source: _Source, window: CounterWindow, means: list[float], rate: float, remaining_seconds: float | None
) -> Finding:
    message = (
        f"{source.subject} grows steadily by {formatting.format_bytes(rate * 60)} per minute: from "
        f"{formatting.format_bytes(means[0])} to {formatting.format_bytes(means[-1])}."
    )
    severity: Severity = "warning"
    if remaining_seconds is not None:
        if remaining_seconds < CRITICAL_TIME_FACTOR.value * window.seconds:
            severity = "critical"
        if remaining_seconds < 1:
            message += " It has reached the limit."
        else:
            duration = formatting.format_duration(round(remaining_seconds))
            message += f" At this rate it will reach the limit in {duration}."
    evidence: Evidence = {
        "where": source.location,
        "growth_bytes": round(means[-1] - means[0]),
        "growth_bytes_per_second": round(rate),
        "limit_in_seconds": None if remaining_seconds is None else round(remaining_seconds, 1),
    }
    return add_window(Finding(RULE.kind, severity, message, source.advice, evidence), window)


RULE = Rule(
    kind="memory_leak",
    description="The memory of the trainer, of its child processes or of a GPU grows steadily.",
    schedule=Schedule.PERIODIC,
    detector=MemoryLeakDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("memory_pressure", "gpu_memory_full", "slowdown"),
)
