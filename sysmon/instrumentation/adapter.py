"""The base class of the framework integrations."""

from collections.abc import Callable
from functools import wraps
from time import monotonic
from typing import Any, TypeVar, cast

from sysmon.client.run import Run
from sysmon.instrumentation.context import context
from sysmon.instrumentation.training_reporter import TrainingReporter

F = TypeVar("F", bound=Callable[..., None])
_MAX_BUFFERED_WAITS = 1024


def guard_hook(method: F) -> F:
    """Decorate an adapter's hook so that it never raises, and is skipped while the adapter is disabled."""

    @wraps(method)
    def call_guarded(self: "FrameworkAdapter", *arguments: Any, **options: Any) -> None:
        if context.has_failed or (self.is_automatic and context.is_auto_attach_disabled):
            return
        try:
            method(self, *arguments, **options)
        except Exception as error:
            context.handle_failure(error)

    return cast(F, call_guarded)


def _list_unread_iterations() -> list[Any]:
    """Return the iterations whose first batch is still to come. Its wait includes their creation."""
    return [
        iteration
        for iteration in context.thread.new_iterations
        if not (iteration.fetch_count or iteration.is_exhausted or iteration.is_abandoned)
    ]


class FrameworkAdapter:
    """Reports to `run`, else to the script's open run, else to a new run called `name`."""

    reads_loss = False  # Whether `on_backward_start` uses its argument.

    def __init__(self, name: str | None = None, *, run: Run | None = None, automatic: bool = False) -> None:
        super().__init__()
        self.name = name
        self.run = run
        self.is_automatic = automatic  # `sysmon run` attached it, not the script.
        if not automatic:
            context.is_auto_attach_disabled = True
        self._outer_adapter: FrameworkAdapter | None = None
        self._waits: list[tuple[float, bool]] = []  # Seconds, and whether the batch was a loader's first.
        self._fetched_samples: int | None = None

    @property
    def reporter(self) -> TrainingReporter:
        """It belongs to the thread, so a callback that is copied or pickled carries no run state."""
        return context.thread.reporter

    def activate(self) -> None:
        """Receive this thread's PyTorch events, and open the run."""
        thread = context.thread
        if thread.adapter is not self:
            if thread.adapter and thread.adapter is thread.default_adapter:
                thread.adapter.on_deactivate()
                thread.adapter = None
            self._outer_adapter = thread.adapter
            thread.adapter = self
        reporter = thread.reporter
        reporter.is_training_over = lambda: False
        reporter.open_run(self.name, self.run or (None if reporter.run else context.find_script_run()))
        self.discard_waits()

    def deactivate(self) -> None:
        thread = context.thread
        if thread.adapter is self:
            thread.adapter = self._outer_adapter
            self._outer_adapter = None
            thread.reporter.is_training_over = lambda: True

    def discard_waits(self) -> None:
        self._waits = []
        self._fetched_samples = None

    def get_wait_start_time(self) -> float:
        """A framework creates its iterator, and may fetch from it, before it announces the phase."""
        opening_seconds: float = sum(iteration.opening_seconds for iteration in _list_unread_iterations())
        return monotonic() - opening_seconds - sum(seconds for seconds, _ in self._waits)

    def report_waits(self) -> bool:
        """Report the buffered data waits. Return False if no batch came from a PyTorch loader."""
        waits = self._waits
        self._waits = []
        for seconds, is_first in waits:
            self.reporter.add_data_wait(seconds, is_first=is_first)
        return bool(waits)

    def pop_samples(self) -> int | None:
        """Return the samples fetched since the previous call."""
        samples = self._fetched_samples
        self._fetched_samples = None
        return samples

    # PyTorch's patches call the rest on the active adapter. `iteration` is a `LoaderIteration`.

    def on_iteration_start(self, iteration: Any) -> None:
        """An iterator over a loader was created or reset."""
        context.thread.new_iterations = [*_list_unread_iterations(), iteration]

    def on_fetch_start(self, iteration: Any) -> None:
        """A batch is about to be fetched."""

    def on_batch(self, iteration: Any, samples: int | None, seconds: float, end_time: float) -> None:
        """A batch was fetched in `seconds`."""
        if len(self._waits) < _MAX_BUFFERED_WAITS:
            self._waits.append((seconds, iteration.fetch_count == 1))
        if samples is not None:
            self._fetched_samples = (self._fetched_samples or 0) + samples

    def on_iteration_end(self, iteration: Any) -> None:
        """The loader is exhausted."""

    def on_optimizer_created(self, optimizer: Any) -> None:
        """An optimizer is being constructed or unpickled. It has no parameters yet."""

    def on_backward_start(self, loss: Any) -> None:
        """`loss` is the tuple of root tensors, or a `ScriptLoss`."""

    def on_backward_end(self) -> None:
        """The gradients are computed, or queued on the device."""

    def on_optimizer_start(self) -> None:
        """The gradients are about to be applied."""

    def on_optimizer_end(self, optimizer: Any) -> None:
        """The weights are updated."""

    def on_checkpoint(self) -> None:
        """A save is about to start."""
