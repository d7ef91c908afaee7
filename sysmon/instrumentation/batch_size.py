"""Counts the samples in a batch without calling any method that the script defines."""

import sys
from collections import UserDict
from typing import Any

_MAX_DEPTH = 4
_ARRAY_MODULES = ("numpy", "jax", "tensorflow")


def count_samples(batch: Any) -> int | None:
    """Return the length of the batch's first array, or of its list of texts or of images."""
    for _ in range(_MAX_DEPTH):
        if (items := _get_items(batch)) is None:
            return _get_array_length(batch)
        if not items:
            return None
        batch = items[0]
        if issubclass(type(batch), str):
            return len(items)
        if len(items) > 1 and _is_detection_batch(items):
            return len(_get_items(batch) or ())
    return None


def _get_items(container: Any) -> list[Any] | None:
    """Read a built-in container through its base class, which bypasses a subclass's overrides."""
    container_type = type(container)
    if container_type is list:
        return container  # type: ignore[no-any-return]
    if issubclass(container_type, list):
        return list.copy(container)
    if issubclass(container_type, tuple):
        return list(tuple.__iter__(container))
    if issubclass(container_type, dict):
        return list(dict.values(container))
    if UserDict in container_type.__mro__:  # A tokenizer's `BatchEncoding`.
        return _get_items(object.__getattribute__(container, "__dict__").get("data"))
    return None


def _get_array_length(array: Any) -> int | None:
    array_type = type(array)
    torch = sys.modules.get("torch")
    if torch and issubclass(array_type, torch.Tensor):
        with torch._C.DisableTorchFunction():
            if torch.Tensor.is_nested.__get__(array):
                return int(torch.Tensor.size(array, 0))
            shape = torch.Tensor.size(array)
    elif array_type.__module__.startswith(_ARRAY_MODULES):
        shape = getattr(array, "shape", ())
    elif any(base.__module__ == "torch_geometric.data.batch" for base in array_type.__mro__):
        return int(array.num_graphs)
    else:
        return None
    return int(shape[0]) if len(shape) else None


def _is_detection_batch(items: list[Any]) -> bool:
    """Object detection loaders yield (images, targets), each a list with one entry for each sample."""
    if not issubclass(type(items[0]), list | tuple) or not issubclass(type(items[1]), list | tuple):
        return False
    images = _get_items(items[0]) or []
    targets = _get_items(items[1]) or []
    return len(images) == len(targets) > 0 and issubclass(type(targets[0]), dict)
