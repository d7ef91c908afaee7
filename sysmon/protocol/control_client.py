"""A blocking daemon client for the commands. Trainers use the non-blocking `DaemonConnection`."""

import json  # Not orjson: `sysmon emit` sends one line, and the import would be a third of its time.
import socket
import struct

from sysmon.errors import SysmonError, describe_error
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.socket_paths import connect_to_daemon, describe_connect_error

_UCRED_STRUCT = struct.Struct("iII")  # Linux's `struct ucred`: pid, uid and gid.


class DaemonUnreachableError(SysmonError):
    """No socket path accepted a connection."""


class NoReplyError(SysmonError):
    """The daemon accepted the connection, but closed it or didn't reply before the timeout."""


def get_peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the peer's pid and uid. The pid is 0 if the peer is outside this process's PID namespace."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED_STRUCT.size)
    pid, uid, _ = _UCRED_STRUCT.unpack(credentials)
    return pid, uid


class ControlClient:
    """Connects to the first of `paths` that has a daemon. `timeout` is in seconds, for each send or reply."""

    def __init__(self, paths: list[str], timeout: float = 5.0) -> None:
        try:
            self.socket, self.path = connect_to_daemon(paths)
        except OSError as error:
            raise DaemonUnreachableError(describe_connect_error(error)) from error
        self.socket.settimeout(timeout)
        self.pid, self.uid = get_peer_credentials(self.socket)
        self._reply_stream = self.socket.makefile("rb")

    def __enter__(self) -> "ControlClient":
        return self

    def __exit__(self, *_: object) -> None:
        self._reply_stream.close()
        self.socket.close()

    def send_message(self, message: JsonObject) -> None:
        try:
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._create_no_reply_error(error) from error

    def send_request(self, message: JsonObject) -> JsonObject:
        """Send `message` and return the reply. Raise SysmonError if the reply is missing or is an error."""
        self.send_message(message)
        try:
            reply: JsonObject = json.loads(self._reply_stream.readline())
        except OSError as error:
            raise self._create_no_reply_error(error) from error
        except ValueError:
            raise self._create_no_reply_error(EOFError("it closed the connection")) from None
        if not reply.get("ok"):
            raise SysmonError(str(reply.get("error")))
        return reply

    def _create_no_reply_error(self, error: Exception) -> NoReplyError:
        return NoReplyError(
            f"the daemon at {self.path} (pid {self.pid}) did not reply: {describe_error(error)}"
        )
