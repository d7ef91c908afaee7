"""Warns once if the command starts a Python interpreter that is too old to be instrumented."""

import os
import socket
import struct
from contextlib import suppress

from sysmon.launcher.child_process import print_warning
from sysmon.launcher.sigio import enable_sigio

# A report is a version number and a path, which has at most PATH_MAX (4096) bytes.
_MAX_REPORT_BYTES = 8192
_CREDENTIALS = struct.Struct("iII")  # The pid, uid and gid of `struct ucred`.


class VersionWarning:
    """Receives the datagrams that `integrations/boot/sitecustomize.py` sends from old interpreters."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._has_warned = False

    def open_socket(self) -> str:
        """Return the abstract address for reports. A report raises SIGIO, which must be blocked."""
        receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        receiver.bind("")  # Linux picks an unused abstract address, which leaves no file behind.
        enable_sigio(receiver)
        self._socket = receiver
        return os.fsdecode(receiver.getsockname()).removeprefix("\0")

    def print_if_reported(self) -> None:
        with suppress(BlockingIOError):
            while self._socket and not self._has_warned:
                report, control_messages, _, _ = self._socket.recvmsg(
                    _MAX_REPORT_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size)
                )
                _, _, credentials = control_messages[0]
                _, sender_uid, _ = _CREDENTIALS.unpack(credentials)
                if sender_uid != os.getuid():  # An abstract address has no file permissions.
                    continue
                version, _, executable = os.fsdecode(report).partition(" ")
                print_warning(
                    f"{executable} is Python {version}, so only its resource usage is recorded. "
                    "Recording epochs and steps, and `import sysmon`, require Python 3.10 or newer. "
                    "Ignore this if that interpreter is not the trainer's."
                )
                self._has_warned = True
