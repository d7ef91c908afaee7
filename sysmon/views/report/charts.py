"""Defines the charts of the report, and fills them with a run's downsampled time series."""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil, inf, isfinite
from typing import NamedTuple

from sysmon.analysis.offline.downsampling import (
    Buckets,
    ChartSeries,
    PhaseInterval,
    PhaseIntervalBuilder,
    add_to_bucket,
    build_banded_series,
    build_series,
    merge_buckets,
)
from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.offline.node_run import NodeRun
from sysmon.analysis.offline.time_series import TimeSeriesPoint

# These limits keep the page readable and quick to draw.
MAX_METRIC_CHARTS = 12
_MAX_SERIES_PER_CHART = 16
_MAX_SEPARATE_NODES = 4  # More nodes are aggregated into a mean with a band.
_MIN_BUCKET_SECONDS = 1e-3  # The resolution of a record's time.
_MIN_AGGREGATED_BUCKET_SECONDS = 2.0  # A bucket must be wide enough to contain a snapshot of every node.
_MIN_SHM_FRACTION = 0.01  # Lower usage of /dev/shm is not worth a chart.


class Chart(NamedTuple):
    id: str  # A key of `_RESOURCE_CHARTS`, or the name of a training metric.
    title: str
    unit: str  # The suffix of a field name, such as `bytes`.
    series: list[ChartSeries]
    limit: float | None = None


class FindingMarker(NamedTuple):
    seconds: float  # From the start of the run to the first detection.
    kind: str


class RunCharts(NamedTuple):
    resources: list[Chart]
    metrics: list[Chart]
    omitted_metric_count: int
    phase_intervals: list[PhaseInterval]
    finding_markers: list[FindingMarker]


class _ResourceChart(NamedTuple):
    title: str
    unit: str
    # By snapshot metric. A key `/name` matches `gpu0/name` and so on, whose series are named after the GPU.
    series_names: dict[str, str]
    is_gpu: bool = False


# By chart id.
_RESOURCE_CHARTS = {
    "memory": _ResourceChart(
        "Memory", "bytes", {"memory_peak_bytes": "job", "workers_memory_bytes": "child processes"}
    ),
    "cpu": _ResourceChart("CPU", "cores", {"cpu_cores": "job"}),
    "cpu_throttling": _ResourceChart(
        "CPU throttling (quota periods throttled)", "percent", {"cpu_throttled_percent": "job"}
    ),
    "step_time": _ResourceChart("Step time", "seconds", {}),
    "gpu_utilization": _ResourceChart(
        "GPU utilization",
        "percent",
        {"/utilization_percent": "", "gpu_utilization_percent": "mean of GPUs"},
        is_gpu=True,
    ),
    "gpu_memory": _ResourceChart(
        "GPU memory",
        "bytes",
        {"/memory_used_bytes": "", "gpu_memory_peak_bytes": "maximum of GPUs"},
        is_gpu=True,
    ),
    "gpu_power": _ResourceChart(
        "GPU power", "watts", {"/power_watts": "", "gpu_power_watts": "sum of GPUs"}, is_gpu=True
    ),
    "gpu_temperature": _ResourceChart(
        "GPU temperature", "celsius", {"/temperature_celsius": ""}, is_gpu=True
    ),
    "io": _ResourceChart(
        "I/O throughput",
        "bytes_per_second",
        {"read_bytes_per_second": "read", "write_bytes_per_second": "written"},
    ),
    "shm": _ResourceChart("Shared memory", "bytes", {"shm_used_bytes": "/dev/shm"}),
    "host_cpu": _ResourceChart("Host CPU", "percent", {"host_cpu_percent": "all processes"}),
    "host_memory": _ResourceChart("Host memory", "bytes", {"host_memory_bytes": "all processes"}),
    "host_network": _ResourceChart(
        "Host network",
        "bytes_per_second",
        {"network_received_bytes_per_second": "received", "network_sent_bytes_per_second": "sent"},
    ),
}
_CHART_ID_BY_METRIC = {
    metric_name: chart_id
    for chart_id, definition in _RESOURCE_CHARTS.items()
    for metric_name in definition.series_names
}

_BucketsBySeries = dict[str, Buckets]
_ChartValue = tuple[_BucketsBySeries, str, float]  # The chart to add to, a series name and a value.


def build_charts(run: MergedRun, bucket_count: int, max_points: int) -> RunCharts:
    """Downsample each series to `bucket_count` buckets, or fewer if all together exceed `max_points`."""
    builder = _ChartBuilder(run, bucket_count)
    for node in run.nodes:
        builder.add_node(node)
    return builder.build_charts(max_points)


