"""Reports one training's position to a run, for hooks that can't use `with` blocks."""

from __future__ import annotations

from collections.abc import Callable
from threading import current_thread
from time import monotonic

from sysmon.client import conversion
from sysmon.client.deferred_scalar import DeferredScalar
from sysmon.client.event_sender import EventSender
from sysmon.client.exception_info import describe_exception
from sysmon.client.once_logger import OnceLogger
from sysmon.client.run import Run, get_event_sender
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.limits import MAX_INTEGER
from sysmon.protocol.step_stats import StepStats


class TrainingReporter:
    """Without an open run, every method but `open_run` does nothing.

    Times are on the monotonic clock. Hooks often learn of a boundary after it has passed, so methods take
    the time at which it happened.
    """

    def __init__(self, acquire_run: Callable[[TrainingReporter, str | None, Run | None], Run]) -> None:
        self.run: Run | None = None
        self.sender: EventSender | None = None
        self.owns_run = False  # False for a run that the script created.
        self.epoch: int | None = None
        self.last_epoch: int | None = None
        self.phase: str | None = None
        self.step = 0
        self.last_work_time = 0.0  # Of the last boundary or step. No later event is dated before it.
        # Set by the loop detector to enable its fast path, and cleared by every boundary.
        self.is_steady = False
        self.before_close: Callable[[], None] | None = None
        self.is_training_over: Callable[[], bool] = lambda: False
        self.thread = current_thread()
        self._acquire_run = acquire_run
        self._name: str | None = None
        self._is_in_checkpoint = False
        self._notes: set[str] = set()

    def open_run(self, name: str | None = None, script_run: Run | None = None) -> None:
        """Report to `script_run`, else to the open run if `name` matches it, else to a new run."""
        if name not in (None, self._name):
            self.close_run()
        if self.run and script_run in (None, self.run):
            return
        self.run = self._acquire_run(self, name, script_run)
        self.sender = get_event_sender(self.run)
        self.owns_run = script_run is None
        self.epoch = self.last_epoch = self.phase = None
        self.step = 0
        self._name = name
        self._notes = set()

    def close_run(self, error: BaseException | None = None) -> None:
        """Close the run, unless the script created it."""
        if self.run and self.owns_run:
            self.run.close(error)

    def begin_training(self, epoch: int, step: int, **plan: float | None) -> None:
        """A training that returns to an epoch that was already reported starts another run."""
        if self.owns_run and self.last_epoch is not None and epoch <= self.last_epoch:
            self.close_run()
            self.open_run(self._name)
        self.step = step
        self._send_event("tally", step=step, **_filter_counts(plan))

    def begin_epoch(self, epoch: int, start_time: float | None = None) -> None:
        if epoch != self.epoch:
            self.end_epoch()
            self.epoch = self.last_epoch = epoch
            self._send_event("epoch_start", start_time, epoch=epoch)

    def begin_next_training_epoch(self, epoch: int, start_time: float, totals: JsonObject) -> None:
        """`begin_epoch` and `enter_phase("train")` between two phases, in the fewest calls."""
        end_time = self.last_work_time
        start_time = start_time if start_time > end_time else end_time
        gap = start_time - end_time
        message = {
            "event": "phase_start",
            "coalesce": True,
            "phase": "train",
            "epoch": epoch,
            "epoch_gap": gap,
            **totals,
        }
        if self.sender and self.sender.try_defer_training_boundary(message, start_time, epoch, gap):
            self.epoch = self.last_epoch = epoch
            self.phase = "train"
            self.last_work_time = start_time
        else:
            self.begin_epoch(epoch, start_time)
            self.enter_phase("train", start_time, **totals)

    def exit_training_phase(self, end_time: float) -> None:
        """`exit_phase` for the phase `train` at the current time, in the fewest calls."""
        message = {"event": "phase_end", "coalesce": True, "phase": "train"}
        if self.sender and self.sender.try_defer_training_boundary(message, end_time):
            self.phase = None
            self.last_work_time = end_time
            self.is_steady = False
        else:
            self.exit_phase(end_time=end_time)

    def end_epoch(self, error: BaseException | None = None) -> None:
        """The epoch is dated to end with its last phase."""
        self.exit_phase(error)
        if self.epoch is not None:
            self._send_event("epoch_end", self.last_work_time, epoch=self.epoch, **describe_exception(error))
            self.epoch = None

    def enter_phase(self, phase: str, start_time: float | None = None, **totals: float | None) -> None:
        """`totals` are the progress keys of a new iteration over a loader."""
        if phase != self.phase:
            self.exit_phase(end_time=start_time)
            self.phase = phase
            self._send_event("phase_start", start_time, phase=phase, **_filter_counts(totals))
        elif totals:
            self._send_event("tally", **_filter_counts(totals))

    def exit_phase(self, error: BaseException | None = None, end_time: float | None = None) -> None:
        if self.phase is not None:
            self._send_event(
                "phase_end", end_time, phase=self.phase, **(describe_exception(error) if error else {})
            )
            self.phase = None

    def begin_checkpoint(self) -> bool:
        """Nest a `checkpoint` phase in the current one. Return False if there is nothing to end later."""
        if self._is_in_checkpoint or not self.run:
            return False
        self._is_in_checkpoint = True
        self._send_event("phase_start", phase="checkpoint")
        return True

    def end_checkpoint(self, error: BaseException | None) -> None:
        self._is_in_checkpoint = False
        self._send_event("phase_end", phase="checkpoint", **describe_exception(error))

    def add_step(self, samples: int | None, end_time: float | None = None) -> None:
        """Update `step` first for a training step. Steps of other phases leave it unchanged."""
        if sender := self.sender:
            self.last_work_time = end_time = end_time or monotonic()
            sender.add_step(end_time, samples, self.step)

    def add_steps(self, step_count: int, samples: int | None) -> None:
        """Add steps that ran as one call, and so share its duration."""
        start_time = self.last_work_time
        step_seconds = (monotonic() - start_time) / max(step_count, 1)
        for number in range(1, step_count + 1):
            self.add_step(samples if number == step_count else None, start_time + step_seconds * number)

    def begin_step(self, start_time: float) -> None:
        """Exclude the time before `start_time` from the next step."""
        if sender := self.sender:
            sender.delay_step_start(start_time)

    def add_samples(self, samples: int | None) -> None:
        """Send samples that no step in this phase will carry."""
        if samples and (sender := self.sender):
            position = sender.get_position()
            self._send_event("tally", tally=StepStats(position.epoch, position.phase, samples).to_json())

    def add_scalar(self, name: str, value: float | DeferredScalar, samples: int | None, scale: float) -> None:
        """Add `value` times `scale`."""
        if isinstance(value, DeferredScalar):
            value.scale = scale
        else:
            value *= scale
        if sender := self.sender:
            sender.add_metric(name, value, samples)

    def add_timing(self, event: str, seconds: float | None = None) -> None:
        """`seconds` defaults to the time since the previous event."""
        if sender := self.sender:
            sender.add_timing(event, seconds)

    def add_data_wait(self, seconds: float, *, is_first: bool) -> None:
        if sender := self.sender:
            sender.add_data_wait(seconds, is_first=is_first)

    def add_secondary_wait(self, seconds: float) -> None:
        """A second loader adds to the data wait, but not to the batch count."""
        if sender := self.sender:
            sender.extend_data_wait(seconds)

    def add_note(self, code: str) -> None:
        """Record, once a run, why a value is missing or how to read it. `schema.notes` has the codes."""
        if self.sender and code not in self._notes:
            self._notes.add(code)
            self._send_event("tally", note=code)

    def log_row(self, row: JsonObject, group: str, phase: str | None = None) -> None:
        """Frameworks give every rank the same row, so only rank 0 sends it."""
        if (sender := self.sender) and not sender.identity["rank"]:
            silent_logger = OnceLogger()
            for key in row:  # A framework's row may contain text, which is no error of the user's.
                silent_logger.suppress_warning(f"metric {key}")
            if metrics := conversion.flatten_metrics(row, silent_logger):
                sender.send_row(metrics, group, phase)

    def abort(self, error: BaseException) -> None:
        self.close_run(error)
        self.end_epoch(error)

    def move_run_from(self, source: TrainingReporter) -> None:
        self.run = source.run
        self.sender = source.sender
        self.owns_run = source.owns_run
        self.epoch = source.epoch
        self.last_epoch = source.last_epoch
        self.step = source.step
        self.phase = source.phase
        self.last_work_time = source.last_work_time
        source.detach_run()

    def detach_run(self) -> None:
        self.run = self.sender = None
        self.epoch = self.phase = None
        self.is_steady = False

    def finish_run(self, error: BaseException | None) -> None:
        """Send the last events of a run that is closing. After an error its position stays as it is."""
        if self.before_close:
            self.before_close()
        if not describe_exception(error):
            self.exit_phase(end_time=self.last_work_time)
            self.end_epoch()
        self.detach_run()

    def _send_event(self, event: str, event_time: float | None = None, **fields: object) -> None:
        if sender := self.sender:
            self.is_steady = False
            event_time = monotonic() if event_time is None else max(event_time, self.last_work_time)
            if event != "tally":
                self.last_work_time = event_time
            sender.send_event({"event": event, **fields}, event_time=event_time)


def _filter_counts(numbers: dict[str, float | None]) -> JsonObject:
    """Frameworks express an unknown count as None, -1 or infinity."""
    return {
        key: int(count) for key, count in numbers.items() if count is not None and 0 <= count < MAX_INTEGER
    }
