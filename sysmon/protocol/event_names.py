"""The event names of the wire protocol."""

from collections.abc import Collection

from sysmon.protocol.limits import MAX_DEFERRED_LINE_BYTES, MAX_PACKED_LINE_BYTES

BOUNDARY_EVENTS = frozenset({"run_start", "run_end", "epoch_start", "epoch_end", "phase_start", "phase_end"})
TIMED_EVENTS = ("step", "data_wait", "forward_pass", "backward_pass", "gradient_calculation")
COUNTED_EVENTS = frozenset(TIMED_EVENTS)
# These events only synchronize a client's state, so they never trigger a snapshot.
CLIENT_STATE_EVENTS = frozenset({"run_resume", "tally"})
LOG_EVENT = "log"  # Recorded as a `metrics` record.
# Rows of this group are the trainer's own metrics for a phase. They override the means over its steps.
EPOCH_GROUP = "epoch"
# In a list of snapshot triggers, this name matches every event except COUNTED_EVENTS.
DEFAULT_TRIGGER = "default"
# Part of the wire format: both sides classify a line by these exact bytes, without decoding it. A line that
# spells `quiet` in another way is valid, but doesn't defer the daemon's wakeup.
DEFERRED_WAKEUP_PREFIX = b'{"quiet":true'
PACKED_LINE_PREFIX = DEFERRED_WAKEUP_PREFIX + b',"packed":"'


def triggers_snapshot(event: str, triggers: Collection[str]) -> bool:
    """Return whether `event` triggers a snapshot, given the `triggers` of the `--on` option."""
    if event in CLIENT_STATE_EVENTS:
        return False
    return event in triggers or (DEFAULT_TRIGGER in triggers and event not in COUNTED_EVENTS)


def is_deferred_wakeup_line(line: bytes | None) -> bool:
    """Return whether, after `line`, the daemon reads the socket only when a timer or another client wakes it.

    A send that wakes the daemon costs the trainer twice as much as one that doesn't.
    """
    if line is None or not line.startswith(DEFERRED_WAKEUP_PREFIX):
        return False
    max_bytes = MAX_PACKED_LINE_BYTES if line.startswith(PACKED_LINE_PREFIX) else MAX_DEFERRED_LINE_BYTES
    return len(line.rstrip()) < max_bytes
