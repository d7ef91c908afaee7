"""The position of one training's hand-written loop."""

from time import monotonic
from typing import Any

from sysmon.instrumentation.call_stack import CallStack, StackMatcher, capture_call_stack
from sysmon.instrumentation.pytorch.accumulation import BackwardPass
from sysmon.instrumentation.pytorch.epochs import EpochTracker
from sysmon.instrumentation.pytorch.evaluation import EvaluationTracker
from sysmon.instrumentation.pytorch.loader_iteration import LoaderIteration
from sysmon.instrumentation.pytorch.steps import StepCounter
from sysmon.instrumentation.pytorch.training import Training
from sysmon.instrumentation.training_reporter import TrainingReporter
from sysmon.protocol import note_codes


class LoopState:
    """`primary` is the iteration that defines the epoch. Other loaders that feed the steps are secondary."""

    def __init__(self, reporter: TrainingReporter) -> None:
        self.reporter = reporter
        self.training = Training(reporter)
        self.steps = StepCounter(self.training)
        self.epochs = EpochTracker(reporter)
        self.evaluations = EvaluationTracker(reporter, self.epochs)
        self.primary: LoaderIteration | None = None
        self.polls_epoch = False  # The iteration may outlast an epoch, so the number is read at each pass.
        self.batches_per_step = 1  # The most that were fetched ahead of an optimizer step.
        self.is_finished = False
        self._matcher: StackMatcher | None = None  # For the lines that began `primary`.
        self._has_spanning_iteration = False  # One has outlasted an epoch.
        self._secondary: LoaderIteration | None = None  # The one that was fetched from last.

    def is_mid_epoch(self) -> bool:
        primary = self.primary
        if not primary or primary.is_abandoned:
            return False
        return bool(primary.unused_sizes) or not (primary.is_exhausted or self.steps.is_step_complete)

    def has_pending_batch(self) -> bool:
        """Return whether the training has fetched a batch that the next backward pass will use."""
        if not (primary := self.primary) or primary.is_abandoned:
            return False
        lookahead = 0 if primary.is_exhausted else primary.lookahead or 0
        return len(primary.unused_sizes) > self.steps.count_pending_batches() + lookahead

    def is_between_epochs(self) -> bool:
        """Return whether the training loader is done, so that a backward pass can't be for its batches."""
        primary = self.primary
        if not primary or primary.is_abandoned:
            return primary is not None
        return primary.is_exhausted and not primary.unused_sizes and self.steps.is_step_complete

    def has_training_sites(self, iteration: LoaderIteration) -> bool:
        """Return whether `iteration` was started by the same lines as the training's latest one."""
        primary = self.primary
        return bool(
            primary and primary.stack and iteration.stack and primary.stack.sites == iteration.stack.sites
        )

    def is_next_epoch(self, iteration: LoaderIteration) -> bool:
        """Return whether a new iteration certainly continues the training, before any of its steps."""
        primary = self.primary
        stack = iteration.stack
        if not primary or not stack or not self.has_training_sites(iteration):
            return False
        if primary.lookahead and not stack.is_direct and self.has_pending_batch():
            return False  # A prefetcher is reading ahead across the epoch boundary.
        return primary.loader() is iteration.loader() and not self.epochs.is_restart(stack)

    def enter_training(self, start_time: float | None = None) -> None:
        if self.reporter.phase != "train":
            self.evaluations.end_phase(start_time)
            self.reporter.enter_phase("train", start_time)

    def begin_evaluation(self, iteration: LoaderIteration, end_time: float | None = None) -> None:
        if self.reporter.phase == "train":
            self.training.flush_losses()
        if (stack := iteration.stack) and not iteration.role:
            is_other_epoch = self.epochs.get_script_epoch(stack) not in (None, self.reporter.epoch)
            is_loop_over = self.primary and self.primary.is_exhausted and self.primary.is_for_statement
            if (
                is_loop_over
                or self.epochs.is_after_training(stack)
                or (is_other_epoch and self.reporter.epoch is not None)
            ):
                self._flush_primary()
        self.evaluations.report_batches(iteration, end_time)

    def begin_primary(self, iteration: LoaderIteration, stack: CallStack) -> None:
        fetches = iteration.fetches
        start_time = fetches[0].start_time if fetches else monotonic() - iteration.opening_seconds
        self.evaluations.end_phase(start_time)
        previous = self.primary
        self._flush_primary()
        if previous:
            previous.role = "secondary"
        is_new_epoch = bool(previous) and self.epochs.get_script_epoch(stack) != self.reporter.epoch
        is_complete = previous and (previous.is_exhausted or previous.fetch_count > 1)
        if self.reporter.phase and (is_new_epoch or is_complete):
            self.reporter.exit_phase(end_time=min(start_time, self._get_primary_end_time()))
        self.primary = iteration
        iteration.role = "train"
        self._matcher = iteration.stack and StackMatcher(iteration.stack)
        if previous and previous.lookahead == 0 and previous.is_direct and iteration.is_direct:
            iteration.lookahead = 0
        self.evaluations.add_training_loader(iteration)
        if self.epochs.enter_script_epoch(stack, start_time):
            is_aligned = is_new_epoch and not self._has_spanning_iteration
            self.polls_epoch = not (iteration.is_for_statement or is_aligned)
        else:
            self.polls_epoch = False
            self.epochs.count_epoch(iteration, previous, start_time)
        totals = iteration.get_totals()
        if previous and previous.is_exhausted and previous.loader() is iteration.loader():
            totals.setdefault("batches", previous.fetch_count)
        self.reporter.enter_phase("train", start_time, **totals)
        self.report_fetches(iteration)

    def repeat_primary(self, iteration: LoaderIteration) -> bool:
        """A shortcut for `begin_primary` when short epochs follow each other with nothing in between."""
        previous = self.primary
        reporter = self.reporter
        if (
            not previous
            or not self._matcher
            or previous.settings is not iteration.settings
            or previous.end_time is None
            or reporter.phase
            or reporter.epoch is None
            or previous.lookahead != 0
            or self.polls_epoch
            or self.evaluations.tail
            or self.steps.passes
            or self.epochs.ignores_script
            or not (stack := self._matcher.match_stack())
        ):
            return False
        epoch = reporter.epoch + 1
        if stack.epoch != (epoch if stack.epoch_loop else None) or "batches" not in iteration.settings.totals:
            return False
        previous.role = "secondary"
        iteration.role = "train"
        self.primary = iteration
        iteration.stack = stack
        iteration.lookahead = 0
        start_time = monotonic() - iteration.opening_seconds
        reporter.begin_next_training_epoch(epoch, start_time, iteration.settings.totals)
        return True

    def end_primary(self) -> None:
        """The loader is exhausted, but the script may still hold batches or gradients."""
        self.epochs.number_finished_stream()
        self._exit_if_complete()

    def report_fetches(self, iteration: LoaderIteration) -> None:
        while iteration.fetches:
            fetch = iteration.fetches.popleft()
            if iteration is self.primary:
                self.reporter.add_data_wait(fetch.seconds, is_first=fetch.is_first)
                self.steps.has_new_batch = True
            else:
                self.reporter.add_secondary_wait(fetch.seconds)
                self._secondary = iteration
            iteration.unused_sizes.append(fetch.samples)

    def select_primary(self, candidates: list[LoaderIteration]) -> LoaderIteration | None:
        """Return the iteration that replaces `primary`, given those that fed an optimizer step."""
        primary = self.primary
        if primary and not primary.is_abandoned:
            is_restarted = any(candidate.loader() is primary.loader() for candidate in candidates)
            if self.has_pending_batch() or not (
                primary.is_exhausted or is_restarted or self._has_exited_primary_loop(candidates)
            ):
                return None
        evaluation = self.evaluations.iteration
        if not candidates and evaluation and evaluation.is_direct and not evaluation.is_abandoned:
            return evaluation if evaluation.fetches else None  # The step is in that iteration's loop.
        return max(reversed(candidates), key=_rank_candidate, default=None)

    def add_passes(self, passes: list[BackwardPass], start_time: float | None) -> None:
        """Add backward passes that were tentative. The first forward pass began at `start_time`."""
        primary = self.primary
        is_consumed = primary and primary.is_exhausted and not primary.unused_sizes
        has_other_source = self.polls_epoch or self._has_secondary_batch()
        if passes and is_consumed and self.steps.is_step_complete and not has_other_source:
            # As with `itertools.cycle`: the batches no longer come from the loader.
            self.evaluations.end_phase(start_time)
            self.reporter.end_epoch()
            self.primary = None
        if passes:
            self.enter_training(start_time)
            self.steps.passes.extend(passes)
            self.training.has_backward_pass = True
        if not self.primary and not self.reporter.step:
            self.epochs.find_training_loop(capture_call_stack())
            self.polls_epoch = self.reporter.epoch is not None  # A validation has read the epoch number.

    def poll_epoch(self, stack: CallStack, start_time: float | None) -> None:
        epoch = self.epochs.get_script_epoch(stack)
        if epoch is not None and epoch != self.reporter.epoch:
            self.evaluations.end_phase(start_time)
            self._has_spanning_iteration = True
            if self.steps.passes:
                self.enter_training(self.reporter.last_work_time)
            self.steps.flush(self.primary)
            self.reporter.exit_phase(end_time=self.reporter.last_work_time)
            self.epochs.enter_script_epoch(stack, start_time or self.reporter.last_work_time)

    def add_optimizer_step(self, optimizer: Any) -> None:
        steps = self.steps
        primary = self.primary
        self.training.has_backward_pass |= bool(steps.passes)
        if not steps.passes and not steps.is_new_step(optimizer):
            steps.stepped_ids.add(id(optimizer))
        else:
            self.enter_training()
            source = primary
            if self._has_secondary_batch() and not (primary and steps.has_new_batch):
                source = self._secondary
            elif self._secondary:
                self._secondary.unused_sizes.clear()
            if source:
                self.batches_per_step = max(self.batches_per_step, len(source.unused_sizes))
            steps.add_optimizer_step(optimizer, source)
        self._exit_if_complete()

    def finish_training(self) -> None:
        self.is_finished = True
        self.evaluations.end_phase()
        self._flush_primary()
        if self.training.has_backward_pass and not self.reporter.step:
            self.reporter.add_note(note_codes.NO_OPTIMIZER_STEPS)

    def _has_secondary_batch(self) -> bool:
        return bool(self._secondary and self._secondary.unused_sizes)

    def _has_exited_primary_loop(self, candidates: list[LoaderIteration]) -> bool:
        """After a `break` the iterator may live on, in a variable or a loader with persistent workers."""
        if self.steps.has_new_batch or not (self.primary and self.primary.is_direct):
            return False
        return any(candidate.is_direct for candidate in candidates)

    def _get_primary_end_time(self) -> float:
        end_time = self.primary and self.primary.end_time
        return max(end_time or 0.0, self.reporter.last_work_time)

    def _flush_primary(self) -> None:
        if self.steps.passes:
            self.enter_training(self.reporter.last_work_time)
        if self.reporter.phase == "train":
            self.steps.flush(self.primary)
        if self.primary:
            self.primary.unused_sizes.clear()  # Fetched before a `break`, and never used.

    def _exit_if_complete(self) -> None:
        primary = self.primary
        if not primary or not primary.is_exhausted or not self.steps.is_step_complete:
            return
        if primary.is_direct and primary.lookahead == 0 and self.training.has_backward_pass:
            primary.unused_sizes.clear()  # The script skipped the last batches.
        if not primary.unused_sizes and self.reporter.phase == "train":
            self.training.flush_losses()
            self.reporter.exit_phase()


def _rank_candidate(iteration: LoaderIteration) -> tuple[bool, int, bool]:
    """Of several loaders that feed one step, the longest defines the epoch, and the others are cycled."""
    return not iteration.is_abandoned, iteration.get_totals().get("batches", 0), iteration.is_finite
