"""Writes records as one JSON array, or as JSON Lines."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, BinaryIO

import orjson

from sysmon.store.codec import JSON_LINES_OPTIONS

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record


def write_json(records: Iterable[Record], file: BinaryIO) -> None:
    is_empty = True
    for record in records:
        separator = b"[\n  " if is_empty else b",\n  "
        file.write(separator + orjson.dumps(record))
        is_empty = False
    file.write(b"[]\n" if is_empty else b"\n]\n")


def write_jsonl(records: Iterable[Record], file: BinaryIO) -> None:
    for record in records:
        file.write(orjson.dumps(record, option=JSON_LINES_OPTIONS))
