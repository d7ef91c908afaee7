"""Formats each record as one line, for `sysmon tail`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.schema.record_guard import MalformedRecordError, RecordGuard
from sysmon.schema.records import get_event_name, parse_record_time
from sysmon.views.alignment import align_left

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.literals import MetricValue
    from sysmon.schema.record_types.records import (
        GapRecord,
        HardwareRecord,
        ProgressRecord,
        Record,
        SnapshotRecord,
        SummaryRecord,
        TimelineRecord,
    )
    from sysmon.schema.record_types.run import ProgressSection

# These limits keep a line readable.
_MAX_METRICS = 6
_MAX_GPUS = 8
_LABEL_WIDTH = len("epoch_start")  # The longest of the common event names.
_MIN_ETA_SECONDS = 1  # An ETA is displayed in whole seconds.


def format_record(record: Record, metrics: Sequence[str] = ()) -> str:
    """Return the record's local time, label and main fields. A malformed record gives its time and type.

    If `metrics` has glob patterns, only the metrics whose names contain a match are shown.
    """
    try:
        line = RecordGuard().process_record(lambda record: _format_line(record, metrics), record)
    except MalformedRecordError:
        line = f"{record.get('time', '')}  {record['type']}".strip()
    return formatting.escape_unprintable(line)


def format_progress(progress: ProgressSection) -> list[str]:
    """Return the batch counter, the throughput and the ETAs, omitting those that are unknown."""
    fields = []
    if batch_count := progress.get("batches"):
        fields.append(f"{progress.get('batch')}/{batch_count}")
    if sample_rate := progress.get("samples_per_second"):
        fields.append(f"{formatting.format_number(sample_rate)} samples/s")
    elif step_rate := progress.get("steps_per_second"):
        fields.append(f"{formatting.format_number(step_rate)} steps/s")
    eta_seconds = {"epoch": progress.get("epoch_eta_seconds"), "run": progress.get("run_eta_seconds")}
    etas = [
        f"{scope} {formatting.format_duration(round(seconds))}"
        for scope, seconds in eta_seconds.items()
        if seconds and seconds >= _MIN_ETA_SECONDS
    ]
    if etas:
        fields.append(f"ETA: {', '.join(etas)}")
    return fields


def _format_line(record: Record, metric_patterns: Sequence[str]) -> str:
    if record["type"] == "snapshot" and record.get("near_memory_limit"):
        label = "near limit"
    else:
        label = get_event_name(record) or record["type"]
    fields = [
        parse_record_time(record["time"]).astimezone().strftime("%H:%M:%S"),
        align_left(formatting.escape_unprintable(label), _LABEL_WIDTH),
        *_format_fields(record),
        _format_metrics(record, metric_patterns),
    ]
    return "  ".join(filter(None, fields)).rstrip()


def _format_fields(record: Record) -> Sequence[str | None]:
    """Return the fields that are specific to the record's type. The caller drops empty ones."""
    if record["type"] == "snapshot":
        return [*_format_event(record), *_format_resources(record)]
    if record["type"] == "event":
        return _format_event(record)
    if record["type"] == "metrics":
        group = record.get("group")
        return [*_format_run_position(record), f"{group}:" if group else None]
    if record["type"] == "summary":
        return _format_summary(record)
    if record["type"] == "finding":
        heading = f"{record['severity'].upper()} {record['kind']}"
        return [record["run"], f"{heading}: {record['message']} {record['advice']}"]
    if record["type"] == "gap":
        return _format_gap(record)
    if record["type"] == "header":
        return [f"sysmon {record['version']} on {record['host']}"]
    if record["type"] == "hardware":
        return _format_hardware(record)
    return []  # A record type from a later version.


def _format_hardware(record: HardwareRecord) -> list[str]:
    fields = []
    if cpu := record.get("cpu"):
        fields.append(f"{cpu['logical_cores']} x {cpu['model'] or 'CPU'}")
    if memory := record.get("memory"):
        fields.append(formatting.format_bytes(memory["total_bytes"]))
    gpu_counts = Counter(gpu["name"] or "GPU" for gpu in record.get("gpus") or ())
    return fields + [f"{count} x {name}" for name, count in gpu_counts.items()]


