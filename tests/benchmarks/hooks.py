"""Removes sysmon's PyTorch hooks temporarily, so that one process can measure with and without them."""

import inspect
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

PATCHED_ATTRIBUTES = (
    (torch.autograd, "_engine_run_backward"),
    (dataloader._SingleProcessDataLoaderIter, "__init__"),
    (dataloader._SingleProcessDataLoaderIter, "_next_data"),
    (dataloader._BaseDataLoaderIter, "__init__"),
    (dataloader._BaseDataLoaderIter, "_next_index"),
)


def remove_hooks():
    """Remove the hooks, and return a context manager that restores them on exit."""
    stack = ExitStack()
    for owner, name in PATCHED_ATTRIBUTES:
        stack.enter_context(patch.object(owner, name, inspect.unwrap(getattr(owner, name))))
    for hooks in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks):
        stack.enter_context(patch.dict(hooks, clear=True))
    return stack
