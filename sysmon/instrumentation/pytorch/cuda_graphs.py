"""Training in CUDA graphs: nothing runs during a capture, and no hook is called during a replay."""

from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any
from weakref import ref

import torch

from sysmon.instrumentation.adapter import FrameworkAdapter
from sysmon.instrumentation.context import context
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.patching import Function, patch_attribute
from sysmon.instrumentation.pytorch.dynamo import is_tracing
from sysmon.instrumentation.pytorch.loss import find_script_loss, hide_from_overrides


class _CapturedHookCalls(FrameworkAdapter):
    """The active adapter during a capture. It stores the calls that each replay repeats."""

    reads_loss = True

    def __init__(self, adapter: FrameworkAdapter) -> None:
        super().__init__(automatic=adapter.is_automatic)
        self.outer_adapter = adapter
        self.calls: list[Callable[[FrameworkAdapter], None]] = []

    def on_backward_start(self, loss: Any) -> None:
        script_loss = find_script_loss(loss)
        if script_loss.tensor is not None:  # Each replay writes its loss to this tensor's memory.
            with hide_from_overrides():
                script_loss = script_loss._replace(tensor=script_loss.tensor.detach())
        self.calls.append(methodcaller("on_backward_start", script_loss))

    def on_backward_end(self) -> None:
        self.calls.append(methodcaller("on_backward_end"))

    def on_optimizer_start(self) -> None:
        self.calls.append(methodcaller("on_optimizer_start"))

    def on_optimizer_end(self, optimizer: Any) -> None:
        optimizer_reference = ref(optimizer)
        self.calls.append(lambda adapter: adapter.on_optimizer_end(optimizer_reference() or self))


_captures: IdentityMap[_CapturedHookCalls] = IdentityMap()  # By graph.


@cache
def patch_graphs() -> None:
    patch_attribute(torch.cuda.CUDAGraph, "capture_begin", _wrap_capture_begin)
    patch_attribute(torch.cuda.CUDAGraph, "capture_end", _wrap_capture_end)
    patch_attribute(torch.cuda.CUDAGraph, "replay", _wrap_replay)


def _wrap_capture_begin(original: Function) -> Function:
    def capture_begin(graph: Any, *arguments: Any, **options: Any) -> None:
        original(graph, *arguments, **options)
        if not is_tracing() and (adapter := context.get_adapter()):
            _captures.set(graph, capture := _CapturedHookCalls(adapter))
            context.thread.adapter = capture
            context.thread.reporter.is_steady = False

    return capture_begin


def _wrap_capture_end(original: Function) -> Function:
    def capture_end(graph: Any, *arguments: Any, **options: Any) -> None:
        if not is_tracing() and (capture := _captures.get(graph)) and context.thread.adapter is capture:
            context.thread.adapter = capture.outer_adapter
        original(graph, *arguments, **options)

    return capture_end


def _wrap_replay(original: Function) -> Function:
    def replay(graph: Any, *arguments: Any, **options: Any) -> None:
        original(graph, *arguments, **options)
        if is_tracing() or not (capture := _captures.get(graph)) or not capture.calls:
            return
        try:
            for call in capture.calls:
                if adapter := context.get_adapter():
                    call(adapter)
        except Exception as error:
            context.handle_failure(error)

    return replay
