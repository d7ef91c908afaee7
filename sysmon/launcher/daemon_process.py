"""Starts a daemon process and waits until it is recording. `daemon/__main__.py` is the other end."""

import os
import select
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

import orjson

from sysmon.errors import SysmonError, describe_error
from sysmon.worker_process import start_module

# Startup takes under a second, unless the file system is unresponsive.
_READY_TIMEOUT_SECONDS = 15


class DaemonProcess(NamedTuple):
    process: "subprocess.Popen[bytes]"
    output_path: str
    socket_path: str


def spawn_daemon(
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    *,
    has_launcher: bool,
    saved_state: bytes = b"",
) -> DaemonProcess:
    """Start a daemon in a new interpreter. A fork would be matched by `pkill -f train.py`.

    `saved_state` is the contents of a dead daemon's state file, whose runs the new daemon continues.
    """
    daemon_environment = dict(environ)
    daemon_environment.pop("NOTIFY_SOCKET", None)  # Only a systemd unit's main process may notify.
    if sys.flags.ignore_environment:  # As under pipx. PYTHONHOME is then meant for the trainer's Python.
        daemon_environment.pop("PYTHONHOME", None)
    try:
        request = _encode_request(flags, has_launcher, saved_state)
        process = start_module("sysmon.daemon", daemon_environment, stderr=None)
        reply_line = _exchange_request(process, request)
    except OSError as error:
        raise SysmonError(f"cannot start the daemon: {describe_error(error)}") from error
    reply = orjson.loads(reply_line) if reply_line else {"error": "the daemon exited during startup"}
    if "error" in reply:
        process.wait()
        raise SysmonError(reply["error"])
    return DaemonProcess(
        process,
        output_path=os.fsdecode(bytes.fromhex(reply["output"])),
        socket_path=os.fsdecode(bytes.fromhex(reply["socket"])),
    )


def _encode_request(flags: Mapping[str, str | None], has_launcher: bool, saved_state: bytes) -> bytes:
    """Values are hex-encoded, because a path may contain bytes that are not UTF-8."""
    values = {name: value for name, value in flags.items() if value is not None}
    values["folder"] = os.getcwd()
    request = {
        "flags": {name: os.fsencode(value).hex() for name, value in values.items()},
        "wrapper": os.getpid() if has_launcher else None,
        "saved_state": saved_state.hex(),
    }
    return orjson.dumps(request)


def _exchange_request(process: "subprocess.Popen[bytes]", request: bytes) -> bytes:
    """Send `request`, and return the daemon's reply line, which is empty if the daemon exited."""
    assert process.stdin and process.stdout
    with process.stdin, process.stdout:
        # A buffered writer retries partial writes.
        with open(process.stdin.fileno(), "wb", closefd=False) as pipe:
            pipe.write(request)
        process.stdin.close()
        readable, _, _ = select.select([process.stdout], [], [], _READY_TIMEOUT_SECONDS)
        if not readable:
            process.kill()
            raise SysmonError(
                f"the daemon did not start within {_READY_TIMEOUT_SECONDS} s. "
                "Check that the file system of --output is responding."
            )
        return process.stdout.readline()
