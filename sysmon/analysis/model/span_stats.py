"""The steps, metrics and resource usage of an interval of a run. Spans can be summed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sysmon.protocol.event_names import EPOCH_GROUP
from sysmon.protocol.json_values import to_json_number
from sysmon.protocol.limits import MAX_NAME_COUNT
from sysmon.protocol.step_stats import StepStats

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import MetricValue
    from sysmon.schema.record_types.summary import Throughput

GPU_UTILIZATION_FIELD = "gpu_utilization_percent"
HOST_GPU_UTILIZATION_FIELD = "host_gpu_utilization_percent"
UNATTRIBUTED_GPU_SECONDS = "unattributed_gpu_seconds"  # Time in which the job had a `gpu_null_reason`.


@dataclass(slots=True)
class SpanStats:
    seconds: float = 0.0
    step_stats: StepStats = field(default_factory=StepStats)
    row_stats: StepStats = field(default_factory=StepStats)  # The means of the metrics from `run.log`.
    row_names: dict[tuple[str | None, str], str] = field(default_factory=dict)  # By group and metric.
    # The trainer's own values for the span, which override the means.
    reported_metrics: dict[str, float] = field(default_factory=dict)
    # A counter's increase or a gauge's integral over time, and the seconds for which that is known.
    usage_totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    covered_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    peaks: dict[str, int] = field(default_factory=dict)

    @classmethod
    def sum_spans(cls, spans: Iterable[SpanStats]) -> SpanStats:
        total = cls()
        for span in spans:
            total.add_span(span)
        return total

    @classmethod
    def merge_nodes(cls, spans: list[SpanStats]) -> SpanStats:
        """Merge one interval's spans from several nodes. The first gives `seconds` and `reported_metrics`."""
        if len(spans) == 1:
            return spans[0]
        total = cls.sum_spans(spans)
        total.seconds = spans[0].seconds
        for span in reversed(spans):
            total.reported_metrics |= span.reported_metrics
        # Rates are summed over the nodes, and gauges are averaged.
        for name in total.covered_seconds.keys() - {GPU_UTILIZATION_FIELD, HOST_GPU_UTILIZATION_FIELD}:
            total.covered_seconds[name] = max(span.covered_seconds.get(name, 0) for span in spans)
        return total

    @property
    def rank_count(self) -> int:
        stats = self.step_stats
        return max(1, len(stats.steps_by_rank), len(stats.seconds_by_rank.get("data_wait", ())))

    @property
    def step_count(self) -> int:
        """Ranks run each step together, so it counts once."""
        return max(self.step_stats.steps_by_rank.values(), default=0)

    @property
    def data_wait_seconds(self) -> float | None:
        """The mean over ranks."""
        stats = self.step_stats
        wait_seconds = stats.get_total_seconds("data_wait")
        if wait_seconds is None:
            return None
        step_seconds = stats.get_total_seconds("step")
        # A log times only some steps, so their fraction is extrapolated to the span.
        if step_seconds and sum(stats.step_histogram.values()) < stats.step_count:
            return wait_seconds / step_seconds * self.seconds
        return wait_seconds / self.rank_count

    def add_span(self, other: SpanStats) -> None:
        """Add everything but `reported_metrics`, which have no weights."""
        self.seconds += other.seconds
        self.step_stats.merge(other.step_stats)
        if other.row_stats.metrics:
            self.row_stats.merge(other.row_stats)
        for name, amount in other.usage_totals.items():
            self.usage_totals[name] += amount
            self.covered_seconds[name] += other.covered_seconds[name]
        self.add_usage(amounts=(), fraction=0, seconds=0, peaks=other.peaks.items())

    def pop_metrics(self) -> SpanStats:
        """Move the metrics to a new span with no duration."""
        metrics_span = SpanStats(
            step_stats=StepStats(metrics=self.step_stats.metrics),
            row_stats=self.row_stats,
            row_names=self.row_names,
            reported_metrics=self.reported_metrics,
        )
        self.step_stats.metrics = {}
        self.row_stats = StepStats()
        self.row_names = {}
        self.reported_metrics = {}
        return metrics_span

    def add_step_stats(self, stats: StepStats) -> None:
        """Merge `stats`. Beyond `MAX_NAME_COUNT` its new names are removed: a trainer may generate names."""
        total = self.step_stats
        if len(total.metrics) + len(total.events) > MAX_NAME_COUNT:
            stats.metrics = {name: value for name, value in stats.metrics.items() if name in total.metrics}
            stats.events = {name: value for name, value in stats.events.items() if name in total.events}
        total.merge(stats)

    def add_logged_metrics(self, metrics: Mapping[str, MetricValue], group: str | None) -> None:
        for name, value in metrics.items():
            if group == EPOCH_GROUP and (
                name in self.reported_metrics or len(self.reported_metrics) < MAX_NAME_COUNT
            ):
                self.reported_metrics[name] = float(value)
            elif (group, name) in self.row_names or len(self.row_names) < MAX_NAME_COUNT:
                self.row_stats.add_metric(self._get_row_name(group, name), float(value), 1)

    def add_usage(
        self,
        amounts: Iterable[tuple[str, float]],
        fraction: float,
        seconds: float,
        peaks: Iterable[tuple[str, int]],
    ) -> None:
        """Add `fraction` of each of `amounts`, as the usage in `seconds` of this span."""
        for name, amount in amounts:
            self.usage_totals[name] += amount * fraction
            self.covered_seconds[name] += seconds
        for name, peak in peaks:
            if peak > self.peaks.get(name, 0):
                self.peaks[name] = peak

    def get_mean(self, name: str, digits: int) -> float | None:
        """Return a counter's rate per second, or a gauge's mean over time."""
        seconds = self.covered_seconds.get(name)
        return round(self.usage_totals[name] / seconds, digits) if seconds else None

    def get_metrics(self) -> dict[str, MetricValue]:
        means = self.row_stats.get_metric_means() | self.step_stats.get_metric_means() | self.reported_metrics
        return {name: to_json_number(value) for name, value in means.items()}

    def get_rates(self, step_count: int) -> Throughput:
        seconds = self.seconds
        sample_count = self.step_stats.samples
        return {
            "steps_per_second": round(step_count / seconds, 4) if seconds and step_count else None,
            "samples_per_second": round(sample_count / seconds, 3) if seconds and sample_count else None,
        }

    def _get_row_name(self, group: str | None, name: str) -> str:
        """Return a unique name for the metric, since the same name in another group is another metric."""
        if (group, name) not in self.row_names:
            used_names = self.row_stats.metrics
            preferred_name = f"{group}/{name}" if group and name in used_names else name
            unique_name = preferred_name
            index = 1
            while unique_name in used_names:
                index += 1
                unique_name = f"{preferred_name}#{index}"
            self.row_names[group, name] = unique_name
        return self.row_names[group, name]
