"""Reports an iteration that no optimizer step follows as an evaluation phase, with a step for each batch."""

from time import monotonic

from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.pytorch.epochs import EpochTracker
from sysmon.instrumentation.pytorch.loader_iteration import LoaderIteration
from sysmon.instrumentation.training_reporter import TrainingReporter

# A prefetcher fetches its first batches back to back: the script spends under a tenth of a step on each.
_PREFETCH_FRACTION = 0.1
_MAX_PREFETCHED_BATCHES = 8


class EvaluationTracker:
    """One for each run."""

    def __init__(self, reporter: TrainingReporter, epochs: EpochTracker) -> None:
        self.iteration: LoaderIteration | None = None  # The one in progress.
        self._reporter = reporter
        self._epochs = epochs
        self._phases: IdentityMap[str] = IdentityMap()  # By loader.
        self._leading_seconds: list[float] = []  # What the script spent after each of the first fetches.
        self._total_seconds = 0.0
        self.tail: tuple[str, float] | None = None  # A phase, and until when its prefetched batches take.

    def add_training_loader(self, iteration: LoaderIteration) -> None:
        if (loader := iteration.loader()) is not None and not self._phases.get(loader):
            self._phases.set(loader, "validate")

    def report_batches(self, iteration: LoaderIteration, end_time: float | None = None) -> None:
        """Enter the phase of `iteration`, and report its buffered batches as steps done by `end_time`."""
        if iteration is not self.iteration:
            self._begin_phase(iteration)
        fetches = iteration.fetches
        while fetches:
            fetch = fetches.popleft()
            step_end_time = fetches[0].start_time if fetches else end_time or monotonic()
            self._total_seconds += (seconds := step_end_time - fetch.start_time - fetch.seconds)
            if len(self._leading_seconds) < _MAX_PREFETCHED_BATCHES:
                self._leading_seconds.append(seconds)
            self._reporter.add_data_wait(fetch.seconds, is_first=fetch.is_first)
            self._reporter.add_step(fetch.samples, max(step_end_time, self._reporter.last_work_time))

    def end_phase(self, end_time: float | None = None) -> None:
        """End the evaluation that is in progress, or that only its prefetched batches are left of."""
        reporter = self._reporter
        if self.tail:
            (phase, tail_end_time) = self.tail
            self.tail = None
            reporter.enter_phase(phase, reporter.last_work_time)
            reporter.exit_phase(end_time=min(tail_end_time, end_time or monotonic()))
        if not (iteration := self.iteration):
            return
        end_time = iteration.end_time if iteration.is_abandoned and iteration.end_time else end_time
        self.report_batches(iteration, end_time)
        self.iteration = None
        if reporter.phase and iteration.is_exhausted and (tail_seconds := self._estimate_tail(iteration)):
            self.tail = reporter.phase, (end_time or monotonic()) + tail_seconds
        reporter.exit_phase(end_time=end_time)

    def _begin_phase(self, iteration: LoaderIteration) -> None:
        start_time = iteration.fetches[0].start_time if iteration.fetches else monotonic()
        start_time -= 0 if iteration.fetch_count else iteration.opening_seconds
        self.end_phase(start_time)
        loader = iteration.loader()
        stack = iteration.stack
        phase = None if loader is None else self._phases.get(loader)
        is_after_training = not iteration.role and stack is not None and self._epochs.is_after_training(stack)
        if not phase:
            phase = "test" if is_after_training else "validate"
            if loader is not None:
                self._phases.set(loader, phase)
        if is_after_training:
            self._reporter.exit_phase(end_time=start_time)
            self._reporter.end_epoch()
        elif stack and not iteration.role and self._epochs.is_current_loop(stack):
            self._epochs.enter_script_epoch(stack, start_time)  # An epoch may begin with its validation.
        self._reporter.enter_phase(phase, start_time, **({} if iteration.role else iteration.get_totals()))
        iteration.role = "evaluate"
        self.iteration = iteration
        self._leading_seconds = []
        self._total_seconds = 0.0

    def _estimate_tail(self, iteration: LoaderIteration) -> float:
        """Return the time for the batches that the script still holds when the loader is exhausted."""
        if iteration.is_direct:
            return 0.0
        threshold_seconds = _PREFETCH_FRACTION * self._total_seconds / max(iteration.fetch_count, 1)
        prefetched_count = next(
            (index for index, seconds in enumerate(self._leading_seconds) if seconds >= threshold_seconds), 0
        )
        return prefetched_count * self._total_seconds / max(iteration.fetch_count - prefetched_count, 1)
