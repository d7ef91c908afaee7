"""The listening socket: its permissions, and the replacement of a dead daemon's socket file."""

import grp
import os
import socket
import stat
from collections.abc import Mapping
from contextlib import suppress

from sysmon.errors import SysmonError, describe_error
from sysmon.protocol.control_client import get_peer_credentials
from sysmon.protocol.socket_paths import (
    MAX_PATH_BYTES,
    connect_to_daemon,
    get_user_socket_path,
    is_private_directory,
)

# All ranks of a large job may connect at the same time.
_LISTEN_BACKLOG = 1024


class DaemonAlreadyRunningError(SysmonError):
    """Another daemon is listening on the socket."""


class ListeningSocket:
    """A Unix socket at `path`, accessible to its owner and to the members of `group`."""

    def __init__(self, path: str, group: str | None) -> None:
        self.path = path
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            self._remove_stale_socket()
            self._bind_socket()
            # No client can connect before `listen`, so the mode applies to every connection.
            if group:
                os.chown(path, -1, _get_group_id(group))
            os.chmod(path, 0o660 if group else 0o600)
            self.socket.listen(_LISTEN_BACKLOG)
            self.socket.setblocking(False)
            self._file_stat = os.lstat(path)
        except BaseException as error:
            self.socket.close()
            if isinstance(error, OSError):
                raise SysmonError(f"Cannot listen at {path}: {describe_error(error)}") from error
            raise

    def owns_socket_file(self) -> bool:
        """Return False if the socket file was deleted or replaced."""
        with suppress(OSError):
            return os.path.samestat(os.lstat(self.path), self._file_stat)
        return False

    def close(self) -> None:
        if self.owns_socket_file():
            with suppress(OSError):
                os.unlink(self.path)
        self.socket.close()

    def _remove_stale_socket(self) -> None:
        if not os.path.lexists(self.path):
            return
        if not stat.S_ISSOCK(os.lstat(self.path).st_mode):
            raise SysmonError(f"{self.path} exists and is not a socket. Pass a different path to `--socket`.")
        try:
            connection, _ = connect_to_daemon([self.path])
        except ConnectionRefusedError:
            os.unlink(self.path)
            return
        with connection:
            pid, _ = get_peer_credentials(connection)
        raise DaemonAlreadyRunningError(
            f"A daemon is already running at {self.path} (pid {pid}). Stop it with `sysmon stop`."
        )

    def _bind_socket(self) -> None:
        if len(os.fsencode(self.path)) <= MAX_PATH_BYTES:
            self.socket.bind(self.path)
            return
        # `bind` limits the path's length, so bind through the directory's descriptor and then rename.
        directory_descriptor = os.open(os.path.dirname(self.path), os.O_PATH)
        try:
            short_path = f"/proc/self/fd/{directory_descriptor}/.sysmon-{os.urandom(4).hex()}"
            self.socket.bind(short_path)
            os.rename(short_path, self.path)
        finally:
            os.close(directory_descriptor)


def prepare_default_socket_path(environ: Mapping[str, str]) -> str:
    """Return the user's socket path, after creating its directory and verifying that it is private."""
    path = get_user_socket_path(environ)
    directory = os.path.dirname(path)
    with suppress(OSError):
        os.mkdir(directory, 0o700)
    if not is_private_directory(directory):
        raise SysmonError(
            f"The socket directory {directory} must be owned by you and writable only by you. "
            "Fix its permissions, or pass a different path to `--socket`."
        )
    return path


def create_private_socket_path(environ: Mapping[str, str]) -> str:
    """Create a temporary directory for the daemon of one `sysmon run`, and return a socket path in it."""
    for parent_directory in filter(None, (environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        with suppress(OSError):
            directory = os.path.abspath(f"{parent_directory}/sysmon-run-{os.urandom(6).hex()}")
            os.mkdir(directory, 0o700)
            return f"{directory}/sysmon.sock"
    raise SysmonError(
        "Cannot create a temporary directory for the socket. "
        "Set TMPDIR to a writable directory, or pass `--socket`."
    )


def _get_group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise SysmonError(f"socket_group: the group {name!r} does not exist.") from None
