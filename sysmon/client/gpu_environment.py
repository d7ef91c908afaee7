"""Reads the trainer's `GpuEnvironment`, without initializing CUDA or synchronizing with a device."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.protocol.json_values import JsonObject, to_json_text

_MAX_VARIABLE_LENGTH = 4096  # Enough for about 100 GPU UUIDs, and bounds the size of a message.
# (statistic, aggregate) in PyTorch's memory statistics, in the order of ALLOCATOR_FIELDS.
_ALLOCATOR_STAT_KEYS = (
    ("allocated_bytes", "current"),
    ("reserved_bytes", "current"),
    ("allocated_bytes", "peak"),
)
# (directory, name prefix) of NVIDIA's and AMD's device nodes. A number follows the prefix.
_DEVICE_NODE_PATTERNS = (("/dev", "nvidia"), ("/dev/dri", "renderD"))
_DEFAULT_ENVIRONMENT = GpuEnvironment()._asdict()


def read_gpu_environment(environ: Mapping[str, str]) -> JsonObject:
    """Return the fields of a `GpuEnvironment` for the wire, without those that have their default value."""
    used_uuids, allocator_totals = _read_torch_allocator()
    environment = GpuEnvironment(
        cuda=_read_device_list(environ, "CUDA_VISIBLE_DEVICES"),
        hip=_read_device_list(environ, "HIP_VISIBLE_DEVICES"),
        rocr=_read_device_list(environ, "ROCR_VISIBLE_DEVICES"),
        pci_order=environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID",
        devices=_list_accessible_devices(),
        used=used_uuids,
        allocator=allocator_totals,
        # Docker and Kubernetes set this when they assign GPUs. CUDA's base images default to `all`.
        assigned=environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "all"),
    )
    return {key: value for key, value in environment._asdict().items() if value != _DEFAULT_ENVIRONMENT[key]}


def _read_device_list(environ: Mapping[str, str], variable_name: str) -> str | None:
    value = environ.get(variable_name)
    return None if value is None else to_json_text(value)[:_MAX_VARIABLE_LENGTH]


@cache
def _list_accessible_devices() -> tuple[str, ...]:
    """Return the names of the GPU device nodes that this process may open.

    `os.access` applies the cgroup's device rules without opening the device.
    """
    device_names = []
    for directory, prefix in _DEVICE_NODE_PATTERNS:
        with suppress(OSError):
            for name in os.listdir(directory):
                is_gpu = name.startswith(prefix) and name.removeprefix(prefix).isdigit()
                if is_gpu and os.access(f"{directory}/{name}", os.R_OK | os.W_OK):
                    device_names.append(name)
    return tuple(device_names)


def _read_torch_allocator() -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the `used` and `allocator` fields of `GpuEnvironment`. Each is empty if it is unavailable."""
    cuda = sys.modules.get("torch.cuda")
    used_uuids: tuple[str, ...] = ()
    totals: tuple[int, ...] = ()
    # Another allocator or PyTorch version may lack any of these statistics. Older versions have no `uuid`.
    with suppress(AttributeError, LookupError, TypeError, ValueError, RuntimeError, AssertionError):
        if cuda and cuda.is_initialized():
            device_stats = [cuda.memory_stats_as_nested_dict(index) for index in range(cuda.device_count())]
            totals = tuple(
                sum(int(stats[statistic]["all"][aggregate]) for stats in device_stats)
                for statistic, aggregate in _ALLOCATOR_STAT_KEYS
            )
            used_uuids = tuple(
                str(cuda.get_device_properties(index).uuid)
                for index, stats in enumerate(device_stats)
                if stats["reserved_bytes"]["all"]["peak"]
            )
    return used_uuids, totals
