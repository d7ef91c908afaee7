"""Formats sizes, durations, metrics and training positions for display."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from sysmon.protocol.note_codes import format_epoch

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import MetricValue
    from sysmon.schema.record_types.run import EndSection

MetricKey = tuple[str | None, str]  # (phase, metric name).

UNKNOWN_TEXT = "-"
_ELLIPSIS = "..."
_VALIDATION_PREFIXES = ("val", "valid", "validate", "validation")
_PREFIX_SEPARATORS = "_/.-"
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_MAX_BYTE_UNIT_MULTIPLE = 1000  # Not 1024, so that a value has at most three digits.
# If a total is this many times the used amount, the latter could round to 0 in the unit of the total.
_MAX_USAGE_RATIO = 200
# Metrics in this range are shown as integers, since four significant digits would soon need an exponent.
_MIN_INTEGER_METRIC = 1000
_MAX_INTEGER_METRIC = 1e9
# The shortest durations that round to 1 ms, 1 s and 60 s at three significant digits.
_MIN_SECONDS_FOR_MILLISECONDS = 0.0009995
_MIN_SECONDS_FOR_SECONDS = 0.9995
_MIN_SECONDS_FOR_MINUTES = 59.95
_JOULES_PER_WH = 3600
_JOULES_PER_KWH = 1000 * _JOULES_PER_WH
_MIN_JOULES_FOR_WH = 360  # 0.1 Wh.


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with control characters escaped, so that a terminal can't interpret user input."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def truncate_text(value: object, max_length: int = 40) -> str:
    """Return `value` as escaped text of at most `max_length` characters, including an ellipsis."""
    text = escape_unprintable(UNKNOWN_TEXT if value is None else value)
    if len(text) <= max_length:
        return text
    return text[: max_length - len(_ELLIPSIS)] + _ELLIPSIS


def get_byte_unit(byte_count: float) -> tuple[str, int]:
    """Return the name and the size in bytes of the binary unit in which to show `byte_count`."""
    unit_bytes = 1
    for unit in _BYTE_UNITS[:-1]:
        if byte_count < _MAX_BYTE_UNIT_MULTIPLE * unit_bytes:
            return unit, unit_bytes
        unit_bytes *= 1024
    return _BYTE_UNITS[-1], unit_bytes


def format_bytes(byte_count: float | None) -> str:
    """Return text such as `512 B` or `3.2 GiB`."""
    if byte_count is None:
        return UNKNOWN_TEXT
    unit, unit_bytes = get_byte_unit(byte_count)
    if unit_bytes == 1:
        return f"{round(byte_count)} {unit}"
    return f"{_format_significant_digits(byte_count / unit_bytes)} {unit}"


def format_usage(used_bytes: float | None, total_bytes: float | None) -> str:
    """Return text such as `3.2/16.0 GiB`, or only `used_bytes` if the total is unknown or far larger."""
    if used_bytes is None or not total_bytes or used_bytes < total_bytes / _MAX_USAGE_RATIO:
        return format_bytes(used_bytes)
    unit, unit_bytes = get_byte_unit(total_bytes)
    used_text = _format_significant_digits(used_bytes / unit_bytes)
    total_text = _format_significant_digits(total_bytes / unit_bytes)
    return f"{used_text}/{total_text} {unit}"


def _format_significant_digits(value: float) -> str:
    if value < 1:
        return f"{value:.2f}".replace("0.00", "0")
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}"


def format_cores(used_cores: float | None, limit_cores: float | None) -> str:
    """Return text such as `1.5/4`, or `1.5` without a limit."""
    used_text = UNKNOWN_TEXT if used_cores is None else f"{used_cores:.1f}"
    return f"{used_text}/{limit_cores:g}" if limit_cores else used_text


def format_percent(percent: float | None) -> str:
    return UNKNOWN_TEXT if percent is None else f"{percent:.0f}%"


def format_number(value: float | str | None) -> str:
    """Format a metric's value. Records store NaN and infinity as strings."""
    if value is None or isinstance(value, str):
        return escape_unprintable(value or UNKNOWN_TEXT)
    if _MIN_INTEGER_METRIC <= abs(value) < _MAX_INTEGER_METRIC:
        return f"{value:.0f}"
    return f"{value:.4g}"


def format_duration(seconds: float) -> str:
    """Return text such as `850 µs`, `4.2 s`, `3m05s`, `2h10m` or `41d03h`."""
    if seconds < _MIN_SECONDS_FOR_MINUTES:
        if seconds >= _MIN_SECONDS_FOR_SECONDS or seconds == 0:
            return f"{seconds:.3g} s"
        if seconds >= _MIN_SECONDS_FOR_MILLISECONDS:
            return f"{seconds * 1e3:.3g} ms"
        return f"{seconds * 1e6:.3g} µs"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{remaining_seconds:02}s"


