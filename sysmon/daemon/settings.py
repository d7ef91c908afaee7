"""The daemon's settings. A flag overrides `SYSMON_<NAME>`, which overrides the config file.

`Settings` is the only declaration of a setting. The parsing, the command-line options and the tests of the
sample config are all derived from its fields, through `SETTING_SPECS`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sysmon.daemon import setting_types
from sysmon.daemon.setting_types import PARSE_ERRORS, SettingType
from sysmon.errors import SysmonError, describe_error
from sysmon.protocol.event_names import BOUNDARY_EVENTS, COUNTED_EVENTS, DEFAULT_TRIGGER
from sysmon.protocol.limits import MAX_NAME_LENGTH
from sysmon.schema.records import DEFAULT_INTERVAL_SECONDS

if TYPE_CHECKING:
    from sysmon.store.archiver import RotationPolicy

# Bounds the memory that is used when `--config` names a large file by mistake.
_MAX_CONFIG_BYTES = 1 << 20
# Keeps an error about an invalid value on about one line.
_MAX_DISPLAYED_VALUE_LENGTH = 80
# The `difflib` ratio from which a custom event's name is probably a misspelled built-in name.
_MIN_TYPO_SIMILARITY = 0.8

# The text of each command-line option by setting name; None if the option is absent.
Flags = Mapping[str, str | None]
_Value = TypeVar("_Value")


class Option(NamedTuple):
    """A setting's command-line option. Without a `metavar`, it is a flag that inverts the default."""

    help: str
    metavar: str | None = None
    short_flag: str | None = None


class SettingSpec(NamedTuple):
    type: SettingType
    option: Option | None
    requires_restart: bool  # A reload of the config file does not apply it.
    is_run_only: bool  # Only `sysmon run` uses it.


def _declare_setting(
    default: _Value,
    value_type: SettingType,
    option: Option | None = None,
    *,
    requires_restart: bool = False,
    is_run_only: bool = False,
) -> _Value:
    spec = SettingSpec(value_type, option, requires_restart, is_run_only)
    return field(default=default, metadata={"spec": spec})


@dataclass(frozen=True)
class Settings:
    """A field's name is its config key. The field order is the order of the options in `--help`."""

    output: str | None = _declare_setting(
        None,
        setting_types.OUTPUT_PATH,
        Option("Recording path. The suffix .jsonl selects JSON Lines.  [default: sysmon.json]", "FILE", "-o"),
        requires_restart=True,
    )
    interval: float = _declare_setting(
        DEFAULT_INTERVAL_SECONDS,
        setting_types.INTERVAL,
        Option("Interval between snapshots; 0 takes snapshots only on events.  [default: 1]", "SECONDS"),
    )
    on: frozenset[str] = _declare_setting(
        frozenset({DEFAULT_TRIGGER}),
        setting_types.EVENT_NAMES,
        Option(
            "Events that trigger a snapshot. `default` selects custom events and the start and end of runs, "
            "epochs and phases; `none` selects no event.",
            "EVENT,...",
        ),
    )
    socket: str | None = _declare_setting(
        None,
        setting_types.PATH,
        Option("Unix socket on which the daemon listens for events.", "PATH"),
        requires_restart=True,
    )
    socket_group: str | None = _declare_setting(None, setting_types.GROUP_NAME, requires_restart=True)
    config: str | None = _declare_setting(
        None,
        setting_types.PATH,
        Option("TOML config file whose keys are these options' names. Reloaded when it changes.", "FILE"),
    )
    follow: str | None = _declare_setting(
        None,
        setting_types.PATH,
        Option("Read epochs, steps and metrics from the `json_stats:` lines of this trainer log.", "LOG"),
        requires_restart=True,
    )
    stall_after: float | None = _declare_setting(
        None,
        setting_types.STALL_TIMEOUT,
        Option("Stall timeout in seconds; 0 disables detection.  [default: estimated per run]", "SECONDS"),
    )
    on_finding: tuple[str, ...] = _declare_setting((), setting_types.COMMAND)
    on_finding_timeout: float = _declare_setting(30.0, setting_types.SECONDS)
    prometheus: tuple[str, int] | None = _declare_setting(
        None,
        setting_types.ADDRESS,
        Option("Serve the latest snapshot as Prometheus metrics. HOST defaults to 127.0.0.1.", "[HOST:]PORT"),
        requires_restart=True,
    )
    rotate_size: int = _declare_setting(
        100 * 10**6,
        setting_types.SIZE,
        Option("Rotate the recording when it reaches this size.  [default: 100MB]", "SIZE"),
    )
    keep_parts: int | None = _declare_setting(
        None, setting_types.COUNT, Option("Keep only the newest N rotated files.  [default: keep all]", "N")
    )
    keep_days: float | None = _declare_setting(
        None, setting_types.DAYS, Option("Delete rotated files older than DAYS.  [default: keep all]", "DAYS")
    )
    attach: bool = _declare_setting(
        True, setting_types.BOOLEAN, Option("Disable automatic instrumentation."), is_run_only=True
    )
    quiet: bool = _declare_setting(
        False,
        setting_types.BOOLEAN,
        Option("Do not print a summary when the command exits.", short_flag="-q"),
        is_run_only=True,
    )

    @property
    def rotation_policy(self) -> RotationPolicy:
        # Imported here because `sysmon --help` loads this module, and needs no store.
        from sysmon.store.archiver import RotationPolicy

        return RotationPolicy(self.rotate_size, self.keep_parts, self.keep_days)

    def format_values(self) -> str:
        """Return all settings as one line for the log, without the values that may hold a secret."""
        entries = []
        for name, spec in SETTING_SPECS.items():
            value = getattr(self, name)
            if spec.type.is_secret and value:
                entries.append(f"{name}=<redacted>")
            else:
                entries.append(f"{name}={sorted(value) if isinstance(value, frozenset) else value!r}")
        return ", ".join(entries)

    def get_warnings(self) -> list[str]:
        """Warn about probable typos in `on`. They are not errors, since any name is a valid custom event."""
        builtin_names = BOUNDARY_EVENTS | COUNTED_EVENTS | {DEFAULT_TRIGGER}
        warnings = []
        for name in sorted(self.on - builtin_names):
            suggestion = _find_closest_match(name, builtin_names, _MIN_TYPO_SIMILARITY)
            if suggestion:
                warnings.append(f"`on`: {name!r} is treated as a custom event. Did you mean {suggestion!r}?")
        return warnings


