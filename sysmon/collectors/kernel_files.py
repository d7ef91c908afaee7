"""Reads the small text files of procfs and sysfs.

The sampling loop reads them directly and keeps them open. psutil opens and fully parses each file at
every call, which doubles the cost of a sample.
"""

import os
from contextlib import suppress
from typing import NamedTuple

KIBIBYTE = 1024
# Descriptors up to this number are far below any usual limit, so they need no `sysconf` call.
_MAX_UNCHECKED_DESCRIPTOR = 64
_FIRST_READ_BYTES = 8192
_NEXT_READ_BYTES = 1 << 16
# The kernel returns a table one page of complete rows at a time, so only a read of well under a page is
# known to be the last.
_MAX_FINAL_READ_BYTES = 2048
_MAX_VALUE_LENGTH = 32  # Enough for padding and a 64-bit integer.


class KernelPaths(NamedTuple):
    """The mount points of procfs and sysfs."""

    proc: str = "/proc"
    sys: str = "/sys"


class KernelFile:
    """A file that is opened at the first read, and stays open unless descriptors are scarce."""

    __slots__ = ("_fd", "path")

    def __init__(self, path: str) -> None:
        self.path = path
        self._fd = -1

    def read(self) -> bytes:
        was_closed = self._fd < 0
        try:
            if was_closed:
                self._fd = os.open(self.path, os.O_RDONLY)
            data = os.pread(self._fd, _FIRST_READ_BYTES, 0)
            chunk = data
            while len(chunk) > _MAX_FINAL_READ_BYTES:
                chunk = os.pread(self._fd, _NEXT_READ_BYTES, len(data))
                data += chunk
        except OSError as error:
            self.close()
            error.filename = self.path
            raise
        # The kernel allocates the lowest free descriptor. The upper half of the limit is left for clients.
        if was_closed and self._fd > _MAX_UNCHECKED_DESCRIPTOR and self._fd > os.sysconf("SC_OPEN_MAX") // 2:
            self.close()
        return data

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    __del__ = close


def read_text(path: str) -> str | None:
    """Return the stripped content of a rarely read file, or None if it cannot be read."""
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip("\0 \n")
    return None


def read_int(path: str) -> int | None:
    """Return the integer in a file, or None if it cannot be read or parsed."""
    with suppress(ValueError):
        return int(read_text(path) or "")
    return None


def list_directory(path: str) -> list[str]:
    """Return the sorted entry names of a directory, or an empty list if it cannot be read."""
    with suppress(OSError):
        return sorted(os.listdir(path))
    return []


def parse_keyed_int(data: bytes, key: bytes) -> int | None:
    """Return the integer after `key` at the start of a line, as in `MemTotal:  16384 kB`, or None."""
    if data.startswith(key):
        value_offset = len(key)
    else:
        newline_offset = data.find(b"\n" + key)
        if newline_offset < 0:
            return None
        value_offset = newline_offset + 1 + len(key)
    return int(data[value_offset : value_offset + _MAX_VALUE_LENGTH].split(None, 1)[0])