def format_energy(joules: float) -> str:
    """Return text such as `120 J`, `35.2 Wh` or `1.25 kWh`."""
    if joules < _MIN_JOULES_FOR_WH:
        return f"{joules:.3g} J"
    if joules >= _JOULES_PER_KWH:
        return f"{joules / _JOULES_PER_KWH:,.2f} kWh"
    return f"{joules / _JOULES_PER_WH:.3g} Wh"


def format_metrics(metrics: Mapping[str, MetricValue], max_count: int) -> str:
    """Return the first `max_count` metrics and the number of the others, as in `loss=0.25 lr=0.001 (+3)`."""
    parts = [
        f"{escape_unprintable(name)}={format_number(value)}"
        for name, value in islice(metrics.items(), max_count)
    ]
    if len(metrics) > max_count:
        parts.append(f"(+{len(metrics) - max_count})")
    return " ".join(parts)


def qualify_metric_names(keys: Iterable[MetricKey]) -> dict[MetricKey, str]:
    """Return display names that distinguish the phases: `loss`, `val_loss` and `validate/value_loss`.

    A metric that was logged outside any phase shares the name of the same metric inside one.
    """
    names = {(phase, name): _get_short_metric_name(phase, name) for phase, name in keys}
    use_counts = Counter(short_name for (phase, _), short_name in names.items() if phase is not None)
    for (phase, name), short_name in names.items():
        if phase is not None and use_counts[short_name] > 1 and (phase != "train" or "/" in name):
            names[phase, name] = f"{phase}/{name}"
    return names


def _get_short_metric_name(phase: str | None, name: str) -> str:
    if phase is None or phase == "train":
        return name
    prefixes = _VALIDATION_PREFIXES if phase == "validate" else (phase,)
    has_prefix = any(
        name.startswith(prefix + separator) for prefix in prefixes for separator in _PREFIX_SEPARATORS
    )
    return name if has_prefix else f"{phase}/{name}"


_FORMATTERS_BY_UNIT: dict[str, Callable[[float], str]] = {
    "bytes": format_bytes,
    "seconds": format_duration,
    "percent": "{:.1f}%".format,
    "joules": format_energy,
}


def format_field_value(field_name: str, value: Any) -> str:
    """Format `value` in the unit that is the suffix of `field_name`, as in `memory_bytes`."""
    if value is None or isinstance(value, str):
        return escape_unprintable(value or UNKNOWN_TEXT)
    unit = field_name.rpartition("_")[2]
    return _FORMATTERS_BY_UNIT.get(unit, format_number)(value)


def format_field_label(field_name: str) -> str:
    """Return a label such as `peak GPU memory` for `peak_gpu_memory_bytes`."""
    label = field_name.removesuffix("_bytes").replace("_", " ")
    for acronym in ("cpu", "gpu", "cuda"):
        label = label.replace(acronym, acronym.upper())
    return label


def format_ranges(sorted_numbers: list[int]) -> list[str]:
    """Collapse consecutive numbers: `[0, 1, 2, 3, 7]` gives `["0-3", "7"]`."""
    groups: list[list[int]] = []
    for number in sorted_numbers:
        if groups and number == groups[-1][-1] + 1:
            groups[-1].append(number)
        else:
            groups.append([number])
    return [f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups]


def format_position(tags: Mapping[str, object]) -> str:
    """Return text such as `epoch 3 train step 120`, without the parts that `tags` lacks."""
    step = tags.get("step")
    step_text = None if step is None else f"step {step}"
    return " ".join(filter(None, (format_epoch(tags), _format_phases(tags), step_text)))


def _format_phases(tags: Mapping[str, object]) -> str:
    """Return nested phases as `train/checkpoint`, or else the single `phase`."""
    phases = tags.get("phases")
    if isinstance(phases, (list, tuple)):
        nested_text = "/".join(phase for phase in phases if isinstance(phase, str))
        if nested_text:
            return nested_text
    return str(tags.get("phase") or "")


def format_termination(end: EndSection) -> str:
    """Return the status with its known causes, as in `failed (ValueError, exit code 1)`."""
    causes = [cause for cause in (end["error"], end["signal"]) if cause]
    if end["exit_code"]:
        causes.append(f"exit code {end['exit_code']}")
    if not causes:
        return str(end["status"])
    return f"{end['status']} ({', '.join(causes)})"
