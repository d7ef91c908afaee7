"""`--follow`: translates a growing log into events, in a thread because its file system may hang."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import BinaryIO

from sysmon.errors import describe_error
from sysmon.schema.event import Event

log = logging.getLogger("sysmon")

_POLL_INTERVAL_SECONDS = 0.2
# The reader pauses above this backlog, which bounds the memory that a large append can use.
_MAX_PENDING_EVENTS = 1000
_BACKLOG_POLL_SECONDS = 0.01
_READ_CHUNK_BYTES = 1 << 16
# Bounds the time for which a hung file system can block the daemon's main loop, per read.
_READ_TIMEOUT_SECONDS = 0.25
# A log with this many lines and no `json_stats` row is probably not in a supported format.
_NO_STATS_WARNING_LINE_COUNT = 1000


class LogFollower:
    """Follows `path` from its end, because existing lines are from earlier launches.

    The reader thread calls `wake_loop` when new events are pending.
    """

    def __init__(self, path: str, wake_loop: Callable[[], None]) -> None:
        from sysmon.trainer_logs.event_translator import LogTranslator

        self._path = path
        self._wake_loop = wake_loop
        self._translator = LogTranslator(path, is_live=True)
        self._pending_events: deque[Event] = deque()
        self._file: BinaryIO | None = None
        self._read_requested = threading.Event()
        self._read_completed = threading.Event()
        self._has_warned = False
        self._is_flush_requested = False
        with suppress(OSError):
            self._open_log().seek(0, os.SEEK_END)
        threading.Thread(target=self._run_worker, name="log", daemon=True).start()

    def drain_events(self) -> list[Event]:
        return [self._pending_events.popleft() for _ in range(len(self._pending_events))]

    def wait_for_last_lines(self) -> None:
        """Wait briefly for the log's last lines."""
        for _ in range(2):  # A read that is already in progress may have missed them.
            self._read_completed.clear()
            self._is_flush_requested = True
            self._read_requested.set()
            self._read_completed.wait(_READ_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._warn_if_no_rows()

    def _warn_if_no_rows(self) -> None:
        if not self._translator.row_count:
            self._warn_once(
                f"--follow: no `json_stats: {{...}}` lines were appended to {self._path}; "
                "check that it is the log of a pycls, SlowFast or Detectron trainer"
            )

    def _run_worker(self) -> None:
        while True:
            should_flush = self._is_flush_requested
            self._is_flush_requested = False
            try:
                self._read_new_lines()
            except FileNotFoundError:
                pass  # The trainer has not created the log yet, or is replacing it.
            except OSError as error:
                log.debug("cannot read %s", self._path, exc_info=True)
                self._warn_once(f"--follow: cannot read the log ({describe_error(error)}); retrying")
            if should_flush:
                self._queue_events(self._translator.flush())
            self._read_completed.set()
            self._read_requested.wait(_POLL_INTERVAL_SECONDS)
            self._read_requested.clear()

    def _read_new_lines(self) -> None:
        file = self._file or self._open_log()
        if os.fstat(file.fileno()).st_size < file.tell():  # The log was truncated.
            file.seek(0)
        while chunk := file.read(_READ_CHUNK_BYTES):
            self._queue_events(self._translator.translate_chunk(chunk))
            while len(self._pending_events) > _MAX_PENDING_EVENTS:
                sleep(_BACKLOG_POLL_SECONDS)
        if self._translator.line_count > _NO_STATS_WARNING_LINE_COUNT:
            self._warn_if_no_rows()
        if not os.path.samestat(os.stat(self._path), os.fstat(file.fileno())):  # The log was replaced.
            file.close()
            self._file = None

    def _queue_events(self, events: list[Event]) -> None:
        if events:
            self._pending_events += events
            self._wake_loop()

    def _open_log(self) -> BinaryIO:
        self._file = open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
        return self._file

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s", message)
