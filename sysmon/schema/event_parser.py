"""Validation of a line from the socket, and its conversion to an `Event`. Later code trusts the result."""

from collections.abc import Callable, Mapping
from typing import Any

import orjson

from sysmon.errors import InvalidEventError
from sysmon.protocol.gpu_environment import ALLOCATOR_FIELDS, GpuEnvironment
from sysmon.protocol.limits import MAX_NAME_COUNT
from sysmon.protocol.position import MAX_PHASE_DEPTH, Position
from sysmon.protocol.step_batch import StepBatch, aggregate_step_batch
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.event import Event
from sysmon.schema.packed_message import unpack_message
from sysmon.schema.value_parsers import (
    create_value_error,
    parse_boolean,
    parse_count,
    parse_float,
    parse_integer,
    parse_list,
    parse_metric_value,
    parse_name,
    parse_nested_object,
    parse_nonnegative_number,
    parse_object,
    parse_optional,
    parse_optional_count,
    parse_time,
)

_ValueParser = Callable[[object], object]

# The lists of a `StepBatch` are flat sequences of triples. These are the parsers by index in a triple.
_TRIPLE_LENGTH = 3
_STEP_PARSERS = {0: parse_nonnegative_number, 1: parse_optional_count}
_TIMED_EVENT_PARSERS = {0: parse_name, 1: parse_count, 2: parse_nonnegative_number}
_METRIC_PARSERS = {0: parse_name, 1: parse_float, 2: parse_optional_count}
_VISIBLE_DEVICES_KEYS = ("cuda", "hip", "rocr")


def parse_event(line: bytes) -> Event:
    """Return the event in `line`, or raise InvalidEventError with a message for the sender.

    Unknown keys are ignored, because a later version may send them.
    """
    try:
        message = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        hint = ""
        if b"NaN" in line or b"Infinity" in line:
            hint = ' (send NaN and infinity as the strings "NaN" and "Infinity")'
        raise InvalidEventError(f"not JSON: {error}{hint}") from None
    event = Event()
    if type(message) is dict and "packed" in message:
        event.quiet = True
        try:
            message = unpack_message(message["packed"])
        except ValueError as error:
            raise InvalidEventError(f'"packed": {error}') from None
    if type(message) is not dict:
        raise InvalidEventError('expected a JSON object, such as {"event": "epoch_start", "epoch": 3}')
    for key, value in message.items():
        parse_value = _FIELD_PARSERS.get(key)
        if parse_value is None or value is None:
            continue
        try:
            setattr(event, key, parse_value(value))
        except ValueError as error:
            raise InvalidEventError(f'"{key}": {error}') from None
    if not event.event and not event.ask:
        raise InvalidEventError('the required key "event" is missing')
    if event.event == "interval":
        raise InvalidEventError(
            'the event name "interval" is reserved for periodic snapshots; use another name'
        )
    if event.event == "phase_start" and event.phase is None:
        raise InvalidEventError('phase_start requires the key "phase"')
    return event


def split_epoch_transition(event: Event) -> list[Event]:
    """Return the events that `event` represents.

    A `phase_start` with `epoch_gap` also starts its epoch, and ends the previous one that many seconds
    earlier. One message for three boundaries reduces the trainer's cost in epochs of milliseconds.
    """
    if event.epoch_gap is None or event.event != "phase_start" or event.time is None:
        return [event]
    epoch_end = Event("epoch_end", time=event.time - event.epoch_gap, step=event.step, tally=event.tally)
    epoch_start = Event("epoch_start", time=event.time, epoch=event.epoch)
    for boundary in (epoch_end, epoch_start):
        boundary.quiet = event.quiet
        boundary.coalesce = event.coalesce
    event.tally = None
    return [epoch_end, epoch_start, event]


def parse_step_stats(value: object) -> StepStats:
    """Parse the result of `StepStats.to_json`, or aggregate a `StepBatch`. Raise ValueError if invalid."""
    if type(value) is list:
        return aggregate_step_batch(_parse_step_batch(value))
    fields = parse_object(value)
    step_stats = StepStats(
        epoch=parse_optional(parse_integer, fields.get("epoch")),
        phase=parse_optional(parse_name, fields.get("phase")),
        samples=parse_optional_count(fields.get("samples")),
        step_worst_seconds=parse_optional(parse_nonnegative_number, fields.get("step_worst_seconds")),
    )
    for name, entry in parse_object(fields.get("events", {})).items():
        count = parse_count(parse_object(entry).get("count"))
        seconds = parse_optional(parse_nonnegative_number, entry.get("seconds"))
        step_stats.events[parse_name(name)] = (count, seconds)
    for name, entry in parse_object(fields.get("metrics", {})).items():
        weight = parse_nonnegative_number(parse_object(entry).get("weight"))
        if weight:
            mean = parse_metric_value(entry.get("mean"), name)
            step_stats.metrics[parse_name(name)] = (mean * weight, weight)
    for bucket, count in parse_object(fields.get("step_histogram", {})).items():
        parse_nonnegative_number(float(parse_name(bucket)))
        step_stats.step_histogram[bucket] = parse_count(count)
    return step_stats


