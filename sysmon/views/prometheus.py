"""Serves the latest records as Prometheus metrics. A scrape never triggers a new sample."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import Metric

from sysmon.analysis.dashboard_state import DashboardState, RunStatus
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.verdict import FAILURE_STATUSES
from sysmon.protocol.note_codes import EPOCHS_FROM_LAUNCH
from sysmon.schema.fields import Field, MetricType, load_catalog
from sysmon.schema.records import VERSION, parse_unix_seconds

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import MetricValue
    from sysmon.schema.record_types.records import Record, SnapshotRecord

log = logging.getLogger("sysmon")

Labels = dict[str, str]

# Metric name prefixes, by the field path of a section in the catalog.
_HOST_PREFIXES = {
    "snapshot.cpu": "host_cpu",
    "snapshot.memory": "host_memory",
    "snapshot.disk": "host_disk",
    "snapshot.network": "host_network",
    "snapshot.filesystems": "host_filesystem",
    "snapshot.temperatures": "host_temperature",
    "snapshot.rdma": "host_rdma",
    "snapshot.gpus": "gpu",
}
_RUN_PREFIXES = {"snapshot.job": "job", "snapshot.job.ranks": "rank", "snapshot.progress": "run"}
_LABEL_BY_FIELD = {
    "mount": "mount",
    "sensor": "sensor",
    "port": "port",
    "index": "gpu",
    "uuid": "uuid",
    "rank": "rank",
}
_IDENTIFIER_FIELDS = (*_LABEL_BY_FIELD, "pid", "in_job")  # These are not measurements.
_NAME_OVERRIDES = {
    "host_cpu_percent": "host_cpu_busy_percent",
    "job_gpu_count": "job_gpus",
    "run_run_eta_seconds": "run_eta_seconds",
}
# Prometheus uses base units. Each entry maps a suffix to its replacement and a scale factor.
_UNIT_CONVERSIONS = {"_percent": ("_ratio", 0.01), "_mhz": ("_hertz", 1e6)}
# The help strings of the metrics that have no field in the catalog.
_GAUGE_DESCRIPTIONS = {
    "run_epoch": "Current epoch number, as reported by the trainer.",
    "run_epoch_is_relative": "1 if the epoch is counted from this launch instead of read from the trainer.",
    "run_step": "Number of the last completed step.",
    "run_phase_info": "Current phase of the run, in the phase label. Always 1.",
    "run_gpu_info": "A GPU that the run uses. Always 1.",
    "run_metric": "Latest value of the training metric in the name label.",
    "run_finding_info": "A finding for an active run. Always 1.",
    "job_workers_memory_bytes": "Memory used by the trainers' child processes, in bytes.",
    "write_failing": "1 while writes to the recording fail, otherwise 0.",
    "snapshot_timestamp_seconds": "Unix time of the latest snapshot.",
    "build_info": "The sysmon version, in the version label. Always 1.",
}
_COUNTER_DESCRIPTIONS = {
    "runs_ended_total": "Number of runs that have ended, by status.",
    "records_total": "Number of records that the daemon has produced.",
    "gaps_total": "Number of times that events, snapshots or GPU samples were lost.",
}
_MAX_METRICS_PER_RUN = 256  # Bounds the cardinality of the `name` label.
_IDLE_TIMEOUT_SECONDS = 10  # An idle connection would otherwise occupy a thread indefinitely.


class MetricDescriptor(NamedTuple):
    name: str  # Without the `sysmon_` prefix.
    description: str
    metric_type: MetricType
    scale: float = 1


class _Sample(NamedTuple):
    descriptor: MetricDescriptor
    labels: Labels
    value: MetricValue


class PrometheusExporter:
    """Serves HTTP from background threads, which hold the lock only to copy the current state."""

    def __init__(self, host: str, port: int) -> None:
        self.is_write_failing: Callable[[], bool] = lambda: False
        self._descriptors = _build_descriptors()
        self._lock = threading.Lock()
        self._dashboard = DashboardState(history_length=0)
        self._snapshot: SnapshotRecord | None = None
        # The counters are exported as 0 from the start, so that `increase()` includes the first increment.
        self._ended_run_counts = Counter[str](
            dict.fromkeys(("finished", "ended", "unknown", *FAILURE_STATUSES), 0)
        )
        self._gap_counts = Counter[str](dict.fromkeys(("events", "snapshots", "gpu_readings"), 0))
        self._record_count = 0
        self._has_failed = False

        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        server, _ = start_http_server(port, host, registry)
        server.RequestHandlerClass.timeout = _IDLE_TIMEOUT_SECONDS  # type: ignore[attr-defined]
        server.handle_error = lambda *_: None  # type: ignore[method-assign]

    def process_record(self, record: Record) -> None:
        """Update the metrics. An exception is logged once, so that it never interrupts recording."""
        try:
            self._update_state(record)
        except Exception:
            if not self._has_failed:
                log.exception("Prometheus metrics may be stale because of an internal error in the exporter.")
            self._has_failed = True

    def collect(self) -> list[Metric]:
        """Return all metric families. prometheus_client calls this for each scrape."""
        families: dict[str, Metric] = {}
        for descriptor, labels, value in self._iterate_samples():
            name = f"sysmon_{descriptor.name}"
            if name not in families:
                family_name = name.removesuffix("_total")
                families[name] = Metric(family_name, descriptor.description, descriptor.metric_type)
            families[name].add_sample(name, labels, float(value) * descriptor.scale)
        return list(families.values())

    def _update_state(self, record: Record) -> None:
        with self._lock:
            self._record_count += 1
            if record["type"] == "snapshot":
                self._snapshot = record
            elif record["type"] == "gap":
                self._gap_counts[record["lost"]] += 1
            elif record["type"] == "summary" and record["scope"] == "run":
                self._ended_run_counts[record["status"]] += 1
            self._dashboard.process_record(record)

    def _iterate_samples(self) -> Iterator[_Sample]:
        with self._lock:
            snapshot = self._snapshot
            ended_run_counts = dict(self._ended_run_counts)
            gap_counts = dict(self._gap_counts)
            runs = [(copy(run), run.metrics, run.findings) for run in self._dashboard.get_active_runs()]
        yield _create_sample("build_info", {"version": VERSION}, 1)
        yield _create_sample("records_total", {}, self._record_count)
        yield _create_sample("write_failing", {}, self.is_write_failing())
        for status, count in ended_run_counts.items():
            yield _create_sample("runs_ended_total", {"status": status}, count)
        for lost_data, count in gap_counts.items():
            yield _create_sample("gaps_total", {"lost": lost_data}, count)
        if snapshot:
            yield _create_sample("snapshot_timestamp_seconds", {}, parse_unix_seconds(snapshot["time"]))
            yield from self._iterate_host_samples(snapshot)
        for run, metrics, findings in runs:
            yield from self._iterate_run_samples(run, metrics, findings)

    def _iterate_host_samples(self, snapshot: Mapping[str, object]) -> Iterator[_Sample]:
        for field_path in _HOST_PREFIXES:
            section = snapshot.get(field_path.removeprefix("snapshot."))
            yield from self._iterate_section_samples(field_path, section, {})

    def _iterate_run_samples(
        self, run: RunStatus, metrics: dict[str, MetricValue], findings: list[Finding]
    ) -> Iterator[_Sample]:
        record = run.latest_record
        assert record is not None and record["run_id"] is not None  # The run is active.
        labels = {"run": run.name, "run_id": record["run_id"]}
        job = run.job
        optional_values = {
            "run_epoch": record["epoch"],
            "run_epoch_is_relative": 1 if EPOCHS_FROM_LAUNCH in record.get("note_codes", ()) else None,
            "run_step": record["step"],
            "job_workers_memory_bytes": job.get("workers", {}).get("memory_bytes"),
        }
        for name, value in optional_values.items():
            if value is not None:
                yield _create_sample(name, labels, value)
        if record["phase"]:
            yield _create_sample("run_phase_info", labels | {"phase": record["phase"]}, 1)
        for gpu in run.gpus:
            if gpu["in_job"]:
                yield _create_sample("run_gpu_info", labels | _extract_labels(gpu), 1)
        yield from self._iterate_section_samples("snapshot.progress", record.get("progress"), labels)
        yield from self._iterate_section_samples("snapshot.job", job, labels)
        yield from self._iterate_section_samples("snapshot.job.ranks", job.get("ranks"), labels)
        for name, metric_value in islice(metrics.items(), _MAX_METRICS_PER_RUN):
            yield _create_sample("run_metric", labels | {"name": name}, metric_value)
        for finding in findings:
            finding_labels = {"kind": finding.kind, "severity": finding.severity}
            yield _create_sample("run_finding_info", labels | finding_labels, 1)

    def _iterate_section_samples(self, field_path: str, section: object, labels: Labels) -> Iterator[_Sample]:
        """Yield the numeric fields of `section`: a dict, a list of dicts or None. A null has no series."""
        if isinstance(section, list):
            for entry in section:
                yield from self._iterate_section_samples(field_path, entry, labels)
        elif isinstance(section, dict):
            section_labels = labels | _extract_labels(section)
            for field_name, descriptor in self._descriptors[field_path].items():
                value = section.get(field_name)
                if isinstance(value, int | float):
                    yield _Sample(descriptor, section_labels, value)


def _build_descriptors() -> dict[str, dict[str, MetricDescriptor]]:
    """Return the descriptors of the catalog's fields, by field path and then by field name."""
    prefixes = _HOST_PREFIXES | _RUN_PREFIXES
    descriptors: dict[str, dict[str, MetricDescriptor]] = {field_path: {} for field_path in prefixes}
    for field_paths, fields in load_catalog():
        for field_path in prefixes.keys() & field_paths:
            for field in fields:
                if field.name not in _IDENTIFIER_FIELDS:
                    descriptors[field_path][field.name] = _create_descriptor(prefixes[field_path], field)
    return descriptors


def _create_descriptor(prefix: str, field: Field) -> MetricDescriptor:
    name = f"{prefix}_{field.name}"
    name = _NAME_OVERRIDES.get(name, name)
    scale = 1.0
    for suffix, (base_suffix, factor) in _UNIT_CONVERSIONS.items():
        if name.endswith(suffix):
            name = name.removesuffix(suffix) + base_suffix
            scale = factor
    if field.metric_type == "counter":
        name += "_total"
    return MetricDescriptor(name, field.description, field.metric_type, scale)


def _extract_labels(section: Mapping[str, object]) -> Labels:
    return {label: str(section[field]) for field, label in _LABEL_BY_FIELD.items() if field in section}


def _create_sample(name: str, labels: Labels, value: MetricValue) -> _Sample:
    """Return a sample of a metric that has no field in the catalog."""
    if name in _COUNTER_DESCRIPTIONS:
        return _Sample(MetricDescriptor(name, _COUNTER_DESCRIPTIONS[name], "counter"), labels, value)
    return _Sample(MetricDescriptor(name, _GAUGE_DESCRIPTIONS[name], "gauge"), labels, value)
