"""Keeps the instrumentation out of `torch.compile`, without importing the compiler."""

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

# Returns True only to Dynamo, while it traces the caller. The public name exists since PyTorch 2.3.
is_tracing = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling

# Their functions call the framework's, which the compiler must treat as it would without them.
_WRAPPER_SUFFIXES = ("patches", "patching", "dispatch", "cuda_graphs", "integrations.pytorch")
_excluded_modules: set[str] = set()


def exclude_from_compiler() -> None:
    """Make Dynamo skip the frames of every loaded instrumentation module, which costs nothing per call."""
    evaluator = torch._C._dynamo.eval_frame
    # In older versions a frame can't be skipped together with its callees, so each callee is marked too.
    is_recursive = not hasattr(evaluator, "skip_code")
    prefixes = ("sysmon.instrumentation.", "sysmon.integrations.") if is_recursive else ("sysmon.",)
    for name, module in list(sys.modules.items()):
        if not name.startswith(prefixes) or name in _excluded_modules:
            continue
        _excluded_modules.add(name)
        for code in _iterate_code_objects(module):
            if not is_recursive:
                evaluator.skip_code(code)
                continue
            actions = evaluator._FrameAction
            callee_action = actions.DEFAULT if name.endswith(_WRAPPER_SUFFIXES) else actions.SKIP
            evaluator.set_code_exec_strategy(code, evaluator._FrameExecStrategy(actions.SKIP, callee_action))


def is_compiled_code(code: CodeType | None) -> bool:
    """Return whether Dynamo generated `code`, so that the operations before it are hidden in a graph."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and code is not None and code in utilities.orig_code_map


def _iterate_code_objects(module: ModuleType) -> Iterator[CodeType]:
    pending: list[Any] = list(vars(module).values())
    while pending:
        item = pending.pop()
        if type(item) is CodeType:
            yield item
            pending += item.co_consts
        elif type(item) in (staticmethod, classmethod):
            pending.append(item.__func__)
        elif type(item) is property:
            pending.append(item.fget)
        elif type(item) is FunctionType and item.__module__ == module.__name__:
            pending += item.__code__, getattr(item, "__wrapped__", None)
        elif issubclass(type(item), type) and item.__module__ == module.__name__:
            pending += vars(item).values()
