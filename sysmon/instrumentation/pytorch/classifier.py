"""Decides whether a loader's batches and a backward pass are training or evaluation.

That shows only in what follows: they are training if an optimizer steps. Until then the events are buffered,
and they are reported later with their own times.
"""

from typing import Any

import torch

from sysmon.instrumentation.call_stack import CallStack, Loop, capture_call_stack
from sysmon.instrumentation.pytorch.accumulation import BackwardPass
from sysmon.instrumentation.pytorch.loader_iteration import MAX_BUFFERED_BATCHES, BatchFetch, LoaderIteration
from sysmon.instrumentation.pytorch.loop_state import LoopState
from sysmon.instrumentation.pytorch.run_selector import RunSelector
from sysmon.instrumentation.training_reporter import TrainingReporter

_MIN_EVALUATION_BATCHES = 3  # A prefetcher takes up to two batches before the first backward pass.
_MAX_UNCLASSIFIED = 16  # Bounds the memory in a thread that only loads data.


class EventClassifier:
    def __init__(self, reporter: TrainingReporter) -> None:
        self._reporter = reporter
        self.runs = RunSelector(self._reporter, self._finish_training)
        self._unclassified: list[LoaderIteration] = []  # Fetched from, with no role yet. Oldest first.
        self._tentative_passes: list[BackwardPass] = []  # They may belong to an evaluation or a new run.
        self._tentative_timings: list[tuple[str, float]] = []
        self._tentative_start_time = 0.0
        self._tentative_loops: tuple[Loop, ...] = ()
        self._is_tentative = False  # Whether the latest backward pass is.

    @property
    def is_settled(self) -> bool:
        return not self._unclassified and not self._tentative_passes

    @property
    def has_pending_passes(self) -> bool:
        return bool(self._tentative_passes or (self.runs.state and self.runs.state.steps.passes))

    def begin_fetch(self, iteration: LoaderIteration) -> None:
        state = self.runs.state
        if iteration.role == "secondary":
            return
        if iteration.role == "evaluate" and state:
            self._discard_tentative()
            state.begin_evaluation(iteration)
        elif state and iteration is state.primary:
            self._classify_finished(iteration)
            state.enter_training()
        elif not iteration.stack:
            self._begin_iteration(iteration)
        elif self._is_evaluating(iteration):
            self._report_evaluation(iteration)

    def add_fetch(self, iteration: LoaderIteration, fetch: BatchFetch) -> None:
        iteration.fetches.append(fetch)
        if iteration.role in ("train", "secondary") and self.runs.state:
            self.runs.state.report_fetches(iteration)
        elif iteration.role != "evaluate" and iteration not in self._unclassified:
            self._reporter.is_steady = False
            self._unclassified = [*self._unclassified[-_MAX_UNCLASSIFIED:], iteration]

    def end_iteration(self, iteration: LoaderIteration) -> None:
        state = self.runs.state
        if state and iteration is state.primary:
            state.end_primary()
        elif (
            iteration in self._unclassified and not self._tentative_passes and not self._may_train(iteration)
        ):
            self._report_evaluation(iteration)
        if (state := self.runs.state) and iteration is state.evaluations.iteration:
            state.evaluations.end_phase()

    def begin_checkpoint(self) -> None:
        self._classify_finished(None)
        if self.runs.state:
            self.runs.state.training.flush_losses()

    def reset(self) -> None:
        self._finish_training()
        self._unclassified = []
        self._discard_tentative()
        self._reporter.is_steady = False

    def add_timing(self, event: str, seconds: float) -> None:
        if not self._is_tentative:
            self._reporter.add_timing(event, seconds)
        elif len(self._tentative_timings) < 3 * MAX_BUFFERED_BATCHES:
            self._tentative_timings.append((event, seconds))

    def is_first_pass_without_loader(self) -> bool:
        """Nothing shows when such a pass's forward pass began: the time before it may all be start-up."""
        if self._unclassified or self._tentative_passes:
            return False
        return not self.runs.is_training or self.runs.find_successor() is not None

    def select_pass_list(self, forward_start_time: float) -> list[BackwardPass]:
        """Return the list for a backward pass: the training's if it certainly belongs there."""
        runs = self.runs
        state = runs.state
        if state and runs.is_training and not self._tentative_passes and runs.find_successor() is None:
            has_rival = self._unclassified or state.evaluations.iteration
            is_certain = state.has_pending_batch() or not (has_rival or state.is_between_epochs())
            stack = capture_call_stack() if is_certain and state.polls_epoch else None
            if is_certain and not (stack and state.epochs.is_restart(stack)):
                if stack:
                    state.poll_epoch(stack, forward_start_time)
                self._is_tentative = False
                state.enter_training(forward_start_time)
                return state.steps.passes
        self._is_tentative = True
        if not self._tentative_passes:
            self._tentative_start_time = forward_start_time
            self._tentative_loops = capture_call_stack().loops
        if not state and runs.has_new_optimizer:
            runs.open_run()  # So that an exception in the first step is recorded.
        return self._tentative_passes

    def commit_training(self, optimizer: Any) -> LoopState:
        """Report the buffered events as training. `optimizer` is None if none has stepped for them."""
        runs = self.runs
        passes = self._tentative_passes
        timings = self._tentative_timings
        candidates = self._unclassified
        start_time = self._tentative_start_time if passes else None
        self._discard_tentative()
        self._unclassified = []
        self._is_tentative = False
        # A look at the data, outside any loop, is not what the step trained on.
        candidates = [
            candidate
            for candidate in candidates
            if not candidate.is_abandoned or (candidate.stack and candidate.stack.loops)
        ]
        if optimizer is None:
            optimizer = runs.guess_optimizer()
        if optimizer is None:
            state = runs.open_run()
        else:
            state = runs.select_training(optimizer, has_new_loader=bool(candidates))
        primary = state.select_primary(candidates)
        if primary or state.polls_epoch:
            stack = primary.stack if primary and primary.is_direct and primary.stack else capture_call_stack()
            if state.epochs.is_restart(stack):
                primary = primary or state.primary
                state = runs.restart_training()
            if primary:
                state.begin_primary(primary, stack)
            else:
                state.poll_epoch(stack, start_time)
        for iteration in candidates:
            if iteration is primary:
                continue
            if state.primary and iteration.loader() is state.primary.loader():
                self._unclassified.append(iteration)  # A prefetcher has already started the next epoch.
            else:
                iteration.role = "secondary"
                state.report_fetches(iteration)
        state.add_passes(passes, start_time)
        for event, seconds in timings:
            self._reporter.add_timing(event, seconds)
        return state

    def _finish_training(self) -> None:
        self._classify_finished(None)
        if self._tentative_passes and not self.runs.is_training:
            self.commit_training(None)
        self.runs.finish_training()

    def _discard_tentative(self) -> None:
        self._tentative_passes = []
        self._tentative_timings = []

    def _begin_iteration(self, iteration: LoaderIteration) -> None:
        """Classify an iteration at its first fetch, if that is already possible."""
        iteration.stack = stack = capture_call_stack()
        iteration.watch_for_break()
        if self._tentative_passes:
            self._resolve_tentative(stack)
        self._classify_finished(iteration)
        state = self.runs.state
        if not torch.is_grad_enabled():
            self._report_evaluation(iteration)
        elif state and state.is_next_epoch(iteration):
            may_be_new_training = self.runs.has_new_optimizer and state.epochs.get_script_epoch(stack) is None
            if not may_be_new_training and self.runs.find_successor() is None:
                state.begin_primary(iteration, stack)

    def _resolve_tentative(self, stack: CallStack) -> None:
        """Another iteration begins, at `stack`, between a tentative backward pass and its step."""
        runs = self.runs
        if any(candidate.is_exhausted and candidate.is_direct for candidate in self._unclassified):
            return
        is_starting = runs.guess_optimizer() is not None or not runs.is_training
        is_continuing = runs.state and any(map(runs.state.has_training_sites, self._unclassified))
        if is_continuing or (
            is_starting and self._tentative_loops and self._tentative_loops[-1] in stack.loops
        ):
            self.commit_training(None)
        elif not self._unclassified and not self._tentative_loops:  # A check of the gradients.
            self._discard_tentative()

    def _is_evaluating(self, iteration: LoaderIteration) -> bool:
        """Return whether the script has fetched far more batches than a step takes, with no backward pass."""
        state = self.runs.state
        if self._tentative_passes or not state or not self.runs.is_training:
            return False
        return iteration.fetch_count >= max(_MIN_EVALUATION_BATCHES, 2 * state.batches_per_step + 1) and (
            not self._may_train(iteration)
        )

    def _may_train(self, iteration: LoaderIteration) -> bool:
        """Return whether batches may have been collected, or skipped, for backward passes still to come."""
        if iteration.is_exhausted and iteration.is_direct:
            return False
        state = self.runs.state
        if not state or not self.runs.is_training or self.runs.find_successor() is not None:
            return True
        return state.has_training_sites(iteration) and iteration.fetch_count <= state.batches_per_step

    def _classify_finished(self, fetching: LoaderIteration | None) -> None:
        """The script moved on to `fetching` or a checkpoint, with no step on the unclassified iterations."""
        for iteration in self._unclassified[:]:
            is_finished = iteration.is_exhausted or iteration.is_abandoned
            if iteration is fetching or not (is_finished or iteration.fetch_count >= _MIN_EVALUATION_BATCHES):
                continue
            if self._tentative_passes and self._is_accumulating(iteration):
                self.commit_training(None)
            elif is_finished and not iteration.is_looped_over and not iteration.is_exhausted:
                if not self._tentative_passes:
                    self._unclassified.remove(iteration)
            elif is_finished or (self.runs.state and self.runs.is_training and not self._tentative_passes):
                self._report_evaluation(iteration, iteration.end_time)
                if self.runs.state:
                    self.runs.state.evaluations.end_phase(iteration.end_time)
        if self.runs.state and self.runs.state.evaluations.iteration and fetching:
            self._discard_tentative()
            self.runs.state.evaluations.end_phase()

    def _is_accumulating(self, iteration: LoaderIteration) -> bool:
        """An epoch may be shorter than one accumulation. A validation with gradients has other lines."""
        if self.runs.state and self.runs.state.has_training_sites(iteration):
            return True
        return self.runs.has_new_optimizer and (
            not self.runs.is_training or self.runs.find_successor() is not None
        )

    def _report_evaluation(self, iteration: LoaderIteration, end_time: float | None = None) -> None:
        """Before the first step, only a pass with gradients disabled is evaluation, and not preprocessing."""
        if iteration in self._unclassified:
            self._unclassified.remove(iteration)
        self._discard_tentative()
        runs = self.runs
        successor = runs.find_successor()
        is_preprocessing = iteration.fetch_count and (successor is not None or not self.runs.is_training)
        if is_preprocessing or not (runs.state or runs.has_new_optimizer or self.runs.is_training):
            return
        state = (
            runs.select_training(successor, has_new_loader=True) if successor is not None else runs.open_run()
        )
        state.begin_evaluation(iteration, end_time)
