"""Parses one `json_stats: {...}` line of pycls, SlowFast or Detectron."""

import json  # Not orjson: these logs contain bare NaN literals.
import math
import re
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from sysmon.protocol.json_values import JsonObject, to_json_text
from sysmon.protocol.limits import MAX_NAME_COUNT, MAX_NAME_LENGTH

STATS_PREFIX = "json_stats: "
_ROW_TYPE_PATTERN = re.compile(r"([a-z][a-z_]{0,31}?)_(iter|epoch|final)_?(\w{0,32})")
_TIMESTAMP_PATTERN = re.compile(r"(?:(\d{4})[-/])?(\d\d)[-/](\d\d)[ T](\d\d):(\d\d):(\d\d)")
_INDEX_AND_TOTAL_PATTERN = re.compile(r"(\d{1,15})(?:\.0*)?(?: ?/ ?(\d{1,15}))?")
_STEP_TIME_KEYS = ("dt", "time_diff", "time")
_TIME_KEYS = (*_STEP_TIME_KEYS, "time_avg", "time_epoch", "dt_data", "dt_net", "eta")
_NON_METRIC_KEYS = {*_TIME_KEYS, "epoch", "cur_epoch", "iter", "cur_iter"}
_DECODER = json.JSONDecoder()
# A longer duration (116 days) is not a real step or phase time.
_MAX_DURATION_SECONDS = 1e7
# The timestamp is searched for in this many characters before the row, which bounds the cost of a long line.
_MAX_PREFIX_LENGTH = 4096
# A timestamp without a year gets one up to this many years in the past, so that February 29 has a match.
_MAX_PAST_YEARS = 4
# The log's time zone may be ahead of the local one, so a time up to a day ahead is not in the future.
_FUTURE_TOLERANCE_SECONDS = 86400


class TimestampFields(NamedTuple):
    year: int  # 0 if the log omits it.
    month: int
    day: int
    hour: int
    minute: int
    second: int


class LogEntry(NamedTuple):
    """One parsed `json_stats` row."""

    phase: str
    is_summary: bool  # The row summarizes its phase, as opposed to one step.
    epoch: int | None
    epoch_count: int | None
    batch: int | None
    batch_count: int | None
    step_seconds: float | None  # Of the logged step only.
    data_wait_seconds: float | None
    metrics: dict[str, float]
    timestamp_fields: TimestampFields | None
    mean_step_seconds: float | None  # The running mean over all steps so far.
    phase_seconds: float | None

    @property
    def is_test(self) -> bool:
        return self.phase.startswith("test")

    def get_elapsed_seconds(self, batch: int) -> float | None:
        """Return the time from the start of the phase to this row at `batch`, if the row states it."""
        if self.is_summary and self.phase_seconds is not None:
            return self.phase_seconds
        return self.mean_step_seconds * batch if self.mean_step_seconds and batch else None


def parse_log_line(text: str) -> LogEntry | None:
    """Return the last row in `text`, or None if it is truncated or not about training.

    If a line has two rows, the first is truncated.
    """
    prefix, _, body = text.rpartition(STATS_PREFIX)
    try:
        row, _ = _DECODER.raw_decode(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict):
        return None
    type_match = _ROW_TYPE_PATTERN.fullmatch(_get_row_type(row).lower())
    if not type_match:
        return None
    split_name, scope, suffix = type_match.groups()
    is_summary = scope != "iter"
    epoch, epoch_count = _parse_index_and_total(row.get("epoch", row.get("cur_epoch")))
    batch, batch_count = _parse_index_and_total(row.get("iter", row.get("cur_iter")))
    if not is_summary and batch is None:
        return None
    phase = re.sub(r"^val(?=_|$)", "validate", split_name)
    numbers = _parse_numeric_fields(row)
    durations = {key: value for key, value in numbers.items() if 0 <= value < _MAX_DURATION_SECONDS}
    return LogEntry(
        phase=f"{phase}_{suffix}" if suffix else phase,
        is_summary=is_summary,
        epoch=epoch,
        epoch_count=epoch_count,
        batch=batch,
        batch_count=batch_count,
        step_seconds=next((durations[key] for key in _STEP_TIME_KEYS if key in durations), None),
        data_wait_seconds=durations.get("dt_data"),
        metrics={
            to_json_text(key)[:MAX_NAME_LENGTH]: value
            for key, value in numbers.items()
            if key and key not in _NON_METRIC_KEYS
        },
        timestamp_fields=_parse_last_timestamp(prefix),
        mean_step_seconds=durations.get("time_avg"),
        phase_seconds=durations.get("time_epoch"),
    )


def resolve_timestamp(
    fields: TimestampFields, reference_time: float, *, exclude_future: bool
) -> float | None:
    """Convert the local time `fields` to Unix time, or to None if it is invalid.

    A missing year is chosen so that the result is closest to `reference_time`, and with `exclude_future`
    not after it.
    """
    reference_year = datetime.fromtimestamp(reference_time).year
    years = [fields.year] if fields.year else range(reference_year - _MAX_PAST_YEARS, reference_year + 2)
    max_time = reference_time + _FUTURE_TOLERANCE_SECONDS if exclude_future and not fields.year else math.inf
    _, month, day, hour, minute, second = fields
    candidates = []
    for year in years:
        with suppress(ValueError, OverflowError):
            unix_time = datetime(year, month, day, hour, minute, second).timestamp()
            if 0 <= unix_time <= max_time:
                candidates.append(unix_time)
    return min(candidates, key=lambda candidate: abs(candidate - reference_time), default=None)


def _get_row_type(row: JsonObject) -> str:
    if row_type := row.get("_type") or row.get("split") or row.get("type"):
        return str(row_type)
    # The result of an AVA test has only a `mode`, and Detectron's training rows have no type.
    return "test_final" if row.get("mode") == "test" and "iter" not in row else "train_iter"


def _parse_numeric_fields(row: JsonObject) -> dict[str, float]:
    numbers = {
        key: number
        for key, value in islice(row.items(), MAX_NAME_COUNT)
        if (number := _parse_number(value)) is not None
    }
    gpu_memory = _parse_number(str(row.get("gpu_mem", "")).removesuffix("G"))
    if gpu_memory is not None:
        numbers["gpu_mem"] = gpu_memory
    return numbers


def _parse_last_timestamp(prefix: str) -> TimestampFields | None:
    matches = _TIMESTAMP_PATTERN.findall(prefix[-_MAX_PREFIX_LENGTH:])
    return TimestampFields(*(int(group or 0) for group in matches[-1])) if matches else None


def _parse_index_and_total(value: object) -> tuple[int | None, int | None]:
    """Parse `3`, `"3"` or `"3/100"`."""
    match = _INDEX_AND_TOTAL_PATTERN.fullmatch(str(value).strip())
    if not match:
        return None, None
    index, total = match.groups()
    return int(index), int(total) if total else None


def _parse_number(value: object) -> float | None:
    with suppress(ValueError, OverflowError):
        return float(value) if isinstance(value, str | int | float) else None
    return None
