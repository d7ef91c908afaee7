"""Encodes messages as lines with the standard library, since the trainer may have no other."""

import json
import marshal
from binascii import b2a_base64

from sysmon.protocol.event_names import PACKED_LINE_PREFIX
from sysmon.protocol.json_values import JsonObject

_encode_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
).encode
_PACKED_LINE = PACKED_LINE_PREFIX + b'%b"}\n'
_MARSHAL_VERSION = 2  # The last one without references between objects. Every Python 3 writes it alike.


def encode_line(message: object) -> bytes:
    """Raise ValueError for NaN, infinity or a surrogate, which the daemon would reject."""
    return (_encode_json(message) + "\n").encode()


def encode_packed_line(message: JsonObject) -> bytes:
    """Encode a message that defers the daemon's wakeup. Its values must be exactly of JSON's types.

    For a batch of steps this takes a quarter of the time of `encode_line`, which has to format each float.
    """
    return _PACKED_LINE % b2a_base64(marshal.dumps(message, _MARSHAL_VERSION), newline=False)
