"""The daemon's main loop."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.daemon.control_requests import ControlRequestHandler
from sysmon.daemon.input_processor import InputProcessor
from sysmon.daemon.interval_timer import IntervalTimer
from sysmon.daemon.recorder import Recorder
from sysmon.daemon.server.socket_server import SocketServer
from sysmon.daemon.settings import SETTING_SPECS, Settings
from sysmon.daemon.systemd.sd_notify import SystemdNotifier
from sysmon.store.background_writer import BackgroundWriter
from sysmon.store.recording_writer import RecordingWriter
from sysmon.tracking.run_state import RunEvent
from sysmon.tracking.run_tracker import RunTracker
from sysmon.tracking.saved_state import SavedState

if TYPE_CHECKING:
    from sysmon.schema.record_types.summary import RunSummary
    from sysmon.views.prometheus import PrometheusExporter

log = logging.getLogger("sysmon")

# Equal to the default `interval`, so that maintenance needs no wake-up of its own.
_MAINTENANCE_INTERVAL_SECONDS = 1.0
# Lets the background collectors report before the first snapshot, without a noticeable startup delay.
_FIRST_POLL_TIMEOUT_SECONDS = 0.05
# Bounds the shutdown when the recording's file system hangs.
_CLOSE_TIMEOUT_SECONDS = 3.0
_RESTART_ONLY_SETTINGS = [name for name, spec in SETTING_SPECS.items() if spec.requires_restart]


class Daemon:
    """Processes input, and takes snapshots and runs maintenance on schedule.

    `is_launcher_alive` is given only to the daemon of a `sysmon run`. It returns whether the launcher that
    started the daemon still exists.
    """

    def __init__(
        self,
        settings: Settings,
        server: SocketServer,
        recording_writer: RecordingWriter,
        kernel_paths: KernelPaths,
        environ: Mapping[str, str],
        is_launcher_alive: Callable[[], bool] | None = None,
        exporter: PrometheusExporter | None = None,
    ) -> None:
        self.server = server
        self._recording_writer = recording_writer
        self._is_launcher_alive = is_launcher_alive
        self._has_launcher = is_launcher_alive is not None
        self._is_stopping = False
        self._notifier = SystemdNotifier(environ)
        self._tracker = RunTracker(ProcessTable(kernel_paths))
        self._writer = BackgroundWriter(recording_writer)
        self._recorder = Recorder(settings, self._writer, kernel_paths, environ, server.wake_loop)
        if exporter:
            self._recorder.record_listeners.append(exporter.process_record)
            exporter.is_write_failing = lambda: recording_writer.write_error is not None
        self._request_handler = ControlRequestHandler(
            server,
            self._tracker,
            self._recorder,
            recording_writer,
            has_launcher=self._has_launcher,
            is_stopping=lambda: self._is_stopping,
        )
        self._input_processor = InputProcessor(
            server, self._tracker, self._recorder, self._writer, self._request_handler
        )
        self._recorder.sampler.poll_collectors(monotonic(), timeout=_FIRST_POLL_TIMEOUT_SECONDS)
        self._reset_timers()

    @property
    def settings(self) -> Settings:
        return self._recorder.settings

    def run(self) -> None:
        """Record until `stop` is called or, with a launcher, until the last command has ended."""
        self._notifier.send_state(f"READY=1\nSTATUS=Recording to {self._recording_writer.path}")
        try:
            while not self._is_stopping:
                self._run_iteration()
                if self._have_commands_ended():
                    break
        finally:
            self._shut_down()

    def stop(self) -> None:
        self._is_stopping = True

    def get_run_summaries(self) -> list[RunSummary]:
        """Return the summaries of the most recent runs, which the live analysis retains."""
        return self._recorder.analyzer.get_run_summaries()

    def restore_state(self, state: SavedState) -> None:
        """Continue the runs in `state`, and keep it current for the next restart."""
        self._recorder.record_events(self._tracker.restore_state(state))

    def apply_settings(self, new_settings: Settings) -> None:
        """Apply reloaded settings, except those that require a restart."""
        previous_settings = self.settings
        retained_values = {name: getattr(previous_settings, name) for name in _RESTART_ONLY_SETTINGS}
        unapplied_messages = [
            f"The new value of `{name}` takes effect when the daemon is restarted."
            for name, value in retained_values.items()
            if getattr(new_settings, name) != value
        ]
        self._request_handler.unapplied_settings_messages = unapplied_messages
        for warning in (*unapplied_messages, *new_settings.get_warnings()):
            log.warning("%s", warning)
        self._recorder.settings = replace(new_settings, **retained_values)
        self._recording_writer.rotation_policy = new_settings.rotation_policy
        if new_settings.interval != previous_settings.interval:
            self._reset_timers()
        if new_settings.on != previous_settings.on:
            self._request_handler.broadcast_triggers()
        log.info("Reloaded the config file %s", new_settings.config)
        log.debug("Settings after the reload: %s", self.settings.format_values())

    def report_reload_error(self, cause: str) -> None:
        """Report in the log and in `sysmon status` that the config file could not be reloaded."""
        message = f"Config reload failed; keeping the previous settings. {cause}"
        self._request_handler.unapplied_settings_messages = [message]
        log.warning("%s", message)

    def _run_iteration(self) -> None:
        tracker = self._tracker
        recorder = self._recorder
        next_job_sample_time = min(map(recorder.sampler.get_next_sample_time, tracker.runs), default=math.inf)
        wake_time = min(
            self._snapshot_timer.next_tick_time, self._maintenance_timer.next_tick_time, next_job_sample_time
        )
        read_connections = self._input_processor.process_input(wake_time - monotonic())

        now = monotonic()
        is_snapshot_due = self._snapshot_timer.consume_tick(now)
        is_maintenance_due = self._maintenance_timer.consume_tick(now)
        if (
            is_snapshot_due
            or is_maintenance_due
            or any(launcher.pending_termination for launcher in tracker.launchers.active_launchers)
            or not all(connection.is_reading for connection in read_connections)
        ):
            self._end_terminated_runs()
        if is_snapshot_due and (tracker.runs or not self._has_launcher):
            recorder.record_interval_snapshots(tracker.runs)
        if now >= next_job_sample_time:
            recorder.sample_due_jobs(tracker.runs, now)
        if is_maintenance_due:
            self._run_maintenance(now)

        recorder.flush_findings()
        self._writer.flush()
        self.server.flush_replies()

    def _have_commands_ended(self) -> bool:
        """Return whether the daemon of a `sysmon run` has nothing left to record."""
        if self._is_launcher_alive is None or self._tracker.has_active_processes:
            return False
        has_launcher_joined = bool(self._tracker.launchers)
        return has_launcher_joined or not self._is_launcher_alive()

    def _end_terminated_runs(self) -> None:
        self._recorder.record_events(self._tracker.poll_run_events(self._input_processor.drain_input))
        self._request_handler.release_launchers()

    def _run_maintenance(self, now: float) -> None:
        self._notifier.ping_watchdog(now)
        self.server.check_socket_file()
        self._recorder.poll_collectors(now)
        self._recorder.record_coalesced_boundaries(self._tracker.runs, now)
        self._recorder.check_stalls(self._tracker.runs)
        skipped_count = self._snapshot_timer.skipped_tick_count
        if skipped_count:
            self._snapshot_timer.skipped_tick_count = 0
            self._recorder.record_gap(
                "snapshots", skipped_count, "the daemon was suspended or starved of CPU time"
            )

    def _reset_timers(self) -> None:
        # With one start time, a snapshot and the maintenance share a wake-up at the usual intervals.
        start_time = monotonic()
        self._snapshot_timer = IntervalTimer(start_time, self.settings.interval)
        self._maintenance_timer = IntervalTimer(start_time, _MAINTENANCE_INTERVAL_SECONDS)
        self._recorder.sampler.gpu_collector.nvidia.set_schedule(start_time, self.settings.interval)

    def _shut_down(self) -> None:
        self._is_stopping = True
        self._notifier.send_state("STOPPING=1")
        self._input_processor.drain_input()
        self._end_terminated_runs()
        # A launcher's socket stays open: a task that starts late waits on it until the recording is unlocked.
        if not self._has_launcher:
            self.server.shut_down_input()
            self._input_processor.drain_input()
        stop_events = [
            RunEvent("daemon_stop", run, run.position, {}, skip_snapshot=True) for run in self._tracker.runs
        ]
        self._recorder.record_events(stop_events)
        self._recorder.close()
        if not self._writer.close(_CLOSE_TIMEOUT_SECONDS):
            log.warning(
                "Writing to %s timed out after %g s; the last records are lost.",
                self._recording_writer.path,
                _CLOSE_TIMEOUT_SECONDS,
            )
        self.server.poll_connections(timeout=0)  # Runs the callbacks that queue the last acknowledgements.
        self.server.flush_replies()
        self.server.listener.close()
        self._input_processor.close()
