"""The length of a loader, sampler or dataset, computed without calling user code.

An extra call of a user's `__len__` can change the training: it may iterate over a stream, or draw random
numbers. So only lengths that follow from plain attributes are known.
"""

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

_BUILTIN_LENGTHS = frozenset(
    builtin.__len__ for builtin in (list, tuple, range, dict, set, frozenset, str, bytes)
)
# Containers whose `__len__` only reads their own storage, by module and class name.
_LIBRARY_CONTAINERS = frozenset(
    {
        ("torch", "Tensor"),
        ("numpy", "ndarray"),
        ("numpy", "memmap"),
        ("pandas", "DataFrame"),
        ("pandas", "Series"),
        ("datasets", "Dataset"),
    }
)
_ITERABLE_DATASET_KIND = 1  # PyTorch's `_DatasetKind.Iterable`.
_ATTRIBUTE_PLACEHOLDER = "<attribute>"
_MAX_CACHED_TYPES = 256  # The cache keeps classes alive, and a script may create them in a loop.

_Pattern = tuple[tuple[str, Any], ...]  # (operation name, argument) of each bytecode instruction.


class UnknownLengthError(Exception):
    """The length is undefined, or only user code could compute it."""


def get_attribute(instance: object, name: str) -> Any:
    """Return an instance attribute without calling `__getattr__` or a property. Raise UnknownLengthError."""
    try:
        return object.__getattribute__(instance, "__dict__")[name]
    except (AttributeError, KeyError):
        raise UnknownLengthError(name) from None


def get_length(sized: Any) -> int:
    """Return the value of `len(sized)`, or raise UnknownLengthError if that needs user code."""
    sized_type: Any = type(sized)
    return _get_formula(sized_type, getattr(sized_type, "__len__", None))(sized)


def _get_package_name(definition: type | FunctionType) -> str:
    return definition.__module__.partition(".")[0]


@lru_cache(maxsize=_MAX_CACHED_TYPES)
def _get_formula(sized_type: type, method: object) -> Callable[[Any], int]:
    """Return an equivalent of `method`, the `__len__` of `sized_type`, that calls no user code."""
    if (_get_package_name(sized_type), sized_type.__name__) in _LIBRARY_CONTAINERS:
        return len
    if type(method) is not FunctionType:
        return len if method in _BUILTIN_LENGTHS else _raise_unknown_length
    if formula := _LIBRARY_FORMULAS.get((_get_package_name(method), method.__qualname__)):
        # `RandomSampler.__len__` returns a property, which a user's subclass may override.
        is_overridden = any(
            "num_samples" in vars(base) and _get_package_name(base) not in ("torch", "torchdata")
            for base in sized_type.__mro__
        )
        return _raise_unknown_length if is_overridden else formula
    if "len" in method.__globals__:  # The method's module shadows the builtin.
        return _raise_unknown_length
    return _compile_formula(sized_type, method.__code__)


def _require_integer(value: object) -> int:
    if type(value) is not int:
        raise UnknownLengthError(type(value).__name__)
    return value


def _count_batches(batcher: object, item_count: int) -> int:
    batch_size = _require_integer(get_attribute(batcher, "batch_size"))
    full_batch_count, remainder = divmod(item_count, batch_size)
    has_partial_batch = not get_attribute(batcher, "drop_last") and remainder != 0
    return full_batch_count + 1 if has_partial_batch else full_batch_count


def is_streaming(loader: object) -> bool:
    """Return whether a PyTorch `DataLoader` reads an `IterableDataset`."""
    return bool(get_attribute(loader, "_dataset_kind") == _ITERABLE_DATASET_KIND)


def _get_loader_length(loader: object) -> int:
    if is_streaming(loader):
        item_count = get_length(get_attribute(loader, "dataset"))
        is_batched = get_attribute(loader, "batch_size") is not None
        return _count_batches(loader, item_count) if is_batched else item_count
    batch_sampler = get_attribute(loader, "batch_sampler")
    return get_length(get_attribute(loader, "sampler") if batch_sampler is None else batch_sampler)


def _get_random_sampler_length(sampler: object) -> int:
    count = get_attribute(sampler, "_num_samples")
    return get_length(get_attribute(sampler, "data_source")) if count is None else _require_integer(count)


