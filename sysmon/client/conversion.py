"""Converts the trainer's arguments to wire values. An invalid value causes a warning, never an exception."""

import operator
from collections.abc import Mapping
from typing import Any

from sysmon.client.deferred_scalar import DeferredScalar, GraphCaptureError
from sysmon.client.metric_names import NESTING_SEPARATOR, encode_key, format_key
from sysmon.client.once_logger import OnceLogger, is_from_signal_handler
from sysmon.protocol.json_values import to_json_text
from sysmon.protocol.limits import MAX_INTEGER, MAX_NAME_COUNT, MAX_NAME_LENGTH, MAX_NESTING_DEPTH

Metrics = dict[str, float | DeferredScalar]


def convert_name(value: object) -> str:
    """Return `value` as a non-empty, encodable string of at most MAX_NAME_LENGTH characters."""
    return to_json_text(str(value))[:MAX_NAME_LENGTH] or "unnamed"


def convert_integer(value: Any, parameter_name: str, logger: OnceLogger) -> int | None:
    """Return `value` as an int, or None with a warning. A device tensor is rejected: reading it blocks."""
    if value is None:
        return None
    try:
        if _is_on_device(value):
            raise TypeError
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        if abs(number) <= MAX_INTEGER:
            return int(number)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
    location = " on the CPU" if hasattr(value, "is_cpu") else ""
    logger.warn_once(
        parameter_name,
        f"`{parameter_name}` is not recorded: expected an integer up to 2^53{location}, "
        f"got {_describe_value(value)}.",
    )
    return None


def convert_count(value: Any, parameter_name: str, logger: OnceLogger) -> int | None:
    """Like `convert_integer`, but a negative number means unknown and gives None."""
    number = convert_integer(value, parameter_name, logger)
    return None if number is None or number < 0 else number


def convert_duration(value: Any, logger: OnceLogger) -> float | None:
    """Return an event's `seconds` argument as a float, or None with a warning."""
    if value is None:
        return None
    try:
        if not (_is_on_device(value) or isinstance(value, str | bytes)) and 0 <= float(value) <= MAX_INTEGER:
            return float(value)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
    logger.warn_once(
        "seconds",
        f"`seconds` is not recorded: expected a number from 0 to 2^53, got {_describe_value(value)}.",
    )
    return None


def flatten_metrics(values: object, logger: OnceLogger) -> Metrics:
    """Flatten to scalars, under keys that `MetricNames` turns into names such as `a/b` and `lr/0`."""
    flat_metrics: Metrics = {}
    if isinstance(values, Mapping):
        _flatten_into(values, "", flat_metrics, logger, MAX_NESTING_DEPTH)
    else:
        logger.warn_once(
            "metrics",
            f'The metrics are not recorded: expected a dict such as {{"loss": loss}}, '
            f"got {_describe_value(values)}.",
        )
    return flat_metrics


def _flatten_into(
    values: Any, prefix: str, flat_metrics: Metrics, logger: OnceLogger, remaining_depth: int
) -> None:
    items = values.items() if isinstance(values, Mapping) else enumerate(values)
    for key, value in items:
        try:
            key = prefix + (key if type(key) is str else encode_key(key))
            if len(flat_metrics) >= MAX_NAME_COUNT:
                logger.warn_once(
                    "metrics", f"Only the first {MAX_NAME_COUNT} metrics of a call are recorded."
                )
                return
            if type(value) is float or type(value) is int:
                flat_metrics[key] = float(value)
            elif hasattr(value, "item"):
                flat_metrics[key] = _convert_scalar(value)
            elif isinstance(value, Mapping | list | tuple) and remaining_depth:
                _flatten_into(value, key + NESTING_SEPARATOR, flat_metrics, logger, remaining_depth - 1)
            elif isinstance(value, str | bytes):
                raise TypeError
            elif value is not None:
                flat_metrics[key] = float(value)
        except GraphCaptureError as error:
            _warn_omitted(key, str(error), logger)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            _warn_omitted(key, f"expected a scalar number, got {_describe_value(value)}", logger)


def _warn_omitted(key: object, reason: str, logger: OnceLogger) -> None:
    name = format_key(key) if isinstance(key, str) else type(key).__name__
    logger.warn_once(f"metric {name}", f"Metric {name!r} is not recorded: {reason}.")


def _convert_scalar(value: Any) -> float | DeferredScalar:
    if not _is_on_device(value):
        return float(value.item())
    if any(length != 1 for length in value.shape):
        raise TypeError
    return DeferredScalar(value)


def _is_on_device(value: Any) -> bool:
    # PyTorch tensors have `is_cpu`. JAX arrays have `is_ready`, and are asynchronous even on a CPU.
    return not getattr(value, "is_cpu", True) or hasattr(value, "is_ready")


def _describe_value(value: object) -> str:
    """Show a plain number, and only the type of any other value, whose `repr` may block or hold a secret."""
    if type(value) is float or (type(value) is int and abs(value) <= MAX_INTEGER):
        return repr(value)
    if type(value) is int:  # `repr` raises ValueError above 4300 digits.
        return f"an integer of {value.bit_length()} bits"
    shape = getattr(value, "shape", None)
    description = f"a value of type {type(value).__name__}"
    return f"{description} with shape {tuple(shape)}" if isinstance(shape, tuple) else description