def _parse_step_batch(value: list[Any]) -> StepBatch:
    epoch, phase, start_time, steps, timed_events, metrics = value  # A wrong length raises ValueError too.
    _parse_triples_in_place(steps, _STEP_PARSERS)
    _parse_triples_in_place(timed_events, _TIMED_EVENT_PARSERS)
    _parse_triples_in_place(metrics, _METRIC_PARSERS)
    return (
        parse_optional(parse_integer, epoch),
        parse_optional(parse_name, phase),
        parse_nonnegative_number(start_time),
        steps,
        timed_events,
        metrics,
    )


def _parse_triples_in_place(items: object, parsers_by_index: Mapping[int, _ValueParser]) -> None:
    if type(items) is not list or len(items) > MAX_NAME_COUNT or len(items) % _TRIPLE_LENGTH:
        raise create_value_error(f"a flat list of triples with at most {MAX_NAME_COUNT} items", items)
    for index, parse_item in parsers_by_index.items():
        items[index::_TRIPLE_LENGTH] = map(parse_item, items[index::_TRIPLE_LENGTH])


def _parse_metrics(value: object) -> dict[str, float]:
    return {
        parse_name(name): parse_metric_value(number, name) for name, number in parse_object(value).items()
    }


def _parse_position(value: object) -> Position:
    fields = parse_object(value)
    phases = fields.get("phases", [])
    if type(phases) is not list or len(phases) > MAX_PHASE_DEPTH:
        raise create_value_error(f'"phases" to be a list of at most {MAX_PHASE_DEPTH} names', phases)
    return Position(
        epoch=parse_optional(parse_integer, fields.get("epoch")),
        phases=tuple(map(parse_name, phases)),
        step=parse_optional(parse_integer, fields.get("step")),
        outer=parse_count(fields.get("outer", 0)),
        tagged=parse_boolean(fields.get("tagged", False)) and bool(phases),
    )


def _parse_gpu_environment(value: object) -> GpuEnvironment:
    fields = parse_object(value)
    allocator = parse_list(parse_count, fields.get("allocator", []))
    has_valid_device_lists = all(isinstance(fields.get(key), str | None) for key in _VISIBLE_DEVICES_KEYS)
    if not has_valid_device_lists or len(allocator) not in (0, len(ALLOCATOR_FIELDS)):
        raise ValueError(
            'expected "cuda", "hip" and "rocr" to be strings, '
            f'and "allocator" to have 0 or {len(ALLOCATOR_FIELDS)} integers'
        )
    return GpuEnvironment(
        cuda=fields.get("cuda"),
        hip=fields.get("hip"),
        rocr=fields.get("rocr"),
        devices=parse_list(parse_name, fields.get("devices", [])),
        used=parse_list(parse_name, fields.get("used", [])),
        pci_order=parse_boolean(fields.get("pci_order", False)),
        allocator=allocator,
        assigned=parse_boolean(fields.get("assigned", False)),
    )


# The fields of `Event` that a message may set.
_FIELD_PARSERS: dict[str, _ValueParser] = {
    "event": parse_name,
    "ask": parse_name,
    "id": parse_count,
    "wait": parse_boolean,
    "run": parse_name,
    "run_id": parse_name,
    "rank": parse_count,
    "pid": parse_count,
    "time": parse_time,
    "epoch": parse_integer,
    "phase": parse_name,
    "step": parse_integer,
    "samples": parse_count,
    "seconds": parse_nonnegative_number,
    "metrics": _parse_metrics,
    "tally": parse_step_stats,
    "position": _parse_position,
    "dropped": parse_count,
    "guest": parse_boolean,
    "quiet": parse_boolean,
    "sequence": parse_count,
    "coalesce": parse_boolean,
    "epoch_gap": parse_nonnegative_number,
    "epochs": parse_count,
    "world_size": parse_count,
    "tasks": parse_count,
    "slurm_job_id": parse_count,
    "config": parse_nested_object,
    "command": parse_name,
    "error": parse_name,
    "cause": parse_name,
    "exit_code": parse_integer,
    "signal": parse_name,
    "gpus": _parse_gpu_environment,
    "largest_process_bytes": parse_count,
    "child_peak_bytes": parse_count,
    "batch": parse_count,
    "batches": parse_count,
    "total_samples": parse_count,
    "last_epoch": parse_integer,
    "last_step": parse_integer,
    "group": parse_name,
    "note": parse_name,
    "at": _parse_position,
    "arrays": parse_nested_object,
    "at_exit": parse_boolean,
    "cell_ended": parse_boolean,
}
