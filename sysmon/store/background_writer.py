"""Writes records in a background thread, so that a slow or hung disk doesn't block the caller."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from sysmon.store.recording_writer import RecordingWriter

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record

MAX_BACKLOG_BYTES = 16 << 20  # Bounds the daemon's memory while the disk is blocked.
# A burst may briefly exceed a healthy disk's throughput. One wait of this length avoids dropping records.
_BACKLOG_TIMEOUT_SECONDS = 0.25
_CALLBACK_BYTES = 256  # The nominal size of a queued callback, so that callbacks are bounded too.
_STALLED_MESSAGE = "the disk is too slow, and the write queue is full"

# Receives the reason why the records of its batch were not written, or None if they were. It runs on the
# writer thread, unless the batch is dropped before it is queued.
WriteCallback = Callable[[str | None], None]
_Batch = list[bytes | WriteCallback]


class BackgroundWriter:
    """Queues batches of records for `recording_writer`, and drops them while the backlog is full."""

    def __init__(self, recording_writer: RecordingWriter) -> None:
        self.recording_writer = recording_writer
        self._batch: _Batch = []
        self._queue: SimpleQueue[_Batch | None] = SimpleQueue()
        # Only one thread increments each counter, so they need no lock. Their difference is the backlog.
        self._queued_bytes = 0
        self._finished_bytes = 0
        self._batch_finished = threading.Event()
        self._is_stalled = False
        self._thread = threading.Thread(target=self._run_worker, name="writer", daemon=True)
        self._thread.start()

    def write(self, record: Record) -> None:
        """Add `record` to the batch that the next `flush` queues."""
        try:
            self._batch.append(self.recording_writer.encode_record(record))
        except TypeError as error:
            self.recording_writer.add_lost_records(1, f"a record cannot be encoded as JSON: {error}")

    def add_callback(self, callback: WriteCallback) -> None:
        """Call `callback` once the current batch has been written or dropped."""
        self._batch.append(callback)

    def flush(self) -> None:
        """Queue the current batch or, if the backlog stays full, count its records as lost."""
        batch = self._batch
        if not batch:
            return
        self._batch = []
        if self._wait_for_capacity():
            self._queued_bytes += _get_batch_bytes(batch)
            self._queue.put(batch)
        else:
            self.recording_writer.add_lost_records(len(_get_encoded_records(batch)), _STALLED_MESSAGE)
            _run_callbacks(batch, _STALLED_MESSAGE)

    def close(self, timeout: float) -> bool:
        """Write the remaining records. Return False if that takes longer than `timeout` seconds."""
        self.flush()
        self._queue.put([])  # An empty batch writes any pending `gap` record.
        self._queue.put(None)
        deadline = time.monotonic() + timeout
        self._thread.join(timeout)
        if self._thread.is_alive():
            return False
        self.recording_writer.close(max(0.0, deadline - time.monotonic()))
        return True

    def _wait_for_capacity(self) -> bool:
        """Return whether the backlog is within its limit. After one timeout, don't wait until it is."""
        while self._queued_bytes - self._finished_bytes > MAX_BACKLOG_BYTES:
            if self._is_stalled or not self._batch_finished.wait(_BACKLOG_TIMEOUT_SECONDS):
                self._is_stalled = True
                return False
            self._batch_finished.clear()
        self._is_stalled = False
        return True

    def _run_worker(self) -> None:
        while (batch := self._queue.get()) is not None:
            write_error = self.recording_writer.append(_get_encoded_records(batch))
            self._finished_bytes += _get_batch_bytes(batch)
            if not self._batch_finished.is_set():
                self._batch_finished.set()
            _run_callbacks(batch, write_error)


def _get_encoded_records(batch: _Batch) -> list[bytes]:
    return [entry for entry in batch if isinstance(entry, bytes)]


def _get_batch_bytes(batch: _Batch) -> int:
    return sum(len(entry) if isinstance(entry, bytes) else _CALLBACK_BYTES for entry in batch)


def _run_callbacks(batch: _Batch, write_error: str | None) -> None:
    for entry in batch:
        if not isinstance(entry, bytes):
            entry(write_error)
