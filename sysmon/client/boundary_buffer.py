"""Boundaries above the rate limit, batched like steps and mirrored in the journal until they are sent."""

import mmap
import os
from contextlib import suppress
from time import monotonic, time

from sysmon.client.encoding import encode_packed_line
from sysmon.client.gpu_environment import read_gpu_environment
from sysmon.client.message_writer import MessageWriter
from sysmon.client.shared_journal import JOURNAL_BYTES, create_shared_journal
from sysmon.client.step_buffer import BufferOffsets, StepBuffer
from sysmon.protocol.boundary_rate import COALESCED_WAKE_SECONDS, RATE_LIMITED_EVENTS
from sysmon.protocol.journal import (
    JOURNAL_EVENTS,
    MAX_PHASE_BYTES,
    NO_EPOCH,
    NO_EPOCH_GAP,
    SLOT_COUNT,
    SLOT_STRUCT,
)
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.limits import MAX_PACKED_LINE_BYTES
from sysmon.protocol.position import Position
from sysmon.protocol.step_batch import count_batch_events

# About 16 kB on the wire. The journal holds four such batches.
MAX_PENDING_BOUNDARIES = SLOT_COUNT // 4
_MAX_SEND_BYTES = 1 << 15  # A unix socket accepts this much whole or not at all.
# Twice that of slow steps, because half of a send's cost is fixed. The journal keeps the position exact.
_SEND_INTERVAL_SECONDS = 0.1
# A message with any other key, such as `error` or `metrics`, can't be applied from its journal slot alone.
_DEFERRABLE_KEYS = frozenset(
    {"event", "coalesce", "epoch", "phase", "step", "tally", "batch", "batches", "total_samples"}
)
_EVENT_INDEXES = {event: index for index, event in enumerate(JOURNAL_EVENTS)}
_SLOT_BYTES = SLOT_STRUCT.size
_write_slot = SLOT_STRUCT.pack_into

# The message, its monotonic time, the start time of the steps before it, and the buffer's offsets.
# This and the next are plain tuples because a named one costs the trainer an extra call for each boundary.
_PendingBoundary = tuple[JsonObject, float, float, BufferOffsets]
# The message, the number of events in it, and the position after it.
_OutgoingMessage = tuple[JsonObject, int, Position]


