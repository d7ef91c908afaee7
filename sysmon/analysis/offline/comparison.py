"""Compares the metrics, config and hardware of two runs, and identifies regressions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from sysmon.analysis.model.counter_window import CounterWindow, split_into_windows
from sysmon.analysis.model.verdict import FAILURE_STATUSES
from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.metric_difference import (
    MIN_SEGMENT_COUNT,
    RESOLUTION_PERCENT,
    Measurement,
    MetricSpec,
    compare_metric,
)
from sysmon.analysis.summary import get_main_phase
from sysmon.protocol.json_values import JsonObject

if TYPE_CHECKING:
    from sysmon.schema.record_types.comparison import (
        ComparedRun,
        ComparisonDocument,
        MetricDifference,
        ValuePair,
    )
    from sysmon.schema.record_types.summary import PhaseSummary, RunSummary

_MetricValues = dict[str, float | None]  # By a key of `_METRIC_SPECS`.

_TIME_SLICE_COUNT = 9  # Leaves 8 segments after the warm-up.
_BATCH_SIZE_TOLERANCE = 0.05  # A partial last batch changes the mean batch size slightly.
_METRIC_SPECS = {
    "samples_per_second": MetricSpec(sign=1),
    "steps_per_second": MetricSpec(sign=1),
    "step_mean_seconds": MetricSpec(sign=-1),
    "data_wait_percent": MetricSpec(sign=-1, is_percentage=True),
    "memory_peak_bytes": MetricSpec(sign=-1, is_peak=True),
    "gpu_memory_peak_bytes": MetricSpec(sign=-1, is_peak=True),
    "gpu_energy_joules": MetricSpec(sign=0),
    "gpu_energy_per_sample_joules": MetricSpec(sign=-1),
    "duration_seconds": MetricSpec(sign=0),
}
_STEP_RATE_METRICS = ("steps_per_second", "step_mean_seconds")
_SPEED_METRICS = ("samples_per_second", *_STEP_RATE_METRICS)


def compare_runs(a: MergedRun, b: MergedRun, threshold: float | None) -> ComparisonDocument:
    """Compare `b` with the baseline `a`.

    `regressions` lists what is worse in `b` by more than `threshold` percent and by more than the runs'
    variation. It is empty if `threshold` is None.
    """
    differences = _compare_metrics(a, b)
    speed_metrics = _unify_speed_outcomes(differences)
    regressions = []
    if threshold is not None:
        regressions += _find_run_regressions(a.summary, b.summary)
        regressions += _find_metric_regressions(differences, speed_metrics, threshold)
    main_phase = get_main_phase(a.summary)
    return {
        "a": _describe_run(a.summary),
        "b": _describe_run(b.summary),
        "phase": main_phase["phase"] if main_phase else None,
        "figures": differences,
        "config": _get_differing_values(get_flat_config(a.summary), get_flat_config(b.summary)),
        "hardware": _get_differing_values(_describe_hardware(a), _describe_hardware(b)),
        "regressions": regressions,
    }


def get_flat_config(run: RunSummary) -> JsonObject:
    """Return the run's config, with nested keys joined by dots."""
    return dict(_flatten_config(run.get("config") or {}))


