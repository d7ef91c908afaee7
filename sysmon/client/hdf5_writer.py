"""Writes named arrays to a group of an HDF5 file."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sysmon.client import conversion
from sysmon.client.atomic_update import update_file
from sysmon.client.once_logger import OnceLogger, is_from_signal_handler


def write_hdf5_arrays(path: str, group_name: str, arrays: Mapping[str, Any], logger: OnceLogger) -> list[str]:
    """Return the names that were written. An existing dataset is renamed to `NAME.1`, `NAME.2` and so on."""
    import h5py

    # An HDF5 file that is updated in place is corrupt until all of its metadata is written.
    return update_file(Path(path).resolve(), partial(_write_arrays, h5py, group_name, arrays, logger))


def _write_arrays(
    h5py: Any, group_name: str, arrays: Mapping[str, Any], logger: OnceLogger, path: Path
) -> list[str]:
    written_names = []
    with h5py.File(path, "a") as file:
        group = file.require_group(group_name)
        for key, value in arrays.items():
            name = _get_dataset_name(key)
            try:
                dataset = group.create_dataset(None, data=_copy_to_host(value))
                if name in group:
                    group.move(name, f"{name}.{_find_unused_suffix(group, name)}")
                group[name] = dataset
                written_names.append(name)
            except (TypeError, ValueError, RuntimeError) as error:
                if is_from_signal_handler(error):
                    raise
                logger.warn_once(f"array {name}", f"Array {name!r} is not saved: {error}")
    return written_names


def _get_dataset_name(key: object) -> str:
    """Return `key` as a relative HDF5 path, without components that are empty or consist of dots."""
    components = conversion.convert_name(key).split("/")
    return "/".join(component for component in components if component.strip(".")) or "unnamed"


def _find_unused_suffix(group: Any, name: str) -> int:
    """Return the number after the last of `NAME.1`, `NAME.2` and so on, by exponential and binary search."""
    unused_suffix = 1
    while f"{name}.{unused_suffix}" in group:
        unused_suffix *= 2
    used_suffix = unused_suffix // 2
    while unused_suffix - used_suffix > 1:
        middle = (used_suffix + unused_suffix) // 2
        if f"{name}.{middle}" in group:
            used_suffix = middle
        else:
            unused_suffix = middle
    return unused_suffix


def _copy_to_host(value: Any) -> Any:
    """Convert a PyTorch tensor to a NumPy array. h5py converts other types itself."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    if str(tensor.dtype).startswith(("torch.bfloat", "torch.float8")):  # NumPy has no such dtypes.
        tensor = tensor.float()
    return tensor.numpy()