SETTING_SPECS: dict[str, SettingSpec] = {
    setting.name: setting.metadata["spec"] for setting in fields(Settings)
}
# `config` selects the file, so it is resolved before the other settings and is not a key in the file.
CONFIG_KEYS = tuple(name for name in SETTING_SPECS if name != "config")


def load_settings(flags: Flags, environ: Mapping[str, str], base_directory: str) -> Settings:
    """Merge the config file, `environ` and `flags`. Raise SysmonError if a value is invalid.

    A relative path is resolved against `base_directory` or, in the config file, against the file's directory.
    """
    values: dict[str, Any] = {}
    config_path = flags.get("config") or environ.get("SYSMON_CONFIG")
    if config_path:
        config_path = os.path.abspath(os.path.join(base_directory, os.path.expanduser(config_path)))
        values = {"config": config_path, **_parse_config_file(config_path)}
    for name in CONFIG_KEYS:
        variable = f"SYSMON_{name.upper()}"
        if environ.get(variable):
            values[name] = _parse_setting(name, environ[variable], variable, base_directory)
    return Settings(**values | parse_flags(flags, base_directory))


def parse_flags(flags: Flags, base_directory: str) -> dict[str, Any]:
    """Return the values of the options that are present in `flags`, by setting name."""
    return {
        name: _parse_setting(name, flags[name], format_flag(name), base_directory)
        for name in CONFIG_KEYS
        if flags.get(name) is not None
    }


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_config_file(path: str) -> dict[str, Any]:
    table = _read_toml_file(path)
    for key, value in table.items():
        if key in CONFIG_KEYS:
            continue
        if isinstance(value, dict):
            hint = "Put settings at the top level, outside any [section]."
        else:
            hint = f"Did you mean {_find_closest_match(key, CONFIG_KEYS, min_similarity=0)!r}?"
        raise SysmonError(f"{path}: unknown key {key!r}. {hint}")
    directory = os.path.dirname(path)
    return {key: _parse_setting(key, value, f"{path}: {key}", directory) for key, value in table.items()}


def _read_toml_file(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_CONFIG_BYTES + 1)
        if len(text) > _MAX_CONFIG_BYTES:
            raise SysmonError(f"Cannot read the config file {path}: it is over 1 MiB. Check the path.")
        return tomllib.loads(text)
    except OSError as error:
        raise SysmonError(f"Cannot read the config file {describe_error(error)}") from error
    except UnicodeDecodeError as error:
        raise SysmonError(f"The config file {path} is not valid UTF-8; save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise SysmonError(f"The config file {path} is not valid TOML: {error}") from error


def _parse_setting(name: str, value: object, source: str, base_directory: str) -> object:
    """Parse `value`. `source` names its flag, variable or config key in an error message."""
    value_type = SETTING_SPECS[name].type
    try:
        if isinstance(value, bool) and not value_type.accepts_boolean:
            raise TypeError
        parsed_value = value_type.parse(value)
    except PARSE_ERRORS:
        message = f"{source}: expected {value_type.description}"
        if not value_type.is_secret:
            message += f", not {repr(value)[:_MAX_DISPLAYED_VALUE_LENGTH]}"
        raise SysmonError(message) from None
    if value_type.is_path:
        return os.path.abspath(os.path.join(base_directory, str(parsed_value)))
    return parsed_value


def _find_closest_match(name: str, choices: Iterable[str], min_similarity: float) -> str | None:
    import difflib

    matches = difflib.get_close_matches(name[:MAX_NAME_LENGTH].lower(), choices, n=1, cutoff=min_similarity)
    return matches[0] if matches else None
