import pytest

from sysmon.schema.stack_frame import StackFrame, decode_frame, encode_frame


def test_encoding_matches_version_0_2_1():
    assert encode_frame(StackFrame("<module>", "jobs/train.py", 12)) == "<module> (jobs/train.py:12)"


@pytest.mark.parametrize("file", ["torch/nn/module.py", "train (torch/copy).py", "a:1).py", "<string>", ""])
def test_decode_frame_inverts_encode_frame(file):
    frame = StackFrame("forward", file, 7)
    assert decode_frame(encode_frame(frame)) == frame


def test_malformed_frame_decodes_to_none():
    assert decode_frame("forward (model.py)") is None
