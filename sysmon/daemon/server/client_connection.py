"""A client connection: splits its input into lines, and sends replies in the order of their requests."""

from __future__ import annotations

import fcntl
import logging
import os
import socket
import sys
from collections import deque
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

import orjson

from sysmon.protocol.event_names import is_deferred_wakeup_line
from sysmon.protocol.journal import SLOT_COUNT, read_slot
from sysmon.protocol.limits import MAX_LINE_BYTES
from sysmon.schema.event import Event
from sysmon.tracking.peer import Peer

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import ControlReply, JournalReply

log = logging.getLogger("sysmon")

# Small enough that a flooding client cannot delay the other clients.
_READ_CHUNK_BYTES = 1 << 14
# Covers everything that accumulated in the socket buffer, so that the next snapshot includes it.
_POLLED_READ_CHUNK_BYTES = 1 << 18
# Bounds the memory that is used for a client that never reads its replies.
_MAX_UNREAD_REPLY_BYTES = 1 << 20
_DESCRIPTOR_BYTES = 4  # The size of a C int.
_F_GET_SEALS = 1034  # Succeeds only for shared memory. conda's Python lacks the constant.


@dataclass(slots=True)
class PendingReply:
    """A slot in the reply queue. `message` may be set later, when a record has been written."""

    message: ControlReply | None = None


class ClientConnection:
    def __init__(self, client_socket: socket.socket, peer: Peer) -> None:
        self.socket = client_socket
        self.peer = peer
        self.is_reading = True
        self.is_polled = False  # Its last line deferred the wake-up, so new input does not wake the daemon.
        self.epoll_mask = 0  # The events for which the socket is registered.
        self.journal_descriptor: int | None = None
        self.received_at = 0.0  # The monotonic time of the last read.
        self._last_sequence: int | None = None  # The sequence number of the last applied event.
        self._partial_line = bytearray()
        self._is_line_too_long = False
        self._pending_replies: deque[PendingReply] = deque()
        self._send_buffer = bytearray()

    @property
    def has_unsent_data(self) -> bool:
        return bool(self._send_buffer)

    @property
    def is_finished(self) -> bool:
        """Whether it can be closed. A client that has shut down only its sending side still gets replies."""
        return not (self.is_reading or self._pending_replies or self._send_buffer)

    def read_lines(self) -> list[bytes | None]:
        """Read once, and return the completed lines. A line over `MAX_LINE_BYTES` is returned as None."""
        chunk_bytes = _POLLED_READ_CHUNK_BYTES if self.is_polled else _READ_CHUNK_BYTES
        try:
            data, control_messages, _, _ = self.socket.recvmsg(
                chunk_bytes, socket.CMSG_LEN(_DESCRIPTOR_BYTES), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return []
        except OSError as error:
            log.debug("Cannot read from pid %d: %s", self.peer.pid, error)
            data = b""
            control_messages = []
        self.received_at = monotonic()
        for _, message_type, payload in control_messages:
            if message_type == socket.SCM_RIGHTS and len(payload) == _DESCRIPTOR_BYTES:
                self._set_journal(int.from_bytes(payload, sys.byteorder))
        if not data:
            self.is_reading = False
            data = b"\n"  # The end of the input terminates the last line.
        lines = self._split_lines(data)
        # A read also stops at a passed descriptor, so more data may follow one.
        is_drained = len(data) < chunk_bytes and not control_messages
        self.is_polled = (
            bool(lines) and is_deferred_wakeup_line(lines[-1]) and not self._partial_line and is_drained
        )
        return lines

    def read_journal(self) -> list[bytes]:
        """Return the journal's events that follow the last applied one, which the client has not sent yet."""
        if self.journal_descriptor is None or self._last_sequence is None:
            return []
        lines = []
        first_sequence = self._last_sequence + 1
        for sequence in range(first_sequence, first_sequence + SLOT_COUNT):
            message = read_slot(self.journal_descriptor, sequence)
            if not message:
                break
            lines.append(orjson.dumps(message))
        return lines

    def deduplicate_event(self, event: Event) -> None:
        """Reduce an event that was already applied from the journal to the counts that it adds."""
        if event.sequence is None:
            return
        if self._last_sequence is not None and event.sequence <= self._last_sequence:
            event.event = "tally"
            event.epoch = None
            event.phase = None
        else:
            self._last_sequence = event.sequence

    def close(self) -> None:
        self.socket.close()
        if self.journal_descriptor is not None:
            os.close(self.journal_descriptor)
            self.journal_descriptor = None

    def reserve_reply(self) -> PendingReply:
        reply = PendingReply()
        self._pending_replies.append(reply)
        return reply

    def send_replies(self) -> None:
        """Send the ready replies without blocking. A client that never reads loses replies, but no events."""
        while self._pending_replies and (message := self._pending_replies[0].message) is not None:
            self._pending_replies.popleft()
            if len(self._send_buffer) < _MAX_UNREAD_REPLY_BYTES:
                self._send_buffer += orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        if not self._send_buffer:
            return
        try:
            sent_byte_count = self.socket.send(self._send_buffer, socket.MSG_NOSIGNAL)
            del self._send_buffer[:sent_byte_count]
        except BlockingIOError:
            pass
        except OSError as error:
            log.debug("Cannot send replies to pid %d: %s", self.peer.pid, error)
            self._send_buffer.clear()

    def _split_lines(self, data: bytes) -> list[bytes | None]:
        """Return the nonblank lines that `data` completes, and buffer the unterminated remainder."""
        first_segment, *later_segments = data.split(b"\n")
        lines: list[bytes | None] = []
        if not self._is_line_too_long:
            self._partial_line += first_segment
            if len(self._partial_line) > MAX_LINE_BYTES:
                self._is_line_too_long = True
                self._partial_line = bytearray()
                lines.append(None)
        if later_segments:
            lines += [line for line in (bytes(self._partial_line), *later_segments[:-1]) if line.strip()]
            self._is_line_too_long = False
            self._partial_line = bytearray(later_segments[-1])
        return lines

    def _set_journal(self, descriptor: int) -> None:
        """Accept `descriptor` only if it is readable shared memory: reading another file could block."""
        try:
            fcntl.fcntl(descriptor, _F_GET_SEALS)
            os.pread(descriptor, 1, 0)
        except OSError:
            log.debug("Rejected the journal of pid %d.", self.peer.pid, exc_info=True)
            os.close(descriptor)
            return
        if self.journal_descriptor is not None:
            os.close(self.journal_descriptor)
        self.journal_descriptor = descriptor
        reply: JournalReply = {"ok": True, "journal": True}
        self.reserve_reply().message = reply
