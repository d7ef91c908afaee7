"""The collectors' output at log level DEBUG: durations and tracebacks."""

import logging
import traceback
from time import perf_counter

log = logging.getLogger("sysmon")


class CollectorTimer:
    """Times the consecutive collectors of one sample of `group`. It does nothing unless DEBUG is enabled."""

    __slots__ = ("_durations", "_group", "_is_enabled", "_lap_start_time")

    def __init__(self, group: str) -> None:
        self._group = group
        self._is_enabled = log.isEnabledFor(logging.DEBUG)
        self._durations: list[str] = []
        self._lap_start_time = perf_counter() if self._is_enabled else 0.0

    def record_lap(self, collector: str) -> None:
        """Attribute the time since the previous lap, or since construction, to `collector`."""
        if self._is_enabled:
            now = perf_counter()
            self._durations.append(f"{collector}={(now - self._lap_start_time) * 1000:.2f}")
            self._lap_start_time = now

    def log_durations(self) -> None:
        if self._durations:
            log.debug("%s collectors (ms): %s", self._group, " ".join(self._durations))


class TracebackLogger:
    """Logs one traceback per distinct cause, because a failing collector fails at every sample."""

    def __init__(self) -> None:
        self._logged_causes: set[tuple[object, ...]] = set()

    def log_once(self, field: str, error: Exception) -> None:
        """Log the traceback of `error`, which is why `field` is null."""
        if not log.isEnabledFor(logging.DEBUG):
            return
        # The message is not part of the cause, because it may contain a pid or a value.
        locations = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        cause = (field, type(error), getattr(error, "errno", None), *locations)
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            log.debug("cannot collect %s", field, exc_info=error)
