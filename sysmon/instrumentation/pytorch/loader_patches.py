"""Observes data loaders.

The wrappers sit on the iterators' private methods. `DataLoader.__iter__` and `__next__` stay PyTorch's own,
so subclasses that override them are observed too, and their warnings still name the script's line.
"""

from collections.abc import Iterator
from functools import cache
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import dataloader

from sysmon.instrumentation.context import context
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.patching import (
    Function,
    call_hook,
    hide_wrapper_frames,
    patch_attribute,
    patch_class_tree,
)
from sysmon.instrumentation.pytorch.dynamo import is_tracing
from sysmon.instrumentation.pytorch.loader_iteration import LoaderIteration

_iterations: IdentityMap[LoaderIteration] = IdentityMap()  # By iterator.
_iterations_by_id = _iterations.by_id
_locals = context.locals
_count_function_modes = torch._C._len_torch_function_stack


@cache
def patch_loaders() -> None:
    def patch_iterator_class(iterator_class: Any) -> None:
        patch_attribute(iterator_class, "__init__", _wrap_start)
        patch_attribute(iterator_class, "_reset", _wrap_start)
        patch_attribute(iterator_class, "_next_data", _wrap_next_data)

    patch_class_tree(dataloader._BaseDataLoaderIter, patch_iterator_class)
    patch_attribute(dataloader._BaseDataLoaderIter, "_next_index", _wrap_next_index)


def wrap_generator_loader(original: Function) -> Function:
    """Wrap the `__iter__` of an accelerate loader, to observe what it yields, not what it prefetches."""

    def iterate_observed(loader: Any) -> Iterator[Any]:
        generator = original(loader)
        iteration = None
        if not is_tracing() and (adapter := context.get_adapter()):
            iteration = _create_iteration(
                adapter, loader, vars(loader).get("base_dataloader", loader), generator
            )
        if iteration is None:
            yield from generator
            return
        iteration.has_index_batches = False
        _iterations.set(generator, iteration)
        while True:
            try:
                batches = [_fetch_from_generator(generator)]
            except StopIteration:
                return
            yield batches.pop()  # A local variable would keep the batch alive during the next fetch.

    return iterate_observed


def _create_iteration(adapter: Any, loader: Any, data_loader: Any, iterator: Any) -> LoaderIteration | None:
    try:
        iteration = LoaderIteration(loader, data_loader, iterator)
        adapter.on_iteration_start(iteration)
    except Exception as error:
        context.handle_failure(error)
        return None
    return iteration


def _wrap_start(original: Function) -> Function:
    def start_iteration(iterator: Any, *arguments: Any, **options: Any) -> Any:
        thread = _locals.state
        if thread.is_nested or not (adapter := context.get_adapter()):
            return original(iterator, *arguments, **options)
        loader = arguments[0] if arguments else options.get("loader")
        if not (iteration := _create_iteration(adapter, loader, loader, iterator)):
            return original(iterator, *arguments, **options)
        if previous := _iterations_by_id.get(id(iterator)):
            previous.is_superseded = True
        _iterations.set(iterator, iteration)
        start_time = monotonic()
        thread.is_nested = True
        try:
            return original(iterator, *arguments, **options)
        except BaseException as error:
            hide_wrapper_frames(error)
            raise
        finally:
            thread.is_nested = False
            iteration.opening_seconds = monotonic() - start_time

    return start_iteration


def _wrap_next_index(original: Function) -> Function:
    def count_indices(iterator: Any) -> Any:
        """The number of indices is the batch's size, whatever `collate_fn` makes of the samples."""
        indices = original(iterator)
        if (iteration := _iterations_by_id.get(id(iterator))) and iteration.has_index_batches:
            iteration.index_counts.append(len(indices) if type(indices) is list else None)
        return indices

    return count_indices


def _wrap_next_data(original: Function) -> Function:
    def next_data(iterator: Any) -> Any:
        thread = _locals.state
        iteration = _iterations_by_id.get(id(iterator))
        adapter = thread.adapter
        if iteration is None or thread.is_nested or iteration.is_exhausted:
            adapter = None
        elif not thread.reporter.is_steady or iteration.role != "train":
            adapter = context.get_adapter()
            if adapter:
                call_hook(adapter.on_fetch_start, iteration)
        was_nested = thread.is_nested
        thread.is_nested = True  # A dataset may iterate over a loader of its own.
        start_time = monotonic()
        try:
            batch = original(iterator)
        except BaseException as error:
            thread.is_nested = was_nested
            if adapter and iteration and issubclass(type(error), StopIteration):
                iteration.is_exhausted = True
                call_hook(adapter.on_iteration_end, iteration)
                raise
            if iteration and iteration.index_counts:
                iteration.index_counts.popleft()
            hide_wrapper_frames(error)
            raise
        end_time = monotonic()
        thread.is_nested = was_nested
        if iteration is None:
            return batch
        samples = iteration.index_counts.popleft() if iteration.index_counts else None
        if adapter is None:
            return batch
        try:
            if samples is None:
                first = batch[0] if type(batch) is list and batch else batch
                if type(first) is Tensor and iteration.is_batch_first and not _count_function_modes():
                    samples = shape[0] if (shape := first.shape) else None
                else:
                    samples = iteration.measure_batch(batch)
            if not iteration.fetch_count:
                start_time -= iteration.opening_seconds
            iteration.fetch_count += 1
            adapter.on_batch(iteration, samples, end_time - start_time, end_time)
        except Exception as error:
            context.handle_failure(error)
        return batch

    return next_data


_fetch_from_generator = _wrap_next_data(next)
