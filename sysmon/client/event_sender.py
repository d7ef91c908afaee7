"""Decides when one process's events of one run are sent, and keeps them in order across threads."""

import os
from functools import partial
from itertools import count
from time import monotonic, time

from sysmon.client.boundary_buffer import MAX_PENDING_BOUNDARIES, BoundaryBuffer
from sysmon.client.conversion import Metrics
from sysmon.client.deferred_scalar import FAILURE_TIMEOUT_SECONDS, DeferredScalar
from sysmon.client.encoding import encode_packed_line
from sysmon.client.gpu_environment import read_gpu_environment
from sysmon.client.message_writer import MessageWriter
from sysmon.client.once_logger import OnceLogger
from sysmon.client.row_buffer import RowBuffer
from sysmon.client.serial_executor import SerialExecutor
from sysmon.client.step_buffer import StepBuffer
from sysmon.protocol.boundary_rate import RATE_LIMITED_EVENTS, BoundaryRateLimiter
from sysmon.protocol.event_names import BOUNDARY_EVENTS, COUNTED_EVENTS
from sysmon.protocol.journal import NO_EPOCH, NO_EPOCH_GAP
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.limits import MAX_PACKED_LINE_BYTES
from sysmon.protocol.position import Position
from sysmon.protocol.step_batch import StepBatch

SEND_INTERVAL_SECONDS = 0.05  # A step that takes this long is sent at once, so a SIGKILL can't lose it.
# Faster steps are batched in any case, and the sends are a third of their overhead.
_FAST_STEP_SEND_INTERVAL_SECONDS = 0.1
_MIN_FAST_BATCH_ITEMS = 9  # Three steps.
# Above this rate, a line of that longer interval would come within 15% of the size limit.
_MAX_FAST_BYTES_PER_SECOND = 0.85 * MAX_PACKED_LINE_BYTES / _FAST_STEP_SEND_INTERVAL_SECONDS
REPLY_TIMEOUT_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 2.0
# Bounds the exit delay while the daemon is reading the backlog, of which a full one takes it about 15 s.
MAX_DRAIN_SECONDS = 30.0
_TIMING_SEND_INTERVAL_SECONDS = 0.5  # How long timings wait to be sent together with a step.
_REPLY_POLL_SECONDS = 0.01  # Short, because another thread may read the reply from the socket.
# A coalesced boundary waits for device values only beyond this many: some devices never report readiness.
_MAX_PENDING_VALUES = 1024


