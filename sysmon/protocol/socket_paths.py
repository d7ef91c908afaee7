"""Locates the daemon's Unix socket and connects to it."""

import os
import socket
import stat
from collections.abc import Mapping

SYSTEM_SOCKET_PATH = "/run/sysmon/sysmon.sock"
MAX_PATH_BYTES = 107  # The size of `sockaddr_un.sun_path`, without the terminating NUL.


def get_user_socket_path(environ: Mapping[str, str]) -> str:
    """Return the default socket path of the current user's daemon."""
    runtime_directory = environ.get("XDG_RUNTIME_DIR", "")
    if is_private_directory(runtime_directory):
        return _join_socket_path(runtime_directory)
    return _get_fallback_socket_path()


def list_socket_paths(environ: Mapping[str, str]) -> list[str]:
    """Return the socket paths that a client tries, in order."""
    if configured_path := environ.get("SYSMON_SOCKET"):
        return [configured_path]
    # cron and sudo unset XDG_RUNTIME_DIR, but the daemon may have been started with it.
    runtime_directory = environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}"
    user_paths = [
        path
        for path in (_join_socket_path(runtime_directory), _get_fallback_socket_path())
        if is_private_directory(os.path.dirname(path))
    ]
    return [*user_paths, SYSTEM_SOCKET_PATH]


def is_private_directory(directory: str) -> bool:
    """Return whether only the current user can write to `directory`. Any user can create one in /tmp."""
    try:
        status = os.lstat(directory)
    except OSError:
        return False
    is_writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not is_writable_by_others


def connect_to_daemon(paths: list[str]) -> tuple[socket.socket, str]:
    """Return a non-blocking connection to the first of `paths` that accepts one, and that path.

    Never blocks. If all paths fail, raise the OSError of the first that exists, or else of the first.
    """
    errors: list[OSError] = []
    for path in paths:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            connection.setblocking(False)
            _connect_to_path(connection, path)
        except OSError as error:
            connection.close()
            errors.append(OSError(error.errno, error.strerror, path))
        else:
            return connection, path
    raise next((error for error in errors if not isinstance(error, FileNotFoundError)), errors[0])


def describe_connect_error(error: OSError) -> str:
    """Return the cause of an `error` from `connect_to_daemon`, and the next step."""
    path = error.filename
    if isinstance(error, PermissionError):
        if path == SYSTEM_SOCKET_PATH:
            return f"permission denied for the socket {path}; join the sysmon group, or run `sysmon start`"
        return f"permission denied for another user's socket {path}; run `sysmon start` to start a daemon"
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return f"no daemon is listening at {path}; run `sysmon start`, or use `sysmon run`"
    return f"cannot connect to the daemon at {path}: {error.strerror}"


def _connect_to_path(connection: socket.socket, path: str) -> None:
    if len(os.fsencode(path)) <= MAX_PATH_BYTES:
        connection.connect(path)
        return
    # A path that doesn't fit in a socket address is reachable through a file descriptor.
    descriptor = os.open(path, os.O_PATH)
    try:
        connection.connect(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _join_socket_path(runtime_directory: str) -> str:
    return os.path.join(runtime_directory, "sysmon", "sysmon.sock")


def _get_fallback_socket_path() -> str:
    # Not TMPDIR: schedulers set it for each job, so the trainer's value could differ from the daemon's.
    return f"/tmp/sysmon-{os.geteuid()}/sysmon.sock"
