"""The trainer's non-blocking connection to the daemon, with a bounded backlog and automatic reconnection."""

import json
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from sysmon.client.backlog import Backlog, QueuedMessage
from sysmon.client.once_logger import OnceLogger
from sysmon.protocol.event_names import is_deferred_wakeup_line
from sysmon.protocol.limits import MAX_PACKED_LINE_BYTES
from sysmon.protocol.position import Position
from sysmon.protocol.socket_paths import connect_to_daemon, describe_connect_error

_RECONNECT_INTERVAL_SECONDS = 0.5  # Limits the cost of failing connection attempts while no daemon runs.
_REPLY_POLL_SECONDS = 1.0  # `try_send` checks for replies only at this interval, to save a system call.
# Holds about 1,500 short epochs while the daemon waits for a CPU, if `net.core.wmem_max` allows it.
_SEND_BUFFER_BYTES = 1 << 20
# The fraction of the permitted send buffer that is used. The rest is reserved for `drop_all_but_newest`.
_SEND_BUFFER_FRACTION = 0.75
_RECEIVE_BYTES = 1 << 16
_SNAPSHOT_EVENTS_REQUEST = b'{"ask":"on"}\n'


def _enlarge_send_buffer(connection: socket.socket) -> None:
    # Linux doubles the value that is set for SO_SNDBUF, so each size is halved.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES // 2)
    permitted_bytes = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    connection.setsockopt(
        socket.SOL_SOCKET, socket.SO_SNDBUF, int(permitted_bytes * _SEND_BUFFER_FRACTION) // 2
    )


