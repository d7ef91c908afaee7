"""Infers the steps, epochs and phases of a hand-written PyTorch loop.

Hooks run after arithmetic has emptied the CPU's caches, where each call costs microseconds. So each hook
begins with a fast path for a steady loop, which `reporter.is_steady` enables and every boundary disables.
"""

from time import monotonic
from typing import Any

from torch import Tensor, is_grad_enabled

from sysmon.client.deferred_scalar import DeferredScalar
from sysmon.instrumentation.adapter import FrameworkAdapter
from sysmon.instrumentation.call_stack import CallSite, find_call_site, find_statement
from sysmon.instrumentation.context import context
from sysmon.instrumentation.pytorch.accumulation import BackwardPass
from sysmon.instrumentation.pytorch.classifier import EventClassifier
from sysmon.instrumentation.pytorch.dynamo import is_compiled_code
from sysmon.instrumentation.pytorch.loader_iteration import MAX_BUFFERED_BATCHES, BatchFetch, LoaderIteration
from sysmon.instrumentation.pytorch.loop_state import LoopState
from sysmon.instrumentation.pytorch.loss import (
    SCALING_NODES,
    ScriptLoss,
    count_dispatch_modes,
    count_function_modes,
    find_script_loss,
    get_jit_trace,
    read_value,
)
from sysmon.instrumentation.pytorch.run_selector import has_stepped
from sysmon.instrumentation.pytorch.training import find_reached_optimizers, has_real_parameters


