"""Observes backward passes, optimizers, loss scalers and saves.

No public function of PyTorch is replaced, because TorchScript, Dynamo and `__torch_function__` recognize
those by identity. There is no global module hook either: it would run for every layer.
"""

import io
import sys
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import serialization
from torch.optim import optimizer as optimizer_module

from sysmon.instrumentation.context import context
from sysmon.instrumentation.patching import (
    EndCallback,
    Function,
    begin_checkpoint,
    bracket_calls,
    call_hook,
    hide_wrapper_frames,
    patch_attribute,
    patch_class_tree,
)
from sysmon.instrumentation.pytorch.dynamo import is_tracing
from sysmon.instrumentation.pytorch.loss import hide_from_overrides, is_symbolic, origins

_locals = context.locals
_get_graph_task_id = torch._C._current_graph_task_id
_NO_GRAPH_TASK = -1


class _CompiledEvents(ModuleType):
    """The class of this module.

    Dynamo inlines hooks into the graph, where they can't call out without a graph break. It does replay an
    assignment to a global variable after each run of the graph, as an attribute assignment on the module.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_optimizer_stepped_in_graph":
            context.thread.optimizer_depth = 0
            context.thread.has_optimizer_stepped = True
            notify_adapter("on_optimizer_end", value)
        elif name == "_loss_scaled_in_graph":
            context.thread.has_loss_origin = True
            origins.scaled_node = value
        else:
            super().__setattr__(name, value)


_optimizer_stepped_in_graph: Any = None
_loss_scaled_in_graph = False
sys.modules[__name__].__class__ = _CompiledEvents


@cache
def patch_gradients() -> None:
    if hasattr(torch.autograd, "_engine_run_backward"):
        patch_attribute(torch.autograd, "_engine_run_backward", _wrap_run_backward)
    else:  # Before PyTorch 2.3.
        variable_class = torch.autograd.Variable
        variable_class._execution_engine = _EngineProxy(variable_class._execution_engine)
    # Registering would use up handle ids, which are the keys of the script's own hooks in its pickles.
    optimizer_module._global_optimizer_pre_hooks["sysmon"] = _before_optimizer_step
    optimizer_module._global_optimizer_post_hooks["sysmon"] = _after_optimizer_step
    patch_attribute(optimizer_module.Optimizer, "_patch_step_function", _wrap_optimizer_setup)

    def patch_scaler_class(scaler_class: Any) -> None:
        patch_attribute(scaler_class, "scale", wrap_scale)
        patch_attribute(scaler_class, "_maybe_opt_step", _wrap_scaler_step)

    patch_class_tree(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, patch_scaler_class)


@cache
def patch_saves() -> None:
    end_callbacks: dict[int, EndCallback | None] = {}  # By the id of the writer.

    def wrap_enter(original: Function) -> Function:
        def enter_writer(writer: Any) -> Any:
            if _is_file(getattr(writer, "buffer", None)):
                end_callbacks[id(writer)] = begin_checkpoint()
            return original(writer)

        return enter_writer

    def wrap_exit(original: Function) -> Function:
        def exit_writer(writer: Any, *exception_info: Any) -> Any:
            error = exception_info[1]
            try:
                return original(writer, *exception_info)
            except BaseException as closing_error:
                error = closing_error
                raise
            finally:
                if end := end_callbacks.pop(id(writer), None):
                    end(error)
                del error  # Its traceback references this frame.

        return exit_writer

    def begin_legacy_save(_: object, file: object, *__: object, **___: object) -> EndCallback | None:
        return begin_checkpoint() if _is_file(file) else None

    for writer_class in (serialization._open_zipfile_writer_file, serialization._open_zipfile_writer_buffer):
        writer_class.__enter__ = wrap_enter(writer_class.__enter__)
        patch_attribute(writer_class, "__exit__", wrap_exit)
    patch_attribute(serialization, "_legacy_save", lambda save: bracket_calls(save, begin_legacy_save))


def _is_file(destination: object) -> bool:
    """Pickling a tensor also calls `torch.save`, with a memory buffer."""
    return not issubclass(type(destination), io.BytesIO)


def notify_adapter(hook_name: str, *arguments: Any) -> None:
    if adapter := context.get_adapter():
        call_hook(getattr(adapter, hook_name), *arguments)


class _EngineProxy:
    """Replaces the autograd engine, whose own methods can't be patched."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.run_backward = _wrap_run_backward(engine.run_backward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def _wrap_run_backward(original: Function) -> Function:
    def run_backward(roots: Any, *arguments: Any, **options: Any) -> Any:
        thread = _locals.state
        adapter = thread.adapter
        if not options.get("accumulate_grad") or thread.is_nested:  # `torch.autograd.grad` passes False.
            adapter = None
        elif not thread.reporter.is_steady:
            adapter = context.get_adapter() if _is_training_pass(roots) else None
        if adapter:
            try:
                adapter.on_backward_start(roots)
            except Exception as error:
                context.handle_failure(error)
            thread.is_nested = thread.is_in_backward = True
        try:
            result = original(roots, *arguments, **options)
        except BaseException as error:
            hide_wrapper_frames(error)
            raise
        finally:
            if adapter:
                thread.is_nested = thread.is_in_backward = False
        if adapter and not context.has_failed:
            try:
                adapter.on_backward_end()
                while thread.optimizers_in_backward:
                    adapter.on_optimizer_end(thread.optimizers_in_backward.pop(0))
            except Exception as error:
                context.handle_failure(error)
        return result

    return run_backward


