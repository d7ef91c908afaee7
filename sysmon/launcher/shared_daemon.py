"""Finds or starts the daemon of a `sysmon run`. The tasks of one launch on one host share a daemon."""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from subprocess import Popen
from typing import NamedTuple

from sysmon.client.distributed import compute_digest
from sysmon.collectors.host_name import get_host_name
from sysmon.daemon.server.listening_socket import prepare_default_socket_path
from sysmon.errors import SysmonError, describe_error
from sysmon.launcher.daemon_process import spawn_daemon
from sysmon.protocol.control_client import ControlClient

# An unresponsive daemon delays the command by at most this long.
_REPLY_TIMEOUT_SECONDS = 5
# The lock's holder may wait 15 s for its daemon to start, and then for one reply.
_LOCK_TIMEOUT_SECONDS = 20
# Tasks take the lock in turn, so this interval adds to the startup time once per task.
_LOCK_POLL_SECONDS = 0.002


class SharedDaemon(NamedTuple):
    control_client: ControlClient
    process: "Popen[bytes] | None"  # None if another task started the daemon.
    state_descriptor: int | None  # Of the daemon's state file, if it could be opened.


def join_or_start_daemon(
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    launch_key: str | None,
    saved_state: bytes = b"",
) -> SharedDaemon:
    """Connect to the daemon of `launch_key`, or start one, from `saved_state` if that is given."""
    shared_socket_path = _prepare_shared_socket_path(flags, environ, launch_key) if launch_key else None
    if not shared_socket_path:
        return _start_daemon(flags, environ, saved_state)
    with _hold_lock_file(f"{shared_socket_path}.lock"):
        socket_path = flags.get("socket") or shared_socket_path
        with suppress(SysmonError):
            return _send_join_request(socket_path, None)
        return _start_daemon({**flags, "socket": socket_path}, environ, saved_state)


def _prepare_shared_socket_path(
    flags: Mapping[str, str | None], environ: Mapping[str, str], launch_key: str
) -> str | None:
    """Return the socket path for the tasks of `launch_key`, or None if its directory is unusable."""
    # Tasks with different output paths need separate daemons.
    output_path = flags.get("output") or environ.get("SYSMON_OUTPUT")
    with suppress(SysmonError):
        socket_directory = os.path.dirname(prepare_default_socket_path(environ))
        return f"{socket_directory}/{compute_digest(get_host_name(), launch_key, output_path)}.sock"
    return None


def _start_daemon(
    flags: Mapping[str, str | None], environ: Mapping[str, str], saved_state: bytes
) -> SharedDaemon:
    daemon = spawn_daemon(flags, environ, has_launcher=True, saved_state=saved_state)
    return _send_join_request(daemon.socket_path, daemon.process)


def _send_join_request(socket_path: str, process: "Popen[bytes] | None") -> SharedDaemon:
    client = ControlClient([socket_path], _REPLY_TIMEOUT_SECONDS)
    try:
        reply = client.send_request({"ask": "join"})
    except SysmonError:
        with client, suppress(OSError):
            # A daemon that is exiting closes the connection once it has released its file and socket.
            client.socket.recv(1)
        raise
    state_descriptor = None
    # The state of another user's daemon would choose the restarted daemon's paths.
    if "state_descriptor" in reply and client.uid == os.geteuid():
        with suppress(OSError):
            state_descriptor = os.open(f"/proc/{client.pid}/fd/{reply['state_descriptor']}", os.O_RDONLY)
    return SharedDaemon(client, process, state_descriptor)


@contextmanager
def _hold_lock_file(path: str) -> Iterator[None]:
    """Lock `path`. The file is removed on release, so a lock on an unlinked file is retried."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            with open(path, "wb") as lock_file:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock_file.fileno()).st_nlink:
                    try:
                        yield
                    finally:
                        os.unlink(path)
                    return
        except BlockingIOError:
            time.sleep(_LOCK_POLL_SECONDS)
        except OSError as error:
            raise SysmonError(
                f"cannot lock the daemon socket that this job's tasks share: {describe_error(error)}"
            ) from error
    raise SysmonError(
        f"timed out after {_LOCK_TIMEOUT_SECONDS} s waiting for another task to release the lock {path}"
    )
