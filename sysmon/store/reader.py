"""Sequential reading of a recording."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sysmon.errors import RecordingError, describe_error
from sysmon.store.codec import RecordDecoder, check_format_version, is_sysmon_record
from sysmon.store.file_format import FileFormat, detect_file_format, is_torn_header
from sysmon.store.rotated_files import READ_ERRORS, list_all_rotated_paths, open_record_file

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record

ProgressCallback = Callable[[int], None]  # Receives the on-disk bytes read since its previous call.

_CHUNK_BYTES = 1 << 16  # The records of one chunk fit in the CPU cache.
_HEAD_BYTES = 1024  # Includes the first record's timestamp, which identifies the file.
_MAX_UNRECOGNIZED_BYTES = 1 << 18  # A large file of another format is rejected without reading all of it.
_TAIL_WINDOW_GROWTH_FACTOR = 4  # Geometric growth keeps the total cost proportional to the last window.
_JSON_ARRAY_FORMATS = (FileFormat.JSON_ARRAY, FileFormat.JSON_EXPORT)


def read(path: str | os.PathLike[str], skip: str | Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the records of the recording at `path` as dicts, oldest first, including its rotated files.

    `skip` names the record types to omit. Memory use doesn't depend on the file size. Corrupt data is
    skipped with one warning. Raises RecordingError if the file is missing, is not a recording, or has a
    newer format.
    """
    skipped_types = {skip} if isinstance(skip, str) else set(skip)
    records = (record for record in iterate_records(path) if record["type"] not in skipped_types)
    return cast("Iterator[dict[str, Any]]", records)


def get_recording_size(path: str) -> int:
    """Return the on-disk size in bytes of `path` and its rotated files."""
    file_paths = (*list_all_rotated_paths(path), path)
    return sum(os.path.getsize(file_path) for file_path in file_paths if os.path.isfile(file_path))


def iterate_records(
    path: str | os.PathLike[str], progress: ProgressCallback | None = None
) -> Iterator[Record]:
    """Yield all records of the recording at `path`, with the errors and the warning of `read`."""
    path = os.path.realpath(path) if os.path.isfile(path) else os.fspath(path)
    damaged_bytes = 0
    with ExitStack() as stack:
        active_reader, rotated_paths = open_recording(path, stack)
        if active_reader is None and not rotated_paths:
            raise RecordingError(f"{path} does not exist")
        for rotated_path in rotated_paths:
            # The retention policy may have deleted the file since it was listed.
            with suppress(FileNotFoundError), open_record_file(rotated_path) as file:
                reader = RecordFileReader(file, rotated_path)
                yield from reader.read_to_end(progress)
                damaged_bytes += reader.damaged_bytes
        if active_reader:
            yield from active_reader.read_to_end(progress)
            damaged_bytes += active_reader.damaged_bytes
            if not rotated_paths and not active_reader.head:
                raise create_empty_file_error(path)
    if damaged_bytes:
        warnings.warn(
            f"{path}: skipped {damaged_bytes} bytes of corrupt data; all complete records were read",
            stacklevel=3,
        )


def reread_records(path: str) -> Iterator[Record]:
    """Yield the records at `path` again, for validation. Raise RecordingError if `path` is a pipe."""
    if Path(path).is_fifo():  # Opening it again could block.
        raise RecordingError(
            f"Cannot process {path}, probably because of a malformed record. A pipe cannot be read again to "
            "find that record; save the data to a file, and pass its path."
        )
    yield from iterate_records(path)


def open_recording(path: str, stack: ExitStack) -> tuple[RecordFileReader | None, list[str]]:
    """Return a reader of the active file (None if it is missing) and the rotated paths, oldest first.

    The two are consistent even during a rotation. `stack` closes the file.
    """
    while True:
        rotated_paths = list_all_rotated_paths(path)
        try:
            active_reader = RecordFileReader(stack.enter_context(open_record_file(path)), path)
        except FileNotFoundError:
            active_reader = None
        except OSError as error:
            raise RecordingError(f"Cannot read {describe_error(error)}") from error
        if list_all_rotated_paths(path) == rotated_paths:
            return active_reader, rotated_paths


def create_empty_file_error(path: str) -> RecordingError:
    return RecordingError(f"{path} is empty: no records have been written to it yet")


def create_format_error(path: str, head: bytes) -> RecordingError:
    """Return the error for a file that starts with `head` and is not a recording."""
    file_format = detect_file_format(head)
    cause = ""
    if file_format in (FileFormat.UTF16_RECORDING, FileFormat.UTF16_TEXT):
        cause = ": it is encoded as UTF-16; convert it to UTF-8"
    elif file_format is FileFormat.GZIP:
        cause = ": it is gzip-compressed; to read it, add the suffix .gz to its name"
    elif file_format in _JSON_ARRAY_FORMATS:
        cause = ": it starts with a JSON array; `jq '.[]'` converts an array of records to a recording"
    return RecordingError(f"{path} is not a sysmon recording{cause}")


