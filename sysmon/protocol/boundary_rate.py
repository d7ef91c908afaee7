"""The rate limit on epoch and phase boundaries that are recorded individually."""

# Rates in a snapshot need a window of about 0.1 s. This allows a start and an end in each such window.
MAX_BOUNDARIES_PER_SECOND = 20
# Covers nested and empty phases, and a short run, for about 350 kB of snapshots.
MAX_BOUNDARY_BURST = 64
# The maximum token debt. It exceeds the boundary count between two epochs, so that all of those are rejected
# while the rate stays above the limit.
_MAX_DEFICIT = 8

RATE_LIMITED_EVENTS = frozenset({"epoch_start", "epoch_end", "phase_start", "phase_end"})
# While a client's boundaries are coalesced, it wakes the daemon with one of them at this interval.
COALESCED_WAKE_SECONDS = 0.5


class BoundaryRateLimiter:
    """A token bucket in which a rejected boundary also costs a token."""

    __slots__ = ("_tokens", "_updated_at")

    def __init__(self) -> None:
        self._tokens = float(MAX_BOUNDARY_BURST)
        self._updated_at = 0.0

    def try_acquire(self, now: float) -> bool:
        """Count a boundary at monotonic time `now`. Return False if it exceeds the limit."""
        tokens = self._tokens + (now - self._updated_at) * MAX_BOUNDARIES_PER_SECOND
        if tokens > MAX_BOUNDARY_BURST:
            tokens = MAX_BOUNDARY_BURST
        self._updated_at = now
        self._tokens = tokens - 1 if tokens > 1 - _MAX_DEFICIT else -_MAX_DEFICIT
        return tokens >= 1

    def try_reject(self, now: float, boundary_count: int) -> bool:
        """Count the boundaries if all of them exceed the limit. Otherwise count none and return False."""
        tokens = self._tokens + (now - self._updated_at) * MAX_BOUNDARIES_PER_SECOND
        if tokens >= 1:
            return False
        self._updated_at = now
        self._tokens = max(tokens - boundary_count, -_MAX_DEFICIT)
        return True
