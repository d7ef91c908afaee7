"""The launcher's connection to its daemon."""

import os
import select
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sysmon.daemon.settings import load_settings
from sysmon.errors import SysmonError
from sysmon.launcher.child_process import print_warning
from sysmon.launcher.shared_daemon import join_or_start_daemon
from sysmon.launcher.sigio import enable_sigio
from sysmon.protocol.control_client import ControlClient

# A daemon that dies this often has a persistent cause, and each restart takes CPU time from the training.
_MAX_RESTARTS = 5
_RESTART_WINDOW_SECONDS = 60.0
# A restarted daemon reads the whole recording to print the summary.
_SUMMARY_TIMEOUT_SECONDS = 60.0
# A daemon that has closed the connection only has to exit.
_EXIT_TIMEOUT_SECONDS = 1.0


class DaemonHandle:
    """Restarts a daemon that dies. Any other failure ends the recording with a warning, and never raises."""

    def __init__(
        self, flags: Mapping[str, str | None], environ: Mapping[str, str], launch_key: str | None
    ) -> None:
        self.is_attach_enabled = False
        self._flags = flags
        self._environ = environ
        self._launch_key = launch_key
        self._daemon_process: subprocess.Popen[bytes] | None = None
        self._control_client: ControlClient | None = None
        self._state_descriptor: int | None = None
        self._start_event: dict[str, Any] = {}
        self._restart_times: list[float] = []
        try:
            self._join_daemon()
            settings = load_settings(flags, environ, os.getcwd())
            self.is_attach_enabled = settings.attach and not settings.follow
        except SysmonError as error:
            print_warning(f"not recording: {error}")

    @property
    def pid(self) -> int | None:
        return self._control_client.pid if self._control_client else None

    @property
    def socket_path(self) -> str | None:
        return self._control_client.path if self._control_client else None

    def report_command_start(self, start_event: dict[str, Any]) -> None:
        """Send the command's `run_start`. SIGIO must be blocked."""
        self._start_event = start_event
        # A task that shares another task's daemon gets no SIGCHLD when that daemon dies.
        if self._control_client:
            enable_sigio(self._control_client.socket)
        self.request_job_sample(start_event)

    def request_job_sample(self, *events: dict[str, Any]) -> None:
        """Send `events`, and wait until the daemon has sampled the job, but not for the disk write."""
        while self._control_client:
            try:
                for event in events:
                    self._control_client.send_message(event)
                self._control_client.send_request({"ask": "measure"})
                return
            except SysmonError as error:
                if self._is_disconnected():
                    self._restart_daemon()
                else:
                    self._stop_recording(str(error))

    def restart_if_disconnected(self) -> None:
        if self._is_disconnected():
            self.request_job_sample()

    def report_command_end(self, end_event: dict[str, Any]) -> None:
        """Send `run_end`, and wait until the daemon exits, or replies that it has other runs to record."""
        if not self._control_client:
            return
        if self._restart_times:
            self._control_client.socket.settimeout(_SUMMARY_TIMEOUT_SECONDS)
        try:
            self._control_client.send_request(end_event)
        except SysmonError as error:
            with suppress(subprocess.TimeoutExpired):
                if not self._daemon_process or self._daemon_process.wait(_EXIT_TIMEOUT_SECONDS) == 0:
                    return
            self._stop_recording(str(error))

    def _join_daemon(self, saved_state: bytes = b"") -> None:
        daemon = join_or_start_daemon(self._flags, self._environ, self._launch_key, saved_state)
        self._control_client = daemon.control_client
        self._daemon_process = daemon.process
        self._state_descriptor = daemon.state_descriptor

    def _is_disconnected(self) -> bool:
        if not self._control_client:
            return False
        poller = select.poll()
        poller.register(self._control_client.socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def _restart_daemon(self) -> None:
        now = time.monotonic()
        self._restart_times.append(now)
        recent_count = sum(now - timestamp < _RESTART_WINDOW_SECONDS for timestamp in self._restart_times)
        if recent_count > _MAX_RESTARTS:
            self._stop_recording(f"the daemon died {recent_count} times in {_RESTART_WINDOW_SECONDS:.0f} s")
            return
        saved_state = self._read_saved_state()
        if not saved_state:
            self._stop_recording(
                "the daemon died and cannot be restarted, because it had no writable temporary directory "
                "for its state. Set TMPDIR to a writable directory."
            )
            return
        self._close_control_client()
        try:
            self._join_daemon(saved_state)
        except SysmonError as error:
            self._stop_recording(f"the daemon died and cannot be restarted: {error}")
            return
        if self._daemon_process:
            print_warning("the daemon died and was restarted; the recording has a gap")
        self.report_command_start(self._start_event)

    def _read_saved_state(self) -> bytes:
        """Read and close the dead daemon's state file. Return empty bytes if that is impossible."""
        if self._state_descriptor is not None:
            with suppress(OSError), open(self._state_descriptor, "rb") as state_file:
                return state_file.read()
        return b""

    def _stop_recording(self, cause: str) -> None:
        print_warning(f"recording stopped: {cause}")
        self._close_control_client()

    def _close_control_client(self) -> None:
        if self._control_client:
            self._control_client.__exit__()
        self._control_client = None
