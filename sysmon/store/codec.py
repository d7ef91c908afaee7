"""Encoding and decoding of records.

In both indented JSON and JSON Lines, a `{` in column 0 always starts a record.
"""

from __future__ import annotations

import codecs
import re
from typing import TYPE_CHECKING, cast

import orjson

from sysmon.errors import RecordingError
from sysmon.schema.records import FORMAT_VERSION, RECORD_TYPES, normalize_times

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import HeaderRecord, Record

MAX_RECORD_BYTES = 16 << 20  # Bounds the decoder's buffer for input without record boundaries.
INDENTED_OPTIONS = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
JSON_LINES_OPTIONS = orjson.OPT_APPEND_NEWLINE

_INDENTED_RECORD_END = b"\n}"
# After corrupt data, a record may start in any column. No nested object starts with these two keys.
_RECORD_START_PATTERN = re.compile(rb'(?=\{\s{0,8}"type": ?"\w{1,16}",\s{0,8}"time")')


def get_encoder_options(path: str) -> int:
    """Return the orjson options that the suffix of `path` selects."""
    return JSON_LINES_OPTIONS if path.lower().endswith(".jsonl") else INDENTED_OPTIONS


def decode_record(data: bytes) -> Record | None:
    """Return the record in `data`, or None if `data` is not exactly one record."""
    try:
        record = orjson.loads(data)
    except orjson.JSONDecodeError:
        return None
    if type(record) is not dict or type(record.get("type")) is not str:
        return None
    normalize_times(record)
    return cast("Record", record)


def decode_leading_record(data: bytes) -> tuple[Record | None, int]:
    """Return the record at the start of `data` and its size in bytes, or `(None, 0)`."""
    indented_end = data.find(_INDENTED_RECORD_END) + len(_INDENTED_RECORD_END)
    line_end = data.find(b"\n")
    for end in (len(data), indented_end, line_end):
        if end > 1 and (record := decode_record(data[:end])):  # A failed search gives 1 or -1.
            return record, end
    return None, 0


def is_sysmon_record(record: Record) -> bool:
    """Distinguish a sysmon record from another JSON object that has a `type`."""
    return record["type"] in RECORD_TYPES and "time" in record and "host" in record


def check_format_version(header: HeaderRecord, path: str) -> None:
    """Raise RecordingError if this version can't read the format that `header` declares."""
    version = header.get("format")
    if version not in range(FORMAT_VERSION + 1):
        raise RecordingError(
            f"{path} has recording format {version!r}, but this version of sysmon supports formats up to "
            f"{FORMAT_VERSION}. Upgrade sysmon-ml."
        )


class RecordDecoder:
    """Decodes a stream of chunks into records. `damaged_bytes` counts the bytes that belong to no record.

    A record whose text doesn't match `filter_pattern` may be skipped without being decoded.
    """

    def __init__(self, filter_pattern: re.Pattern[bytes] | None = None) -> None:
        self.damaged_bytes = 0
        self._filter_pattern = filter_pattern
        self._partial_record = b""

    def decode_chunk(self, chunk: bytes) -> list[Record]:
        """Return the records that `chunk` completes, and buffer the rest."""
        data = (self._partial_record + chunk).removeprefix(codecs.BOM_UTF8)
        # `rsplit` scans for the brace, which is far rarer than the newline that `split` scans for.
        first_segment, *other_segments = data.rsplit(b"\n{")
        segments = [first_segment, *map(b"{".__add__, other_segments)]
        self._partial_record = segments.pop()
        if self._filter_pattern:
            segments = list(filter(self._filter_pattern.search, segments))
        records = []
        for segment in segments:
            if record := decode_record(segment):
                records.append(record)
            else:
                records += self._recover_records(segment)
        if self._partial_record.endswith(b"\n") and (record := decode_record(self._partial_record)):
            records.append(record)
            self._partial_record = b""
        elif len(self._partial_record) > MAX_RECORD_BYTES:
            records += self.decode_remaining()
        return records

    def discard_partial_record(self) -> int:
        """Clear the buffer, and return its size in bytes."""
        discarded_bytes = len(self._partial_record)
        self._partial_record = b""
        return discarded_bytes

    def decode_remaining(self) -> list[Record]:
        """Return the records in the buffer, and clear it. Call this at the end of the stream."""
        data = self._partial_record
        self._partial_record = b""
        return self._recover_records(data)

    def _recover_records(self, data: bytes) -> list[Record]:
        records = []
        for segment in _RECORD_START_PATTERN.split(data):
            record, record_bytes = decode_leading_record(segment)
            self.damaged_bytes += len(segment[record_bytes:].strip())
            if record:
                records.append(record)
        return records
