"""The trainer's encoders must produce the prefix by which the daemon recognizes a deferred wakeup."""

from sysmon.client.encoding import encode_line, encode_packed_line
from sysmon.protocol.event_names import is_deferred_wakeup_line
from sysmon.protocol.limits import MAX_DEFERRED_LINE_BYTES, MAX_PACKED_LINE_BYTES


def test_encoded_quiet_messages_defer_wakeup():
    lines = [
        encode_line({"quiet": True, "event": "tally"}),
        encode_packed_line({"event": "epoch_start"}),
    ]
    assert [is_deferred_wakeup_line(line) for line in lines] == [True, True]


def test_line_without_prefix_or_over_size_limit_does_not_defer_wakeup():
    messages = [
        {"quiet": False, "event": "tally"},
        {"event": "tally", "quiet": True},
        {"quiet": True, "event": "x" * MAX_DEFERRED_LINE_BYTES},
    ]
    assert [is_deferred_wakeup_line(encode_line(message)) for message in messages] == [False, False, False]


def test_packed_line_has_its_own_size_limit():
    lines = [
        encode_packed_line({"event": "x" * size}) for size in (MAX_DEFERRED_LINE_BYTES, MAX_PACKED_LINE_BYTES)
    ]
    assert [is_deferred_wakeup_line(line) for line in lines] == [True, False]
