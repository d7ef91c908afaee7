"""Answers the control requests on the socket: the messages that have an `ask` key."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from sysmon.daemon.recorder import Recorder
from sysmon.daemon.server.client_connection import ClientConnection
from sysmon.daemon.server.socket_server import SocketServer
from sysmon.errors import InvalidEventError
from sysmon.protocol.json_values import to_json_text
from sysmon.schema.records import VERSION, format_timestamp
from sysmon.store.recording_writer import RecordingWriter
from sysmon.tracking.peer import ROOT_UID
from sysmon.tracking.run_tracker import RunTracker

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import (
        ActiveRun,
        ControlReply,
        JoinReply,
        OkReply,
        ReplyId,
        StatusReply,
        TriggersReply,
    )


class ControlRequestHandler:
    """Handles `on`, `ping` and `status`, and the `join` and `measure` of a launcher (`sysmon run`)."""

    def __init__(
        self,
        server: SocketServer,
        tracker: RunTracker,
        recorder: Recorder,
        recording_writer: RecordingWriter,
        *,
        has_launcher: bool,
        is_stopping: Callable[[], bool],
    ) -> None:
        self.unapplied_settings_messages: list[str] = []
        self._server = server
        self._tracker = tracker
        self._recorder = recorder
        self._recording_writer = recording_writer
        self._has_launcher = has_launcher
        self._is_stopping = is_stopping
        self._start_time = time.time()
        # A launcher's connection stays here until the end of its command is recorded.
        self._launcher_connections: list[ClientConnection] = []

    def handle_request(self, connection: ClientConnection, request: str, reply_id: ReplyId) -> ControlReply:
        """Return the reply to `request`. Raise InvalidEventError if it is unknown or not permitted."""
        reply: OkReply = {"ok": True, **reply_id}
        peer = connection.peer
        if request == "ping":
            return reply
        if request == "on":
            return self._subscribe_to_triggers(connection, reply)
        if request == "status":
            return self._build_status_reply(peer.uid, reply)
        if request == "join" and self._has_launcher and peer.uid == os.geteuid():
            return self._add_launcher(connection, reply)
        if request == "measure" and self._tracker.launchers.find_by_peer(peer):
            for run in self._tracker.runs:
                self._recorder.sampler.sample_job(run)
            return reply
        raise InvalidEventError('"ask": expected "on", "ping" or "status"')

    def broadcast_triggers(self) -> None:
        """Send the current `on` setting to every client that has requested it."""
        reply: TriggersReply = {"ok": True, "on": sorted(self._recorder.settings.on)}
        for connection in self._server.connections.values():
            if connection.peer.is_subscribed:
                self._server.queue_reply(connection, reply)

    def release_launchers(self) -> None:
        """Reply to each launcher whose command's end is recorded, so that it can exit."""
        if not self._tracker.has_active_processes:
            return  # The last launcher waits for the daemon to exit instead.
        for connection in list(self._launcher_connections):
            launcher = self._tracker.launchers.find_by_peer(connection.peer)
            if launcher and launcher.is_released:
                self._launcher_connections.remove(connection)
                self._server.queue_reply(connection, {"ok": True})

    def _subscribe_to_triggers(self, connection: ClientConnection, reply: OkReply) -> TriggersReply:
        connection.peer.is_subscribed = True
        # Clients of version 0.2.1 send step batches only to a daemon that reports `takes_entries`.
        return {**reply, "on": sorted(self._recorder.settings.on), "takes_entries": True}

    def _add_launcher(self, connection: ClientConnection, reply: OkReply) -> JoinReply:
        if self._is_stopping():
            raise InvalidEventError("the daemon is shutting down")
        self._launcher_connections.append(connection)
        return {**reply, **self._tracker.add_launcher(connection.peer)}

    def _build_status_reply(self, uid: int, reply: OkReply) -> StatusReply:
        """List only the runs of `uid`, or all runs if it is root."""
        settings = self._recorder.settings
        write_error = self._recording_writer.write_error
        runs: list[ActiveRun] = [
            {"run": run.name, "run_id": run.id, "ranks": [rank.get_progress() for rank in run.ranks.values()]}
            for run in self._tracker.runs
            if uid in (run.uid, ROOT_UID)
        ]
        return {
            **reply,
            "version": VERSION,
            "pid": os.getpid(),
            "started": format_timestamp(self._start_time),
            "output": to_json_text(self._recording_writer.path),
            "config": to_json_text(settings.config) if settings.config else None,
            "unapplied": [to_json_text(message) for message in self.unapplied_settings_messages],
            "interval_seconds": settings.interval,
            "on": sorted(settings.on),
            "records": self._recorder.record_count,
            "problem": to_json_text(write_error) if write_error else None,
            "wrapped": self._has_launcher,
            "runs": runs,
        }