def _is_training_pass(roots: Any) -> bool:
    """Activation checkpointing runs backward passes inside the backward pass, in an autograd thread."""
    if _get_graph_task_id() != _NO_GRAPH_TASK:
        return False
    return not (roots and issubclass(type(roots[0]), torch.Tensor) and is_symbolic(roots[0]))


def _before_optimizer_step(optimizer: Any, arguments: object, options: object) -> None:
    if is_tracing():
        return
    thread = _locals.state
    if thread.optimizer_depth:  # A wrapped optimizer, or one whose previous step raised.
        thread.optimizer_depth = _count_calls(sys._getframe(1))
        if thread.optimizer_depth > 1:
            return
    thread.optimizer_depth = 1
    if thread.reporter.is_steady and not thread.is_nested:
        thread.adapter.on_optimizer_start()
    else:
        notify_adapter("on_optimizer_start")


def _after_optimizer_step(optimizer: Any, arguments: object, options: object) -> None:
    global _optimizer_stepped_in_graph
    if is_tracing():
        _optimizer_stepped_in_graph = optimizer
        return
    thread = _locals.state
    if thread.optimizer_depth > 1:
        thread.optimizer_depth -= 1
        return
    thread.optimizer_depth = 0
    thread.has_optimizer_stepped = True
    if thread.reporter.is_steady and not thread.is_nested:
        try:
            thread.adapter.on_optimizer_end(optimizer)
        except Exception as error:
            context.handle_failure(error)
    elif _get_graph_task_id() == _NO_GRAPH_TASK:
        notify_adapter("on_optimizer_end", optimizer)
    elif thread.is_in_backward:
        thread.optimizers_in_backward.append(optimizer)
    elif len(owners := [state for state in context.threads.get_keys() if state.is_in_backward]) == 1:
        owners[0].optimizers_in_backward.append(optimizer)  # On a GPU, hooks run in an autograd thread.


def _count_calls(frame: FrameType) -> int:
    """Return how many calls of `frame`'s function are on the stack."""
    count = 0
    current: FrameType | None = frame
    while current:
        count += current.f_code is frame.f_code
        current = current.f_back
    return count


def _wrap_optimizer_setup(original: Function) -> Function:
    def set_up_optimizer(optimizer: Any) -> Any:
        if not is_tracing():
            notify_adapter("on_optimizer_created", optimizer)
        return original(optimizer)

    return set_up_optimizer


def wrap_scale(original: Function) -> Function:
    def scale(scaler: Any, outputs: Any) -> Any:
        global _loss_scaled_in_graph
        scaled = original(scaler, outputs)
        if scaled is outputs:  # The scaler is disabled.
            return scaled
        if is_tracing():
            _loss_scaled_in_graph = True
        elif (adapter := context.get_adapter()) and adapter.reads_loss:
            is_tensor = issubclass(type(scaled), torch.Tensor)
            with hide_from_overrides(scaled):
                origins.scaled_node = scaled.grad_fn if is_tensor else True
            origins.unscaled = outputs if is_tensor and origins.scaled_node else None
            context.thread.has_loss_origin = True
        return scaled

    return scale


def _wrap_scaler_step(original: Function) -> Function:
    def step_unless_overflow(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        """A step that the scaler skips is still one of the script's iterations, so it counts."""
        if is_tracing():
            return original(scaler, optimizer, *arguments, **options)
        context.thread.has_optimizer_stepped = False
        result = original(scaler, optimizer, *arguments, **options)
        if not context.thread.has_optimizer_stepped:
            notify_adapter("on_optimizer_end", optimizer)
        return result

    return step_unless_overflow
