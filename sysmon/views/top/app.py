"""The event loop of `sysmon top`: follows a recording, redraws the screen and handles key presses."""

from __future__ import annotations

import os
import select
import socket
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sysmon import formatting
from sysmon.analysis.dashboard_state import HISTORY_LENGTH, DashboardState, RunStatus
from sysmon.schema.record_guard import MalformedRecordError, RecordGuard
from sysmon.schema.records import DEFAULT_INTERVAL_SECONDS, parse_unix_seconds
from sysmon.store.discovery import is_being_written
from sysmon.store.follower import scan_records_by_type, tail_records
from sysmon.store.reader import reread_records
from sysmon.views.top.renderer import FrameRenderer
from sysmon.views.top.widgets import create_text

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import Record

_BACKFILL_RECORD_TYPES = ("header", "finding", "summary")
_INITIAL_RECORD_COUNT = 2 * HISTORY_LENGTH  # Only some of the records are interval snapshots.
_FRAME_INTERVAL_SECONDS = 0.5
_STARTUP_FRAME_INTERVAL_SECONDS = 0.05  # Shorter, so that the first records appear promptly.
_UNLIMITED_HEIGHT = 10_000
_KEY_BUFFER_BYTES = 64
# A recording is stale after this many sampling intervals without a record, and no sooner than the
# minimum, so that a brief delay causes no warning.
_STALE_INTERVAL_COUNT = 3
_MIN_STALE_SECONDS = 5.0


