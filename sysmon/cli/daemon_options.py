"""The options of `run`, `start` and `serve`, which are generated from the fields of `Settings`.

They are separate from `options.py` so that `emit` and `status` do not import the settings.
"""

from collections.abc import Callable

import click

from sysmon.cli.options import CommandFunction
from sysmon.daemon.settings import SETTING_SPECS, Option, Settings, format_flag


def add_daemon_options(function: CommandFunction) -> CommandFunction:
    """Add the options of the settings that apply to every daemon."""
    return _add_options(function, is_run_only=False)


def add_run_options(function: CommandFunction) -> CommandFunction:
    """Add the options of the settings that apply only to `sysmon run`."""
    return _add_options(function, is_run_only=True)


def _add_options(function: CommandFunction, *, is_run_only: bool) -> CommandFunction:
    # Reversed, because click lists first the option whose decorator is applied last.
    for name, spec in reversed(SETTING_SPECS.items()):
        if spec.option and spec.is_run_only == is_run_only:
            function = _create_option(name, spec.option, is_path=spec.type.is_path)(function)
    return function


def _create_option(
    name: str, option: Option, *, is_path: bool
) -> Callable[[CommandFunction], CommandFunction]:
    """Values remain strings, so that `load_settings` parses flags and the config file by the same rules."""
    short_flags = [option.short_flag] if option.short_flag else []
    if option.metavar:
        path_type = click.Path(readable=False) if is_path else None  # Enables shell completion.
        return click.option(
            *short_flags, format_flag(name), name, metavar=option.metavar, type=path_type, help=option.help
        )
    is_enabled_by_default = getattr(Settings, name)
    return click.option(
        *short_flags,
        format_flag(f"no_{name}" if is_enabled_by_default else name),
        name,
        flag_value="no" if is_enabled_by_default else "yes",
        default=None,
        help=option.help,
    )
