"""Selects a job's GPUs by UUID, and computes its totals over them."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.gpu.device_info import GpuInfo, GpuProcess
from sysmon.collectors.job.gpu_processes import ProcessMatch, ProcessMatcher
from sysmon.collectors.job.gpu_visibility import UUID_PREFIX_LENGTH, resolve_visible_gpus
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.protocol.gpu_environment import GpuEnvironment

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuSection
    from sysmon.schema.record_types.job import JobSection

NumberT = TypeVar("NumberT", int, float)
_CounterField = Literal["energy_joules", "ecc_uncorrected_errors"]
_NullReason = Literal["shared", "inaccessible"]
_TotalField = Literal[
    "gpu_count",
    "gpu_utilization_percent",
    "gpu_memory_bytes",
    "gpu_power_watts",
    "gpu_energy_joules",
    "gpu_ecc_uncorrected_errors",
]

_COUNTER_FIELDS: tuple[_CounterField, ...] = ("energy_joules", "ecc_uncorrected_errors")
_NULL_FIELDS: dict[_NullReason, tuple[_TotalField, ...]] = {
    "shared": ("gpu_utilization_percent", "gpu_power_watts", "gpu_energy_joules"),
    "inaccessible": (
        "gpu_count",
        "gpu_utilization_percent",
        "gpu_memory_bytes",
        "gpu_power_watts",
        "gpu_energy_joules",
        "gpu_ecc_uncorrected_errors",
    ),
}
_NULL_MESSAGES: dict[_NullReason, str] = {
    "shared": "a process outside the job uses one of its GPUs, and the driver reports only per-GPU values",
    "inaccessible": (
        "the daemon cannot open some of the job's GPUs, as under `srun --gpus-per-task`; "
        "request them with `--gpus-per-node`"
    ),
}


class _CounterState(NamedTuple):
    last_value: float = 0
    increase: float = 0  # Since the run began.


class _GpuAssignment(NamedTuple):
    assigned_uuids: set[str]
    candidate_uuids: set[str]  # Visible to a rank, but not assigned.
    is_resolved: bool  # Whether every rank's environment could be mapped to UUIDs.


class JobGpuCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._missing_fields = missing_fields
        self._matcher = ProcessMatcher(kernel_paths)
        self._used_uuids: set[str] = set()  # Every GPU or MIG instance that the job was seen to use.
        self._job_uuids: set[str] = set()
        self._is_undetermined = True
        self._counters: dict[tuple[str | None, _CounterField], _CounterState] = {}  # By UUID and field.
        self._energy_joules = 0.0
        self._null_reason: _NullReason | None = None

    def read(
        self,
        gpu_infos: list[GpuInfo],
        gpus: list[GpuSection],
        environments: list[GpuEnvironment],
        pids: Collection[int],
    ) -> JobSection:
        """Return the job's `gpu_*` fields. `gpu_infos` and `gpus` cover all of the host's GPUs."""
        timer = CollectorTimer("job GPU")
        match = self._select_job_gpus(gpu_infos, environments, pids)
        timer.record_lap("attribution")
        job_gpu_infos = [info for info in gpu_infos if info.uuid in self._job_uuids]
        job_gpus = [gpu for gpu in gpus if gpu["uuid"] in self._job_uuids]
        # A MIG instance has no power, utilization or ECC metrics, and its GPU's include other jobs.
        whole_gpus = [] if any(info.mig_uuids for info in job_gpu_infos) else job_gpus
        previous_reason = self._null_reason
        self._null_reason = self._get_null_reason(gpu_infos, environments, match)
        previous_joules = self._sum_energy(whole_gpus)
        self._accumulate_counters(gpus)
        if not previous_reason and not self._null_reason:
            self._energy_joules += self._sum_energy(whole_gpus) - previous_joules
        utilization_percent = _sum_if_all_known([gpu["utilization_percent"] for gpu in whole_gpus])
        if utilization_percent:
            utilization_percent = round(utilization_percent / len(whole_gpus), 1)
        has_energy = self._sum_counter_increase(whole_gpus, "energy_joules") is not None
        ecc_error_count = self._sum_counter_increase(whole_gpus, "ecc_uncorrected_errors")
        totals: JobSection = {
            "gpu_count": None if self._is_undetermined else len(job_gpus),
            "gpu_utilization_percent": utilization_percent,
            "gpu_memory_bytes": self._sum_process_memory(job_gpu_infos, pids),
            "gpu_power_watts": _sum_if_all_known([gpu["power_watts"] for gpu in whole_gpus]),
            "gpu_energy_joules": round(self._energy_joules, 3) if has_energy else None,
            "gpu_ecc_uncorrected_errors": None if ecc_error_count is None else int(ecc_error_count),
        }
        if self._null_reason:
            for field in _NULL_FIELDS[self._null_reason]:
                totals[field] = None
                self._missing_fields.add_reason(f"job.{field}", _NULL_MESSAGES[self._null_reason])
            totals["gpu_null_reason"] = self._null_reason
        timer.record_lap("totals")
        timer.log_durations()
        return totals

    def annotate_in_job(self, gpu: GpuSection) -> GpuSection:
        """Return a copy of `gpu` with `in_job` set for it and for its MIG instances."""
        in_job = None if self._is_undetermined or not gpu["uuid"] else gpu["uuid"] in self._job_uuids
        annotated_gpu: GpuSection = {**gpu, "in_job": in_job}
        if instances := gpu.get("mig_instances"):
            is_known = in_job is False or any(instance["uuid"] in self._job_uuids for instance in instances)
            annotated_gpu["mig_instances"] = [
                {**instance, "in_job": instance["uuid"] in self._job_uuids if is_known else None}
                for instance in instances
            ]
        return annotated_gpu

    def _select_job_gpus(
        self, gpu_infos: list[GpuInfo], environments: list[GpuEnvironment], pids: Collection[int]
    ) -> ProcessMatch:
        """Select the GPUs that the job was assigned or has used. Return the match of their processes."""
        match = self._update_used_uuids(gpu_infos, environments, pids)
        assignment = _resolve_gpu_environments(environments, self._filter_by_used_vendor(gpu_infos))
        may_use_candidate = any(
            info.processes is None or any(process.pid not in match.foreign_pids for process in info.processes)
            for info in _filter_gpus_by_uuid(assignment.candidate_uuids, gpu_infos)
        )
        self._is_undetermined = not self._used_uuids and (not assignment.is_resolved or may_use_candidate)
        if self._is_undetermined:
            self._job_uuids = set()
            self._missing_fields.add_reason(
                "job.gpu_count", "the job's GPUs cannot be identified until it uses them"
            )
        else:
            uuids = assignment.assigned_uuids | self._used_uuids
            self._job_uuids = uuids | {info.uuid for info in _filter_gpus_by_uuid(uuids, gpu_infos)}
        return match

    def _update_used_uuids(
        self, gpu_infos: list[GpuInfo], environments: list[GpuEnvironment], pids: Collection[int]
    ) -> ProcessMatch:
        """Add the GPUs that PyTorch reports, and those on which the driver lists a process of the job."""
        torch_uuids = _find_torch_uuids(gpu_infos, environments)
        self._used_uuids |= torch_uuids
        assignment = _resolve_gpu_environments(environments, self._filter_by_used_vendor(gpu_infos))
        # PyTorch reports every GPU that it uses, so then there is no need to infer others.
        inferable_uuids = set() if torch_uuids else _add_mig_instances(assignment.candidate_uuids, gpu_infos)
        job_uuids = _add_mig_instances(assignment.assigned_uuids | self._used_uuids, gpu_infos)
        match = self._matcher.match_processes(gpu_infos, pids, len(environments), job_uuids, inferable_uuids)
        listed_uuids = {
            process.uuid for process in _list_processes(gpu_infos) if process.pid in match.job_pids
        }
        if not self._matcher.has_host_pids:
            listed_uuids &= job_uuids | inferable_uuids
        self._used_uuids |= listed_uuids
        return match

    def _filter_by_used_vendor(self, gpu_infos: list[GpuInfo]) -> list[GpuInfo]:
        vendors = {info.vendor for info in _filter_gpus_by_uuid(self._used_uuids, gpu_infos)}
        return [info for info in gpu_infos if info.vendor in vendors] or gpu_infos

    def _get_null_reason(
        self, gpu_infos: list[GpuInfo], environments: list[GpuEnvironment], match: ProcessMatch
    ) -> _NullReason | None:
        if _has_inaccessible_device(environments, gpu_infos):
            return "inaccessible"
        listed_pids = {
            process.pid for process in _list_processes(gpu_infos) if process.uuid in self._job_uuids
        }
        return "shared" if match.has_excess_processes or listed_pids & match.foreign_pids else None

    def _sum_process_memory(self, gpu_infos: list[GpuInfo], pids: Collection[int]) -> int | None:
        if not self._matcher.has_host_pids:
            self._missing_fields.add_reason(
                "job.gpu_memory_bytes",
                "the driver reports host pids, which cannot be matched to processes in a container",
            )
            return None
        if any(info.processes is None for info in gpu_infos):
            return None
        # The process lists are read rarely, so the memory of a job that isn't in them is unknown, not 0.
        return _sum_if_all_known(
            [process.memory_bytes for process in _list_processes(gpu_infos) if process.pid in pids]
        )

    def _accumulate_counters(self, gpus: list[GpuSection]) -> None:
        """Track every GPU, because any of them may later be attributed to the job."""
        for gpu in gpus:
            for field in _COUNTER_FIELDS:
                value = gpu[field]
                if value is None:
                    continue
                key = (gpu["uuid"], field)
                state = self._counters.get(key) or _CounterState(value)
                # A counter that has decreased has restarted from zero.
                baseline = state.last_value if value >= state.last_value else 0
                self._counters[key] = _CounterState(value, state.increase + value - baseline)

    def _sum_counter_increase(self, gpus: list[GpuSection], field: _CounterField) -> float | None:
        """Return the increase since the run began, so that earlier counts are not attributed to it."""
        return _sum_if_all_known(
            [None if gpu[field] is None else self._counters[gpu["uuid"], field].increase for gpu in gpus]
        )

    def _sum_energy(self, gpus: list[GpuSection]) -> float:
        """Return the increase of the energy counters up to each one's last known value, in joules."""
        return sum(
            self._counters.get((gpu["uuid"], "energy_joules"), _CounterState()).increase for gpu in gpus
        )