def _format_gap(record: GapRecord) -> list[str | None]:
    lost_data = record["lost"].replace("_", " ")
    if record["count"] is not None:
        lost_data = f"{record['count']} {lost_data}"
    return [record.get("run"), f"lost {lost_data}: {record['reason']}"]


def _format_event(record: ProgressRecord) -> list[str | None]:
    return [*_format_run_position(record), *format_progress(record.get("progress") or {})]


def _format_run_position(record: TimelineRecord) -> list[str | None]:
    fields = [record["run"], formatting.format_position(record)]
    if "end" in record:
        fields.append(formatting.format_termination(record["end"]))
    return fields


def _format_resources(snapshot: SnapshotRecord) -> list[str]:
    job = snapshot["job"]
    fields = _format_job(job) if job and job["processes"] is not None else _format_host(snapshot)
    gpus = [gpu for gpu in snapshot["gpus"] or () if not job or gpu["in_job"] is not False]
    return fields + [_format_gpu(gpu) for gpu in gpus[:_MAX_GPUS]]


def _format_host(snapshot: SnapshotRecord) -> list[str]:
    cpu = snapshot["cpu"]
    memory = snapshot["memory"]
    cpu_usage = formatting.format_percent(cpu.get("percent") if cpu else None)
    memory_usage = formatting.UNKNOWN_TEXT
    if memory:
        memory_usage = formatting.format_usage(memory.get("used_bytes"), memory.get("total_bytes"))
    return [f"host cpu {cpu_usage}", f"mem {memory_usage}"]


def _format_job(job: JobSection) -> list[str]:
    if job["processes"]:
        fields = [f"cores {formatting.format_cores(job['cpu_cores'], job['cpu_limit_cores'])}"]
        if job["cpu_throttled_percent"]:
            fields.append(f"throttled {formatting.format_percent(job['cpu_throttled_percent'])}")
        fields.append(f"mem {formatting.format_usage(job['memory_bytes'], job['memory_limit_bytes'])}")
    else:
        fields = [f"peak mem {formatting.format_usage(job['memory_peak_bytes'], job['memory_limit_bytes'])}"]
    if job.get("oom_kills"):
        fields.append(f"OOM kills {job['oom_kills']}")
    return fields


def _format_gpu(gpu: GpuSection) -> str:
    if gpu.get("fault"):
        return f"gpu{gpu['index']} {gpu['fault']}"
    memory_usage = formatting.format_usage(gpu["memory_used_bytes"], gpu["memory_total_bytes"])
    return f"gpu{gpu['index']} {formatting.format_percent(gpu['utilization_percent'])} {memory_usage}"


def _format_summary(record: SummaryRecord) -> list[str]:
    if record["scope"] == "run":
        return [record["run"], record["verdict"]]
    duration = formatting.format_duration(record["duration_seconds"])
    fields = [record["run"], f"{formatting.format_position(record)} in {duration}"]
    if record["steps"]:
        fields.append(f"{record['steps']} steps")
    if record["data_wait_percent"] is not None:
        fields.append(f"data wait {formatting.format_percent(record['data_wait_percent'])}")
    if record["memory_peak_bytes"]:
        fields.append(f"peak mem {formatting.format_bytes(record['memory_peak_bytes'])}")
    return fields


def _format_metrics(record: Record, patterns: Sequence[str]) -> str:
    values = _get_step_metrics(record) if record["type"] in ("snapshot", "event") else {}
    if "metrics" in record:
        values |= record["metrics"]
    if not patterns:
        return formatting.format_metrics(values, _MAX_METRICS)
    matching_values = {
        name: value
        for name, value in values.items()
        if any(fnmatchcase(name, f"*{pattern}*") for pattern in patterns)
    }
    return formatting.format_metrics(matching_values, len(matching_values))


def _get_step_metrics(record: ProgressRecord) -> dict[str, MetricValue]:
    """Return the means in `activity`. Their names include the phase only if there are several phases."""
    means = {
        (entry["phase"], name): metric["mean"]
        for entry in record.get("activity", ())
        for name, metric in entry["metrics"].items()
    }
    if len({phase for phase, _ in means}) <= 1:
        return {name: mean for (_, name), mean in means.items()}
    display_names = formatting.qualify_metric_names(means)
    return {display_names[key]: mean for key, mean in means.items()}
