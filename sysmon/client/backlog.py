"""A queue of the messages that the socket has not accepted yet, with a bound on its resident memory."""

import marshal
import zlib
from collections import deque
from typing import NamedTuple

from sysmon.protocol.position import Position

MAX_BACKLOG_BYTES = 4 << 20
# Reserved for the uncompressed head and tail, zlib's 256 KiB of state, and heap fragmentation.
_RESERVED_BYTES = 2 << 20
# Compressing a block of this size takes about 0.1 ms, which may delay a training step.
_BLOCK_BYTES = 1 << 15
# Python's memory for a `QueuedMessage` and its `Position`, or for a `_CompressedBlock`, excluding the data.
_OBJECT_OVERHEAD_BYTES = 300


class QueuedMessage(NamedTuple):
    data: bytes  # One JSON line.
    event_count: int
    previous_position: Position | None  # The position before this message, or None for `run_start`.


class _CompressedBlock(NamedTuple):
    data: bytes
    event_count: int


class Backlog:
    """A FIFO queue. The oldest messages (head) and the newest (tail) are objects; the rest are compressed."""

    def __init__(self) -> None:
        self.is_empty = True
        self._head: deque[QueuedMessage] = deque()
        self._blocks: deque[_CompressedBlock] = deque()
        self._tail: list[QueuedMessage] = []
        self._compressed_bytes = 0
        self._tail_bytes = 0

    @property
    def is_over_limit(self) -> bool:
        return self._compressed_bytes > MAX_BACKLOG_BYTES - _RESERVED_BYTES

    def append(self, message: QueuedMessage) -> None:
        if self._tail_bytes >= _BLOCK_BYTES:
            self._compress_tail()
        self._tail.append(message)
        self._tail_bytes += len(message.data) + _OBJECT_OVERHEAD_BYTES
        self.is_empty = False

    def get_head(self) -> deque[QueuedMessage]:
        """Return the oldest messages: at least one, unless the backlog is empty."""
        if self._head:
            return self._head
        if self._blocks:
            rows = marshal.loads(zlib.decompress(self._pop_block().data))
            self._head.extend(
                QueuedMessage(data, event_count, None if position is None else Position(*position))
                for data, event_count, position in rows
            )
        else:
            self._head.extend(self._tail)
            self._tail = []
            self._tail_bytes = 0
        return self._head

    def pop_oldest(self) -> QueuedMessage:
        message = self.get_head().popleft()
        self.is_empty = not (self._head or self._blocks or self._tail)
        return message

    def drop_oldest_block(self) -> int:
        """Discard the head and the block after it. Return the number of discarded events."""
        event_count = sum(message.event_count for message in self._head) + self._pop_block().event_count
        self._head.clear()
        return event_count

    def clear(self, *, keep_newest: bool) -> int:
        """Discard all messages, except the last with `keep_newest`. Return the number of discarded events."""
        messages = [*self._head, *self._tail]  # `append` never compresses the newest message.
        self._tail = [messages.pop()] if keep_newest and messages else []
        event_count = sum(message.event_count for message in messages)
        event_count += sum(block.event_count for block in self._blocks)
        self._head.clear()
        self._blocks.clear()
        self._compressed_bytes = 0
        self._tail_bytes = 0
        self.is_empty = not self._tail
        return event_count

    def _compress_tail(self) -> None:
        # `marshal` accepts only plain tuples.
        rows = [
            (data, event_count, None if position is None else tuple(position))
            for data, event_count, position in self._tail
        ]
        block = _CompressedBlock(
            zlib.compress(marshal.dumps(rows), zlib.Z_BEST_SPEED),
            sum(message.event_count for message in self._tail),
        )
        self._blocks.append(block)
        self._compressed_bytes += len(block.data) + _OBJECT_OVERHEAD_BYTES
        self._tail = []
        self._tail_bytes = 0

    def _pop_block(self) -> _CompressedBlock:
        block = self._blocks.popleft()
        self._compressed_bytes -= len(block.data) + _OBJECT_OVERHEAD_BYTES
        return block