class EventSender:
    """The public methods are thread-safe. The private ones that send run as tasks of a `SerialExecutor`.

    `identity` has the keys of `run_start`. A copy of the run, in another process, never starts or ends it.
    """

    def __init__(self, identity: JsonObject, socket_path: str | None, *, is_copy: bool) -> None:
        self.identity = identity
        self.socket_path = socket_path
        self.fork_count = 0
        self.logger = OnceLogger()
        self.buffer = StepBuffer(self.logger)
        self._initialize_state(is_copy=is_copy)

    def _initialize_state(self, *, is_copy: bool) -> None:
        self.is_copy = is_copy
        self.step_deadline = 0.0  # A step that ends at this time or later is sent at once.
        self.timing_deadline = 0.0  # Likewise for a timing.
        self.is_eager = True  # Whether a step or a timing may trigger a snapshot.
        self._can_send_directly = False  # Nothing must be sent before the next batch, or with it.
        self._has_epoch_starts = False
        self._request_ids = count(1)
        self._rows = RowBuffer(self.buffer.metric_names, self.logger)
        self._writer = MessageWriter(self.identity, self.socket_path, self.logger, is_copy=is_copy)
        self._boundaries = BoundaryBuffer(self.buffer, self._writer)
        self._boundary_limiter = BoundaryRateLimiter()
        self._executor = SerialExecutor(self.logger)
        self.connection = self._writer.connection
        # Call it after adding a step at or after `step_deadline`.
        self.send_steps = partial(self._executor.submit, self._send_steps_now)
        if is_copy or os.environ.get("SYSMON_WRAPPED"):
            self.logger.suppress_warning("daemon")  # The run's owner, or `sysmon run`, gives that warning.

    def reset_after_fork(self) -> None:
        """Turn this sender into a copy with no buffered events and a connection of its own."""
        self.connection.disconnect()
        self.fork_count += 1
        self.logger = OnceLogger()
        self.buffer.reset_after_fork(self.logger, self._rows)
        self._initialize_state(is_copy=True)

    def get_position(self) -> Position:
        return self._boundaries.get_position()

    def send_event(self, message: JsonObject, *, wait: bool = False, event_time: float | None = None) -> bool:
        """Send an event. With `wait`, return whether its record is in the file.

        `event_time` is on the monotonic clock, and defaults to now.
        Boundaries above the rate limit, and the loader totals between them, are batched like steps.
        """
        now = monotonic()
        if event_time is None:
            event_time = now
        if wait:
            return self._send_and_wait(message, event_time, REPLY_TIMEOUT_SECONDS)
        event = message["event"]
        if event in RATE_LIMITED_EVENTS:
            is_coalesced = message["coalesce"] = not self._boundary_limiter.try_acquire(now)
            if event == "epoch_start":
                self._has_epoch_starts = True
            elif event == "epoch_end" and not self._has_epoch_starts:
                # It gives its number to the values that were sent before it, so it must follow them all.
                is_coalesced = False
        else:
            is_coalesced = event == "tally" and now < self._boundaries.wakeup_deadline
        if is_coalesced:
            self._executor.submit(partial(self._add_boundary, message, event_time, now))
        else:
            self._executor.submit(partial(self._send_event_now, message, event_time))
        return False

    def try_defer_training_boundary(
        self, message: JsonObject, event_time: float, epoch: int = NO_EPOCH, gap: float = NO_EPOCH_GAP
    ) -> bool:
        """A cheaper `send_event` for short epochs. Return False, with no effect, below the rate limit.

        `message` has just ended the phase `train`. With `epoch`, it instead starts that epoch and the phase,
        `gap` seconds after the end of the previous epoch.
        """
        boundaries = self._boundaries
        if event_time >= boundaries.send_deadline or len(boundaries.pending) >= MAX_PENDING_BOUNDARIES:
            return False
        if not self._boundary_limiter.try_reject(event_time, 1 if epoch == NO_EPOCH else 3):
            return False
        self._executor.submit(partial(boundaries.append_boundary, message, event_time, epoch, gap, b"train"))
        return True

    def add_step(
        self, end_time: float, samples: int | None, step: int | None, seconds: float | None = None
    ) -> None:
        """`seconds` defaults to the time since the previous step or boundary."""
        if seconds is not None:
            self.buffer.step_durations[end_time] = seconds
        self.buffer.steps.extend((end_time, samples, step))
        if end_time >= self.step_deadline:
            self.send_steps()

    def delay_step_start(self, start_time: float) -> None:
        """Exclude the time before `start_time` from the next step."""
        self.buffer.step_start_time = max(self.buffer.step_start_time, start_time)

    def add_metric(self, key: str, value: float | DeferredScalar, samples: int | None) -> None:
        self.buffer.metrics.extend((key, value, samples))

    def add_timing(self, event: str, seconds: float | None = None) -> None:
        """Count an event other than a step. `seconds` defaults to the time since the previous event."""
        now = monotonic()
        buffer = self.buffer
        if seconds is None:
            seconds = now - max(buffer.get_last_step_time(), buffer.last_timing_time)
        buffer.last_timing_time = now
        buffer.timings.extend((event, 1, seconds if seconds > 0 else 0.0))
        if now >= self.timing_deadline or self.is_eager:
            self.send_timings_if_due(event, now)

    def add_data_wait(self, seconds: float, *, is_first: bool) -> None:
        """Count a batch, and the wait for it. `is_first` marks the first batch of an iteration."""
        if is_first:
            self.buffer.timings.extend(("first_batch", 1, seconds))
        self.add_timing("data_wait", seconds)

    def extend_data_wait(self, seconds: float) -> None:
        """Add to the data wait, but not to the batch count."""
        self.buffer.timings.extend(("data_wait", 0, seconds))

    def send_timings_if_due(self, event: str, now: float) -> None:
        """Call after adding a timing of `event` to the buffer."""
        if self._must_send_immediately(event):
            self._executor.submit(partial(self._send_batch, event))
        elif now >= self.timing_deadline:
            self._executor.submit(partial(self._send_batch, "tally"))

    def send_row(self, metrics: Metrics, group: str | None, phase: str | None = None) -> None:
        """Send a row of metrics. `phase` is for values that are known only after their phase has ended."""
        self._executor.submit(partial(self._send_row_now, {"group": group, "time": time()}, metrics, phase))

    def close(self, message: JsonObject) -> bool:
        """Send the last event. Return whether the daemon acknowledged it."""
        is_acknowledged = self._send_and_wait(message, monotonic(), CLOSE_TIMEOUT_SECONDS, drain=True)
        if self.connection.is_connected and not self.connection.is_idle:
            self._executor.submit(self.connection.drop_all_but_newest)
            self._executor.submit(partial(self.connection.poll_socket, force_reconnect=True))
        self._writer.is_closed = True
        self._executor.submit(self.connection.close)
        self._executor.submit(self._boundaries.close_journal)
        return is_acknowledged

    def _send_and_wait(
        self, message: JsonObject, event_time: float, timeout: float, *, drain: bool = False
    ) -> bool:
        """With `drain`, `timeout` restarts whenever the daemon reads part of the backlog."""
        connection = self.connection
        request_id = next(self._request_ids)
        message |= {"wait": True, "id": request_id}
        connection.replies[request_id] = None
        drain_deadline = monotonic() + MAX_DRAIN_SECONDS
        self._executor.submit(partial(self._send_event_now, message, event_time))
        deadline = monotonic() + timeout
        while connection.replies[request_id] is None and (connection.is_connected or self._executor.is_busy):
            if drain:
                deadline = min(max(deadline, connection.last_backlog_send_time + timeout), drain_deadline)
            if monotonic() >= deadline:
                self.logger.warn_once(
                    "daemon", f"the daemon did not reply within {timeout:g} s. Training continues."
                )
                break
            connection.wait_for_socket(_REPLY_POLL_SECONDS)
            self._executor.submit(partial(connection.poll_socket, force_reconnect=False))
        return bool(connection.replies.pop(request_id))

    def _must_send_immediately(self, event: str) -> bool:
        snapshot_events = self.connection.snapshot_events
        if snapshot_events is None:  # Until the daemon has listed them, any event may trigger a snapshot.
            return self.connection.is_connected and self.connection.is_idle
        return event in snapshot_events

    def _send_steps_now(self) -> None:
        """The usual send, which is most of the cost of steps. It leaves the aggregation to the daemon."""
        if self._boundaries.pending:
            self._send_boundaries(with_steps=self._can_send_directly)
            if self._can_send_directly and not self.buffer.steps:
                self.step_deadline = max(self._boundaries.send_deadline, monotonic() + SEND_INTERVAL_SECONDS)
                return
        if not self._can_send_directly:
            self._send_batch("step" if self._must_send_immediately("step") else "tally")
            return
        position = self._writer.position
        batch, step, is_serializable = self.buffer.drain_batch(position)
        message = {"event": "tally", "step": step, "time": time(), "tally": batch}
        now = monotonic()
        if is_serializable and self.connection.try_send(line := encode_packed_line(message), now):
            # `_replace` costs several times as much.
            self._writer.position = tuple.__new__(Position, (*position[:2], step, *position[3:]))
            _, _, start_time, steps, _, _ = batch
            max_line_bytes = (now - start_time) * _MAX_FAST_BYTES_PER_SECOND
            if len(steps) >= _MIN_FAST_BATCH_ITEMS and len(line) < max_line_bytes:
                self.step_deadline = now + _FAST_STEP_SEND_INTERVAL_SECONDS
            else:
                self.step_deadline = now + SEND_INTERVAL_SECONDS
            self.timing_deadline = now + _TIMING_SEND_INTERVAL_SECONDS
        else:
            self._queue_aggregated_batch("tally", batch, step)
            self._finish_batch(has_steps=True)

    def _send_batch(self, event: str) -> None:
        has_steps = bool(self.buffer.steps)
        self._queue_buffered_events(event)
        self._finish_batch(has_steps=has_steps)

    def _finish_batch(self, *, has_steps: bool) -> None:
        if self.buffer.pending_values or self._rows.pending:
            self._queue_deferred_values()
        self._poll_connection(force_reconnect=False, restart_interval=has_steps)

    def _send_row_now(self, message: JsonObject, metrics: Metrics, phase: str | None) -> None:
        self._queue_buffered_events("tally")
        if not self.is_copy:
            position = self._writer.position
            message["at"] = (position._replace(phases=(phase,)) if phase else position)._asdict()
        self._rows.add_row(message, metrics)
        self._queue_rows(wait=False)
        self._poll_connection(force_reconnect=True, restart_interval=False)

    def _send_event_now(self, message: JsonObject, event_time: float) -> None:
        writer = self._writer
        event = message["event"]
        message["time"] = time() - (monotonic() - event_time)
        self._queue_buffered_events("tally")
        position = writer.position.apply_event(
            event, message.get("epoch"), message.get("phase"), message.get("step")
        )
        is_failure = "error" in message or "signal" in message
        self._queue_deferred_values(
            position if event == "phase_end" else None,
            wait_for_all=event in ("epoch_end", "run_end"),
            deadline=monotonic() + FAILURE_TIMEOUT_SECONDS if is_failure else None,
        )
        if event in BOUNDARY_EVENTS and not self.is_copy:
            message["gpus"] = read_gpu_environment(os.environ)
        if event != "tally" and not self.is_copy:
            message |= writer.child_peak.read_increase()
        self._boundaries.sequence += 1
        message["sequence"] = self._boundaries.sequence
        if not (self.is_copy and event in ("run_start", "run_end")):
            writer.queue_message(message, 1, position.complete_event(event))
        elif self.connection.is_connected or not self.connection.is_idle:
            writer.queue_message(message | {"event": "tally"}, 0)
        if event in BOUNDARY_EVENTS:
            self.buffer.step_start_time = event_time
            self.buffer.last_timing_time = max(event_time, self.buffer.last_timing_time)
        self._poll_connection(force_reconnect=True, restart_interval=event in BOUNDARY_EVENTS)

    def _add_boundary(self, message: JsonObject, event_time: float, now: float) -> None:
        if now < self._boundaries.send_deadline:
            if not self._boundaries.add_boundary(message, event_time):
                self._send_boundaries()
            return
        triggers_snapshot = message["event"] in (self.connection.snapshot_events or ())
        pending_count = len(self.buffer.pending_values) + len(self._rows.pending)
        if self.is_copy or triggers_snapshot or pending_count > _MAX_PENDING_VALUES:
            self._send_event_now(message, event_time)
            return
        self._boundaries.add_boundary(message, event_time)
        self._send_boundaries()
        if self.step_deadline:  # Zero means that every step is sent at once.
            self.step_deadline = max(self._boundaries.send_deadline, now + SEND_INTERVAL_SECONDS)

    def _send_boundaries(self, *, with_steps: bool = False) -> None:
        now = monotonic()
        self._boundaries.send_boundaries(with_steps=with_steps)
        self.timing_deadline = now + _TIMING_SEND_INTERVAL_SECONDS
        if not self.connection.is_idle or self.buffer.pending_values or self._rows.pending:
            self._finish_batch(has_steps=False)
        self._boundaries.update_send_deadline(now)

    def _queue_buffered_events(self, event: str) -> None:
        if self._boundaries.pending:
            self._send_boundaries()
        if self.buffer.steps or self.buffer.timings or self.buffer.metrics:
            batch, step, _ = self.buffer.drain_batch(self._writer.position)
            self._queue_aggregated_batch(event, batch, step)

    def _queue_aggregated_batch(self, event: str, batch: StepBatch, step: int | None) -> None:
        stats = self.buffer.aggregate_batch(batch)
        message = {
            "quiet": event == "tally",
            "event": event,
            "step": None if self.is_copy else step,
            "time": time(),
            "tally": stats.to_json(),
        }
        event_count = sum(occurrences for occurrences, _ in stats.events.values())
        self._writer.queue_message(message, event_count, self._writer.position._replace(step=step))

    def _queue_deferred_values(
        self,
        ending_phase: Position | None = None,
        *,
        wait_for_all: bool = False,
        deadline: float | None = None,
    ) -> None:
        """Queue the device values that are ready, and wait for those of `ending_phase`."""
        pending_metrics = self.buffer.pending_metrics
        # These are queued first, because Ctrl-C may interrupt the wait for a row.
        for stats in pending_metrics.drain_step_stats(ending_phase, wait=wait_for_all, deadline=deadline):
            self._writer.queue_message({"quiet": True, "event": "tally", "tally": stats.to_json()}, 0)
        self._queue_rows(wait=wait_for_all or ending_phase is not None, deadline=deadline)

    def _queue_rows(self, *, wait: bool, deadline: float | None = None) -> None:
        for message in self._rows.drain_messages(wait=wait, deadline=deadline):
            self._writer.queue_message(message, 1)

    def _poll_connection(self, *, force_reconnect: bool, restart_interval: bool) -> None:
        """Only steps and boundaries restart the send interval, so that a slow step is always sent at once."""
        connection = self.connection
        connection.poll_socket(force_reconnect=force_reconnect)
        now = monotonic()
        self.timing_deadline = now + _TIMING_SEND_INTERVAL_SECONDS
        snapshot_events = connection.snapshot_events
        self.is_eager = snapshot_events is None or not COUNTED_EVENTS.isdisjoint(snapshot_events)
        self._can_send_directly = connection.can_send_directly and not (
            self.is_eager or self.is_copy or self.buffer.pending_values or self._rows.pending
        )
        if self._must_send_immediately("step"):
            self.step_deadline = 0.0
        elif restart_interval:
            self.step_deadline = now + SEND_INTERVAL_SECONDS
