"""Reading the end of a recording, and following it across rotation, truncation and deletion."""

from __future__ import annotations

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import TYPE_CHECKING

from sysmon.errors import RecordingError
from sysmon.store.codec import RecordDecoder
from sysmon.store.file_watcher import watch_file
from sysmon.store.reader import RecordFileReader, create_empty_file_error, open_recording
from sysmon.store.rotated_files import (
    READ_ERRORS,
    list_all_rotated_paths,
    list_rotated_files,
    open_record_file,
    read_first_timestamp,
)

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record

_POLL_INTERVAL_SECONDS = 0.5  # The latency on a file system that sends no change notifications.
_SCAN_CHUNK_BYTES = 1 << 18  # Larger than the reader's chunks, because few of the records are decoded.


def tail_records(
    path: str, count: int | None, *, follow: bool, on_caught_up: Callable[[], None] = lambda: None
) -> Iterator[Record]:
    """Yield the last `count` records (all for None), then with `follow` each new one as it is written.

    `on_caught_up` is called after the existing records have been yielded.
    """
    if os.path.islink(path) and os.path.isfile(path):
        path = os.path.realpath(path)
    with ExitStack() as stack:
        active_reader, rotated_paths = open_recording(path, stack)
        if active_reader is None and not rotated_paths and not follow:
            raise RecordingError(f"{path} does not exist")
        records: Iterable[Record]
        if count is None:
            records = _read_all_records(active_reader, rotated_paths)
        else:
            records = _read_last_records(active_reader, rotated_paths, count)
        if active_reader and not follow:
            records = chain(records, active_reader.read_unterminated())
        if count is not None:
            records = deque(records, maxlen=count)
        yield from records
        if active_reader:
            if not active_reader.head and not rotated_paths and not follow:
                raise create_empty_file_error(path)
            active_reader.check_recognized()
        on_caught_up()
        if not follow:
            return
        change_event = threading.Event()
        stack.enter_context(watch_file(path, change_event))
        follower = _RecordingFollower(path, active_reader, rotated_paths)
        stack.callback(follower.close)
        while True:
            yield from follower.read_new_records()
            change_event.wait(_POLL_INTERVAL_SECONDS)
            change_event.clear()


def scan_records_by_type(
    path: str, record_types: Collection[str], get_oldest_timestamp: Callable[[], str]
) -> Iterator[Record]:
    """Yield the records of `record_types`. This is much faster than a full read, which decodes them all.

    Files are scanned from the newest to the oldest. The scan ends after the first file that starts before
    `get_oldest_timestamp()`, which is called again after each file.
    """
    type_pattern = re.compile(f'"type": ?"(?:{"|".join(record_types)})"'.encode())
    path = os.path.realpath(path)
    for file_path in (path, *reversed(list_all_rotated_paths(path))):
        with suppress(*READ_ERRORS), open_record_file(file_path) as file:
            decoder = RecordDecoder(type_pattern)
            while chunk := file.read(_SCAN_CHUNK_BYTES):
                for record in decoder.decode_chunk(chunk):
                    if record["type"] in record_types:
                        yield record
        first_timestamp = read_first_timestamp(file_path)
        if first_timestamp and first_timestamp < get_oldest_timestamp():
            return


def _read_rotated_file(path: str) -> Iterator[Record]:
    with suppress(FileNotFoundError), open_record_file(path) as file:
        yield from RecordFileReader(file, path).read_to_end()


def _read_all_records(active_reader: RecordFileReader | None, rotated_paths: list[str]) -> Iterator[Record]:
    for rotated_path in rotated_paths:
        yield from _read_rotated_file(rotated_path)
    if active_reader:
        yield from active_reader.read_available()


def _read_last_records(
    active_reader: RecordFileReader | None, rotated_paths: list[str], count: int
) -> list[Record]:
    records = active_reader.read_last(count) if active_reader else []
    for rotated_path in reversed(rotated_paths):
        if len(records) >= count:
            break
        older_records = deque(_read_rotated_file(rotated_path), maxlen=count - len(records))
        records = [*older_records, *records]
    return records


def _is_file_of_reader(path: str, reader: RecordFileReader) -> bool:
    """Return whether `reader` has read the file `path` under another name. Compression changes the inode."""
    with suppress(FileNotFoundError), open_record_file(path) as file:
        return bool(reader.head) and file.read(len(reader.head)) == reader.head
    return False


class _RecordingFollower:
    """Continues from `active_reader`, and reopens `path` when the file is replaced."""

    def __init__(self, path: str, active_reader: RecordFileReader | None, consumed_paths: list[str]) -> None:
        self._path = path
        self._active_reader = active_reader
        self._open_files = ExitStack()
        if active_reader:
            self._open_files.push(active_reader.file)
        # Without `.gz`, because a file may be compressed after it was read.
        self._consumed_paths = {consumed_path.removesuffix(".gz") for consumed_path in consumed_paths}

    def read_new_records(self) -> Iterator[Record]:
        previous_reader = self._active_reader
        must_reopen = previous_reader is None or self._is_replaced(previous_reader)
        if previous_reader and not previous_reader.is_rewritten():
            yield from previous_reader.read_available()
        if not must_reopen:
            return
        self.close()
        self._active_reader, rotated_paths = open_recording(self._path, self._open_files)
        own_paths = {rotated_file.path.removesuffix(".gz") for rotated_file in list_rotated_files(self._path)}
        unread_paths = own_paths - self._consumed_paths
        # The file may have been rotated several times since the previous call.
        for rotated_path in rotated_paths:
            uncompressed_path = rotated_path.removesuffix(".gz")
            if uncompressed_path not in unread_paths:
                continue
            self._consumed_paths.add(uncompressed_path)
            if not (previous_reader and _is_file_of_reader(rotated_path, previous_reader)):
                yield from _read_rotated_file(rotated_path)
        if self._active_reader:
            yield from self._active_reader.read_available()

    def close(self) -> None:
        self._open_files.close()

    def _is_replaced(self, reader: RecordFileReader) -> bool:
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return False  # The daemon may still write to the old file before it creates a new one.
        return not os.path.samestat(status, os.fstat(reader.file.fileno())) or reader.is_rewritten()
