"""The socket server. It blocks only in `poll_connections`, and never on a single client."""

from __future__ import annotations

import logging
import os
import select
import socket
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from time import monotonic
from typing import TYPE_CHECKING

from sysmon.collectors.process import ProcessTable
from sysmon.daemon.server.client_connection import ClientConnection, PendingReply
from sysmon.daemon.server.listening_socket import ListeningSocket
from sysmon.errors import SysmonError, describe_error
from sysmon.protocol.control_client import get_peer_credentials
from sysmon.protocol.event_names import is_deferred_wakeup_line
from sysmon.tracking.peer import Peer

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import ControlReply

log = logging.getLogger("sysmon")

# These bound the daemon's descriptors and memory, and keep one user from taking all connections.
MAX_CONNECTIONS = 4096
MAX_CONNECTIONS_PER_USER = 1024
# Bounds one poll's duration, so that a burst of new clients does not delay the connected ones.
_MAX_ACCEPTS_PER_POLL = 256
_WAKEUP_READ_BYTES = 4096
# Keeps a misbehaving client from filling the log.
_WARNING_INTERVAL_SECONDS = 10.0


class SocketServer:
    """`create_listener` is called at the start, and again whenever the socket file is deleted or replaced."""

    def __init__(self, create_listener: Callable[[], ListeningSocket], process_table: ProcessTable) -> None:
        self._create_listener = create_listener
        self._process_table = process_table
        self.listener = create_listener()
        self.connections: dict[int, ClientConnection] = {}
        self.journal_connections: set[ClientConnection] = set()
        self._connection_count_by_uid: Counter[int] = Counter()
        self._dirty_connections: set[ClientConnection] = set()
        self._pending_callbacks: deque[Callable[[], None]] = deque()
        self._wakeup_read_fd, self.wakeup_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._epoll = select.epoll()
        self._deferred_epoll = select.epoll()  # Polled without blocking, so it never wakes the daemon.
        self._epoll.register(self._wakeup_read_fd, select.EPOLLIN)
        self._epoll.register(self.listener.socket, select.EPOLLIN)
        self._is_accept_paused = False
        self._next_warning_time = 0.0
        self._suppressed_warning_count = 0

    def poll_connections(self, timeout: float) -> list[tuple[ClientConnection, list[bytes | None]]]:
        """Wait up to `timeout` seconds, and run the `call_soon` callbacks.

        Return the connections that were read with their complete lines, in the order in which to apply them.
        """
        ready_connections = []
        new_connections = []
        for descriptor, _ in self._epoll.poll(max(0.0, timeout), MAX_CONNECTIONS):
            if connection := self.connections.get(descriptor):
                ready_connections.append(connection)
            elif descriptor == self._wakeup_read_fd:
                os.read(self._wakeup_read_fd, _WAKEUP_READ_BYTES)
            else:
                new_connections = self._accept_connections()
        while self._pending_callbacks:
            callback = self._pending_callbacks.popleft()
            callback()
        deferred_connections = [
            self.connections[descriptor] for descriptor, _ in self._deferred_epoll.poll(0, MAX_CONNECTIONS)
        ]
        connections = dict.fromkeys(deferred_connections + ready_connections + new_connections)
        self._dirty_connections.update(connections)

        # Every rank's deferred lines (its steps) were sent before the event that woke the daemon.
        deferred_input = []
        remaining_input = []
        for connection in connections:
            if connection.is_reading:
                lines = connection.read_lines()
                deferred_lines = list(takewhile(is_deferred_wakeup_line, lines))
                deferred_input.append((connection, deferred_lines))
                remaining_input.append((connection, lines[len(deferred_lines) :]))
            if connection.journal_descriptor is not None:
                self.journal_connections.add(connection)
        return deferred_input + remaining_input

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Schedule `callback` on the main loop. This is safe in other threads and in signal handlers."""
        self._pending_callbacks.append(callback)
        self.wake_loop()

    def wake_loop(self) -> None:
        with suppress(BlockingIOError):
            os.write(self.wakeup_fd, b"\0")

    def queue_reply(
        self, connection: ClientConnection, message: ControlReply, reply_slot: PendingReply | None = None
    ) -> None:
        """Put `message` in a reserved `reply_slot`, or at the end of the connection's reply queue."""
        reply_slot = reply_slot or connection.reserve_reply()
        reply_slot.message = message
        self._dirty_connections.add(connection)

    def flush_replies(self) -> None:
        """Send the replies that are ready, and close the connections that are finished."""
        while self._dirty_connections:
            connection = self._dirty_connections.pop()
            connection.send_replies()
            self._update_epoll_mask(connection)
            if connection.is_finished and connection.socket.fileno() in self.connections:
                del self.connections[connection.socket.fileno()]
                self._connection_count_by_uid[connection.peer.uid] -= 1
                self.journal_connections.discard(connection)
                connection.close()
                log.debug("Closed the connection from pid %d.", connection.peer.pid)

    def check_socket_file(self) -> None:
        """Recreate the socket file if it is missing, and resume accepting connections after an error."""
        if not self.listener.owns_socket_file():
            try:
                listener = self._create_listener()
            except SysmonError as error:
                self.log_rate_limited_warning(f"The socket file is missing and cannot be recreated. {error}")
                return
            self.listener.close()
            self.listener = listener
            self._is_accept_paused = False
            self._epoll.register(listener.socket, select.EPOLLIN)
            log.info("The socket file was deleted; listening at %s again.", listener.path)
        if self._is_accept_paused:
            self._is_accept_paused = False
            self._epoll.modify(self.listener.socket, select.EPOLLIN)

    def shut_down_input(self) -> None:
        """Refuse further input. Data that was already sent can still be read.

        A later send fails, so the client retains that data.
        """
        self.listener.socket.shutdown(socket.SHUT_RD)
        self._accept_connections()
        self.listener.close()
        for connection in self.connections.values():
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RD)

    def log_rate_limited_warning(self, message: str) -> None:
        """Log at most one warning per `_WARNING_INTERVAL_SECONDS`, and count the others."""
        now = monotonic()
        if now < self._next_warning_time:
            self._suppressed_warning_count += 1
            return
        if self._suppressed_warning_count:
            message += f" (suppressed warnings: {self._suppressed_warning_count})"
        log.warning("%s", message)
        self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
        self._suppressed_warning_count = 0

    def _update_epoll_mask(self, connection: ClientConnection) -> None:
        """A polled connection wakes the daemon only on a hangup. `_deferred_epoll` reports its input."""
        mask = 0
        if connection.is_reading:
            mask |= select.EPOLLRDHUP if connection.is_polled else select.EPOLLIN
        if connection.has_unsent_data:
            mask |= select.EPOLLOUT
        if mask == connection.epoll_mask:
            return
        if connection.epoll_mask:
            self._epoll.unregister(connection.socket)
        if connection.epoll_mask & select.EPOLLRDHUP:
            self._deferred_epoll.unregister(connection.socket)
        if mask:
            self._epoll.register(connection.socket, mask)
        if mask & select.EPOLLRDHUP:
            self._deferred_epoll.register(connection.socket, select.EPOLLIN)
        connection.epoll_mask = mask

    def _accept_connections(self) -> list[ClientConnection]:
        new_connections = []
        for _ in range(_MAX_ACCEPTS_PER_POLL):
            try:
                client_socket, _ = self.listener.socket.accept()
            except BlockingIOError:
                break
            except OSError as error:
                # Usually EMFILE. The client stays in the backlog, and the pause avoids a busy loop.
                self.log_rate_limited_warning(f"Cannot accept a connection: {describe_error(error)}")
                self._is_accept_paused = True
                self._epoll.modify(self.listener.socket, 0)
                break
            client_socket.setblocking(False)
            pid, uid = get_peer_credentials(client_socket)
            connection = ClientConnection(
                client_socket, Peer(uid, pid, self._process_table.list_ancestry(pid))
            )
            if (
                len(self.connections) >= MAX_CONNECTIONS
                or self._connection_count_by_uid[uid] >= MAX_CONNECTIONS_PER_USER
            ):
                self._reject_connection(connection)
                continue
            self._connection_count_by_uid[uid] += 1
            self.connections[client_socket.fileno()] = connection
            new_connections.append(connection)
            log.debug("Accepted a connection from pid %d (uid %d).", pid, uid)
        return new_connections

    def _reject_connection(self, connection: ClientConnection) -> None:
        reason = (
            f"too many connections (limits: {MAX_CONNECTIONS_PER_USER} per user, {MAX_CONNECTIONS} in total)"
        )
        self.log_rate_limited_warning(f"Rejected a connection from pid {connection.peer.pid}: {reason}")
        connection.reserve_reply().message = {"ok": False, "error": reason}
        connection.send_replies()
        connection.close()