def _get_shard_length(shard: object) -> int:
    """Return the length of accelerate's `BatchSamplerShard`."""
    batch_count = get_length(get_attribute(shard, "batch_sampler"))
    if get_attribute(shard, "split_batches"):
        return batch_count
    quotient, remainder = divmod(batch_count, _require_integer(get_attribute(shard, "num_processes")))
    if not remainder or get_attribute(shard, "drop_last"):
        return quotient
    has_extra_batch = (
        get_attribute(shard, "even_batches") or get_attribute(shard, "process_index") < remainder
    )
    return quotient + 1 if has_extra_batch else quotient


def _get_batch_sampler_length(batch_sampler: object) -> int:
    return _count_batches(batch_sampler, get_length(get_attribute(batch_sampler, "sampler")))


def _get_tensor_dataset_length(dataset: object) -> int:
    return get_length(get_attribute(dataset, "tensors")[0])


def _get_concat_dataset_length(dataset: object) -> int:
    return _require_integer(get_attribute(dataset, "cumulative_sizes")[-1])


def _get_loader_adapter_length(adapter: object) -> int:
    return get_length(get_attribute(adapter, "base_dataloader"))


# These classes delegate to a dataset or sampler that may be the user's, so their own method isn't called.
_LIBRARY_FORMULAS: dict[tuple[str, str], Callable[[Any], int]] = {
    ("torch", "DataLoader.__len__"): _get_loader_length,
    ("torch", "BatchSampler.__len__"): _get_batch_sampler_length,
    ("torch", "RandomSampler.__len__"): _get_random_sampler_length,
    ("torch", "TensorDataset.__len__"): _get_tensor_dataset_length,
    ("torch", "ConcatDataset.__len__"): _get_concat_dataset_length,
    ("torchdata", "RandomSampler.__len__"): _get_random_sampler_length,
    ("accelerate", "BatchSamplerShard.__len__"): _get_shard_length,
    ("accelerate", "DataLoaderAdapter.__len__"): _get_loader_adapter_length,
}


def _get_row_count(array: object) -> int:
    """Return `array.shape[0]` or `array.size(0)`, which equal the length only for known array types."""
    if _get_package_name(type(array)) not in ("torch", "numpy", "pandas"):
        raise UnknownLengthError(type(array).__name__)
    return get_length(array)


def _get_pattern(code: CodeType) -> tuple[_Pattern, str | None]:
    """Return a method's instructions with `self` and its first attribute anonymized, and that attribute."""
    pattern = []
    attribute = None
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if instruction.opname.startswith("LOAD_FAST"):
            argument = instruction.arg
        elif instruction.opname == "LOAD_ATTR" and attribute is None:
            attribute = argument
            argument = _ATTRIBUTE_PLACEHOLDER
        pattern.append((instruction.opname, argument))
    return tuple(pattern), attribute


def _compile_formula(sized_type: type, code: CodeType) -> Callable[[Any], int]:
    """Return an equivalent of a `__len__` that only returns a constant, an attribute or its length.

    The templates are compiled by the running interpreter, so this doesn't depend on its bytecode format.
    """
    pattern, attribute = _get_pattern(code)
    templates: dict[Callable[[Any], Any], Callable[[Any], int]] = {
        lambda self: self.attribute: _require_integer,
        lambda self: len(self.attribute): get_length,
        lambda self: self.attribute.shape[0]: _get_row_count,
        lambda self: self.attribute.size(0): _get_row_count,
    }
    for template, evaluate in templates.items():
        template_pattern, _ = _get_pattern(template.__code__)
        if attribute and pattern == template_pattern and not _is_property(sized_type, attribute):
            return lambda sized: evaluate(get_attribute(sized, attribute))
    operations = [(name, argument) for name, argument in pattern if name not in ("RESUME", "RETURN_VALUE")]
    if len(operations) == 1:
        [(operation_name, constant)] = operations
        if operation_name in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
            return lambda _: _require_integer(constant)
    return _raise_unknown_length


def _is_property(sized_type: type, name: str) -> bool:
    """Return whether `name` is a data descriptor, which takes precedence over the instance's `__dict__`."""
    return any(hasattr(type(vars(base).get(name)), "__set__") for base in sized_type.__mro__)


def _raise_unknown_length(sized: object) -> int:
    raise UnknownLengthError(type(sized).__name__)
