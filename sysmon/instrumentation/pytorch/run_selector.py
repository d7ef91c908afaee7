"""Decides which run a thread's optimizer steps belong to."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from sysmon.instrumentation.call_stack import Loop, capture_call_stack
from sysmon.instrumentation.context import context
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.pytorch.loop_state import LoopState
from sysmon.instrumentation.training_reporter import TrainingReporter
from sysmon.protocol import note_codes

# A script that fits a new model every few milliseconds, as meta-learning does, has no use for a run each, and
# would be slowed by them. After this many consecutive trainings shorter than a second, they share a run.
_MAX_SHORT_RUNS = 64
_SHORT_RUN_SECONDS = 1.0

_states: IdentityMap[LoopState] = IdentityMap()  # By optimizer, for all threads.
_creation_loops: IdentityMap[tuple[Loop, ...]] = IdentityMap()  # Likewise.


def has_stepped(optimizer: Any) -> bool:
    return _states.get(optimizer) is not None


class RunSelector:
    """`before_close` reports what is still buffered when something else closes the run."""

    def __init__(self, reporter: TrainingReporter, before_close: Callable[[], None]) -> None:
        self.state: LoopState | None = None  # Of the open run.
        self._reporter = reporter
        self._before_close = before_close
        # Optimizers that have yet to step, with the progress at their creation. None inside an epoch.
        self._new_optimizers: IdentityMap[tuple[int, int] | None] = IdentityMap()
        self._run_count = 0
        self._short_run_count = 0
        self._training_start_time = monotonic()

    @property
    def has_new_optimizer(self) -> bool:
        return bool(self._new_optimizers.by_id)

    @property
    def has_recent_optimizer(self) -> bool:
        """Whether one was created since the last step, and may be about to start another training."""
        return self.has_new_optimizer and self._get_progress() in self._new_optimizers.by_id.values()

    @property
    def is_training(self) -> bool:
        """Whether the open run has had a step, or a backward pass that is certainly for one."""
        return bool(self._reporter.step or (self.state and self.state.training.has_backward_pass))

    def add_new_optimizer(self, optimizer: Any) -> None:
        loops = capture_call_stack().loops
        is_inside_epoch = self.state is not None and self.state.epochs.is_script_loop(loops)
        self._new_optimizers.set(optimizer, None if is_inside_epoch else self._get_progress())
        _creation_loops.set(optimizer, loops)

    def get_optimizers(self) -> list[Any]:
        """Return the optimizers that a backward pass in this thread may be for."""
        if not self.state and not self.has_new_optimizer:  # Another thread created them.
            return _creation_loops.get_keys()
        known = self.state.training.optimizers.get_keys() if self.state else []
        return known + self._new_optimizers.get_keys()

    def open_run(self) -> LoopState:
        if not self.state:
            self._reporter.open_run()
            self.state = LoopState(self._reporter)
            self._reporter.before_close = self._before_close
            self._reporter.is_training_over = self._is_training_over
        return self.state

    def finish_training(self) -> None:
        state = self.state
        self.state = None
        self._reporter.before_close = None
        if state:
            state.finish_training()

    def find_successor(self) -> Any:
        """Return an optimizer that was created since the last step, for another model than the run's."""
        for optimizer in reversed(self._new_optimizers.get_keys()) if self._new_optimizers.by_id else ():
            is_recent = self._new_optimizers.get(optimizer) == self._get_progress()
            if is_recent and self._is_new_training(optimizer, has_new_loader=False):
                return optimizer
        return None

    def guess_optimizer(self) -> Any:
        """Return the new optimizer that backward passes with no step are most likely for, or None."""
        if self.state and self.state.training.has_optimizer:
            return self.find_successor()
        return next(reversed(self._new_optimizers.get_keys()), None)

    def select_training(self, optimizer: Any, *, has_new_loader: bool) -> LoopState:
        """Return the state for `optimizer`, which continues the run, starts one, or takes a thread's."""
        owner = _states.get(optimizer)
        if owner and owner is self.state:
            return owner
        if not owner:
            if self._is_new_training(optimizer, has_new_loader=has_new_loader):
                self._start_next_run()
        elif not owner.is_finished and (owner.reporter.phase is None or not owner.reporter.thread.is_alive()):
            self._transfer_training(owner)
        elif self.state and owner.reporter is self._reporter:
            self.state.training.has_temporary_optimizers = True
        state = self.open_run()
        self._add_optimizer(state, optimizer)
        return state

    def restart_training(self) -> LoopState:
        """Start another run for the same optimizers, because the script's epoch number went back."""
        optimizers = self.open_run().training.optimizers.get_keys()
        state = self._start_next_run()
        for optimizer in optimizers:
            self._add_optimizer(state, optimizer)
        return state

    def _is_training_over(self) -> bool:
        return not self.has_new_optimizer and not (self.state and self.state.training.optimizers.by_id)

    def _get_progress(self) -> tuple[int, int]:
        return self._run_count, self._reporter.step

    def _add_optimizer(self, state: LoopState, optimizer: Any) -> None:
        if not state.training.has_optimizer:
            state.epochs.outer_loops = _creation_loops.get(optimizer) or ()
        state.training.add_optimizer(optimizer)
        _states.set(optimizer, state)
        self._new_optimizers.pop(optimizer)

    def _is_new_training(self, optimizer: Any, *, has_new_loader: bool) -> bool:
        state = self.state
        if not self._reporter.step:
            return False
        if not state or not state.training.has_optimizer:  # A framework's adapter reported the steps.
            return True
        loop = state.epochs.loop
        is_created_after_loop = loop is not None and loop not in (_creation_loops.get(optimizer) or ())
        is_recent = self._new_optimizers.get(optimizer) == self._get_progress()
        if state.training.has_temporary_optimizers:
            return False
        if state.is_mid_epoch() and not (is_recent and is_created_after_loop):
            return False
        if not is_recent:
            # It is older than the last step: it belongs to the same loop unless that loop is over.
            stack = capture_call_stack()
            is_same_loop = state.epochs.is_script_loop(stack.loops) and not state.epochs.is_restart(stack)
            if is_same_loop or not has_new_loader:
                return False
        return not state.training.shares_parameters(optimizer)

    def _start_next_run(self) -> LoopState:
        self.finish_training()
        start_time = self._training_start_time
        self._training_start_time = monotonic()
        is_short = self._training_start_time - start_time < _SHORT_RUN_SECONDS
        self._short_run_count = self._short_run_count + 1 if is_short else 0
        self._run_count += 1
        is_merged = self._short_run_count > _MAX_SHORT_RUNS
        if is_merged:
            self._reporter.add_note(note_codes.TRAININGS_MERGED)
        else:
            self._reporter.close_run()
        state = self.open_run()
        state.epochs.ignores_script = is_merged
        return state

    def _transfer_training(self, owner: LoopState) -> None:
        self.finish_training()
        if owner.reporter.before_close:
            owner.reporter.before_close()
        context.transfer_run(owner.reporter)
        state = self.open_run()
        state.epochs.loop = owner.epochs.loop
        for optimizer in owner.training.optimizers.get_keys():
            self._add_optimizer(state, optimizer)
