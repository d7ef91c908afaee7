"""The checks of `sysmon doctor`: takes a snapshot, and reports which data sources work."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from sysmon.client.gpu_environment import read_gpu_environment
from sysmon.collectors.host_name import get_host_name
from sysmon.collectors.job.smaps_scan import scan_process
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.errors import SysmonError, describe_error
from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.sampling.snapshot_sampler import take_single_snapshot
from sysmon.tracking.run_state import RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import SourceState
    from sysmon.schema.record_types.records import SnapshotRecord

_MOUNT_REMEDY = "mount the complete /proc and /sys; in a systemd unit, leave ProcSubset unset"
_SAME_USER_REMEDY = "run sysmon as the job's own user, with `sysmon run` or `sysmon start`"
_PERMISSION_REMEDY = "grant this user read access, or use the system service (`sysmon service install`)"
_CGROUP_REMEDY = "run sysmon inside the job's container, or mount the host's /sys/fs/cgroup read-only"
_GPU_SUPPORT_REMEDY = "use a GPU that supports this metric, with MIG mode disabled"


class DiagnosticResult(NamedTuple):
    source: str
    state: SourceState
    cause: str | None = None
    remedy: str | None = None


class _Source(NamedTuple):
    name: str  # Part of the `--json` output.
    field: str  # The path of the snapshot field that is null unless the source works.
    remedy: str  # For the state `absent`.


# Fields that `run_diagnostics` adds, for the sources that no snapshot field reflects.
_SMAPS_FIELD = "smaps"
_GPU_PROCESSES_FIELD = "gpu_processes"

_HOST_SOURCES = (
    _Source("CPU", "cpu.cores", _MOUNT_REMEDY),
    _Source("memory", "memory.total_bytes", _MOUNT_REMEDY),
    _Source("pressure", "cpu.pressure_seconds", "boot Linux 4.20 or later with the kernel parameter psi=1"),
    _Source("disks", "disk.read_bytes", _MOUNT_REMEDY),
    _Source("free space", "filesystems.free_bytes", _MOUNT_REMEDY),
    _Source("network", "network.received_bytes", "run sysmon in the job's network namespace"),
    _Source(
        "InfiniBand",
        "rdma.received_bytes",
        "if the host has InfiniBand, RoCE or EFA, load the driver and make /sys/class/infiniband visible",
    ),
    _Source(
        "temperatures",
        "temperatures.celsius",
        "load the motherboard's hwmon driver; virtual machines have no sensors",
    ),
    _Source(
        "GPUs",
        "gpus.uuid",
        "if the host has a GPU, install its driver, and start containers with `--gpus all`",
    ),
)
_JOB_SOURCES = (
    _Source("job's CPU time", "job.cpu_seconds", _MOUNT_REMEDY),
    _Source("job's wait for a core", "job.cpu_wait_seconds", "use a kernel built with CONFIG_SCHED_INFO"),
    _Source("job's I/O", "job.read_bytes", "use a kernel built with CONFIG_TASK_IO_ACCOUNTING"),
    _Source("job's descriptors", "job.open_files", _MOUNT_REMEDY),
    _Source(
        "job's shared pages",
        _SMAPS_FIELD,
        "use Linux 4.14 or later; on older kernels, the job's memory usage is an upper bound",
    ),
    _Source("job's /dev/shm", "job.shm_total_bytes", "mount a tmpfs with a size limit at /dev/shm"),
    _Source("job's CPU limit", "job.cpu_limit_cores", _CGROUP_REMEDY),
    _Source("job's memory limit", "job.memory_limit_bytes", _CGROUP_REMEDY),
    _Source(
        "job's OOM kills",
        "job.oom_kills",
        "run the job in a memory cgroup, for example with `systemd-run --user --scope`",
    ),
    _Source(
        "job's pressure",
        "job.cpu_pressure_seconds",
        "use cgroup v2, and boot with the kernel parameter psi=1",
    ),
)
_GPU_SOURCES = (
    _Source("GPU utilisation", "gpus.utilization_percent", _GPU_SUPPORT_REMEDY),
    _Source(
        "GPU memory",
        "gpus.memory_used_bytes",
        "if the GPU shares the host's memory, use the host's memory metrics instead",
    ),
    _Source("GPU energy", "gpus.energy_joules", _GPU_SUPPORT_REMEDY),
    _Source("GPU throttling", "gpus.throttle_reasons", _GPU_SUPPORT_REMEDY),
    _Source(
        "GPU ECC errors",
        "gpus.ecc_uncorrected_errors",
        "enable ECC if the GPU supports it (NVIDIA: `nvidia-smi -e 1`, then reboot)",
    ),
    _Source("GPU Xid events", "gpus.xid_errors", _GPU_SUPPORT_REMEDY),
    _Source("SM and tensor activity", "gpus.sm_active_percent", "use an NVIDIA Hopper or later GPU"),
    _Source("PCIe traffic", "gpus.pcie_sent_bytes_per_second", _GPU_SUPPORT_REMEDY),
    _Source("NVLink traffic", "gpus.nvlink_sent_bytes_per_second", _GPU_SUPPORT_REMEDY),
    _Source(
        "job's GPU memory",
        _GPU_PROCESSES_FIELD,
        "run the daemon in the host's PID namespace, or use the job's torch_reserved_bytes instead",
    ),
)


def run_diagnostics(
    pid: int | None, environ: Mapping[str, str]
) -> tuple[list[DiagnosticResult], SnapshotRecord]:
    """Check each data source. Return the results and the snapshot that they are based on.

    The job is the process `pid` with its descendants, or the calling process if `pid` is None.
    """
    process = ProcessTable(KernelPaths()).find_process(pid or os.getpid())
    if not process:
        raise SysmonError(f"--pid: process {pid} does not exist; pass the PID of a running job")
    run = RunState(
        id="doctor",
        name="doctor",
        uid=os.geteuid(),
        root_processes={process: 0},
        gpu_environments=[GpuEnvironment(**read_gpu_environment(environ))],
    )
    snapshot, denied_fields = take_single_snapshot(get_host_name(), environ, run)
    values: dict[str, object] = dict(snapshot)
    missing_reasons = dict(snapshot.get("missing", {}))
    if "job.gpu_memory_bytes" in missing_reasons:
        missing_reasons[_GPU_PROCESSES_FIELD] = missing_reasons["job.gpu_memory_bytes"]
    else:
        values[_GPU_PROCESSES_FIELD] = True
    try:
        scan_process(f"/proc/{process.pid}")
    except (OSError, ValueError) as error:
        missing_reasons[_SMAPS_FIELD] = describe_error(error)
        if isinstance(error, PermissionError):
            denied_fields.add(_SMAPS_FIELD)
    else:
        values[_SMAPS_FIELD] = True
    gpu_sources = _GPU_SOURCES if snapshot["gpus"] else ()
    sources = (*_HOST_SOURCES, *gpu_sources, *_JOB_SOURCES)
    return [_check_source(source, values, missing_reasons, denied_fields) for source in sources], snapshot


def _check_source(
    source: _Source, values: Mapping[str, object], missing_reasons: Mapping[str, str], denied_fields: set[str]
) -> DiagnosticResult:
    field_path = source.field.split(".")
    if _has_field_value(values, field_path):
        return DiagnosticResult(source.name, "working")
    reason_key = next((key for key in _list_reason_keys(source.field) if key in missing_reasons), None)
    cause = "not found on this host" if reason_key is None else missing_reasons[reason_key]
    if reason_key not in denied_fields:
        return DiagnosticResult(source.name, "absent", cause, source.remedy)
    is_job_source = field_path[0] in ("job", _SMAPS_FIELD)
    remedy = _SAME_USER_REMEDY if is_job_source else _PERMISSION_REMEDY
    return DiagnosticResult(source.name, "denied", cause, remedy)


def _list_reason_keys(field: str) -> list[str]:
    """Return the keys of a snapshot's `missing` that can explain a null `field`, most specific first."""
    keys = [field, field.replace("_seconds", "_percent")]
    if "pressure" in field:
        keys.append("job.pressure")
    section_name = field.partition(".")[0]
    return [*keys, section_name]


def _has_field_value(value: object, field_path: list[str]) -> bool:
    """Return whether `value` is not null at `field_path`. In a list, one such entry suffices."""
    if not field_path:
        return value is not None
    if isinstance(value, list):
        return any(_has_field_value(entry, field_path) for entry in value)
    return isinstance(value, dict) and _has_field_value(value.get(field_path[0]), field_path[1:])
