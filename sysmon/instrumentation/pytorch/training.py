"""A model with its optimizers. Each training in a process is recorded as its own run."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.pytorch.accumulation import LossReporter
from sysmon.instrumentation.pytorch.loss import hide_from_overrides, is_symbolic
from sysmon.instrumentation.training_reporter import TrainingReporter

# Optimizers beyond this many are per-parameter or temporary ones, whose parameters need not be indexed.
_MAX_INDEXED_OPTIMIZERS = 8


class Training:
    def __init__(self, reporter: TrainingReporter) -> None:
        self.reporter = reporter
        self.optimizers: IdentityMap[bool] = IdentityMap()
        self.has_backward_pass = False
        self.has_temporary_optimizers = False  # New optimizers come and go while an older one keeps stepping.
        self._loss_reporters: dict[int, LossReporter] = {}  # By the optimizer's id.
        self._indexed_count = 0
        # A weak reference to a tensor would make `torch.utils.swap_tensors` raise. One to its storage
        # doesn't, and keeps the storage's address from being reused.
        self._storages: dict[int, StorageWeakRef] = {}

    @property
    def has_optimizer(self) -> bool:
        """True also once they have been garbage-collected."""
        return self._indexed_count > 0

    def add_optimizer(self, optimizer: Any) -> None:
        self.optimizers.set(optimizer, True)
        if self._indexed_count < _MAX_INDEXED_OPTIMIZERS:
            self._indexed_count += 1
            self._storages |= _index_storages(optimizer)

    def shares_parameters(self, optimizer: Any) -> bool:
        if not self._storages.keys().isdisjoint(_index_storages(optimizer)):
            return True
        return any(_share_parameters(optimizer, other) for other in self.optimizers.get_keys())

    def select_optimizer_id(self, reached_ids: frozenset[int]) -> int:
        """Return the optimizer that would have taken a backward pass. It may have been garbage-collected."""
        known_ids = [*self._loss_reporters, *self.optimizers.by_id, *reached_ids]
        return next((known_id for known_id in known_ids if not reached_ids or known_id in reached_ids), 0)

    def get_loss_reporter(self, optimizer_id: int, *, is_first_in_step: bool) -> LossReporter:
        """The first optimizer's metric is `loss`, the next one's `loss_2`. A replacement keeps the name."""
        if loss_reporter := self._loss_reporters.get(optimizer_id):
            return loss_reporter
        optimizers = {id(optimizer): optimizer for optimizer in self.optimizers.get_keys()}
        optimizer = optimizers.get(optimizer_id)
        for other_id in list(self._loss_reporters):
            other = optimizers.get(other_id)
            if optimizer is not None and (
                other is None or (is_first_in_step and _share_parameters(optimizer, other))
            ):
                self._loss_reporters.pop(other_id).flush(self.reporter)
        names = {reporter.name for reporter in self._loss_reporters.values()}
        name = "loss"
        number = 1
        while name in names:
            number += 1
            name = f"loss_{number}"
        return self._loss_reporters.setdefault(optimizer_id, LossReporter(name))

    def flush_losses(self) -> None:
        """Report a first step's loss before its phase ends, although the second step might explain it."""
        for loss_reporter in self._loss_reporters.values():
            loss_reporter.flush(self.reporter)


def find_reached_optimizers(roots: Any, optimizers: list[Any]) -> frozenset[int]:
    """Return the ids of the optimizers that have a parameter in the autograd graph of `roots`."""
    with hide_from_overrides():
        pending = [root.grad_fn for root in roots if issubclass(type(root), torch.Tensor)]
    visited = set()
    parameter_ids = set()
    while pending:
        if (node := pending.pop()) is None or node in visited:
            continue
        visited.add(node)
        if type(node).__name__ == "AccumulateGrad":
            parameter_ids.add(id(node.variable))
        pending += (next_node for next_node, _ in node.next_functions)
    return frozenset(
        id(optimizer)
        for optimizer in optimizers
        if not parameter_ids.isdisjoint(map(id, _get_parameters(optimizer)))
    )


def has_real_parameters(optimizer: Any) -> bool:
    return not any(map(is_symbolic, _get_parameters(optimizer)[:1]))


def _get_parameters(optimizer: Any) -> list[Any]:
    groups = object.__getattribute__(optimizer, "__dict__").get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def _share_parameters(optimizer: Any, other: Any) -> bool:
    return not set(map(id, _get_parameters(optimizer))).isdisjoint(map(id, _get_parameters(other)))


def _index_storages(optimizer: Any) -> dict[int, StorageWeakRef]:
    with hide_from_overrides():
        references = [
            StorageWeakRef(parameter.untyped_storage())
            for parameter in _get_parameters(optimizer)
            if type(parameter) in (torch.nn.Parameter, torch.Tensor) and parameter.layout == torch.strided
        ]
    return {reference.cdata: reference for reference in references}
