"""Runs tasks one at a time without blocking any caller."""

import threading
from collections import deque
from collections.abc import Callable

from sysmon.client.once_logger import OnceLogger, is_from_signal_handler


class SerialExecutor:
    def __init__(self, logger: OnceLogger) -> None:
        self._logger = logger
        self._tasks: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    def submit(self, task: Callable[[], object]) -> None:
        """Run `task` now, or leave it to the caller that holds the lock. Safe in a signal handler."""
        self._tasks.append(task)
        while self._tasks and not self._lock.locked():
            has_lock = False
            try:
                has_lock = self._lock.acquire(False)
                while has_lock and self._tasks:
                    self._tasks.popleft()()
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                self._logger.warn_once("internal", f"dropped an event after {error!r}. Training continues.")
            finally:
                if has_lock:
                    self._lock.release()