def find_differing_keys(mappings: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the keys whose values differ between `mappings`. A missing key counts as None."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)]


def _get_differing_values(a: Mapping[str, object], b: Mapping[str, object]) -> dict[str, ValuePair]:
    return {key: {"a": a.get(key), "b": b.get(key)} for key in find_differing_keys([a, b])}


def _flatten_config(config: JsonObject, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _describe_run(run: RunSummary) -> ComparedRun:
    return {
        "run": run["run"],
        "run_id": run["run_id"],
        "file": run["file"],
        "started": run["started"],
        "status": run["status"],
        "verdict": run["verdict"],
        "notes": run["notes"],
        "note_codes": run["note_codes"],
        "findings": run["findings"],
    }


def _describe_hardware(run: MergedRun) -> dict[str, object]:
    return {
        **run.nodes[0].hardware_summary,
        "host": ", ".join(node.host for node in run.nodes),
        "nodes": len(run.nodes),
        "ranks": len(run.summary["ranks"]) or None,
        "cpu_limit_cores": run.summary["cpu_limit_cores"],
        "memory_limit_bytes": run.summary["memory_limit_bytes"],
    }


def _compare_metrics(a: MergedRun, b: MergedRun) -> dict[str, MetricDifference]:
    phase_a = get_main_phase(a.summary)
    phase_b = get_main_phase(b.summary)
    measurements_a = _measure_run(a, phase_a)
    measurements_b = _measure_run(b, phase_b)
    phase_seconds = min(phase["duration_seconds"] if phase else 0 for phase in (phase_a, phase_b))
    differences = {
        name: compare_metric(spec, measurements_a[name], measurements_b[name], phase_seconds)
        for name, spec in _METRIC_SPECS.items()
        if measurements_a[name].value is not None or measurements_b[name].value is not None
    }
    # A step with a larger batch may take longer without being a regression.
    if phase_a and phase_b and _has_different_batch_size(phase_a, phase_b):
        for name in differences.keys() & _STEP_RATE_METRICS:
            differences[name]["outcome"] = "other_batch_size"
    return differences


def _has_different_batch_size(a: PhaseSummary, b: PhaseSummary) -> bool:
    if not a["samples"] or not b["samples"]:
        return False
    batch_size_a = a["samples"] / a["steps"]
    batch_size_b = b["samples"] / b["steps"]
    return abs(batch_size_a - batch_size_b) > _BATCH_SIZE_TOLERANCE * batch_size_a


def _measure_run(run: MergedRun, main_phase: PhaseSummary | None) -> dict[str, Measurement]:
    """Rates are those of `main_phase`. Peaks and totals are those of the entire run."""
    values = _get_phase_metrics(main_phase) if main_phase else {}
    for key in ("memory_peak_bytes", "gpu_memory_peak_bytes", "gpu_energy_joules", "duration_seconds"):
        values[key] = run.summary[key]
    segments = _split_into_segments(run, main_phase["phase"] if main_phase else None)
    measurements = {}
    for name in _METRIC_SPECS:
        segment_values = [value for segment in segments if (value := segment.get(name)) is not None]
        measurements[name] = Measurement(values.get(name), segment_values)
    return measurements


def _get_phase_metrics(phase: PhaseSummary) -> _MetricValues:
    return {
        "samples_per_second": phase["samples_per_second"],
        "steps_per_second": phase["steps_per_second"],
        "step_mean_seconds": phase["step_mean_seconds"],
        "data_wait_percent": phase["data_wait_percent"],
        "memory_peak_bytes": phase["memory_peak_bytes"],
        "gpu_memory_peak_bytes": phase["gpu_memory_peak_bytes"],
        "gpu_energy_per_sample_joules": _get_energy_per_sample(phase["gpu_energy_joules"], phase["samples"]),
    }


def _get_energy_per_sample(joules: float | None, sample_count: float | None) -> float | None:
    return joules / sample_count if joules and sample_count else None


def _split_into_segments(run: MergedRun, phase_name: str | None) -> list[_MetricValues]:
    """Return the phase's metrics per epoch or, with too few epochs, per time slice.

    The first segment is omitted because it contains the warm-up.
    """
    epoch_segments = [
        _get_phase_metrics(phase)
        for epoch in run.summary["epochs"]
        for phase in epoch["phases"]
        if phase["phase"] == phase_name and phase["steps"]
    ][1:]
    if len(epoch_segments) >= MIN_SEGMENT_COUNT:
        return epoch_segments
    samples = run.nodes[0].analyzer.history.time_series.samples
    if len(samples) <= 1:
        return []
    windows = split_into_windows(samples, min(_TIME_SLICE_COUNT, len(samples) - 1))
    return [_get_window_metrics(run, window, phase_name) for window in windows[1:]]


def _get_window_metrics(run: MergedRun, window: CounterWindow, phase_name: str | None) -> _MetricValues:
    """Return the phase's metrics within `window`, which is empty if it has no timed steps there."""
    seconds = window.get_delta(("in", phase_name))
    timed_step_count = window.get_delta(("timed", phase_name))
    if not seconds or not timed_step_count:
        return {}
    rank_count = max(1, len(run.nodes[0].summary["ranks"]))
    sample_count = window.get_delta(("samples", phase_name))
    data_wait_seconds = window.get_delta(("seconds", phase_name, "data_wait"))
    memory_bytes = window.get_mean(("memory", "trainer"))
    if memory_bytes:
        memory_bytes += window.get_mean(("memory", "workers")) or 0
    energy_joules = window.get_rate(("energy",)) * seconds
    return {
        "samples_per_second": sample_count / seconds * len(run.nodes),
        "steps_per_second": window.get_delta(("steps", phase_name)) / rank_count / seconds,
        "step_mean_seconds": window.get_delta(("seconds", phase_name, "step")) / timed_step_count,
        "data_wait_percent": 100 * data_wait_seconds / rank_count / seconds,
        # Only the variation between segments is used, so means can substitute for the peaks.
        "memory_peak_bytes": memory_bytes,
        "gpu_memory_peak_bytes": window.get_mean(("memory", "gpu")),
        "gpu_energy_per_sample_joules": _get_energy_per_sample(energy_joules, sample_count),
    }


def _unify_speed_outcomes(differences: dict[str, MetricDifference]) -> list[str]:
    """Give one outcome to the metrics that show the same change of speed, and return their names.

    The first speed metric is the reference. A metric that deviates from it by more than the runs' variation
    keeps its own outcome, as the mean step time does if time is lost between steps.
    """
    speedups: dict[str, float] = {}
    for name, difference in differences.items():
        is_comparable = name in _SPEED_METRICS and difference["outcome"] != "other_batch_size"
        if is_comparable and difference["a"] and difference["b"]:
            speedups[name] = (difference["b"] / difference["a"]) ** _METRIC_SPECS[name].sign
    if not speedups:
        return []
    reference_name = next(iter(speedups))
    reference = differences[reference_name]
    reference_speedup = speedups[reference_name]
    unified_names = []
    for name, speedup in speedups.items():
        difference = differences[name]
        tolerance_percent = max(
            RESOLUTION_PERCENT, reference["variation_percent"] or 0, difference["variation_percent"] or 0
        )
        has_same_direction = (speedup > 1) == (reference_speedup > 1)
        if has_same_direction and 100 * abs(speedup - reference_speedup) <= tolerance_percent:
            difference["outcome"] = reference["outcome"]
            unified_names.append(name)
    return unified_names


def _find_metric_regressions(
    differences: dict[str, MetricDifference], speed_metrics: list[str], threshold: float
) -> list[str]:
    """If one of `speed_metrics` exceeds `threshold`, all of them are regressions."""
    regressions = {
        name
        for name, difference in differences.items()
        if difference["outcome"] == "worse" and abs(difference["change_percent"] or 0) > threshold
    }
    if not regressions.isdisjoint(speed_metrics):
        regressions.update(speed_metrics)
    return [name for name in differences if name in regressions]


def _find_run_regressions(a: RunSummary, b: RunSummary) -> list[str]:
    """Return the regressions that are independent of the threshold."""
    regressions = []
    if b["status"] in FAILURE_STATUSES and a["status"] not in FAILURE_STATUSES:
        regressions.append("status")
    if get_main_phase(a) and not get_main_phase(b):
        regressions.append("steps")
    if _get_critical_kinds(b) - _get_critical_kinds(a):
        regressions.append("findings")
    if b["notes"] and not a["notes"]:
        regressions.append("completeness")
    return regressions


def _get_critical_kinds(run: RunSummary) -> set[str]:
    return {finding["kind"] for finding in run["findings"] if finding["severity"] == "critical"}
