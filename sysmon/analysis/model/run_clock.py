"""A run's monotonic clock, derived from the wall-clock times of its records."""

# Records may be slightly out of order. A larger step backward means that the system clock was set.
_CLOCK_JUMP_SECONDS = 2.0


class RunClock:
    """All times are Unix seconds."""

    def __init__(self, record_time: float, reported_shift: float) -> None:
        self._now = record_time
        self._record_time = record_time  # Of the latest record.
        self._reported_shift = reported_shift  # The latest `clock_shift_seconds`.
        self._correction = 0.0  # Cancels the changes of the system clock.

    def advance_time(self, record_time: float, reported_shift: float, *, is_new_daemon: bool) -> float:
        """Return the current time, given the next record's `time` and `clock_shift_seconds`."""
        if reported_shift != self._reported_shift:
            # A new daemon counts its shift from zero.
            jump = 0 if is_new_daemon else reported_shift - self._reported_shift
            self._reported_shift = reported_shift
            self._correction -= jump
            self._record_time += jump
        if record_time < self._record_time - _CLOCK_JUMP_SECONDS:
            self._correction += self._record_time - record_time
        self._record_time = record_time
        self._now = max(self._now, record_time + self._correction)
        return self._now

    def convert_transition_time(self, unix_seconds: float) -> float:
        """Convert the time of one of the latest record's transitions to this clock."""
        return min(self._now, unix_seconds + self._correction)

    def convert_event_time(self, unix_seconds: float) -> float:
        """Convert the time of an event in the latest record, which may be much earlier than the record."""
        return min(self._now, unix_seconds + self._now - self._record_time)
