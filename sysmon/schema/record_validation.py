"""Checks JSON values against the record types. Unknown keys and record types may be a later version's."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from sysmon.protocol.limits import MAX_UNIX_SECONDS
from sysmon.schema.record_types.job import JobSection
from sysmon.schema.record_types.literals import NonFiniteValue
from sysmon.schema.record_types.records import EventRecord, Record, SnapshotRecord
from sysmon.schema.record_types.run import ActivityEntry, ProgressSection, TransitionColumns
from sysmon.schema.records import TIME_FIELDS, parse_unix_seconds

# JobSection also types subsets of a job, so it cannot declare these as required.
_RECORDED_JOB_KEYS = (
    "processes",
    "cpu_seconds",
    "cpu_cores",
    "cpu_limit_cores",
    "cpu_throttled_percent",
    "memory_bytes",
    "memory_peak_bytes",
    "memory_limit_bytes",
    "ranks",
)
_MEASURED_JOB_KEYS = ("trainer", "workers", "threads", "shm_used_bytes", "memory_limit_source")
# Half of the range of the 64-bit integers in JSON output, Parquet and TensorBoard, which allows for sums.
_MAX_INTEGER_MAGNITUDE = 2**62
# No duration or rate is above this or, unless it is 0, below the reciprocal. Within that range, products and
# quotients cannot overflow.
_MAX_FLOAT_MAGNITUDE = 1e30

_get_field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def find_first_violation(records: Iterable[object]) -> str | None:
    """Return a description of the first invalid field in `records`, or None if all are valid."""
    return next((violation for record in records for violation in find_record_violations(record)), None)


def find_record_violations(record: object) -> Iterator[str]:
    """Yield a description of each invalid field of `record`."""
    if not isinstance(record, dict) or not isinstance(record.get("type"), str):
        yield f"a record must be an object with a string `type`, got {reprlib.repr(record)}"
        return
    candidates = [option for option in get_args(Record) if _has_tag(option, "type", record["type"])]
    if candidates:
        scope_matches = (option for option in candidates if _has_tag(option, "scope", record.get("scope")))
        yield from find_violations(record, next(scope_matches, candidates[0]), record["type"])


def find_violations(value: Any, expected_type: Any, path: str) -> Iterator[str]:
    """Yield a description of each mismatch between `value` and `expected_type`. `path` names `value`."""
    options = get_args(expected_type) if get_origin(expected_type) in (Union, UnionType) else [expected_type]
    matched_type = next((option for option in options if _has_outer_type(value, option)), None)
    if matched_type is None:
        yield f"`{path}` has the invalid value {reprlib.repr(value)}"
    elif matched_type in (int, float):
        # A metric can have any value, including the non-finite ones.
        if NonFiniteValue not in options and not _is_in_range(value):
            yield f"`{path}` is out of range: {value}"
    elif is_typeddict(matched_type):
        violations = list(_find_field_violations(value, matched_type, path))
        yield from violations
        if not violations and matched_type in _CONSTRAINT_CHECKS:
            yield from _CONSTRAINT_CHECKS[matched_type](value, path)
    elif get_origin(matched_type) is dict:
        for key, entry in value.items():
            yield from find_violations(entry, get_args(matched_type)[1], f"{path}[{key!r}]")
    elif get_origin(matched_type) in (list, Sequence):
        for index, entry in enumerate(value):
            yield from find_violations(entry, get_args(matched_type)[0], f"{path}[{index}]")


def _is_in_range(number: float) -> bool:
    if type(number) is int:
        return abs(number) <= _MAX_INTEGER_MAGNITUDE
    return number == 0 or 1 / _MAX_FLOAT_MAGNITUDE <= abs(number) <= _MAX_FLOAT_MAGNITUDE


def _has_tag(record_type: Any, key: str, value: object) -> bool:
    return value in get_args(_get_field_types(record_type).get(key))


def _has_outer_type(value: object, expected_type: Any) -> bool:
    origin = get_origin(expected_type)
    if expected_type in (Any, object):
        return True
    if origin is Literal:
        return any(type(value) is type(option) and value == option for option in get_args(expected_type))
    if origin is Sequence:
        return isinstance(value, list | tuple)
    if expected_type is float:
        return type(value) in (int, float)
    if is_typeddict(expected_type):
        return type(value) is dict
    return type(value) is (origin or expected_type)


def _find_field_violations(section: dict[str, Any], section_type: Any, path: str) -> Iterator[str]:
    for key, field_type in _get_field_types(section_type).items():
        if key not in section:
            if key in section_type.__required_keys__:
                yield f"`{path}.{key}` is missing"
        elif key in TIME_FIELDS and not _is_parsable(parse_unix_seconds, section[key]):
            yield f"`{path}.{key}` is not an ISO 8601 time: {reprlib.repr(section[key])}"
        else:
            yield from find_violations(section[key], field_type, f"{path}.{key}")


def _find_missing_keys(section: dict[str, Any], keys: Iterable[str], path: str) -> Iterator[str]:
    return (f"`{path}.{key}` is missing" for key in keys if key not in section)


def _check_progress_record(record: dict[str, Any], path: str) -> Iterator[str]:
    event_name = record["trigger"] if record["type"] == "snapshot" else record["event"]
    if event_name in ("run_end", "rank_end"):
        yield from _find_missing_keys(record, ["end"], path)
    if record["run_id"] is not None:
        yield from _find_missing_keys(record, ["progress"], path)
        if record["run"] is None:
            yield f"`{path}.run` is null although `run_id` is set"
    if len(record.get("phases", ())) == 1:
        yield f"`{path}.phases` has one entry, but lists only nested phases"


def _check_job(job: dict[str, Any], path: str) -> Iterator[str]:
    yield from _find_missing_keys(job, _RECORDED_JOB_KEYS, path)
    if "trainer" not in job:
        return
    yield from _find_missing_keys(job, _MEASURED_JOB_KEYS, path)
    if not job["trainer"]["processes"]:
        return
    for group in (job, job["trainer"], job.get("workers", {})):
        if group.get("memory_bytes") is None or group.get("memory_file_bytes") is None:
            yield f"`{path}` has a live trainer, but no `memory_bytes` or `memory_file_bytes`"


def _check_activity_entry(entry: dict[str, Any], path: str) -> Iterator[str]:
    ranks = list(entry.get("steps_by_rank", ()))
    for seconds_by_rank in entry.get("seconds_by_rank", {}).values():
        ranks += seconds_by_rank
    if not all(_is_parsable(int, rank) for rank in ranks):
        yield f"`{path}` has a rank that is not an integer: {reprlib.repr(ranks)}"
    if not all(_is_parsable(float, bucket) for bucket in entry.get("step_histogram", ())):
        yield f"`{path}.step_histogram` has a key that is not a number"
    for name, metric in entry["metrics"].items():
        if metric["weight"] <= 0:
            yield f"`{path}.metrics[{name!r}].weight` is not positive: {metric['weight']}"


def _check_progress(progress: dict[str, Any], path: str) -> Iterator[str]:
    elapsed_seconds = progress.get("elapsed_seconds", 0)
    if abs(elapsed_seconds) > MAX_UNIX_SECONDS:  # The run's start time is derived from it.
        yield f"`{path}.elapsed_seconds` is out of range: {elapsed_seconds}"


def _check_transitions(columns: dict[str, Any], path: str) -> Iterator[str]:
    if len({len(columns[key]) for key in _get_field_types(TransitionColumns)}) > 1:
        yield f"`{path}` has columns of different lengths"


def _is_parsable(parse: Callable[[str], object], value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        parse(value)
    except (ValueError, OverflowError):
        return False
    return True


# What consumers rely on and a TypedDict cannot express. Each check runs once the fields have valid types.
_CONSTRAINT_CHECKS: dict[object, Callable[[dict[str, Any], str], Iterator[str]]] = {
    SnapshotRecord: _check_progress_record,
    EventRecord: _check_progress_record,
    JobSection: _check_job,
    ProgressSection: _check_progress,
    ActivityEntry: _check_activity_entry,
    TransitionColumns: _check_transitions,
}
