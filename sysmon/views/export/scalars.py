"""Converts a run to scalar series with at most one value per tag and x: TensorBoard keeps only the last."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.node_run import NodeRun
from sysmon.analysis.offline.record_filter import RecordFilter
from sysmon.analysis.offline.time_series import TimeSeriesPoint

_SECTION_BY_PHASE = {"validate": "Val", None: "Epoch"}
_PERFORMANCE_FIELDS = ("samples_per_second", "steps_per_second", "step_mean_seconds", "data_wait_percent")


class Scalars(NamedTuple):
    """The values of several series at one x."""

    wall_time: float
    x: int
    values_by_tag: dict[str, float]


def iterate_epoch_scalars(run: MergedRun, record_filter: RecordFilter) -> Iterator[Scalars]:
    """Yield each phase's metrics and performance, with the epoch as x."""
    wall_time = run.start_time + run.summary["startup_seconds"]
    phases_in_epoch_zero = set()
    for epoch, row in record_filter.filter_phases(run.summary):
        wall_time += row["duration_seconds"]
        section = _get_section(row["phase"])
        if epoch == 0:
            phases_in_epoch_zero.add(row["phase"])
        elif epoch is None and row["phase"] in phases_in_epoch_zero:
            section += " outside epochs"  # Its x is 0, so it would replace the point of epoch 0.
        values = {f"{section}/{name}": float(value) for name, value in row["metrics"].items()}
        yield Scalars(wall_time, int(epoch or 0), values | _get_performance_values(section, row))


def iterate_node_scalars(run: MergedRun, node: NodeRun, record_filter: RecordFilter) -> Iterator[Scalars]:
    """Yield step and resource metrics with the step as x, and resource metrics with milliseconds as x."""
    has_steps = bool(node.summary["steps"])
    time_section = "System by time" if has_steps else "System"
    accumulator = _StepAccumulator(step=0)
    milliseconds = -1
    for point in node.iterate_points():
        # After the lowest rank has ended, records have the step of the next rank, which may be lower.
        is_behind = len(node.ranks) > 1 and (point.step or 0) < accumulator.step
        if point.step is not None and point.step != accumulator.step and not is_behind:
            yield accumulator.get_scalars()
            accumulator = _StepAccumulator(int(point.step))
        if not record_filter.matches_position(point.epoch, point.phase):
            continue
        if point.kind == "steps":
            accumulator.add_steps(point)
        elif point.kind == "snapshot":
            milliseconds = max(milliseconds + 1, round((point.time - run.start_time) * 1000))
            values = {f"{time_section}/{name}": value for name, value in point.values.items()}
            yield Scalars(point.time, milliseconds, values)
            if has_steps:
                accumulator.add_snapshot_metrics(point)
    yield accumulator.get_scalars()


def _get_section(phase: str | None) -> str:
    return _SECTION_BY_PHASE.get(phase) or str(phase).capitalize()


def _get_performance_values(section: str, row: Mapping[str, object]) -> dict[str, float]:
    values: dict[str, float] = {}
    for name in _PERFORMANCE_FIELDS:
        value = row.get(name)
        if isinstance(value, int | float):
            values[f"{section} performance/{name}"] = value
    return values


class _StepAccumulator:
    """Merges the points at one step number: peaks by their maximum, and the rest by their weighted mean."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._wall_time = 0.0
        self._fractions: dict[str, tuple[float, float]] = {}  # The numerator and denominator of each mean.
        self._peaks: dict[str, float] = {}

    def add_snapshot_metrics(self, point: TimeSeriesPoint) -> None:
        self._wall_time = point.time
        for name, value in point.values.items():
            tag = f"System/{name}"
            if name.endswith("peak_bytes"):
                self._peaks[tag] = max(value, self._peaks.get(tag, 0))
            else:
                self._add_fraction(tag, value, 1)

    def add_steps(self, point: TimeSeriesPoint) -> None:
        self._wall_time = point.time
        section = _get_section(point.phase or "train")
        details = point.details
        for name, value in point.values.items():
            weight = details["weights"][name]
            self._add_fraction(f"{section} steps/{name}", value * weight, weight)
        step_count = details["steps"]
        seconds = step_count * (details["step_seconds"] or 0)
        if not seconds:
            return
        prefix = f"{section} step performance"
        self._add_fraction(f"{prefix}/steps_per_second", step_count, seconds)
        self._add_fraction(f"{prefix}/step_mean_seconds", seconds, step_count)
        if details["samples"] is not None:
            self._add_fraction(f"{prefix}/samples_per_second", details["samples"], seconds)
        if details["data_wait_seconds"] is not None:
            wait_seconds = step_count * details["data_wait_seconds"]
            self._add_fraction(f"{prefix}/data_wait_mean_seconds", wait_seconds, step_count)

    def get_scalars(self) -> Scalars:
        means = {tag: numerator / denominator for tag, (numerator, denominator) in self._fractions.items()}
        return Scalars(self._wall_time, self.step, means | self._peaks)

    def _add_fraction(self, tag: str, numerator: float, denominator: float) -> None:
        numerator_sum, denominator_sum = self._fractions.get(tag, (0.0, 0.0))
        self._fractions[tag] = (numerator_sum + numerator, denominator_sum + denominator)
