"""A Python stack frame, and its encoding in a finding's `stacks`."""

import re
from typing import NamedTuple

_ENCODED_FRAME_PATTERN = re.compile(r"(.*?) \((.*):(-?\d{1,10})\)", re.DOTALL)


class StackFrame(NamedTuple):
    function: str  # May be qualified by its class, as in `Pdb.interaction`.
    file: str  # Relative to the `sys.path` entry that contains it.
    line: int


def encode_frame(frame: StackFrame) -> str:
    """Return `FUNCTION (FILE:LINE)`. This is part of the recording format, so it can't be reworded."""
    return f"{frame.function} ({frame.file}:{frame.line})"


def decode_frame(encoded_frame: str) -> StackFrame | None:
    """Invert `encode_frame`. Return None if `encoded_frame` is malformed."""
    match = _ENCODED_FRAME_PATTERN.fullmatch(encoded_frame)
    if match is None:
        return None
    return StackFrame(match[1], match[2], int(match[3]))
