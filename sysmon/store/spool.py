"""Disk-backed lists, for output that can be produced only after a whole recording has been read."""

import marshal
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from sysmon.errors import SysmonError, describe_error

_COMPRESSION_LEVEL = 1  # The fastest, because the data is temporary.
_DEFAULT_BATCH_SIZE = 256  # Items kept in memory per spool, and compressed together.


class Extent(NamedTuple):
    """The location of a value in a `SpoolFile`."""

    offset: int
    size_bytes: int


class SpoolFile:
    """An anonymous temporary file that any number of spools share."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __del__)

    def __del__(self) -> None:
        self._file.close()

    def write_value(self, value: Any) -> Extent:
        data = zlib.compress(marshal.dumps(value), _COMPRESSION_LEVEL)
        offset = self._file.tell()
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise SysmonError(
                f"Cannot write a temporary file in {tempfile.gettempdir()}: {describe_error(error)}. "
                "Set TMPDIR to a writable directory with free space."
            ) from error
        return Extent(offset, len(data))

    def read_value(self, extent: Extent) -> Any:
        data = os.pread(self._file.fileno(), extent.size_bytes, extent.offset)
        return marshal.loads(zlib.decompress(data))


class Spool:
    """An append-only, iterable list of values that `marshal` can serialize."""

    def __init__(self, spool_file: SpoolFile, batch_size: int = _DEFAULT_BATCH_SIZE) -> None:
        self._spool_file = spool_file
        self._batch_size = batch_size
        self._extents: list[Extent] = []
        self._items: list[Any] = []

    def append(self, item: Any) -> None:
        self._items.append(item)
        if len(self._items) >= self._batch_size:
            self.flush()

    def flush(self) -> None:
        if self._items:
            self._extents.append(self._spool_file.write_value(self._items))
            self._items = []

    def __iter__(self) -> Iterator[Any]:
        self.flush()
        for extent in self._extents:
            yield from self._spool_file.read_value(extent)
