"""Reloads the config file when it changes. This runs in a thread, because the file's mount may hang."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from sysmon.daemon.settings import Settings
from sysmon.errors import SysmonError
from sysmon.store.file_watcher import watch_file

log = logging.getLogger("sysmon")

# Detects the changes that inotify misses, such as those on a network file system.
_POLL_INTERVAL_SECONDS = 2.0
# An editor that saves in place truncates the file first, and an empty config is valid.
_DEBOUNCE_SECONDS = 0.1


class _FileSignature(NamedTuple):
    inode: int
    size_bytes: int
    modification_time_ns: int
    change_time_ns: int


class ConfigReloader:
    """Calls `on_reload` with the new settings, or `on_error` with the error message, on its own thread."""

    def __init__(
        self,
        path: str,
        load_settings: Callable[[], Settings],
        on_reload: Callable[[Settings], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._path = path
        self._load_settings = load_settings
        self._on_reload = on_reload
        self._on_error = on_error
        self._wake_event = threading.Event()
        self._is_reload_requested = False
        self._last_signature = self._read_file_signature()
        threading.Thread(target=self._run_worker, name="config", daemon=True).start()

    def request_reload(self) -> None:
        """Reload the file even if it is unchanged."""
        self._is_reload_requested = True
        self._wake_event.set()

    def _run_worker(self) -> None:
        with watch_file(self._path, self._wake_event):
            while True:
                self._wake_event.wait(_POLL_INTERVAL_SECONDS)
                self._wake_event.clear()
                if self._is_reload_requested or self._read_file_signature() != self._last_signature:
                    self._is_reload_requested = False
                    self._reload_settings()

    def _reload_settings(self) -> None:
        while (signature := self._read_file_signature()) != self._last_signature:
            self._last_signature = signature
            time.sleep(_DEBOUNCE_SECONDS)
        try:
            self._on_reload(self._load_settings())
        except SysmonError as error:
            log.debug("Cannot reload %s.", self._path, exc_info=True)
            self._on_error(str(error))

    def _read_file_signature(self) -> _FileSignature | None:
        try:
            file_stat = os.stat(self._path)
        except OSError:
            return None
        return _FileSignature(
            file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
        )