class BoundaryBuffer:
    """Not thread-safe. Nothing else may drain `step_buffer` while boundaries are `pending`."""

    def __init__(self, step_buffer: StepBuffer, writer: MessageWriter) -> None:
        self.pending: list[_PendingBoundary] = []
        self.sequence = 0  # Of the last event that could change the position, batched or not.
        self.send_deadline = 0.0  # A boundary at this time or later sends the batch.
        self.wakeup_deadline = 0.0  # A send at this time or later also wakes the daemon.
        self._step_buffer = step_buffer
        self._writer = writer
        self._journal: mmap.mmap | bytearray = bytearray(JOURNAL_BYTES)  # Private until it is shared.
        self._clock_offset = 0.0  # Unix time minus monotonic time.

    def add_boundary(self, message: JsonObject, event_time: float) -> bool:
        """Append an event with a monotonic `event_time`. Return False if the batch must be sent at once."""
        phase = (message.get("phase") or "").encode()
        fits_slot = len(phase) <= MAX_PHASE_BYTES and _DEFERRABLE_KEYS.issuperset(message)
        epoch = message.get("epoch")
        self.append_boundary(
            message,
            event_time,
            NO_EPOCH if epoch is None else epoch,
            NO_EPOCH_GAP,
            phase if fits_slot else None,
        )
        return fits_slot and len(self.pending) < MAX_PENDING_BOUNDARIES

    def append_boundary(
        self, message: JsonObject, event_time: float, epoch: int, gap: float, phase: bytes | None
    ) -> None:
        """`add_boundary` without checks, given the slot's fields. A `phase` of None skips the journal."""
        buffer = self._step_buffer
        offsets = len(buffer.steps), len(buffer.timings), len(buffer.metrics)
        self.pending.append((message, event_time, buffer.step_start_time, offsets))
        self.sequence = sequence = self.sequence + 1
        event = message["event"]
        if event == "tally":
            buffer.step_start_time = max(buffer.step_start_time, buffer.get_last_step_time())
        else:
            buffer.step_start_time = event_time
            if event_time > buffer.last_timing_time:
                buffer.last_timing_time = event_time
        if phase is not None:
            _write_slot(
                self._journal,
                sequence % SLOT_COUNT * _SLOT_BYTES,
                sequence,
                event_time + self._clock_offset,
                gap,
                epoch,
                _EVENT_INDEXES[event],
                phase,
                sequence,
            )

    def get_position(self) -> Position:
        """Return the position after the pending events. Safe from any thread."""
        position = self._writer.position
        for message, *_ in self.pending[:]:
            position = _apply_message(position, message, None)
        return position

    def send_boundaries(self, *, with_steps: bool) -> None:
        """Send each pending boundary with the steps before it, in one call that doesn't wake the daemon.

        `with_steps` adds the steps after the last boundary. What the socket doesn't accept is queued.
        """
        writer = self._writer
        connection = writer.connection
        now = monotonic()
        outgoing = self._drain_messages(with_steps=with_steps)
        lines = [encode_packed_line(message) for message, _, _ in outgoing]
        is_direct = connection.can_send_directly and max(map(len, lines)) < MAX_PACKED_LINE_BYTES
        if is_direct and connection.try_send(b"".join(lines), now, _MAX_SEND_BYTES):
            _, _, writer.position = outgoing[-1]
        else:
            for message, event_count, position in outgoing:
                writer.queue_message({"quiet": True} | message, event_count, position)
        if now >= self.wakeup_deadline and not writer.is_closed:
            self.wakeup_deadline = now + COALESCED_WAKE_SECONDS
            self._queue_wakeup()

    def update_send_deadline(self, now: float) -> None:
        """Boundaries may wait only if the daemon can read them from the journal and wants no snapshot."""
        connection = self._writer.connection
        is_readable = connection.has_journal or not connection.is_connected
        if is_readable and RATE_LIMITED_EVENTS.isdisjoint(connection.snapshot_events or ()):
            self.send_deadline = now + _SEND_INTERVAL_SECONDS
        else:
            self.send_deadline = 0.0

    def close_journal(self) -> None:
        self._journal = bytearray(JOURNAL_BYTES)

    def _queue_wakeup(self) -> None:
        """Queue a line that wakes the daemon, with the values that coalesced boundaries omit."""
        writer = self._writer
        connection = writer.connection
        connection.poll_socket(force_reconnect=False)  # Receives the reply to a journal that was shared.
        if connection.is_connected and connection.is_idle and not connection.has_journal:
            with suppress(OSError):  # Without a journal, each boundary is sent at once.
                self._journal = create_shared_journal(connection.send_journal_descriptor)
        message = {"event": "tally", "coalesce": True, "gpus": read_gpu_environment(os.environ)}
        writer.queue_message(message | writer.child_peak.read_increase(), 0)

    def _drain_messages(self, *, with_steps: bool) -> list[_OutgoingMessage]:
        buffer = self._step_buffer
        position = self._writer.position
        pending = self.pending
        self.pending = []
        self._clock_offset = clock_offset = time() - monotonic()
        sequence = self.sequence - len(pending)
        outgoing: list[_OutgoingMessage] = []
        drained_offsets = (0, 0, 0)
        for message, event_time, step_start_time, offsets in pending:
            event_count = 3 if "epoch_gap" in message else 1
            step = message.get("step")
            if offsets != drained_offsets:
                batch, last_step, is_serializable = buffer.drain_prefix(
                    position, drained_offsets, offsets, step_start_time
                )
                drained_offsets = offsets
                tally = batch if is_serializable else buffer.aggregate_batch(batch).to_json()
                if "tally" in message:
                    outgoing.append(({"event": "tally", "tally": tally}, count_batch_events(batch), position))
                else:
                    message["tally"] = tally
                    event_count += count_batch_events(batch)
                if step is None:
                    step = message["step"] = last_step
            sequence += 1
            message["sequence"] = sequence
            message["time"] = event_time + clock_offset
            position = _apply_message(position, message, step)
            outgoing.append((message, event_count, position))
        if with_steps:
            batch, step, is_serializable = buffer.drain_batch(position)
            tally = batch if is_serializable else buffer.aggregate_batch(batch).to_json()
            message = {"event": "tally", "step": step, "time": time(), "tally": tally}
            outgoing.append((message, count_batch_events(batch), position._replace(step=step)))
        return outgoing


def _apply_message(position: Position, message: JsonObject, step: int | None) -> Position:
    event = message["event"]
    epoch = message.get("epoch")
    if "epoch_gap" in message:
        position = position.apply_event("epoch_start", epoch, None, None)
    return position.apply_event(event, epoch, message.get("phase"), step).complete_event(event)