class TrainingLoopDetector(FrameworkAdapter):
    """One for each thread."""

    reads_loss = True
    _has_any_optimizer = False  # In the process. Without one, backward passes are not training.

    def __init__(self) -> None:
        super().__init__(automatic=True)
        self._thread = context.thread
        self._reporter = self._thread.reporter
        self._classifier = EventClassifier(self._reporter)
        self._runs = self._classifier.runs
        self._optimizer_ids_by_site: dict[CallSite, frozenset[int]] = {}
        self._event_time = monotonic()  # The end of the latest fetch, pass or step.
        # For the fast path. It reuses one pass, whose site is that of the previous step's first.
        self._fast_path_pass = BackwardPass(None, None, ScriptLoss())
        self._sender: Any = None
        self._steps: Any = None
        self._primary: Any = None
        self._optimizer_id = 0

    def on_optimizer_created(self, optimizer: Any) -> None:
        TrainingLoopDetector._has_any_optimizer = True
        if not has_stepped(optimizer):  # `load_state_dict` calls this hook too.
            self._reporter.is_steady = False
            self._runs.add_new_optimizer(optimizer)
            self._optimizer_ids_by_site.clear()

    def on_iteration_start(self, iteration: LoaderIteration) -> None:
        iteration.opening_site = iteration.opening_site or find_statement()

    def on_fetch_start(self, iteration: LoaderIteration) -> None:
        state = self._runs.state
        is_same_training = state is not None and state.steps is self._steps
        may_repeat = not iteration.stack and not self._runs.has_new_optimizer and self._classifier.is_settled
        if (
            state
            and is_same_training
            and may_repeat
            and is_grad_enabled()
            and state.repeat_primary(iteration)
        ):
            self._primary = iteration
            self._reporter.is_steady = not self._sender.is_eager
            return
        self._classifier.begin_fetch(iteration)
        if state and is_same_training and state is self._runs.state and iteration is state.primary:
            self._resume_fast_path(state)

    def on_batch(
        self, iteration: LoaderIteration, samples: int | None, seconds: float, end_time: float
    ) -> None:
        self._event_time = end_time
        if iteration is self._primary and self._reporter.is_steady:
            iteration.unused_sizes.append(samples)
            self._steps.has_new_batch = True
            sender = self._sender
            if iteration.fetch_count == 1:
                sender.buffer.timings.extend(("first_batch", 1, seconds))
            sender.buffer.timings.extend(("data_wait", 1, seconds))
            if end_time >= sender.timing_deadline:
                sender.send_timings_if_due("data_wait", end_time)
            return
        self._classifier.add_fetch(
            iteration, BatchFetch(end_time - seconds, seconds, samples, iteration.fetch_count == 1)
        )

    def on_iteration_end(self, iteration: LoaderIteration) -> None:
        iteration.end_time = self._event_time = monotonic()
        is_complete = iteration is self._primary and not iteration.unused_sizes and not self._steps.passes
        if (
            is_complete
            and self._reporter.is_steady
            and self._optimizer_id
            and self._reporter.epoch is not None
        ):
            self._reporter.exit_training_phase(iteration.end_time)
        else:
            self._classifier.end_iteration(iteration)

    def on_backward_start(self, loss: Any) -> None:
        now = monotonic()
        forward_seconds = now - self._event_time
        self._event_time = now
        if self._reporter.is_steady:
            self._sender.buffer.timings.extend(("forward_pass", 1, forward_seconds))
            passes = self._steps.passes
            tensor: Any = loss[0] if loss else None
            if (
                self._optimizer_id
                and not passes
                and type(tensor) is Tensor
                and len(loss) == 1
                and not self._thread.has_loss_origin
                and not (count_dispatch_modes() or count_function_modes() or get_jit_trace())
                and type(tensor.grad_fn).__name__ not in SCALING_NODES
                and not tensor.ndim
            ):
                self._fast_path_pass.value = float(tensor.item()) if tensor.is_cpu else DeferredScalar(tensor)
                passes.append(self._fast_path_pass)
                return
        elif not self._has_any_optimizer:
            return
        else:
            if self._classifier.is_first_pass_without_loader():
                forward_seconds = 0.0
            passes = self._classifier.select_pass_list(now - forward_seconds)
            self._classifier.add_timing("forward_pass", forward_seconds)
        self._add_pass(passes, loss)

    def on_backward_end(self) -> None:
        now = monotonic()
        seconds = now - self._event_time
        self._event_time = now
        if self._reporter.is_steady:
            self._sender.buffer.timings.extend(("backward_pass", 1, seconds))
        elif self._has_any_optimizer:
            self._classifier.add_timing("backward_pass", seconds)

    def on_optimizer_start(self) -> None:
        now = monotonic()
        seconds = now - self._event_time
        self._event_time = now
        if self._reporter.is_steady:
            if self._steps.passes:
                self._sender.buffer.timings.extend(("gradient_calculation", 1, seconds))
        elif self._classifier.has_pending_passes:
            self._classifier.add_timing("gradient_calculation", seconds)

    def on_optimizer_end(self, optimizer: Any) -> None:
        reporter = self._reporter
        if reporter.is_steady and id(optimizer) == self._optimizer_id:
            steps = self._steps
            primary = self._primary
            passes = steps.passes
            if (
                len(passes) == 1
                and (backward_pass := passes[0]) is self._fast_path_pass
                and (primary is None or len(primary.unused_sizes) == primary.lookahead + 1)
            ):
                passes.clear()
                steps.has_new_batch = False
                steps.last_sizes[-1] = samples = primary and primary.unused_sizes.popleft()
                reporter.step += 1
                reporter.last_work_time = self._event_time = now = monotonic()
                sender = self._sender
                sender.buffer.metrics.extend((steps.loss_reporter.name, backward_pass.value, samples))
                sender.buffer.steps.extend((now, samples, reporter.step))
                if now >= sender.step_deadline:
                    sender.send_steps()
                    reporter.is_steady = reporter.is_steady and not sender.is_eager
                    if len(context.reporters) > 1:
                        context.close_idle_runs()
                return
        if has_stepped(optimizer) or has_real_parameters(optimizer):
            state = self._classifier.commit_training(optimizer)
            state.add_optimizer_step(optimizer)
            self._event_time = monotonic()
            self._update_fast_path(state, optimizer)
            context.close_idle_runs()

    def on_checkpoint(self) -> None:
        self._classifier.begin_checkpoint()

    def on_deactivate(self) -> None:
        """A framework's adapter takes over the thread's run."""
        self._classifier.reset()

    def _update_fast_path(self, state: LoopState, optimizer: Any) -> None:
        self._steps = state.steps
        loss_reporter = state.steps.loss_reporter
        is_single = len(state.steps.stepped_ids) == 1 and loss_reporter and loss_reporter.is_settled
        self._optimizer_id = id(optimizer) if is_single else 0
        self._resume_fast_path(state)

    def _resume_fast_path(self, state: LoopState) -> None:
        self._sender = sender = self._reporter.sender
        self._primary = state.primary
        self._reporter.is_steady = bool(
            sender
            and not sender.is_eager
            and self._reporter.phase == "train"
            and self._classifier.is_settled
            and not self._runs.has_recent_optimizer
            and not state.polls_epoch
            and not (state.primary and (state.primary.is_exhausted or state.primary.lookahead is None))
        )

    def _add_pass(self, passes: list[BackwardPass], roots: Any) -> None:
        loss = roots if type(roots) is ScriptLoss else find_script_loss(roots)
        # An optimizer's closure evaluates the same loss repeatedly, and its `step` returns the first.
        if len(passes) >= MAX_BUFFERED_BATCHES or (passes and self._thread.optimizer_depth):
            return
        site, code = find_call_site()
        if not passes:
            self._fast_path_pass.site = site
        value = None if loss.tensor is None else read_value(loss.tensor)
        loss = loss._replace(tensor=None, is_compiled=loss.is_compiled and is_compiled_code(code))
        passes.append(BackwardPass(value, site, loss, self._find_optimizer_ids(site, roots)))

    def _find_optimizer_ids(self, site: CallSite, roots: Any) -> frozenset[int]:
        """Walking the autograd graph takes milliseconds, so it is done once for each line that needs it."""
        if (optimizer_ids := self._optimizer_ids_by_site.get(site)) is None:
            optimizers = self._runs.get_optimizers()
            is_ambiguous = len(optimizers) > 1 and type(roots) is not ScriptLoss
            optimizer_ids = find_reached_optimizers(roots, optimizers) if is_ambiguous else frozenset()
            self._optimizer_ids_by_site[site] = optimizer_ids
        return optimizer_ids
