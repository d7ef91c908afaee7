"""Validation of the JSON values in a message. Each function raises ValueError for an invalid value."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

from sysmon.protocol.json_values import NON_FINITE_STRINGS, JsonObject
from sysmon.protocol.limits import (
    MAX_INTEGER,
    MAX_NAME_COUNT,
    MAX_NAME_LENGTH,
    MAX_NESTING_DEPTH,
    MAX_UNIX_SECONDS,
)
from sysmon.schema.records import parse_timestamp

ValueT = TypeVar("ValueT")


def create_value_error(expected: str, value: object) -> ValueError:
    """Return the error for a `value` that is not what `expected` describes."""
    # The message is logged, and an object or a list may contain secrets.
    if type(value) is dict:
        actual = f"an object of size {len(value)}"
    elif type(value) is list:
        actual = f"a list of length {len(value)}"
    else:
        actual = reprlib.repr(value)
    return ValueError(f"expected {expected}, got {actual}")


def parse_name(value: object) -> str:
    if type(value) is not str or not 0 < len(value) <= MAX_NAME_LENGTH:
        raise create_value_error(f"a string of 1 to {MAX_NAME_LENGTH} characters", value)
    return value


def parse_integer(value: object) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or abs(value) > MAX_INTEGER:
        if type(value) is str:
            raise create_value_error("an integer without quotes", value)
        raise create_value_error("an integer of magnitude below 2^53", value)
    return value


def parse_count(value: object) -> int:
    count = parse_integer(value)
    if count < 0:
        raise create_value_error("a non-negative integer", value)
    return count


def parse_optional_count(value: object) -> int | None:
    return None if value is None else parse_count(value)


def parse_float(value: object) -> float:
    if type(value) is not float:
        raise create_value_error("a floating-point number", value)
    return value


def parse_nonnegative_number(value: object) -> float:
    if (type(value) is not float and type(value) is not int) or not 0 <= value <= MAX_INTEGER:
        raise create_value_error("a number from 0 to 2^53", value)
    return value


def parse_metric_value(value: Any, metric_name: str) -> float:
    if type(value) not in (float, int, bool) and value not in NON_FINITE_STRINGS:
        raise create_value_error(f'{metric_name!r} to be a number, "NaN", "Infinity" or "-Infinity"', value)
    return float(value)


def parse_boolean(value: object) -> bool:
    if type(value) is not bool:
        raise create_value_error("true or false", value)
    return value


def parse_time(value: object) -> float:
    """Return Unix seconds. `value` is Unix seconds or an ISO 8601 string."""
    if type(value) is str:
        value = parse_timestamp(value).timestamp()
    if (type(value) is not float and type(value) is not int) or not 0 <= value < MAX_UNIX_SECONDS:
        raise create_value_error("a Unix time in seconds or an ISO 8601 timestamp", value)
    return value


def parse_optional(parse: Callable[[object], ValueT], value: object) -> ValueT | None:
    return None if value is None else parse(value)


def parse_list(parse_item: Callable[[object], ValueT], value: object) -> tuple[ValueT, ...]:
    if type(value) is not list or len(value) > MAX_NAME_COUNT:
        raise create_value_error(f"a list of at most {MAX_NAME_COUNT} items", value)
    return tuple(map(parse_item, value))


def parse_object(value: object) -> JsonObject:
    if type(value) is not dict or len(value) > MAX_NAME_COUNT:
        raise create_value_error(f"an object of at most {MAX_NAME_COUNT} keys", value)
    return value


def parse_nested_object(value: object) -> JsonObject:
    """Like `parse_object`, but also limit the nesting depth."""
    root = parse_object(value)
    containers: list[Any] = [root]
    for _ in range(MAX_NESTING_DEPTH):
        children: list[object] = []
        for container in containers:
            children += container.values() if type(container) is dict else container
        containers = [child for child in children if type(child) in (dict, list)]
        if not containers:
            return root
    raise ValueError(f"the object is nested deeper than {MAX_NESTING_DEPTH} levels")
