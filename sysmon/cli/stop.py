import os
import signal
import time
from contextlib import suppress

import click

from sysmon.cli.daemon_status import request_status
from sysmon.cli.options import add_socket_option
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.errors import SysmonError
from sysmon.protocol.control_client import ControlClient, DaemonUnreachableError, NoReplyError
from sysmon.protocol.socket_paths import SYSTEM_SOCKET_PATH

# The same as TimeoutStopSec in the systemd units.
_STOP_TIMEOUT_SECONDS = 15
# A suspended daemon never replies, and must still be stopped.
_REPLY_TIMEOUT_SECONDS = 1.0
_EXIT_POLL_SECONDS = 0.01


@click.command("stop")
@add_socket_option
def command(socket_paths: list[str]) -> None:
    """Stop the daemon, and wait until its recording is complete.

    \b
    Example:
      sysmon stop
    """
    process_table = ProcessTable(KernelPaths())
    try:
        client = ControlClient(socket_paths, _REPLY_TIMEOUT_SECONDS)
    except DaemonUnreachableError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        click.echo("No daemon is running.")
        return
    with client:
        if client.path == SYSTEM_SOCKET_PATH:
            raise SysmonError(
                "Only the system daemon is running. To stop it, run `sudo systemctl stop sysmon`."
            )
        daemon = process_table.find_process(client.pid)
        if not daemon:
            raise SysmonError(
                f"The daemon at {client.path} runs outside this container (in another PID namespace). "
                "Stop it from there."
            )
        with suppress(NoReplyError):
            if request_status(client)["wrapped"]:
                raise SysmonError("This daemon belongs to a `sysmon run`, and exits when its command does.")
    try:
        os.kill(daemon.pid, signal.SIGTERM)
        os.kill(daemon.pid, signal.SIGCONT)  # A suspended process handles SIGTERM only after it resumes.
    except PermissionError:
        raise SysmonError(f"Cannot stop the daemon (pid {daemon.pid}): it belongs to another user.") from None
    except ProcessLookupError:
        pass
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    while process_table.is_alive(daemon):
        if time.monotonic() > deadline:
            raise SysmonError(
                f"The daemon did not exit within {_STOP_TIMEOUT_SECONDS} s. "
                f"It is safe to run `kill -9 {daemon.pid}`."
            )
        time.sleep(_EXIT_POLL_SECONDS)
    click.echo(f"Stopped the daemon (pid {daemon.pid}).")
