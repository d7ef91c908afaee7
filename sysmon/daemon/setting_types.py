"""The value types of settings. A parser accepts the text of a flag or variable, or a TOML value."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from sysmon.errors import SysmonError

# A snapshot takes a few milliseconds, so a shorter interval would keep a core busy.
MIN_INTERVAL_SECONDS = 0.01
_MAX_INTERVAL_SECONDS = 24 * 60 * 60
# A smaller file would hold little more than its header and hardware records.
_MIN_ROTATE_SIZE_BYTES = 10_000
# These two exclude infinity, and values that would overflow a timestamp.
_MAX_SECONDS = 1e9
_MAX_DAYS = 1e6
_MAX_PORT = 65535
_LOOPBACK_ADDRESS = "127.0.0.1"
_BYTES_PER_UNIT = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_FALSE_VALUES = ("0", "false", "no", "off")
_TRUE_VALUES = ("1", "true", "yes", "on")

# The exceptions with which a parser rejects a value.
PARSE_ERRORS = (TypeError, ValueError, OverflowError)


class SettingType(NamedTuple):
    parse: Callable[[Any], object]
    description: str  # Follows "expected" in an error message.
    is_path: bool = False  # Resolved against a base directory, and completed by shells.
    accepts_boolean: bool = False  # Other types reject a TOML boolean, which Python would convert to 0 or 1.
    is_secret: bool = False  # The value never appears in a message or a log.


def _require_valid(is_valid: bool) -> None:
    if not is_valid:
        raise ValueError


def _parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    _require_valid(value != "" and "\0" not in value)
    return value


def _parse_path(value: object) -> str:
    # Imported here because `sysmon --help` loads this module, and needs no collector.
    from sysmon.collectors.host_name import get_host_name

    path = os.path.expanduser(_parse_text(value)).replace("{host}", get_host_name())
    _require_valid(not path.endswith("/"))
    return path


def _parse_output_path(value: object) -> str:
    if value in ("-", "/dev/stdout", "/dev/stderr"):
        raise SysmonError(
            f"The `output` setting must be a file path, not {value!r}. "
            "To print the records, use `sysmon tail --json`."
        )
    _require_valid(not _parse_text(value).lower().endswith(".gz"))
    return _parse_path(value)


def _parse_interval(value: str | float) -> float:
    seconds = float(value)
    _require_valid(seconds == 0 or MIN_INTERVAL_SECONDS <= seconds <= _MAX_INTERVAL_SECONDS)
    return seconds


def _parse_seconds(value: str | float) -> float:
    seconds = float(value)
    _require_valid(0 <= seconds < _MAX_SECONDS)
    return seconds


def _parse_days(value: str | float) -> float:
    days = float(value)
    _require_valid(0 < days < _MAX_DAYS)
    return days


def _parse_count(value: object) -> int:
    count = int(str(value))  # `int` alone would truncate a float.
    _require_valid(count >= 0)
    return count


def _parse_size(value: object) -> int:
    match = re.fullmatch(r"([\d.]+) ?([kmg]i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError
    number, unit = match.groups(default="")
    size_bytes = int(float(number) * _BYTES_PER_UNIT[unit])
    _require_valid(size_bytes >= _MIN_ROTATE_SIZE_BYTES)
    return size_bytes


def _parse_boolean(value: object) -> bool:
    text = str(value).lower()
    _require_valid(text in _TRUE_VALUES + _FALSE_VALUES)
    return text in _TRUE_VALUES


def _parse_event_names(value: str | list[object]) -> frozenset[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    _require_valid(isinstance(names, list))
    return frozenset(map(_parse_text, names)) - {"none"}


def _parse_command(value: str | list[str]) -> tuple[str, ...]:
    argv = shlex.split(value) if isinstance(value, str) else value
    _require_valid(isinstance(argv, list))
    _require_valid(all(isinstance(argument, str) and "\0" not in argument for argument in argv))
    return tuple(argv)


def _parse_address(value: object) -> tuple[str, int] | None:
    """Return the host and port, or None for a false value, which disables the listener."""
    if str(value).lower() in _FALSE_VALUES:
        return None
    host, _, port_text = _parse_text(str(value)).rpartition(":")
    port = int(port_text)
    _require_valid(0 < port <= _MAX_PORT and host.isascii() and "/" not in host)
    return host.strip("[]") or _LOOPBACK_ADDRESS, port


ADDRESS = SettingType(_parse_address, "PORT or HOST:PORT", accepts_boolean=True)
BOOLEAN = SettingType(_parse_boolean, "true or false", accepts_boolean=True)
COMMAND = SettingType(_parse_command, "a command, as a list of arguments", is_secret=True)
COUNT = SettingType(_parse_count, "a nonnegative integer")
DAYS = SettingType(_parse_days, "a positive number of days")
EVENT_NAMES = SettingType(_parse_event_names, "a list of event names")
GROUP_NAME = SettingType(_parse_text, "a group name")
INTERVAL = SettingType(
    _parse_interval,
    f"seconds from {MIN_INTERVAL_SECONDS} to {_MAX_INTERVAL_SECONDS}, or 0 to disable interval snapshots",
)
OUTPUT_PATH = SettingType(
    _parse_output_path, "a file path without the suffix .gz (sysmon compresses rotated files)", is_path=True
)
PATH = SettingType(_parse_path, "a file path", is_path=True)
SECONDS = SettingType(_parse_seconds, "a non-negative number of seconds")
SIZE = SettingType(_parse_size, "a size of at least 10kB, such as 100MB")
STALL_TIMEOUT = SettingType(_parse_seconds, "a number of seconds, or 0 to disable stall detection")
