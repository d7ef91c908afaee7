"""Decodes the `packed` key of a line: a message in version 2 of the `marshal` format, as base64.

`marshal.loads` is unsafe for arbitrary input, so the data is first checked to have only JSON's types. It
then has no code object, no reference between objects, and no container that is too large to allocate.
"""

import marshal
import re
from binascii import a2b_base64

import orjson

# Longer strings are skipped by their length field, which a regular expression can't do.
_MAX_MATCHED_STRING_BYTES = 31
_STRING_HEADER_BYTES = 5
# Each token is a type code and its little-endian payload. A container's items follow it as further tokens.
_TOKENS = (
    rb"g.{8}",  # A double.
    rb"i.{4}",  # A 32-bit integer.
    rb"[NTF{0]",  # None, True, False, and the start and end of a dict.
    rb"u(?:%b)" % b"|".join(rb"\x%02x\0\0\0.{%d}" % (n, n) for n in range(_MAX_MATCHED_STRING_BYTES + 1)),
    rb"[\[(].[\0-\x0f]\0\0",  # A list or a tuple with fewer than 4,096 items.
    rb"l(?:\x03\0\0\0|\xfd\xff\xff\xff).{6}",  # An integer of three 15-bit digits, of either sign.
    rb"l(?:\x04\0\0\0|\xfc\xff\xff\xff).{8}",  # Four digits cover the limit of 2^53.
)
_match_tokens = re.compile(rb"(?:%b)*" % b"|".join(_TOKENS), re.DOTALL).match


def unpack_message(text: object) -> object:
    """Return the message as if it had been sent as JSON. Raise ValueError if it is invalid."""
    if type(text) is not str:
        raise ValueError("expected a base64 string")
    data = a2b_base64(text)
    _check_tokens(data)
    try:
        return orjson.loads(orjson.dumps(marshal.loads(data)))
    except (EOFError, TypeError) as error:
        raise ValueError(f"invalid data: {error}") from None


def _check_tokens(data: bytes) -> None:
    offset = 0
    while offset < len(data):
        match = _match_tokens(data, offset)
        assert match
        offset = match.end()
        if offset == len(data):
            return
        if data[offset] != ord("u"):
            raise ValueError(f"unsupported value at byte {offset}")
        string_bytes = int.from_bytes(data[offset + 1 : offset + _STRING_HEADER_BYTES], "little")
        offset += _STRING_HEADER_BYTES + string_bytes
        if offset > len(data):
            raise ValueError("a string is truncated")
