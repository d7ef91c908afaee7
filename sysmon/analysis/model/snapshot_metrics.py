"""The metrics of a snapshot that are plotted over time, under flat names."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.records import SnapshotRecord


def extract_snapshot_metrics(snapshot: SnapshotRecord) -> dict[str, float]:
    """Return the known metrics. A GPU's names have its index as a prefix, as in `gpu0/power_watts`."""
    job: JobSection = snapshot["job"] or {}
    workers = job.get("workers")
    cpu = snapshot.get("cpu")
    memory = snapshot.get("memory")
    network = snapshot.get("network")
    metrics: dict[str, float | None] = {
        "cpu_cores": job.get("cpu_cores"),
        "cpu_throttled_percent": job.get("cpu_throttled_percent"),
        "memory_bytes": job.get("memory_bytes"),
        "memory_peak_bytes": job.get("memory_peak_bytes"),
        "shm_used_bytes": job.get("shm_used_bytes"),
        "read_bytes_per_second": job.get("read_bytes_per_second"),
        "write_bytes_per_second": job.get("write_bytes_per_second"),
        "gpu_utilization_percent": job.get("gpu_utilization_percent"),
        "gpu_power_watts": job.get("gpu_power_watts"),
        "workers_memory_bytes": workers.get("memory_bytes") if workers else None,
        "host_cpu_percent": cpu.get("percent") if cpu else None,
        "host_memory_bytes": memory.get("used_bytes") if memory else None,
        "network_received_bytes_per_second": network.get("received_bytes_per_second") if network else None,
        "network_sent_bytes_per_second": network.get("sent_bytes_per_second") if network else None,
    }
    gpus = [gpu for gpu in snapshot["gpus"] or () if gpu["in_job"] is not False]
    for gpu in gpus:
        for name in ("utilization_percent", "memory_used_bytes", "power_watts", "temperature_celsius"):
            metrics[f"gpu{gpu['index']}/{name}"] = gpu.get(name)
    if not job.get("gpu_null_reason"):
        peak_bytes = max((gpu["memory_used_bytes"] or 0 for gpu in gpus), default=0)
        metrics["gpu_memory_peak_bytes"] = peak_bytes or None
    return {name: value for name, value in metrics.items() if value is not None}
