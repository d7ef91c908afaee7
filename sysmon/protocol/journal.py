"""The layout of a trainer's journal: shared memory with the boundaries that it has not sent yet.

A trainer has no thread to flush a batch, so after a hang or a kill the daemon reads them from here.
The socket still delivers every event. A line whose `sequence` was read from the journal only adds its steps.
"""

import os
import struct

from sysmon.protocol.json_values import JsonObject

JOURNAL_EVENTS = ("tally", "epoch_start", "epoch_end", "phase_start", "phase_end")
SLOT_COUNT = 256
MAX_PHASE_BYTES = 63
NO_EPOCH = -(2**63)
NO_EPOCH_GAP = -1.0
# Sequence number, Unix time, epoch gap, epoch, index in JOURNAL_EVENTS, phase, and the sequence number again.
# The two copies differ in a slot that is partly written.
SLOT_STRUCT = struct.Struct(f"<QddqB{MAX_PHASE_BYTES + 1}pQ")


def read_slot(descriptor: int, sequence: int) -> JsonObject | None:
    """The unvalidated message with this sequence number, or None if the journal doesn't have it."""
    data = os.pread(descriptor, SLOT_STRUCT.size, sequence % SLOT_COUNT * SLOT_STRUCT.size)
    if len(data) < SLOT_STRUCT.size:
        return None
    first_copy, unix_seconds, epoch_gap, epoch, event_index, phase, second_copy = SLOT_STRUCT.unpack(data)
    if not first_copy == second_copy == sequence or event_index >= len(JOURNAL_EVENTS):
        return None
    return {
        "quiet": True,
        "event": JOURNAL_EVENTS[event_index],
        "sequence": sequence,
        "coalesce": True,
        "time": unix_seconds,
        "epoch_gap": None if epoch_gap == NO_EPOCH_GAP else epoch_gap,
        "epoch": None if epoch == NO_EPOCH else epoch,
        "phase": phase.decode(errors="replace") or None,
    }
