"""Translates log rows into events. Only some steps are logged, so a row represents all since the last."""

import os
import time

from sysmon.protocol.event_names import EPOCH_GROUP, LOG_EVENT
from sysmon.protocol.json_values import to_json_text
from sysmon.protocol.limits import MAX_LINE_BYTES, MAX_NAME_LENGTH, MAX_UNIX_SECONDS
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.event import Event
from sysmon.trainer_logs.launch_progress import LaunchProgress
from sysmon.trainer_logs.line_parser import STATS_PREFIX, LogEntry, parse_log_line, resolve_timestamp

_STATS_PREFIX_BYTES = STATS_PREFIX.encode()


class LogTranslator:
    """Translates the log at `path`, which the caller reads in chunks.

    With `is_live`, a row's time is when it is read. Otherwise it is the row's timestamp, or else is derived
    from the logged durations.
    """

    def __init__(self, path: str, *, is_live: bool) -> None:
        self.line_count = 0
        self.row_count = 0
        self.skipped_row_count = 0
        self.launch_count = 0
        self._run_name = to_json_text(os.path.basename(path))[:MAX_NAME_LENGTH]
        self._is_live = is_live
        self._current_time = time.time() if is_live else os.path.getmtime(path)
        self._partial_line = b""
        self._pending_events: list[Event] = []
        self._last_entry: LogEntry | None = None
        self._last_logged_time: float | None = None  # The timestamp of `_last_entry`, as Unix time.
        self._phase_start_time = 0.0
        self._earliest_start_time = 0.0  # A launch cannot start before the previous one has ended.
        self._start_event_index = 0  # Of the launch's `run_start` in `_pending_events`.
        self._reset_launch_state()

    def translate_chunk(self, chunk: bytes) -> list[Event]:
        """Return the events of the lines that `chunk` completes, and buffer its last, partial line."""
        *lines, partial_line = (self._partial_line + chunk).replace(b"\r", b"\n").split(b"\n")
        self._partial_line = partial_line[-MAX_LINE_BYTES:]
        self.line_count += len(lines)
        for line in lines:
            if _STATS_PREFIX_BYTES not in line:
                continue
            skipped_row_count = line.count(_STATS_PREFIX_BYTES)
            if entry := parse_log_line(line.decode(errors="replace")):
                skipped_row_count -= 1
                self.row_count += 1
                self._process_entry(entry)
            self.skipped_row_count += skipped_row_count
        return self._drain_events()

    def flush(self) -> list[Event]:
        """Return the events that are held back until the duration of the first epoch is known."""
        self._undated_events.clear()
        return self._drain_events()

    def finish_log(self) -> list[Event]:
        """End the last launch, and return the remaining events."""
        self._end_launch()
        return self._drain_events()

    def _reset_launch_state(self) -> None:
        self._epoch: int | None = None
        self._phase: str | None = None
        self._batch = 0
        self._step = 0
        self._batch_count: int | None = None
        self._train_batch = 0  # Training can continue in an epoch after a validation.
        self._launch_progress = LaunchProgress()
        # The start events of a launch whose first row is an epoch's summary, until their time is known.
        self._undated_events: list[Event] = []

    def _process_entry(self, entry: LogEntry) -> None:
        logged_time = self._resolve_logged_time(entry)
        delay = logged_time - self._last_logged_time if logged_time and self._last_logged_time else None
        if self._launch_progress.is_duplicate(entry, delay):
            return
        is_relaunch = self._launch_progress.is_relaunch(entry, delay)
        if is_relaunch:
            self._end_launch()
        starts_launch = is_relaunch or not self._last_entry

        epoch = self._epoch if entry.epoch is None else entry.epoch
        is_same_phase = epoch == self._epoch and entry.phase == self._phase
        continues_phase = is_same_phase and (entry.batch is None or entry.batch > self._batch)
        step_count = self._count_new_steps(
            entry, continues_phase=continues_phase, starts_launch=starts_launch
        )
        inferred_batch = self._batch + step_count if continues_phase else 0
        elapsed_seconds = entry.get_elapsed_seconds(entry.batch or inferred_batch)
        entry_time = self._get_entry_time(
            entry, logged_time, step_count, elapsed_seconds, continues_phase=continues_phase
        )

        if starts_launch:
            estimated_seconds = step_count * (entry.step_seconds or 0)
            launch_seconds = estimated_seconds if elapsed_seconds is None else elapsed_seconds
            self._start_launch(entry, entry_time, launch_seconds)
        if not continues_phase:
            self._start_phase(epoch, entry.phase)
        is_train_summary = entry.is_summary and entry.phase == "train"
        if (
            is_train_summary
            and starts_launch
            and elapsed_seconds is None
            and entry.epoch != entry.epoch_count
        ):
            self._undated_events = self._pending_events[self._start_event_index :]
        elif is_train_summary:
            self._backdate_first_epoch(entry_time - self._phase_start_time)
        elif self._is_live and not entry.is_summary:  # Steps must not wait for the end of their epoch.
            self._undated_events = []

        self._current_time = entry_time
        self._last_entry = entry
        self._last_logged_time = logged_time
        self._launch_progress.add_entry(entry, step_count)
        self._add_steps(entry, step_count)

    def _resolve_logged_time(self, entry: LogEntry) -> float | None:
        if not entry.timestamp_fields:
            return None
        reference_time = self._last_logged_time or self._current_time
        return resolve_timestamp(entry.timestamp_fields, reference_time, exclude_future=not self._last_entry)

    def _start_launch(self, entry: LogEntry, entry_time: float, elapsed_seconds: float) -> None:
        """Add a `run_start` that precedes `entry`, the launch's first row, by `elapsed_seconds`."""
        follows_launch = self._last_entry is not None and self._current_time <= entry_time
        self._earliest_start_time = self._current_time if follows_launch else 0.0
        self._current_time = max(entry_time - elapsed_seconds, self._earliest_start_time)
        self.launch_count += 1
        self._start_event_index = len(self._pending_events)
        # pycls prints the training's epoch count in the rows of a test, too.
        epoch_count = None if entry.is_test else entry.epoch_count
        self._add_event(Event("run_start", run=self._run_name, epochs=epoch_count, last_epoch=epoch_count))

    def _backdate_first_epoch(self, second_epoch_seconds: float) -> None:
        """Give the first epoch, of which the log has only the end, the duration of the second."""
        for event in self._undated_events:
            event.time = max((event.time or 0) - max(0.0, second_epoch_seconds), self._earliest_start_time)
        self._undated_events = []

    def _count_new_steps(self, entry: LogEntry, *, continues_phase: bool, starts_launch: bool) -> int:
        """Return the number of steps between the previous row and `entry`."""
        if entry.batch is None:
            return max(0, (self._batch_count or 0) - self._batch) if continues_phase else 0
        if entry.epoch is None and entry.batch_count is None and entry.phase == "train" and starts_launch:
            return 1  # Detectron's iteration starts at 0, and continues across launches.
        if entry.phase == "train" and entry.epoch in (None, self._epoch):
            return max(0, entry.batch - self._train_batch)
        return entry.batch - self._batch if continues_phase else entry.batch

    def _get_entry_time(
        self,
        entry: LogEntry,
        logged_time: float | None,
        step_count: int,
        elapsed_seconds: float | None,
        *,
        continues_phase: bool,
    ) -> float:
        """Return the Unix time of `entry`. `elapsed_seconds` counts from the start of its phase."""
        if self._is_live:
            return time.time()
        if logged_time:
            entry_time = logged_time
        elif elapsed_seconds is not None:
            start_time = self._phase_start_time if continues_phase else self._current_time
            entry_time = max(self._current_time, start_time + elapsed_seconds)
        else:
            timed_entry = self._last_entry if entry.is_summary and self._last_entry else entry
            entry_time = self._current_time + step_count * (timed_entry.step_seconds or 0)
        return min(entry_time, MAX_UNIX_SECONDS)

    def _start_phase(self, epoch: int | None, phase: str) -> None:
        self._end_phase()
        if epoch != self._epoch:
            if self._epoch is not None:
                self._add_event(Event("epoch_end", epoch=self._epoch))
            self._add_event(Event("epoch_start", epoch=epoch))
            self._train_batch = 0
        self._epoch = epoch
        self._phase = phase
        self._batch = 0
        self._batch_count = None
        self._phase_start_time = self._current_time
        self._add_event(Event("phase_start", phase=phase))

    def _end_phase(self) -> None:
        if self._phase:
            self._add_event(Event("phase_end", phase=self._phase))
        self._phase = None

    def _add_steps(self, entry: LogEntry, step_count: int) -> None:
        """Add the `step_count` steps of `entry`. A summary also adds its metrics and ends the phase."""
        self._batch = self._batch + step_count if entry.batch is None else entry.batch
        self._batch_count = entry.batch_count or self._batch_count
        if entry.phase == "train":
            self._step += step_count
            self._train_batch = self._batch
        if step_count:
            stats = _create_step_stats(entry, self._epoch, step_count)
            step = self._batch if self._epoch is None and entry.phase == "train" else self._step
            self._add_event(
                Event("step", tally=stats, step=step, batch=self._batch, batches=self._batch_count)
            )
        if entry.is_summary:
            self._add_event(Event(LOG_EVENT, group=EPOCH_GROUP, metrics=entry.metrics))
            self._end_phase()

    def _end_launch(self) -> None:
        if self._last_entry:
            is_finished = self._launch_progress.is_finished
            # With `is_live`, `run_end` is recorded at the relaunch, so an open epoch would last until then.
            if is_finished or self._is_live:
                self._end_phase()
                if self._epoch is not None:
                    self._add_event(Event("epoch_end", epoch=self._epoch))
            self._add_event(Event("run_end", status="finished" if is_finished else "unknown"))
        self._reset_launch_state()

    def _add_event(self, event: Event) -> None:
        event.time = self._current_time
        self._pending_events.append(event)

    def _drain_events(self) -> list[Event]:
        if self._undated_events:
            return []
        events = self._pending_events
        self._pending_events = []
        return events


def _create_step_stats(entry: LogEntry, epoch: int | None, step_count: int) -> StepStats:
    stats = StepStats(epoch, entry.phase)
    stats.add_events("step", step_count, None)
    if entry.is_summary:
        return stats
    for name, value in entry.metrics.items():
        stats.add_metric(name, value * step_count, step_count)
    if entry.step_seconds is not None:  # Only the logged step is timed.
        stats.add_step_durations([entry.step_seconds])
        stats.add_events("step", -1, None)  # `add_step_durations` counted that step again.
        if entry.data_wait_seconds is not None:
            stats.add_events("data_wait", 1, entry.data_wait_seconds)
    return stats
