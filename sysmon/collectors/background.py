"""Reads sources that may hang in a thread, outside the sampling loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.missing_fields import MissingFields

ResultT = TypeVar("ResultT")
CollectTask = Callable[[], ResultT | None]


class BackgroundCollector(Generic[ResultT]):
    """Runs tasks in a short-lived thread, and stores the latest result of each.

    A task that hangs blocks its thread, and later refreshes skip it. At most one thread is therefore
    blocked per task, and the results of the other tasks stay current.
    """

    def __init__(
        self,
        field: str,
        list_tasks: Callable[[], Mapping[str, CollectTask[ResultT]]],
        missing_fields: MissingFields,
    ) -> None:
        self.field = field
        self._list_tasks = list_tasks
        self._missing_fields = missing_fields
        self._results: dict[str, tuple[ResultT, float]] | None = None  # Each with its completion time.
        self._running_keys: set[str] = set()

    def run_tasks(self) -> None:
        """Run each task once, on the calling thread."""
        try:
            tasks = self._list_tasks()
        except Exception as error:
            self._missing_fields.add_reason(self.field, error)
            return
        results = {key: entry for key, entry in (self._results or {}).items() if key in tasks}
        self._results = results
        for key, task in tasks.items():
            if key in self._running_keys:
                self._missing_fields.add_reason(f"{self.field}: {key}", "the previous read has not returned")
                continue
            self._running_keys.add(key)
            try:
                result = task()
                if result is not None:
                    results[key] = (result, monotonic())
            except Exception as error:
                self._missing_fields.add_reason(f"{self.field}: {key}", error)
            finally:
                self._running_keys.discard(key)

    def get_latest_results(self, now: float) -> list[tuple[ResultT, float]] | None:
        """Return each task's latest result with its age in seconds, or None before the first refresh."""
        if self._results is None:
            return None
        entries = list(self._results.values())  # A copy, because the refresh thread adds entries.
        return [(result, round(max(0.0, now - end_time), 1)) for result, end_time in entries]


def start_refresh_thread(collectors: Sequence[BackgroundCollector[Any]]) -> threading.Thread | None:
    """Refresh `collectors` in a new thread. Return the thread, or None if it cannot be started."""

    def refresh_collectors() -> None:
        timer = CollectorTimer("background")
        for collector in collectors:
            collector.run_tasks()
            timer.record_lap(collector.field)
        timer.log_durations()

    thread = threading.Thread(target=refresh_collectors, name="background collectors", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The process limit is reached. `age_seconds` shows that the results are stale.
        return None
    return thread
