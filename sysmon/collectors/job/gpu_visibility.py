"""Resolves which GPUs are visible to a trainer, by the same rules as CUDA and ROCm."""

import re
from typing import NamedTuple

from sysmon.collectors.gpu.device_info import AMD, NVIDIA, GpuInfo
from sysmon.protocol.gpu_environment import GpuEnvironment

UUID_PREFIX_LENGTH = len("GPU-")  # Also that of "MIG-".
_INDEX_PATTERN = re.compile(r"\s*\+?0*([0-9]{1,9})")


class VisibleGpus(NamedTuple):
    uuids: set[str] | None  # Of GPUs or MIG instances. None if they cannot be determined.
    is_assigned: bool  # They were assigned to the trainer, and are not merely present on the host.


def resolve_visible_gpus(environment: GpuEnvironment, gpu_infos: list[GpuInfo]) -> VisibleGpus:
    accessible_gpus = [gpu for gpu in gpu_infos if _can_open_device(environment, gpu, gpu_infos)]
    vendor = _select_vendor(environment, {gpu.vendor for gpu in accessible_gpus or gpu_infos})
    accessible_gpus = [gpu for gpu in accessible_gpus if gpu.vendor == vendor]
    device_lists = _get_device_lists(environment, vendor)
    if any(device_lists) and any(gpu.has_compute_partitions for gpu in accessible_gpus):
        return VisibleGpus(None, is_assigned=True)  # ROCm numbers the partitions, not the GPUs.
    uuids = [gpu.uuid for gpu in accessible_gpus]
    mig_uuids = [uuid for gpu in accessible_gpus for uuid in gpu.mig_uuids]
    for device_list in device_lists:
        selected_uuids, uses_index = _parse_device_list(device_list, uuids, mig_uuids)
        depends_on_order = uses_index and 0 < len(selected_uuids) < len(uuids)
        if depends_on_order and not _is_index_order_known(environment, accessible_gpus):
            return VisibleGpus(None, is_assigned=True)
        uuids = selected_uuids
    is_restricted = len(accessible_gpus) < sum(gpu.vendor == vendor for gpu in gpu_infos)
    is_assigned = bool(device_lists) or is_restricted or (environment.assigned and vendor == NVIDIA)
    if is_assigned and "" in uuids:  # The driver reports no UUID for an assigned GPU.
        return VisibleGpus(None, is_assigned)
    return VisibleGpus(set(uuids) - {""}, is_assigned)


def _get_device_lists(environment: GpuEnvironment, vendor: str) -> list[str]:
    """Return the values of the `*_VISIBLE_DEVICES` variables that are set, in the order they apply."""
    if vendor == NVIDIA:
        values = [environment.cuda]
    else:
        values = [environment.rocr, environment.cuda if environment.hip is None else environment.hip]
    return [value for value in values if value is not None]


def _can_open_device(environment: GpuEnvironment, gpu: GpuInfo, gpu_infos: list[GpuInfo]) -> bool:
    if gpu.device_node:
        return gpu.device_node in environment.devices
    # A GPU without a UUID is not the trainer's if the other GPUs account for all its device nodes.
    device_nodes = {node for node in environment.devices if node.startswith("nvidia")}
    return bool(gpu.uuid or not device_nodes or device_nodes - {other.device_node for other in gpu_infos})


def _select_vendor(environment: GpuEnvironment, vendors: set[str]) -> str:
    """A trainer uses one vendor, and an AMD GPU next to an NVIDIA GPU is usually integrated graphics."""
    if NVIDIA not in vendors:
        return AMD
    has_amd_variable = environment.hip is not None or environment.rocr is not None
    return AMD if AMD in vendors and has_amd_variable and environment.cuda is None else NVIDIA


def _is_index_order_known(environment: GpuEnvironment, gpu_infos: list[GpuInfo]) -> bool:
    """CUDA orders different models by speed, which NVML doesn't report, and MIG instances in its own way."""
    if gpu_infos[0].vendor == AMD:
        return True
    is_single_model = len({gpu.name or gpu.uuid for gpu in gpu_infos}) == 1
    uses_pci_order = is_single_model or environment.pci_order
    return uses_pci_order and all(gpu.uuid and not gpu.mig_uuids for gpu in gpu_infos)


def _parse_device_list(device_list: str, uuids: list[str], mig_uuids: list[str]) -> tuple[list[str], bool]:
    """Return the UUIDs that `device_list` selects, and whether it selects any by index.

    The list ends at the first entry that matches no single device. A duplicate entry makes it empty.
    """
    selections: list[tuple[str, str]] = []  # The UUID, and the instance path of the legacy MIG form.
    uses_index = False
    for entry in device_list.lower().split(","):
        # The legacy form, MIG-GPU-uuid/instance/instance, resolves to the parent GPU.
        prefix, _, instance_path = entry.strip().partition("/")
        if instance_path:
            prefix = prefix.removeprefix("mig-")
        if index_match := _INDEX_PATTERN.match(entry):
            index = int(index_match[1])
            matches = uuids[index : index + 1]
        elif len(prefix) > UUID_PREFIX_LENGTH:
            matches = [uuid for uuid in uuids + mig_uuids if uuid.lower().startswith(prefix)]
        else:
            matches = []
        if len(matches) != 1:
            break
        [uuid] = matches
        if uuid and (uuid, instance_path) in selections:
            return [], False
        selections.append((uuid, instance_path))
        uses_index |= bool(index_match)
    return [uuid for uuid, _ in selections], uses_index
