import os

import click

from sysmon.cli.daemon_options import add_daemon_options, add_run_options
from sysmon.daemon.settings import parse_flags


@click.command("run", context_settings={"allow_interspersed_args": False})
@add_daemon_options
@add_run_options
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(argv: tuple[str, ...], **flags: str | None) -> None:
    """Run and record a command, and exit with its exit status.

    \b
    Example:
      sysmon run -o resnet.json -- python train.py --lr 0.1
    """
    from sysmon.launcher.run_command import run_command

    # An invalid flag is an error. After this check, no failure of sysmon prevents the command from running.
    parse_flags(flags, base_directory="/")
    run_command(list(argv), flags, os.environ)