class RecordFileReader:
    """Reads the records of one open file. `head` holds the file's first bytes once they have been read."""

    def __init__(self, file: BufferedIOBase, path: str) -> None:
        self.file = file
        self.head = b""
        self._path = path
        self._decoder = RecordDecoder()
        self._is_recognized = False
        self._progress_callback: ProgressCallback | None = None
        self._reported_offset = 0
        self._is_uncompressed_file = isinstance(file, BufferedReader) and file.seekable()

    @property
    def damaged_bytes(self) -> int:
        return self._decoder.damaged_bytes

    def read_available(self) -> Iterator[Record]:
        """Yield the complete records written so far. A later call continues after them."""
        if self._is_uncompressed_file:
            # A partial record is read again, because a restarted daemon replaces a torn one.
            self.file.seek(-self._decoder.discard_partial_record(), os.SEEK_CUR)
        while chunk := self._read_chunk():
            if not self.head:
                self.head = chunk[:_HEAD_BYTES]
            yield from self._validate_records(self._decoder.decode_chunk(chunk))
            if not self._is_recognized and self.damaged_bytes > _MAX_UNRECOGNIZED_BYTES:
                raise create_format_error(self._path, self.head)

    def read_last(self, count: int) -> list[Record]:
        """Return the last `count` complete records. Only a pipe or a compressed file is read in full."""
        if not self.file.seekable():
            return list(deque(self.read_available(), maxlen=count))
        # Reading the first record validates the file's format.
        if next(self.read_available(), None) is None:
            return []
        size_bytes = os.fstat(self.file.fileno()).st_size if self._is_uncompressed_file else 0
        window_bytes = _CHUNK_BYTES
        while True:
            start_offset = max(0, size_bytes - window_bytes)
            self.file.seek(start_offset)
            self._decoder = RecordDecoder()
            records = deque(self.read_available(), maxlen=count)
            if start_offset == 0 or len(records) == count:
                return list(records)
            window_bytes *= _TAIL_WINDOW_GROWTH_FACTOR

    def is_rewritten(self) -> bool:
        """Return whether the file was truncated since `head` was read, as by logrotate's copytruncate."""
        return self._is_uncompressed_file and os.pread(self.file.fileno(), len(self.head), 0) != self.head

    def read_to_end(self, progress: ProgressCallback | None = None) -> Iterator[Record]:
        """Yield all remaining records. Raise RecordingError if the file is not a recording."""
        self._progress_callback = progress
        yield from self.read_available()
        yield from self.read_unterminated()
        self.check_recognized()

    def read_unterminated(self) -> Iterator[Record]:
        """Yield a last record that lacks its newline. Call it only if the file is not read any further."""
        yield from self._validate_records(self._decoder.decode_remaining())

    def check_recognized(self) -> None:
        """Raise RecordingError unless the data read so far has a sysmon record or is a torn header."""
        if not self._is_recognized and not is_torn_header(self.head):
            raise create_format_error(self._path, self.head)

    def _read_chunk(self) -> bytes:
        try:
            if self._progress_callback:
                # For a compressed file, `tell` would give the uncompressed offset.
                offset = os.lseek(self.file.fileno(), 0, os.SEEK_CUR) if self.file.seekable() else 0
                self._progress_callback(offset - self._reported_offset)
                self._reported_offset = offset
            return self.file.read1(_CHUNK_BYTES)
        except READ_ERRORS as error:
            if not self._is_corrupt_gzip_error(error):
                raise RecordingError(f"Cannot read {self._path}: {describe_error(error)}") from error
            self._decoder.damaged_bytes += 1  # The size of the loss is unknown, but it must be reported.
            return b""

    def _is_corrupt_gzip_error(self, error: Exception) -> bool:
        from gzip import BadGzipFile

        if isinstance(error, BadGzipFile):
            # After data, it reports an invalid CRC or length. Before any, the file is not gzip-compressed.
            return bool(self.head)
        return not isinstance(error, OSError)

    def _validate_records(self, records: list[Record]) -> Iterator[Record]:
        if records and not self._is_recognized:
            if not is_sysmon_record(records[0]) or detect_file_format(self.head) in _JSON_ARRAY_FORMATS:
                raise create_format_error(self._path, self.head)
            self._is_recognized = True
        for record in records:
            if record["type"] == "header":
                check_format_version(record, self._path)
            yield record
