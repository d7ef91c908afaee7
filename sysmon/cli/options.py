"""Options that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from sysmon.protocol.socket_paths import list_socket_paths

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., Any])


def add_socket_option(function: CommandFunction) -> CommandFunction:
    """Add `--socket`. The command receives `socket_paths`, the paths to try in order."""
    return click.option(
        "--socket",
        "socket_paths",
        metavar="PATH",
        callback=lambda context, option, path: [path] if path else list_socket_paths(os.environ),
        help="Daemon socket path.  [default: $SYSMON_SOCKET, else the user socket, else the system socket]",
    )(function)
