"""A GPU's SM and tensor activity and its PCIe and NVLink traffic.

Each value is an average between two samples, so that no NVML call has to sleep.
"""

import math
from time import monotonic
from typing import Any, Literal, NamedTuple

import pynvml

from sysmon.collectors.gpu.nvidia.nvml_caller import NvmlCaller
from sysmon.collectors.rates import compute_rate

ProfilingField = Literal[
    "sm_active_percent",
    "tensor_active_percent",
    "pcie_sent_bytes_per_second",
    "pcie_received_bytes_per_second",
    "nvlink_sent_bytes_per_second",
    "nvlink_received_bytes_per_second",
]
ProfilingMetrics = dict[ProfilingField, float | None]


class _GpmMetric(NamedTuple):
    metric_id: int
    is_percent: bool = False  # Otherwise NVML reports MiB/s.


class _TrafficCounter(NamedTuple):
    field_id: int
    scope_id: int
    unit_bytes: int


_MIN_INTERVAL_SECONDS = 0.15  # NVML requires more than 100 ms between two GPM samples.
_ALL_LINKS = 0xFFFFFFFF
_MEBIBYTE = 2**20
# GPU Performance Monitoring (GPM) is available on Hopper and later GPUs.
_GPM_METRICS: dict[ProfilingField, _GpmMetric] = {
    "sm_active_percent": _GpmMetric(2, is_percent=True),
    "tensor_active_percent": _GpmMetric(5, is_percent=True),
    "pcie_sent_bytes_per_second": _GpmMetric(20),
    "pcie_received_bytes_per_second": _GpmMetric(21),
    "nvlink_received_bytes_per_second": _GpmMetric(60),
    "nvlink_sent_bytes_per_second": _GpmMetric(61),
}
# The fallback for older GPUs.
_TRAFFIC_COUNTERS: dict[ProfilingField, _TrafficCounter] = {
    "pcie_sent_bytes_per_second": _TrafficCounter(197, 0, unit_bytes=1),
    "pcie_received_bytes_per_second": _TrafficCounter(198, 0, unit_bytes=1),
    "nvlink_sent_bytes_per_second": _TrafficCounter(138, _ALL_LINKS, unit_bytes=1024),
    "nvlink_received_bytes_per_second": _TrafficCounter(139, _ALL_LINKS, unit_bytes=1024),
}
_64_BIT_VALUE_TYPES = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)


class ProfilingMetricsReader:
    def __init__(self, handle: Any, caller: NvmlCaller) -> None:
        self._handle = handle
        self._caller = caller
        self._metrics: ProfilingMetrics = {}
        self._last_read_time = -math.inf
        self._byte_counts: dict[ProfilingField, int] = {}
        self._supported_counters = dict(_TRAFFIC_COUNTERS)
        # The previous and the current sample buffer, or None without GPM.
        self._gpm_samples = caller.call_function("sm_active_percent", self._allocate_gpm_samples)
        self._has_baseline = False

    def read(self) -> ProfilingMetrics:
        now = monotonic()  # Not the sample's start time: the calls for preceding GPUs may have been slow.
        seconds = now - self._last_read_time
        if seconds >= _MIN_INTERVAL_SECONDS:
            self._last_read_time = now
            gpm_metrics: ProfilingMetrics = {}
            if self._gpm_samples:
                gpm_metrics = self._caller.call_function("sm_active_percent", self._read_gpm_metrics) or {}
            self._metrics = self._read_counter_rates(seconds, gpm_metrics) | gpm_metrics
        return self._metrics

    def _allocate_gpm_samples(self) -> list[Any] | None:
        if pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
            return [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        self._caller.report_missing("sm_active_percent", "profiling metrics require a Hopper or later GPU")
        return None

    def _read_gpm_metrics(self) -> ProfilingMetrics:
        had_baseline = self._has_baseline
        self._has_baseline = False  # Stays false if `nvmlGpmSampleGet` raises.
        self._gpm_samples.reverse()
        pynvml.nvmlGpmSampleGet(self._handle, self._gpm_samples[1])
        self._has_baseline = True
        if not had_baseline:
            return dict.fromkeys(_GPM_METRICS)
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(_GPM_METRICS)
        request.sample1, request.sample2 = self._gpm_samples
        for entry, metric in zip(request.metrics, _GPM_METRICS.values(), strict=False):
            entry.metricId = metric.metric_id
        pynvml.nvmlGpmMetricsGet(request)
        metrics: ProfilingMetrics = {}
        for entry, (field, metric) in zip(request.metrics, _GPM_METRICS.items(), strict=False):
            if entry.nvmlReturn:
                self._caller.report_error_code(field, entry.nvmlReturn)
            elif 0 <= entry.value < math.inf:
                if metric.is_percent:
                    metrics[field] = min(round(entry.value, 1), 100.0)
                else:
                    metrics[field] = round(entry.value * _MEBIBYTE)
        return metrics

    def _read_counter_rates(self, seconds: float, gpm_metrics: ProfilingMetrics) -> ProfilingMetrics:
        """Return the rates over `seconds` of the traffic fields that are not in `gpm_metrics`."""
        counters = {
            field: counter for field, counter in self._supported_counters.items() if field not in gpm_metrics
        }
        entries = None
        if counters:
            field_ids = [(counter.field_id, counter.scope_id) for counter in counters.values()]
            entries = self._caller.call_function(
                "pcie_sent_bytes_per_second", pynvml.nvmlDeviceGetFieldValues, self._handle, field_ids
            )
        previous_counts, self._byte_counts = self._byte_counts, {}
        # The call succeeds even if an entry fails, and the value of that entry is then 0.
        for (field, counter), entry in zip(counters.items(), entries or (), strict=False):
            if entry.nvmlReturn != pynvml.NVML_SUCCESS:
                self._caller.report_error_code(field, entry.nvmlReturn)
                if entry.nvmlReturn == pynvml.NVML_ERROR_NOT_SUPPORTED:
                    del self._supported_counters[field]
            elif entry.valueType in _64_BIT_VALUE_TYPES:
                self._byte_counts[field] = entry.value.ullVal * counter.unit_bytes
            else:
                self._caller.report_missing(
                    field, "the counter has only 32 bits, and may wrap several times between samples"
                )
                del self._supported_counters[field]
        return {
            field: compute_rate(byte_count, previous_counts.get(field), seconds)
            for field, byte_count in self._byte_counts.items()
        }
