import logging
import os

import click

from sysmon.cli.daemon_options import add_daemon_options


@click.command("serve")
@add_daemon_options
def command(**flags: str | None) -> None:
    """Run the daemon in the foreground, for systemd and containers.

    \b
    Example:
      sysmon serve -o /logs/sysmon.json --interval 5
    """
    from sysmon.daemon.startup import run_daemon

    def log_startup(output_path: str, socket_path: str) -> None:
        logging.getLogger("sysmon").info("Recording to %s; listening at %s", output_path, socket_path)

    run_daemon(flags, os.environ, os.getcwd(), on_ready=log_startup)
