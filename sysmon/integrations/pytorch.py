"""Forward, backward and gradient events for a hand-written PyTorch loop that has its own `sysmon.Run`."""

from functools import wraps
from time import monotonic
from typing import Any

import torch

from sysmon.client.run import Run
from sysmon.instrumentation.adapter import FrameworkAdapter, guard_hook
from sysmon.instrumentation.context import context
from sysmon.instrumentation.pytorch.dynamo import is_tracing
from sysmon.instrumentation.pytorch.installation import install_patches


class Listener(FrameworkAdapter):
    """Emits the events of `model` and of every optimizer, until `remove` or the end of its `with` block.

    >>> with sysmon.Run("resnet50") as run, Listener(run, model):
    ...     train()
    """

    def __init__(self, run: Run, model: torch.nn.Module) -> None:
        super().__init__(run=run)
        self._run = run
        self._model: torch.nn.Module | None = model
        self._original_call: Any = None  # None if the model's class inherits `__call__`.
        self._patch_model_class(type(model))

    def remove(self) -> None:
        """Stop emitting events, and restore the `__call__` of the model's class."""
        self.deactivate()
        if self._model is None:
            return
        model_class = type(self._model)
        self._model = None
        if self._original_call:
            model_class.__call__ = self._original_call
        elif "__call__" in vars(model_class):
            del model_class.__call__

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @guard_hook
    def _patch_model_class(self, model_class: Any) -> None:
        # The class is patched, since a hook on the instance would be copied and pickled with the model.
        call = model_class.__call__
        self._original_call = vars(model_class).get("__call__")

        @wraps(call)
        def call_with_timing(module: Any, *arguments: Any, **options: Any) -> Any:
            if is_tracing() or module is not self._model:
                return call(module, *arguments, **options)
            start_time = monotonic()
            output = call(module, *arguments, **options)
            self._run.emit("forward_pass", seconds=monotonic() - start_time)
            return output

        install_patches()
        model_class.__call__ = call_with_timing
        self._outer_adapter = context.thread.adapter
        context.thread.adapter = self

    def on_batch(self, iteration: Any, samples: int | None, seconds: float, end_time: float) -> None:
        """Ignore the batch, since `run.batches` times the loader."""

    def on_backward_start(self, loss: Any) -> None:
        self._backward_start_time = monotonic()

    def on_backward_end(self) -> None:
        self._run.emit("backward_pass", seconds=monotonic() - self._backward_start_time)

    def on_optimizer_start(self) -> None:
        self._run.emit("gradient_calculation")
