"""The constants of the recording format, and the format of its timestamps."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from sysmon.protocol.json_values import JsonObject

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record

VERSION = "0.2.1"
FORMAT_VERSION = 1
DEFAULT_RECORDING_PATH = "sysmon.json"
DEFAULT_INTERVAL_SECONDS = 1.0  # Between snapshots. A reader assumes it if no header states the interval.
RECORD_TYPES = frozenset({"header", "hardware", "snapshot", "event", "metrics", "summary", "finding", "gap"})

TIME_FIELDS = ("time", "event_time", "started", "since")
_UTC_DESIGNATOR_INDEX = len("2027-01-02T17:10:39.123")
# The optional fraction and UTC offset after the seconds.
_ISO_SUFFIX_PATTERN = re.compile(r"(?<=:\d\d)(?:[.,](\d+))?(?:([Zz])|([+-]\d\d):?(\d\d)?)?$")


def format_timestamp(seconds: float) -> str:
    """Format Unix `seconds` as UTC with milliseconds: `2027-01-02T17:10:39.123Z`."""
    whole_seconds, milliseconds = divmod(int(seconds * 1000), 1000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(whole_seconds))}.{milliseconds:03d}Z"


def parse_timestamp(text: str) -> datetime:
    """Parse ISO 8601 with any UTC offset or fraction. The result is naive if `text` has no offset."""
    try:
        return datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        # Python 3.10 accepts only `+HH:MM`, and fractions of 3 or 6 digits.
        return datetime.fromisoformat(_ISO_SUFFIX_PATTERN.sub(_normalize_suffix, text, count=1))


def _normalize_suffix(match: re.Match[str]) -> str:
    fraction, utc_designator, hours, minutes = match.groups()
    suffix = f".{fraction[:6]:0<6}" if fraction else ""
    if hours:
        suffix += f"{hours}:{minutes or '00'}"
    elif utc_designator:
        suffix += "+00:00"
    return suffix


def parse_record_time(text: str) -> datetime:
    """Parse a record's timestamp. One without an offset is in UTC."""
    timestamp = parse_timestamp(text)
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=timezone.utc)


def parse_unix_seconds(text: str) -> float:
    """Return a record's time as Unix seconds."""
    return parse_record_time(text).timestamp()


def normalize_times(record: JsonObject) -> None:
    """Convert the timestamps in `record` to the format of `format_timestamp`, which sorts as text."""
    for name in TIME_FIELDS:
        text = record.get(name)
        if type(text) is str and text[_UTC_DESIGNATOR_INDEX:] != "Z":
            with suppress(ValueError, OverflowError):  # The analysis reports a malformed timestamp.
                timestamp = parse_record_time(text).astimezone(timezone.utc)
                record[name] = timestamp.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def get_event_name(record: Record) -> str | None:
    """Return a snapshot's `trigger` or an event record's `event`, and None for other records."""
    if record["type"] == "snapshot":
        return record.get("trigger")
    if record["type"] == "event":
        return record.get("event")
    return None