class DaemonConnection:
    """Not thread-safe, except for `wait_for_socket`.

    After a reconnection or a loss of events, `encode_resume_message(position, dropped_count)` provides the
    line that restores the run's state in the daemon.
    """

    def __init__(
        self,
        list_socket_paths: Callable[[], list[str]],
        encode_resume_message: Callable[[Position, int], bytes],
        logger: OnceLogger,
    ) -> None:
        # The events that trigger a snapshot, or None until the daemon has reported them.
        self.snapshot_events: frozenset[str] | None = None
        # By request id. The caller inserts None, which the reply's `ok` value replaces.
        self.replies: dict[int, bool | None] = {}
        self.dropped_count = 0
        self.has_journal = False  # Whether the daemon can read unsent boundaries from the journal.
        self.last_backlog_send_time = 0.0  # Monotonic time at which the socket last accepted backlog data.
        self._list_socket_paths = list_socket_paths
        self._encode_resume_message = encode_resume_message
        self._logger = logger
        self._socket: socket.socket | None = None
        self._socket_path = ""
        self._is_wakeup_deferred = False  # `is_deferred_wakeup_line` holds for the last line that was sent.
        self._poll = select.poll()
        self._backlog = Backlog()
        # Sent before the backlog: the remainder of a partly sent line, a request or a resume message.
        self._unsent_bytes = b""
        self._unsent_event_count = 0
        self._partial_reply = b""
        self._reported_dropped_count = 0
        self._needs_resume_message = True
        self._next_reconnect_time = 0.0
        self._next_poll_time = 0.0

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    @property
    def is_idle(self) -> bool:
        """Whether no data is waiting to be sent."""
        return self._backlog.is_empty and not self._unsent_bytes

    @property
    def can_send_directly(self) -> bool:
        """Whether `try_send` may be called."""
        return self.snapshot_events is not None and self.is_idle and not self._needs_resume_message

    def try_send(self, data: bytes, now: float, max_bytes: int = MAX_PACKED_LINE_BYTES) -> bool:
        """Send deferred-wakeup lines without queuing them. Return False if nothing was sent.

        `now` is the monotonic time. After a partial send, the next `poll_socket` sends the remainder.
        """
        if self._unsent_bytes or not self._socket or len(data) > max_bytes:
            return False
        if now >= self._next_poll_time:
            self._next_poll_time = now + _REPLY_POLL_SECONDS
            if self._poll.poll(0):  # A reply or a disconnection, which `poll_socket` must handle.
                return False
        try:
            sent_bytes = self._socket.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        self._unsent_bytes = data[sent_bytes:]
        self._is_wakeup_deferred = True
        return True

    def send_journal_descriptor(self, descriptor: int) -> None:
        """Pass `descriptor` with an empty line. Requires `is_idle`. The daemon's reply sets `has_journal`."""
        if self._socket:
            ancillary_data = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))
            self._socket.sendmsg([b"\n"], [ancillary_data], socket.MSG_NOSIGNAL)

    def queue_message(self, message: QueuedMessage) -> None:
        """Append `message` to the backlog, and drop the oldest messages if the backlog is full."""
        self._backlog.append(message)
        while self._backlog.is_over_limit:
            self._count_dropped(self._backlog.drop_oldest_block())

    def poll_socket(self, *, force_reconnect: bool) -> None:
        """Connect, send and receive without blocking. `force_reconnect` ignores the reconnection interval."""
        if self._socket and not self._exchange_messages(self._socket):
            force_reconnect = True  # The daemon may have restarted already.
        if self._socket or self._backlog.is_empty:
            return
        if force_reconnect or monotonic() >= self._next_reconnect_time:
            self._open_socket()

    def wait_for_socket(self, timeout_seconds: float) -> None:
        """Block until `poll_socket` can make progress, or until the timeout. Thread-safe."""
        poll = select.poll()
        connection = self._socket  # Another thread may close it, which makes its descriptor -1.
        descriptor = connection.fileno() if connection else -1
        if descriptor >= 0:
            poll.register(descriptor, select.POLLIN if self.is_idle else select.POLLIN | select.POLLOUT)
        poll.poll(timeout_seconds * 1000)

    def drop_all_but_newest(self) -> None:
        """Discard the backlog except for its last message, so that `run_end` can still be delivered."""
        self._count_dropped(self._backlog.clear(keep_newest=True))
        if self._socket:
            # Linux doubles the value, so a full socket accepts more data even if the daemon is stopped.
            buffer_bytes = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)

    def close(self) -> None:
        """Discard the backlog and disconnect."""
        if not self._backlog.is_empty:
            self._count_dropped(self._backlog.clear(keep_newest=False))
        self.disconnect()

    def disconnect(self) -> None:
        """Close the descriptor without `shutdown`, since after a fork the parent still uses the socket."""
        if self._socket:
            self._poll = select.poll()
            with suppress(OSError):
                self._socket.close()
        self.dropped_count += self._unsent_event_count
        self.has_journal = False
        self._socket = None
        self.snapshot_events = None
        self._needs_resume_message = True
        self._unsent_bytes = b""
        self._unsent_event_count = 0
        self._partial_reply = b""

    def _open_socket(self) -> None:
        self._next_reconnect_time = monotonic() + _RECONNECT_INTERVAL_SECONDS
        try:
            self._socket, self._socket_path = connect_to_daemon(self._list_socket_paths())
        except OSError as error:
            self._logger.warn_once(
                "daemon", f"Training continues without recording: {describe_connect_error(error)}."
            )
            return
        _enlarge_send_buffer(self._socket)
        self._poll.register(self._socket, select.POLLIN)
        self._unsent_bytes = _SNAPSHOT_EVENTS_REQUEST
        self._exchange_messages(self._socket)

    def _count_dropped(self, event_count: int) -> None:
        self.dropped_count += event_count
        self._needs_resume_message = True
        self._logger.warn_once(
            "daemon", "The daemon is not reading events, so some are dropped. Training continues."
        )

    def _exchange_messages(self, connection: socket.socket) -> bool:
        """Receive and send until the socket would block. Return False if the connection was lost."""
        try:
            while self._poll.poll(0):
                self._receive_replies(connection)
            while not self.is_idle:
                self._send_pending(connection)
        except BlockingIOError:
            pass
        except OSError:
            self.disconnect()
            self._logger.warn_once(
                "daemon",
                "Lost the connection to the daemon. Training continues, and sysmon reconnects automatically.",
            )
            return False
        return True

    def _send_pending(self, connection: socket.socket) -> None:
        if self._needs_resume_message and not self._backlog.is_empty and not self._unsent_bytes:
            self._prepare_resume_message()
        if not self._unsent_bytes:
            self._send_backlog_head(connection)
            return
        sent_bytes = connection.send(self._unsent_bytes, socket.MSG_NOSIGNAL)
        self._unsent_bytes = self._unsent_bytes[sent_bytes:]
        if not self._unsent_bytes:
            self._unsent_event_count = 0

    def _prepare_resume_message(self) -> None:
        position = self._backlog.get_head()[0].previous_position
        if position is not None:  # Otherwise the next message is `run_start`, which has the run's state.
            unreported_count = self.dropped_count - self._reported_dropped_count
            self._unsent_bytes = self._encode_resume_message(position, unreported_count)
            self._reported_dropped_count = self.dropped_count
        self._needs_resume_message = False

    def _send_backlog_head(self, connection: socket.socket) -> None:
        # A socket buffer holds only a few hundred sends, however small, so the messages are joined.
        data = b"".join([message.data for message in self._backlog.get_head()])
        sent_bytes = connection.send(data, socket.MSG_NOSIGNAL)
        self.last_backlog_send_time = monotonic()
        was_wakeup_deferred = self._is_wakeup_deferred
        has_urgent_message = False
        while sent_bytes > 0:
            message = self._backlog.pop_oldest()
            self._is_wakeup_deferred = is_deferred_wakeup_line(message.data)
            if not self._is_wakeup_deferred:
                has_urgent_message = True
            if sent_bytes < len(message.data):
                self._unsent_bytes = message.data[sent_bytes:]
                self._unsent_event_count = message.event_count
            sent_bytes -= len(message.data)
        if was_wakeup_deferred and has_urgent_message:
            self._wake_daemon()

    def _wake_daemon(self) -> None:
        """Any new connection wakes the daemon. If connecting fails, its timer does so within a second."""
        with suppress(OSError):
            connection, _ = connect_to_daemon([self._socket_path])
            connection.close()

    def _receive_replies(self, connection: socket.socket) -> None:
        data = connection.recv(_RECEIVE_BYTES)
        if not data:
            raise ConnectionResetError
        *lines, self._partial_reply = (self._partial_reply + data).split(b"\n")
        for reply in map(json.loads, lines):
            if "on" in reply:
                self.snapshot_events = frozenset(reply["on"])
            if "journal" in reply:
                self.has_journal = True
            if reply.get("id") in self.replies:
                self.replies[reply["id"]] = reply["ok"]
            elif not reply["ok"]:
                self._logger.warn_once("refused", f"The daemon rejected an event: {reply['error']}")
