import base64
import json
import marshal
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sysmon.client.encoding import encode_packed_line
from sysmon.errors import InvalidEventError
from sysmon.schema.event_parser import parse_event
from sysmon.schema.packed_message import unpack_message

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**53), 2**53)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.text(min_size=32),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)
STEP_MESSAGE = {
    "event": "tally",
    "step": 2,
    "tally": (1, "train", 0.5, [1.5, 8, None], [], ["loss", 0.25, 8]),
}


def build_packed_line(data):
    return json.dumps({"packed": base64.b64encode(data).decode()}).encode()


@given(JSON_VALUES)
def test_packed_value_equals_original(value):
    assert unpack_message(json.loads(encode_packed_line(value))["packed"]) == value


def test_packed_line_gives_same_event_as_json():
    json_line = json.dumps({"quiet": True, **STEP_MESSAGE}).encode()
    event = parse_event(encode_packed_line(STEP_MESSAGE))
    assert event == parse_event(json_line)
    assert (event.quiet, event.tally.samples, event.tally.metrics) == (True, 8, {"loss": (2, 8)})


@pytest.mark.parametrize(
    "data",
    [
        marshal.dumps(compile("0", "script", "eval"), 2),
        marshal.dumps({"event": b"bytes"}, 2),
        marshal.dumps({"event": "\udc80"}, 2),
        marshal.dumps({1: "key"}, 2),
        marshal.dumps([STEP_MESSAGE, STEP_MESSAGE], 4),
        marshal.dumps(STEP_MESSAGE, 2)[:-1],
        b"[\xff\xff\xff\x7f",
        b"u\xff\xff\xff\x7f",
        b"[\x01\0\0\0" * 5000 + b"N",
        b"{[\0\0\0\0N0",
        b"0",
        b"",
    ],
    ids=[
        "code",
        "bytes",
        "surrogate",
        "integer_key",
        "references",
        "truncated",
        "huge_list",
        "huge_string",
        "deep_nesting",
        "list_key",
        "null_object",
        "empty",
    ],
)
def test_data_outside_json_types_is_rejected(data):
    with pytest.raises(InvalidEventError, match=r'^"packed": '):
        parse_event(build_packed_line(data))


def test_each_single_byte_mutation_is_parsed_or_rejected():
    data = marshal.dumps(STEP_MESSAGE, 2)
    parsed_count = 0
    for index in range(len(data)):
        for byte in b"\0\x01\x7f\xff[({0Nucrglis":
            with suppress(InvalidEventError):
                parse_event(build_packed_line(data[:index] + bytes([byte]) + data[index + 1 :]))
                parsed_count += 1
    assert parsed_count > 0
