"""Listing and opening the files of one recording: the active file and its rotated files."""

from __future__ import annotations

import heapq
import os
import re
import zlib
from io import BufferedIOBase
from typing import TYPE_CHECKING, NamedTuple

from sysmon.store.codec import RecordDecoder

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record

# gzip raises EOFError for a truncated file, and zlib.error for a corrupt one.
READ_ERRORS = (OSError, EOFError, zlib.error)

_ROTATED_SUFFIX_PATTERN = r"\.part(?P<number>\d{6,})(?P<gzip_suffix>\.gz)?"
_LOGROTATE_SUFFIX_PATTERN = r"(\.\d{1,4}|-\d{8,10})(\.gz)?"  # A number, or a date with `dateext`.
_FIRST_RECORD_BYTES = 1 << 16  # Holds a header, or another record of typical size.


class RotatedFile(NamedTuple):
    number: int
    path: str


def get_rotated_path(path: str, number: int) -> str:
    return f"{path}.part{number:06d}"


def list_rotated_files(path: str) -> list[RotatedFile]:
    """Return the files that sysmon rotated from `path`, oldest first.

    A file that is being compressed is listed once, by its uncompressed path.
    """
    files_by_number: dict[int, RotatedFile] = {}
    for match in _match_sibling_files(path, _ROTATED_SUFFIX_PATTERN):
        number = int(match["number"])
        if number not in files_by_number or not match["gzip_suffix"]:
            files_by_number[number] = RotatedFile(number, match[0])
    return sorted(files_by_number.values())


def list_all_rotated_paths(path: str) -> list[str]:
    """Return the paths of the files that sysmon or logrotate rotated from `path`, oldest first."""
    own_paths = [rotated_file.path for rotated_file in list_rotated_files(path)]
    candidate_paths = [match[0] for match in _match_sibling_files(path, _LOGROTATE_SUFFIX_PATTERN)]
    logrotate_paths = sorted(filter(read_first_timestamp, candidate_paths), key=read_first_timestamp)
    if not logrotate_paths:
        return own_paths
    return list(heapq.merge(own_paths, logrotate_paths, key=read_first_timestamp))


def open_record_file(path: str) -> BufferedIOBase:
    """Open `path` for reading, and decompress it if its suffix is `.gz`."""
    if not path.lower().endswith(".gz"):
        try:
            return open(path, "rb")
        except FileNotFoundError:
            if not re.search(_ROTATED_SUFFIX_PATTERN + "$", path):
                raise
        # The archiver replaced the file after it was listed. Checking before `open` would race with it.
        path += ".gz"
    import gzip

    return gzip.open(path)


def read_first_records(path: str, size_bytes: int = _FIRST_RECORD_BYTES) -> list[Record]:
    """Return the records in the first `size_bytes` of `path`, or an empty list if it can't be read."""
    try:
        with open_record_file(path) as file:
            return RecordDecoder().decode_chunk(file.read(size_bytes))
    except READ_ERRORS:
        return []


def read_first_timestamp(path: str) -> str:
    """Return the `time` of the first record in `path`, or an empty string if there is none."""
    records = read_first_records(path)
    return str(records[0].get("time", "")) if records else ""


def _match_sibling_files(path: str, suffix_pattern: str) -> list[re.Match[str]]:
    """Return a match for each existing path that is `path` followed by `suffix_pattern`."""
    directory, base_name = os.path.split(path)
    pattern = re.compile(re.escape(os.path.join(directory, base_name)) + suffix_pattern)
    try:
        file_names = os.listdir(directory or ".")
    except OSError:
        return []
    matches = (pattern.fullmatch(os.path.join(directory, file_name)) for file_name in file_names)
    return [match for match in matches if match]
