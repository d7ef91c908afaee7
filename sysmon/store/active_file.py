"""The file that a daemon appends to. It is locked, and it always ends with a complete record."""

import codecs
import errno
import fcntl
import os
import stat
from contextlib import suppress

from sysmon.errors import RecordingError
from sysmon.store.codec import (
    MAX_RECORD_BYTES,
    RecordDecoder,
    check_format_version,
    decode_leading_record,
    is_sysmon_record,
)
from sysmon.store.file_format import is_torn_header
from sysmon.store.permissions import SourceStatuses, get_file_mode
from sysmon.store.reader import create_format_error

# How much of each end of the file is read first. It holds a record of typical size.
_WINDOW_BYTES = 1 << 16
# Holds a torn record and the complete record before it, both of the maximum size.
_MAX_REPAIR_WINDOW_BYTES = 2 * MAX_RECORD_BYTES
# The path may be a FIFO or a terminal, which is rejected only after it has been opened.
_OPEN_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
_LOCKING_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class RecordingLockedError(RecordingError):
    """Another running daemon holds the file's lock."""


class ActiveFile:
    """Opens a recording for appending. Any other file raises RecordingError and is not modified.

    A new file gets permissions no wider than those of `predecessors`.
    """

    def __init__(self, path: str, predecessors: SourceStatuses = ()) -> None:
        self.path = path
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._fd = os.open(path, _OPEN_FLAGS, get_file_mode(path, predecessors))
        try:
            self._initial_status = os.fstat(self._fd)
            if not stat.S_ISREG(self._initial_status.st_mode):
                raise RecordingError(
                    f"Cannot record to {path}: it is not a regular file. Pass a file path to `--output`, "
                    "and use `sysmon tail` to stream the records."
                )
            self._acquire_lock()
            self.size_bytes = os.fstat(self._fd).st_size
            self._check_first_records()
            self.torn_bytes = self._repair_torn_record()
        except BaseException:
            self.close()
            raise

    def is_current(self) -> bool:
        """Return False if another process has renamed, deleted or truncated the file."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return False
        return os.path.samestat(status, self._initial_status) and status.st_size >= self.size_bytes

    def get_status(self) -> os.stat_result:
        return os.fstat(self._fd)

    def is_deleted(self) -> bool:
        try:
            return os.fstat(self._fd).st_nlink == 0
        except OSError:
            return True

    def append(self, data: bytes) -> None:
        """Append all of `data`, or append nothing and raise OSError."""
        written_bytes = 0
        try:
            # A short write means that the disk is full; the next write raises the error.
            while written_bytes < len(data):
                written_bytes += os.write(self._fd, data[written_bytes:])
        except OSError:
            if written_bytes:
                with suppress(OSError):
                    os.ftruncate(self._fd, os.fstat(self._fd).st_size - written_bytes)
            raise
        self.size_bytes += written_bytes

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._fd)

    def _acquire_lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RecordingLockedError(
                f"Cannot lock {self.path}: another sysmon is recording to it. "
                "Stop that daemon, or pass a different path to `--output`."
            ) from None
        except OSError as error:
            # Some cluster file systems are mounted without locks. Appending is still safe there.
            if error.errno not in _LOCKING_UNSUPPORTED_ERRNOS:
                raise

    def _check_first_records(self) -> None:
        head = os.pread(self._fd, _WINDOW_BYTES, 0)
        first_record, _ = decode_leading_record(head.removeprefix(codecs.BOM_UTF8))
        if first_record and is_sysmon_record(first_record):
            for record in RecordDecoder().decode_chunk(head + b"\n"):
                if record["type"] == "header":
                    check_format_version(record, self.path)
        elif first_record or self.size_bytes > _WINDOW_BYTES or not is_torn_header(head):
            raise RecordingError(
                f"{create_format_error(self.path, head)}. The file was not modified. "
                "Pass a different path to `--output`."
            )

    def _repair_torn_record(self) -> int:
        """Move the data after the last complete record to `PATH.torn`, and return its size in bytes."""
        end_offset = self._find_last_record_end()
        torn_data = os.pread(self._fd, self.size_bytes - end_offset, end_offset).strip()
        if torn_data:
            self._save_torn_data(torn_data)
            os.ftruncate(self._fd, end_offset)
            self.size_bytes = end_offset
        if self.size_bytes and os.pread(self._fd, 1, self.size_bytes - 1) != b"\n":
            self.append(b"\n")
        return len(torn_data)

    def _save_torn_data(self, data: bytes) -> None:
        mode = get_file_mode(self.path, [self._initial_status])
        with open(f"{self.path}.torn", "ab", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(data + b"\n")

    def _find_last_record_end(self) -> int:
        """Return the offset after the last complete record, or 0 if the file has none."""
        for window_bytes in (_WINDOW_BYTES, _MAX_REPAIR_WINDOW_BYTES):
            window_offset = max(0, self.size_bytes - window_bytes)
            window = os.pread(self._fd, window_bytes, window_offset)
            search_end = len(window)
            while search_end > 0:
                line_start = window.rfind(b"\n{", 0, search_end) + 1
                record_start = line_start
                if window.startswith(codecs.BOM_UTF8, line_start):
                    record_start = len(codecs.BOM_UTF8)
                record, record_bytes = decode_leading_record(window[record_start:search_end])
                # The window may start inside a record, at a nested object.
                if record and (line_start > 0 or window_offset == 0):
                    return window_offset + record_start + record_bytes
                search_end = line_start - 1
            if window_offset == 0:
                return 0
        raise RecordingError(
            f"Cannot append to {self.path}: its last {_MAX_REPAIR_WINDOW_BYTES >> 20} MiB contain no valid "
            "record. Pass a different path to `--output`."
        )