class _ChartBuilder:
    def __init__(self, run: MergedRun, bucket_count: int) -> None:
        self._run = run
        self._is_aggregated = len(run.nodes) > _MAX_SEPARATE_NODES
        min_seconds = _MIN_AGGREGATED_BUCKET_SECONDS if self._is_aggregated else _MIN_BUCKET_SECONDS
        self._bucket_seconds = max((run.end_time - run.start_time) / bucket_count, min_seconds)
        self._resource_charts: defaultdict[str, _BucketsBySeries] = defaultdict(dict)
        self._metric_charts: defaultdict[str, _BucketsBySeries] = defaultdict(dict)
        self._omitted_metric_names: set[str] = set()
        self._interval_builder = PhaseIntervalBuilder(self._bucket_seconds)
        self._break_times: list[float] = []

    def add_node(self, node: NodeRun) -> None:
        has_own_series = len(self._run.nodes) > 1 and not self._is_aggregated
        suffix = f" on {node.host}" if has_own_series else ""
        for point in node.iterate_points():
            seconds = point.time - self._run.start_time
            if point.kind == "snapshot":
                self._add_values(self._iterate_resource_values(point), suffix, seconds)
            elif point.kind in ("steps", "logged_row"):
                self._add_values(self._iterate_training_values(point), suffix, seconds)
            elif point.kind == "break":
                self._break_times.append(seconds)
            elif node is self._run.nodes[0]:
                self._interval_builder.add_interval(point, seconds)

    def build_charts(self, max_points: int) -> RunCharts:
        merge_factor = ceil(self._count_points() / max_points) or 1
        limits = _get_chart_limits(self._run.nodes[0])
        resource_charts = []
        for chart_id, definition in _RESOURCE_CHARTS.items():
            series = self._build_series(self._resource_charts[chart_id], merge_factor)
            chart = Chart(chart_id, definition.title, definition.unit, series, limits.get(chart_id))
            resource_charts.append(_drop_negligible_series(chart))
        metric_charts = [
            Chart(id=name, title=name, unit="", series=self._build_series(buckets_by_series, merge_factor))
            for name, buckets_by_series in self._metric_charts.items()
        ]
        return RunCharts(
            resources=[chart for chart in resource_charts if chart.series],
            metrics=[chart for chart in metric_charts if chart.series],
            omitted_metric_count=len(self._omitted_metric_names),
            phase_intervals=self._interval_builder.intervals,
            finding_markers=_get_finding_markers(self._run),
        )

    def _iterate_resource_values(self, point: TimeSeriesPoint) -> Iterator[_ChartValue]:
        # A single node has one series per GPU. Several nodes have only each node's aggregate.
        shows_each_gpu = len(self._run.nodes) == 1
        for name, value in point.values.items():
            gpu_name, separator, gpu_metric = name.partition("/")
            is_per_gpu = bool(separator)
            key = separator + gpu_metric if is_per_gpu else name
            chart_id = _CHART_ID_BY_METRIC.get(key)
            if chart_id is None:
                continue
            definition = _RESOURCE_CHARTS[chart_id]
            if definition.is_gpu and is_per_gpu != shows_each_gpu:
                continue
            series_name = (
                f"GPU {gpu_name.removeprefix('gpu')}" if is_per_gpu else definition.series_names[key]
            )
            yield self._resource_charts[chart_id], series_name, value

    def _iterate_training_values(self, point: TimeSeriesPoint) -> Iterator[_ChartValue]:
        phase = point.phase or ("steps" if point.kind == "steps" else "logged")
        if (step_seconds := point.details.get("step_seconds")) is not None:
            yield self._resource_charts["step_time"], phase, step_seconds
        if (wait_seconds := point.details.get("data_wait_seconds")) is not None:
            yield self._resource_charts["step_time"], f"{phase}, data wait", wait_seconds
        group = point.details.get("group")
        series_name = f"{phase} ({group})" if group else phase
        for name, value in point.values.items():
            if name in self._metric_charts or len(self._metric_charts) < MAX_METRIC_CHARTS:
                yield self._metric_charts[name], series_name, value
            else:
                self._omitted_metric_names.add(name)

    def _add_values(self, values: Iterator[_ChartValue], name_suffix: str, seconds: float) -> None:
        bucket_index = int(seconds / self._bucket_seconds)
        for chart, series_name, value in values:
            name = series_name + name_suffix
            if isfinite(value) and (name in chart or len(chart) < _MAX_SERIES_PER_CHART):
                add_to_bucket(chart.setdefault(name, {}), bucket_index, seconds, value)

    def _count_points(self) -> int:
        points_per_bucket = 3 if self._is_aggregated else 2  # The minimum, the maximum and perhaps the mean.
        charts = [*self._resource_charts.values(), *self._metric_charts.values()]
        return points_per_bucket * sum(len(buckets) for chart in charts for buckets in chart.values())

    def _build_series(self, buckets_by_series: _BucketsBySeries, merge_factor: int) -> list[ChartSeries]:
        series = []
        for name, buckets in buckets_by_series.items():
            merged_buckets = merge_buckets(buckets, merge_factor)
            if self._is_aggregated:
                series.append(build_banded_series(name, merged_buckets, self._bucket_seconds * merge_factor))
            else:
                series.append(build_series(name, merged_buckets, self._break_times))
        return series


def _drop_negligible_series(chart: Chart) -> Chart:
    """Drop the series that stay at or near zero. GPU utilization is exempt, since an idle GPU matters."""
    if chart.id == "gpu_utilization":
        return chart
    threshold = _MIN_SHM_FRACTION * (chart.limit or 0) if chart.id == "shm" else 0
    return chart._replace(series=[series for series in chart.series if series.max_magnitude > threshold])


def _get_chart_limits(node: NodeRun) -> dict[str, float | None]:
    history = node.analyzer.history
    gpu_capacities = [gpu["memory_total_bytes"] for gpu in history.gpus]
    return {
        "memory": node.summary["memory_limit_bytes"],
        "cpu": node.summary["cpu_limit_cores"],
        "shm": history.job.get("shm_total_bytes"),
        "gpu_memory": min(filter(None, gpu_capacities), default=None),
    }


def _get_finding_markers(run: MergedRun) -> list[FindingMarker]:
    """Return the markers in time order. A finding that no single node detected is at the end of the run."""
    first_times: dict[str, float] = {}
    for node in run.nodes:
        for kind, detection_time in node.analyzer.detection_times.items():
            first_times[kind] = min(detection_time - node.clock_offset_seconds, first_times.get(kind, inf))
    return sorted(
        FindingMarker(first_times.get(finding["kind"], run.end_time) - run.start_time, finding["kind"])
        for finding in run.summary["findings"]
    )