def _resolve_gpu_environments(environments: list[GpuEnvironment], gpu_infos: list[GpuInfo]) -> _GpuAssignment:
    assigned_uuids: set[str] = set()
    candidate_uuids: set[str] = set()
    is_resolved = bool(environments)
    for environment in set(environments):
        uuids, is_assigned = resolve_visible_gpus(environment, gpu_infos)
        if uuids is None:
            is_resolved = False
        elif is_assigned:
            assigned_uuids |= uuids
        else:
            candidate_uuids |= uuids
    return _GpuAssignment(assigned_uuids, candidate_uuids - assigned_uuids, is_resolved)


def _has_inaccessible_device(environments: list[GpuEnvironment], gpu_infos: list[GpuInfo]) -> bool:
    """Return whether a rank can open an NVIDIA device node that the daemon cannot. NVML omits those GPUs."""
    nodes = {
        node for environment in environments for node in environment.devices if node.startswith("nvidia")
    }
    unlisted_nodes = nodes - {info.device_node for info in gpu_infos}
    return not all(os.access(f"/dev/{node}", os.R_OK | os.W_OK) for node in unlisted_nodes)


def _list_processes(gpu_infos: list[GpuInfo]) -> list[GpuProcess]:
    return [process for info in gpu_infos for process in info.processes or ()]


