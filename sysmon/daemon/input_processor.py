"""Reads events from the socket, the clients' journals and a followed log, and applies them to the runs."""

from __future__ import annotations

import logging
import os
from time import monotonic
from typing import TYPE_CHECKING

from sysmon.daemon.control_requests import ControlRequestHandler
from sysmon.daemon.recorder import Recorder
from sysmon.daemon.server.client_connection import ClientConnection
from sysmon.daemon.server.socket_server import SocketServer
from sysmon.errors import InvalidEventError
from sysmon.protocol.boundary_rate import COALESCED_WAKE_SECONDS, RATE_LIMITED_EVENTS
from sysmon.protocol.json_values import to_json_text
from sysmon.protocol.limits import MAX_LINE_BYTES
from sysmon.schema.event import Event
from sysmon.schema.event_parser import parse_event, split_epoch_transition
from sysmon.store.background_writer import BackgroundWriter
from sysmon.tracking.peer import Peer
from sysmon.tracking.run_tracker import RunTracker
from sysmon.trainer_logs.follower import LogFollower

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import ControlReply, ReplyId

log = logging.getLogger("sysmon")

# Bounds `drain_input` while a client sends continuously.
_MAX_DRAIN_ITERATIONS = 64
# Coalesced boundaries don't wake the daemon. A default socket buffer holds about 500 epochs, which is
# 0.5 s of 1 ms epochs.
_COALESCED_POLL_SECONDS = 0.05
# Twice the interval at which a coalescing client wakes the daemon, to allow for a late wake-up.
_FAST_POLL_DURATION_SECONDS = 2 * COALESCED_WAKE_SECONDS
# Twice a trainer's batching interval. A trainer that is inactive for longer is not about to send its batch.
_JOURNAL_DELAY_SECONDS = 0.2


class InputProcessor:
    """Passes events to `tracker`, the resulting run events to `recorder`, and requests to their handler."""

    def __init__(
        self,
        server: SocketServer,
        tracker: RunTracker,
        recorder: Recorder,
        writer: BackgroundWriter,
        request_handler: ControlRequestHandler,
    ) -> None:
        self._server = server
        self._tracker = tracker
        self._recorder = recorder
        self._writer = writer
        self._request_handler = request_handler
        self._fast_poll_deadline = 0.0
        self._log_peer = Peer(os.geteuid(), 0, [])
        log_path = recorder.settings.follow
        self._log_follower = LogFollower(log_path, server.wake_loop) if log_path else None

    def process_input(self, timeout: float) -> list[ClientConnection]:
        """Wait up to `timeout` seconds for input and apply it. Return the connections that were read."""
        if monotonic() < self._fast_poll_deadline:
            timeout = min(timeout, _COALESCED_POLL_SECONDS)
        received = self._server.poll_connections(timeout)
        self._recorder.sampler.invalidate_sample()
        if self._log_follower:
            for event in self._log_follower.drain_events():
                try:
                    self._recorder.record_events(self._tracker.apply_event(self._log_peer, event))
                except InvalidEventError as error:
                    log.debug("Rejected an event from the followed log: %s", error)
        for connection, lines in received:
            for line in lines:
                self._handle_line(connection, line)
            connection.peer.is_connected = connection.is_reading
        self._read_journals(_JOURNAL_DELAY_SECONDS)
        return [connection for connection, _ in received]

    def drain_input(self) -> None:
        """Apply all input that is already available, including the events that are only in a journal."""
        if self._log_follower:
            self._log_follower.wait_for_last_lines()
        for _ in range(_MAX_DRAIN_ITERATIONS):
            if not self.process_input(timeout=0):
                break
            self._writer.flush()
            self._server.flush_replies()
        self._read_journals(min_inactive_seconds=0.0)

    def close(self) -> None:
        if self._log_follower:
            self._log_follower.close()

    def _read_journals(self, min_inactive_seconds: float) -> None:
        now = monotonic()
        for connection in self._server.journal_connections:
            if not connection.is_reading or now - connection.received_at >= min_inactive_seconds:
                for line in connection.read_journal():
                    self._handle_line(connection, line)

    def _handle_line(self, connection: ClientConnection, line: bytes | None) -> None:
        """Apply or answer one message. `line` is None if it exceeded `MAX_LINE_BYTES`."""
        reply_id: ReplyId = {}
        try:
            if line is None:
                raise InvalidEventError(f"the line is longer than the limit of {MAX_LINE_BYTES} bytes")
            event = parse_event(line)
            if event.id is not None:
                reply_id["id"] = event.id
            if event.ask:
                reply = self._request_handler.handle_request(connection, event.ask, reply_id)
                self._server.queue_reply(connection, reply)
                return
            self._apply_event(connection, event)
        except InvalidEventError as error:
            self._server.log_rate_limited_warning(
                f"Rejected a message from pid {connection.peer.pid}: {error}"
            )
            self._server.queue_reply(connection, {"ok": False, **reply_id, "error": str(error)})
            return
        if event.dropped:
            self._recorder.record_gap(
                "events", event.dropped, "the trainer's event buffer overflowed", connection.peer.run
            )
        if event.wait:
            self._acknowledge_after_write(connection, reply_id)

    def _apply_event(self, connection: ClientConnection, received_event: Event) -> None:
        connection.deduplicate_event(received_event)
        if received_event.coalesce:
            self._fast_poll_deadline = monotonic() + _FAST_POLL_DURATION_SECONDS
        triggers = self._recorder.settings.on
        for event in split_epoch_transition(received_event):
            event.may_coalesce = event.event in RATE_LIMITED_EVENTS and event.event not in triggers
            self._recorder.record_events(self._tracker.apply_event(connection.peer, event))

    def _acknowledge_after_write(self, connection: ClientConnection, reply_id: ReplyId) -> None:
        """Reply once all records that are queued so far are in the file."""
        reply_slot = connection.reserve_reply()

        def send_acknowledgement(write_error: str | None) -> None:
            reply: ControlReply
            if write_error:
                reply = {
                    "ok": False,
                    "error": to_json_text(f"the event was not recorded: {write_error}"),
                    **reply_id,
                }
            else:
                reply = {"ok": True, **reply_id}
            self._server.call_soon(lambda: self._server.queue_reply(connection, reply, reply_slot))

        self._writer.add_callback(send_acknowledgement)
