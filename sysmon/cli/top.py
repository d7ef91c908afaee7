import os
import sys

import click

from sysmon.cli.recording_inputs import PATH_TYPE, get_default_recording, get_modification_time


@click.command("top")
@click.argument("path", metavar="[FILE]", type=PATH_TYPE, required=False)
@click.option("--once", is_flag=True, help="Print one frame and exit. Implied when stdout is not a terminal.")
def command(path: str | None, once: bool) -> None:
    """Show a live dashboard of a recording.

    Press q to quit, and Tab to switch to the next run. If FILE is a directory, its newest recording is
    used. FILE defaults to the recording in the current directory, or that of the running daemon.

    \b
    Example:
      sysmon top /logs/sysmon.json
    """
    from sysmon.store.discovery import expand_recording_paths
    from sysmon.views.top.app import TopApp

    if path and os.path.isdir(path):
        path = max(expand_recording_paths([path]), key=get_modification_time)
    TopApp(path or get_default_recording()).show_dashboard(once=once or not sys.stdout.isatty())
