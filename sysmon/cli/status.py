from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING

import click

from sysmon.cli import print_error
from sysmon.cli.daemon_status import request_status
from sysmon.cli.options import add_socket_option
from sysmon.formatting import escape_unprintable, format_position
from sysmon.protocol.control_client import ControlClient, DaemonUnreachableError

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import StatusDocument

_NOT_RUNNING_EXIT_STATUS = 3  # The same as `systemctl status`.


@click.command("status")
@add_socket_option
@click.option("--json", "as_json", is_flag=True, help="Print the status as JSON.")
def command(socket_paths: list[str], as_json: bool) -> None:
    """Show the daemon's status and its active runs.

    The exit status is 3 if no daemon is reachable.

    \b
    Example:
      sysmon status --json | jq -r .output
    """
    try:
        with ControlClient(socket_paths) as client:
            status: StatusDocument = {**request_status(client), "socket": client.path}
    except DaemonUnreachableError as error:
        print_error(error)
        sys.exit(_NOT_RUNNING_EXIT_STATUS)
    if as_json:
        click.echo(json.dumps(status, indent=2))
    else:
        click.echo("\n".join(map(escape_unprintable, _format_status(status))))


def _format_status(status: StatusDocument) -> list[str]:
    interval = (
        f"every {status['interval_seconds']:g} s" if status["interval_seconds"] else "interval disabled"
    )
    lines = [
        f"daemon     running since {status['started']} (pid {status['pid']}, sysmon {status['version']})",
        f"socket     {status['socket']}",
        f"recording  {status['output']}",
        f"snapshots  {interval}; on {', '.join(status['on']) or 'no event'}",
    ]
    log_path = f"{status['socket']}.log"
    if os.path.exists(log_path):
        lines.append(f"log        {log_path}")
    if status["config"]:
        lines.append(f"config     {status['config']}")
    lines += [f"NOTE       {message}" for message in status["unapplied"]]
    if status["problem"]:
        lines.append(f"PROBLEM    records are being lost: {status['problem']}")
    for run in status["runs"]:
        ranks = run["ranks"]
        position = format_position(ranks[0]) if ranks else ""
        rank_count = f"({len(ranks)} ranks)" if len(ranks) > 1 else ""
        lines.append(f"run        {run['run']}  {position} {rank_count}".rstrip())
    return lines
