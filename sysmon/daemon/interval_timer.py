"""A timer whose ticks lie on a fixed grid, so that the duration of the work causes no drift."""

import math


class IntervalTimer:
    """Due at `start_time`, and then every `interval_seconds`. With an interval of 0, it is never due."""

    def __init__(self, start_time: float, interval_seconds: float) -> None:
        self.next_tick_time = start_time if interval_seconds else math.inf
        # Ticks that passed while the daemon was not running. They are not delivered later.
        self.skipped_tick_count = 0
        self._start_time = start_time
        self._interval_seconds = interval_seconds
        self._next_tick_index = 0

    def consume_tick(self, now: float) -> bool:
        """Return whether a tick is due at `now`, and if so advance to the next one."""
        if now < self.next_tick_time:
            return False
        tick_index = max(self._next_tick_index, int((now - self._start_time) / self._interval_seconds))
        self.skipped_tick_count += tick_index - self._next_tick_index
        self._next_tick_index = tick_index + 1
        self.next_tick_time = self._start_time + self._next_tick_index * self._interval_seconds
        return True
