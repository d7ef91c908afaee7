"""Runs the user's `on_finding` command, without a shell and with a timeout.

`finding_dispatcher.py` starts this module as a process, and writes a JSON request to its stdin.
"""

import logging
import os
import signal
import subprocess
import sys

import orjson

from sysmon.errors import describe_error
from sysmon.log_setup import configure_logging

log = logging.getLogger("sysmon")


def _run_hook(argv: list[str], directory: str, stdin_data: bytes, timeout_seconds: float) -> str | None:
    """Return a description of the command's failure, or None if it succeeded."""
    try:
        process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=directory, start_new_session=True
        )
        process.communicate(stdin_data, timeout_seconds)
    except OSError as error:
        log.debug("Cannot start the on_finding command.", exc_info=True)
        return f"could not be started: {describe_error(error)}"
    except subprocess.TimeoutExpired:  # Never logged: its message has the arguments, which may hold a secret.
        os.killpg(process.pid, signal.SIGKILL)
        return f"was killed after {timeout_seconds:g} s (`on_finding_timeout`)"
    return f"exited with status {process.returncode}" if process.returncode else None


def main() -> None:
    configure_logging(os.environ)
    request = orjson.loads(sys.stdin.buffer.read())
    # `start_module` has replaced PYTHONPATH. The command gets the daemon's value, if it has one.
    del os.environ["PYTHONPATH"]
    if request["python_path"] is not None:
        os.environ["PYTHONPATH"] = request["python_path"]
    finding_line = orjson.dumps(request["finding"], option=orjson.OPT_APPEND_NEWLINE)
    failure = _run_hook(request["argv"], request["directory"], finding_line, request["timeout_seconds"])
    if failure:
        log.warning("The on_finding command %s.", failure)


main()