class TopApp:
    def __init__(self, path: str) -> None:
        self._path = path
        self._console = Console()
        self._dashboard = DashboardState()
        self._dashboard_lock = threading.Lock()
        self._guard = RecordGuard(lambda: reread_records(path))
        self._focus_index = 0
        self._is_backfilling = False
        self._reader_error: BaseException | None = None

    def show_dashboard(self, *, once: bool) -> None:
        """Run until `q` is pressed. With `once`, or on a dumb terminal, print a single frame."""
        if once or self._console.is_dumb_terminal:
            self._print_single_frame()
        else:
            self._run_interactive_loop()

    def _print_single_frame(self) -> None:
        records = tail_records(self._path, _INITIAL_RECORD_COUNT, follow=False)
        self._process_records(records, self._dashboard.process_record)
        self._backfill_records()
        self._console.print(self._render_frame(_UNLIMITED_HEIGHT, is_interactive=False))

    def _run_interactive_loop(self) -> None:
        # Background threads read the recording, so that a slow disk cannot block the screen.
        threading.Thread(target=self._follow_recording, daemon=True).start()
        with (
            _open_keyboard() as read_keys,
            Live(console=self._console, screen=True, auto_refresh=False) as live,
        ):
            displayed_state = None
            while not self._reader_error:
                frame = self._render_frame(self._console.height, is_interactive=True)
                if (frame, self._console.size) != displayed_state:
                    live.update(frame, refresh=True)
                    displayed_state = (frame, self._console.size)
                has_records = self._dashboard.latest_record is not None
                keys = read_keys(_FRAME_INTERVAL_SECONDS if has_records else _STARTUP_FRAME_INTERVAL_SECONDS)
                if b"q" in keys.lower():
                    return
                self._focus_index += keys.count(b"\t")
        raise self._reader_error

    def _follow_recording(self) -> None:
        try:
            records = tail_records(
                self._path, _INITIAL_RECORD_COUNT, follow=True, on_caught_up=self._start_backfill
            )
            self._process_records(records, self._dashboard.process_record)
        except Exception as error:  # The main thread raises it after restoring the terminal.
            self._reader_error = error

    def _start_backfill(self) -> None:
        self._is_backfilling = True
        threading.Thread(target=self._backfill_records, daemon=True).start()

    def _backfill_records(self) -> None:
        """Process the headers, findings and summaries that precede the initial records."""
        records = scan_records_by_type(
            self._path, _BACKFILL_RECORD_TYPES, get_oldest_timestamp=self._get_earliest_start_time
        )
        self._process_records(records, self._dashboard.process_earlier_record)
        self._is_backfilling = False

    def _get_earliest_start_time(self) -> str:
        with self._dashboard_lock, suppress(MalformedRecordError):
            return self._guard.compute_result(self._dashboard.get_earliest_start_time)
        return ""  # No timestamp sorts before it, so all files are scanned.

    def _process_records(self, records: Iterable[Record], process: Callable[[Record], None]) -> None:
        for record in records:
            with self._dashboard_lock, suppress(MalformedRecordError):
                self._guard.process_record(process, record)

    def _render_frame(self, height: int, *, is_interactive: bool) -> Text:
        try:
            with self._dashboard_lock:
                return self._guard.compute_result(lambda: self._render_dashboard(height, is_interactive))
        except MalformedRecordError as error:
            return create_text(f"Cannot display the recording, which has a malformed record: {error}.")

    def _render_dashboard(self, height: int, is_interactive: bool) -> Text:
        runs = self._dashboard.get_displayed_runs()
        focus_index = self._focus_index % max(1, len(runs))
        return FrameRenderer(self._console, height).render_frame(
            title=self._format_title(len(runs), is_interactive),
            warning=self._get_stale_warning(runs),
            runs=runs[focus_index:] + runs[:focus_index],
            host=self._dashboard.host_status,
        )

    def _format_title(self, run_count: int, is_interactive: bool) -> str:
        fields = ["sysmon"]
        if record := self._dashboard.latest_record:
            fields.append(f"{record['host']}  {os.path.basename(self._path)}")
        else:
            fields.append(f"waiting for {self._path}")
        if is_interactive:
            fields.append("q: quit")
            if run_count > 1:
                fields.append("tab: next run")
        if self._is_backfilling:
            fields.append("(loading earlier findings)")
        return "  ".join(fields)

    def _get_stale_warning(self, runs: list[RunStatus]) -> str | None:
        """Return a warning if further records are expected but overdue."""
        record = self._dashboard.latest_record
        if record is None:
            return None
        is_interval_snapshot = record["type"] == "snapshot" and record.get("trigger") == "interval"
        if runs and all(run.final_summary for run in runs) and not is_interval_snapshot:
            return None
        age_seconds = time.time() - self._get_write_time(record)
        has_daemon = is_being_written(self._path, record["host"], is_recent=True)
        if not _is_stale(age_seconds, self._dashboard.interval_seconds, has_daemon):
            return None
        cause = "" if has_daemon else ", and no daemon is recording"
        return f" STALE: no new records for {formatting.format_duration(round(age_seconds))}{cause} "

    def _get_write_time(self, record: Record) -> float:
        """Use the file's modification time for a record from another host, whose clock may differ."""
        if record["host"] != socket.gethostname():
            with suppress(OSError):
                return os.stat(self._path).st_mtime
        return parse_unix_seconds(record["time"])


def _is_stale(age_seconds: float, interval_seconds: float | None, has_daemon: bool) -> bool:
    if age_seconds < _MIN_STALE_SECONDS:
        return False
    if not interval_seconds and not has_daemon:
        return True
    if interval_seconds == 0:  # The daemon records only events, which may be far apart.
        return False
    return age_seconds >= _STALE_INTERVAL_COUNT * (interval_seconds or DEFAULT_INTERVAL_SECONDS)


@contextmanager
def _open_keyboard() -> Iterator[Callable[[float], bytes]]:
    """Yield a function that returns the keys pressed within a timeout in seconds."""
    if not sys.stdin.isatty():
        yield _wait_without_input
        return
    descriptor = sys.stdin.fileno()
    original_attributes = termios.tcgetattr(descriptor)
    tty.setcbreak(descriptor)
    try:
        yield _read_keys
    finally:
        with suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSADRAIN, original_attributes)


def _read_keys(timeout_seconds: float) -> bytes:
    readable, _, _ = select.select([sys.stdin], [], [], timeout_seconds)
    if not readable:
        return b""
    return os.read(sys.stdin.fileno(), _KEY_BUFFER_BYTES) or b"q"  # End of input also quits.


def _wait_without_input(timeout_seconds: float) -> bytes:
    time.sleep(timeout_seconds)
    return b""
