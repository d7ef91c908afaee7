"""Encodes one run's messages for the connection, and tracks the position that they lead to."""

import os

from sysmon.client.backlog import QueuedMessage
from sysmon.client.child_peak import ChildPeakTracker
from sysmon.client.daemon_connection import DaemonConnection
from sysmon.client.distributed import detect_rank
from sysmon.client.encoding import encode_line
from sysmon.client.gpu_environment import read_gpu_environment
from sysmon.client.once_logger import OnceLogger
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.limits import MAX_LINE_BYTES
from sysmon.protocol.position import Position
from sysmon.protocol.socket_paths import list_socket_paths


class MessageWriter:
    """Not thread-safe. `identity` has the keys of `run_start`. `is_copy` is set outside the run's process."""

    def __init__(
        self, identity: JsonObject, socket_path: str | None, logger: OnceLogger, *, is_copy: bool
    ) -> None:
        self.is_closed = False
        self.position = Position()  # After the last message that was queued or sent.
        self.child_peak = ChildPeakTracker()
        self.connection = DaemonConnection(self._list_socket_paths, self._encode_resume_message, logger)
        self._identity = identity
        self._socket_path = socket_path
        self._logger = logger
        self._is_copy = is_copy

    def queue_message(self, message: JsonObject, event_count: int, position: Position | None = None) -> None:
        """`event_count` is counted as dropped if the message is. `position` is the one after the message."""
        previous_position = self.position
        self.position = position or previous_position
        if self._is_copy:
            message |= {"guest": True, "run_id": self._identity["run_id"]}
        data = encode_line(message)
        if len(data) > MAX_LINE_BYTES:
            self.connection.dropped_count += event_count
            self._logger.warn_once(
                "size", f"dropped an event of {len(data)} bytes: the limit is {MAX_LINE_BYTES} bytes"
            )
        elif not self.is_closed:
            resume_position = None if message["event"] == "run_start" else previous_position
            self.connection.queue_message(QueuedMessage(data, event_count, resume_position))

    def _list_socket_paths(self) -> list[str]:
        return [self._socket_path] if self._socket_path else list_socket_paths(os.environ)

    def _encode_resume_message(self, position: Position, dropped_count: int) -> bytes:
        message = self._identity | {"event": "run_resume", "dropped": dropped_count}
        if self._is_copy:
            message["guest"] = True
            rank = detect_rank(os.environ).rank
            if rank is not None:
                message["rank"] = rank
        else:
            message["position"] = position._asdict()
            message["gpus"] = read_gpu_environment(os.environ)
        return encode_line(message)
