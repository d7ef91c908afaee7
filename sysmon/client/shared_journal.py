"""Allocates the shared memory of the journal that `protocol.journal` describes."""

import mmap
import os
from collections.abc import Callable
from functools import partial

from sysmon.protocol.journal import SLOT_COUNT, SLOT_STRUCT

JOURNAL_BYTES = SLOT_COUNT * SLOT_STRUCT.size


def create_shared_journal(send_descriptor: Callable[[int], None]) -> mmap.mmap:
    """Map a new journal and pass its descriptor on. Raise OSError if `/dev/shm` is missing or full."""
    path = f"/dev/shm/sysmon-{os.urandom(8).hex()}"
    with open(path, "x+b", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        os.unlink(path)
        # This allocates the pages: on a full file system, a write through the mapping would be a SIGBUS.
        os.posix_fallocate(file.fileno(), 0, JOURNAL_BYTES)
        journal = mmap.mmap(file.fileno(), JOURNAL_BYTES)
        send_descriptor(file.fileno())
    return journal