def _add_mig_instances(uuids: set[str], gpu_infos: list[GpuInfo]) -> set[str]:
    """Return `uuids` plus the MIG instances of the GPUs in it."""
    return uuids | {mig_uuid for info in gpu_infos if info.uuid in uuids for mig_uuid in info.mig_uuids}


def _filter_gpus_by_uuid(uuids: set[str], gpu_infos: list[GpuInfo]) -> list[GpuInfo]:
    """Return the GPUs that are in `uuids`, or that have a MIG instance in it."""
    return [info for info in gpu_infos if uuids.intersection((info.uuid, *info.mig_uuids))]


def _find_torch_uuids(gpu_infos: list[GpuInfo], environments: list[GpuEnvironment]) -> set[str]:
    """Return the driver's UUIDs of the devices that PyTorch reports as used."""
    torch_ids = {uuid.replace("-", "") for environment in environments for uuid in environment.used}
    uuids = set()
    for info in gpu_infos:
        for uuid in filter(None, (info.uuid, *info.mig_uuids)):
            # CUDA omits the prefix. ROCm uses the characters of the GPU's id as the bytes of a UUID.
            device_id = uuid[UUID_PREFIX_LENGTH:]
            if device_id.replace("-", "") in torch_ids or device_id.encode().hex() in torch_ids:
                uuids.add(uuid)
    return uuids


def _sum_if_all_known(values: Sequence[NumberT | None]) -> NumberT | None:
    """Return None if `values` is empty or contains None: a partial sum would be mistaken for the total."""
    known_values = [value for value in values if value is not None]
    if not known_values or len(known_values) < len(values):
        return None
    return round(sum(known_values), 3)
