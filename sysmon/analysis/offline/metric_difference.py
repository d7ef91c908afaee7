"""Decides whether a metric differs between two runs by more than its noise."""

from __future__ import annotations

from math import hypot, sqrt
from statistics import fmean, stdev
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sysmon.schema.record_types.comparison import ComparisonOutcome, MetricDifference

MIN_SEGMENT_COUNT = 3  # A standard deviation of fewer values is too unreliable.
RESOLUTION_PERCENT = 0.05  # Changes are shown with one decimal.
# Student's t at 99% confidence for two samples of this size. For larger samples it is close to 3.
_T_BY_SEGMENT_COUNT = {3: 4.60, 4: 3.71, 5: 3.36, 6: 3.17, 7: 3.05}
_LARGE_SAMPLE_T = 3
# Identical launches differ by about this much in total, from page cache misses, CPU frequency ramps and
# other processes. The variation within a run does not reveal it.
_LAUNCH_NOISE_SECONDS = 1.0
# Identical launches differ by a few allocator blocks: glibc's mmap threshold grows to 32 MiB, and PyTorch
# reserves GPU memory 20 MiB at a time.
_LAUNCH_NOISE_BYTES = 32 << 20
# In a shorter phase the launch noise exceeds 10%, so the absence of a difference is inconclusive.
_MIN_CONCLUSIVE_SECONDS = 10 * _LAUNCH_NOISE_SECONDS


class MetricSpec(NamedTuple):
    sign: int  # 1 if higher is better, -1 if lower is better, and 0 if it depends on the run's length.
    is_percentage: bool = False  # Its change is expressed in percentage points.
    is_peak: bool = False  # A peak during the warm-up counts as much as any other.


class Measurement(NamedTuple):
    """One metric of one run."""

    value: float | None
    segment_values: list[float]  # The metric in each segment after the warm-up.


def compare_metric(
    spec: MetricSpec, a: Measurement, b: Measurement, phase_seconds: float
) -> MetricDifference:
    """Compare `b` with the baseline `a`. `phase_seconds` is the duration of the shorter main phase."""
    if a.value is None or b.value is None or not (a.value or spec.is_percentage):
        return {
            "a": a.value,
            "b": b.value,
            "change_percent": None,
            "variation_percent": None,
            "outcome": None,
        }
    change = b.value - a.value
    percent_scale = 1 if spec.is_percentage else 100 / a.value
    variation = _estimate_variation(a.segment_values, b.segment_values) if spec.sign else None
    outcome: ComparisonOutcome | None
    if not spec.sign:
        outcome = None
    elif abs(change) * percent_scale < RESOLUTION_PERCENT:
        outcome = "same"
    elif variation is None:
        outcome = "inconclusive"
    elif abs(change) <= variation:
        outcome = "within_variation" if phase_seconds >= _MIN_CONCLUSIVE_SECONDS else "inconclusive"
    elif not _exceeds_launch_noise(spec, a.value, b.value, phase_seconds):
        outcome = "inconclusive"
    elif abs(fmean(b.segment_values) - fmean(a.segment_values)) <= variation and not spec.is_peak:
        outcome = "only_in_warm_up"
    else:
        outcome = "better" if change * spec.sign > 0 else "worse"
    return {
        "a": a.value,
        "b": b.value,
        "change_percent": round(change * percent_scale, 2),
        "variation_percent": None if variation is None else round(variation * percent_scale, 2),
        "outcome": outcome,
    }


def _estimate_variation(values_a: list[float], values_b: list[float]) -> float | None:
    """Return the combined standard deviation, widened for small samples, or None for too few values.

    The standard error of the mean would be too small, because a repeated run differs by more than that.
    """
    segment_count = min(len(values_a), len(values_b))
    if segment_count < MIN_SEGMENT_COUNT:
        return None
    t_value = _T_BY_SEGMENT_COUNT.get(segment_count, _LARGE_SAMPLE_T)
    return hypot(stdev(values_a), stdev(values_b)) * max(1, t_value / sqrt(segment_count))


def _exceeds_launch_noise(spec: MetricSpec, a: float, b: float, phase_seconds: float) -> bool:
    if spec.is_peak:
        return abs(b - a) > _LAUNCH_NOISE_BYTES
    baseline = 100 if spec.is_percentage else min(a, b)
    return abs(b - a) * phase_seconds > _LAUNCH_NOISE_SECONDS * baseline
