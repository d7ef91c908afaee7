import os
import shlex

import click

from sysmon.cli.daemon_options import add_daemon_options
from sysmon.formatting import escape_unprintable
from sysmon.protocol.socket_paths import list_socket_paths


@click.command("start")
@add_daemon_options
def command(**flags: str | None) -> None:
    """Start the daemon in the background.

    \b
    Example:
      sysmon start --on default,backward_pass
    """
    from sysmon.launcher.daemon_process import spawn_daemon

    daemon = spawn_daemon(flags, os.environ, has_launcher=False)
    lines = [f"Recording to {daemon.output_path} (pid {daemon.process.pid}, log {daemon.socket_path}.log)"]
    if daemon.socket_path not in map(os.path.abspath, list_socket_paths(os.environ)):
        lines.append(f"To connect clients, run: export SYSMON_SOCKET={shlex.quote(daemon.socket_path)}")
    click.echo("\n".join(map(escape_unprintable, lines)))
