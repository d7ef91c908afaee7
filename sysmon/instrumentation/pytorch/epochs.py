"""Numbers a hand-written loop's epochs: as the script does if it can be read, otherwise from 0."""

from sysmon.instrumentation.call_stack import CallStack, Loop
from sysmon.instrumentation.pytorch.loader_iteration import LoaderIteration
from sysmon.instrumentation.training_reporter import TrainingReporter
from sysmon.protocol import note_codes


class EpochTracker:
    """One for each run."""

    def __init__(self, reporter: TrainingReporter) -> None:
        self.loop: Loop | None = None  # The script's loop over epochs, or its outermost training loop.
        self.outer_loops: tuple[Loop, ...] = ()  # Around the first optimizer's creation, as in a sweep.
        self.ignores_script = False  # Its numbers repeat within this run.
        self._reporter = reporter
        self._is_unnumbered = False  # A first pass over a stream is in progress, and may never end.

    def get_script_epoch(self, stack: CallStack) -> int | None:
        """A loop over epochs inside the training's own loop belongs to something else, such as a probe."""
        is_inner_loop = self.is_script_loop(stack.loops) and stack.epoch_loop != self.loop
        return None if self.ignores_script or is_inner_loop else stack.epoch

    def is_script_loop(self, loops: tuple[Loop, ...]) -> bool:
        return self.loop is not None and self.loop.epoch_variable is not None and self.loop in loops

    def is_restart(self, stack: CallStack) -> bool:
        """Return whether the script has gone back to an epoch that was already reported."""
        epoch = self.get_script_epoch(stack)
        last_epoch = self._reporter.last_epoch
        if epoch is None or last_epoch is None:
            return False
        return epoch < last_epoch or (epoch == last_epoch and stack.epoch_loop != self.loop)

    def is_current_loop(self, stack: CallStack) -> bool:
        """Return whether `stack` is in the training's loop over epochs, or in any before the first step."""
        if self.loop is None:
            return not self._reporter.step
        return (
            stack.epoch_loop == self.loop and self._reporter.epoch is not None and not self.is_restart(stack)
        )

    def find_training_loop(self, stack: CallStack) -> None:
        """Set `loop` from the stack of a training's first step or iteration."""
        inner_loops = [loop for loop in stack.loops if loop not in self.outer_loops]
        self.loop = stack.epoch_loop or (inner_loops[-1] if inner_loops else self.loop)

    def is_after_training(self, stack: CallStack) -> bool:
        return self.loop is not None and self.loop not in stack.loops

    def enter_script_epoch(self, stack: CallStack, start_time: float | None) -> bool:
        """Return False if `stack` has no epoch number."""
        if (epoch := self.get_script_epoch(stack)) is None:
            return False
        self.loop = stack.epoch_loop
        self._reporter.begin_epoch(epoch, start_time)
        return True

    def count_epoch(
        self, iteration: LoaderIteration, previous: LoaderIteration | None, start_time: float
    ) -> None:
        """Begin the next epoch for a new iteration over the training loader, if that is what it means."""
        if iteration.stack and self.is_script_loop(iteration.stack.loops) and not self.ignores_script:
            return
        if iteration.stack:
            self.find_training_loop(iteration.stack)
        if previous and previous.fetch_count <= 1 and not previous.is_exhausted:
            return  # The script calls `next(iter(loader))` for each batch.
        if iteration.fetch_count == 1 and iteration.is_abandoned:
            return
        self.number_finished_stream()
        if iteration.is_finite or previous:
            self._reporter.begin_epoch(self._get_next_number(), start_time)
        else:
            self._is_unnumbered = True

    def number_finished_stream(self) -> None:
        """The analysis assigns the phases that had no epoch to an epoch that it first sees at its end."""
        if self._is_unnumbered:
            self._is_unnumbered = False
            self._reporter.epoch = self._reporter.last_epoch = self._get_next_number()

    def _get_next_number(self) -> int:
        self._reporter.add_note(note_codes.EPOCHS_FROM_LAUNCH)
        last_epoch = self._reporter.last_epoch
        return 0 if last_epoch is None else last_epoch + 1
