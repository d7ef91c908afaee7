import gzip

import pytest

from sysmon.store.file_format import FileFormat, detect_file_format, is_torn_header

HEADER = '{\n  "type": "header",\n  "time": "2027-01-02T17:10:39.123Z",\n  "host": "node"\n}\n'


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (HEADER.encode(), FileFormat.RECORDING),
        (b'{"type":"header","time":"2027', FileFormat.RECORDING),
        (HEADER.encode("utf-16"), FileFormat.UTF16_RECORDING),
        (HEADER.encode("utf-16-be"), FileFormat.UTF16_RECORDING),
        ("notes".encode("utf-16"), FileFormat.UTF16_TEXT),
        (gzip.compress(HEADER.encode(), mtime=0), FileFormat.GZIP),
        (b"PAR1\x15\x04", FileFormat.PARQUET),
        (b'[\n  {"type":"header","time":"2027","host":"node"}', FileFormat.JSON_EXPORT),
        (b" [1, 2]", FileFormat.JSON_ARRAY),
        (b"type,time,host,run,trigger,epoch,phase,step,cpu.percent\n", FileFormat.CSV_EXPORT),
        (b"run,epoch,phase,run_id,status,steps\n", FileFormat.CSV_EXPORT),
        (b"epoch,loss\n", FileFormat.UNKNOWN),
        (b'{"type": "module"}', FileFormat.UNKNOWN),
    ],
)
def test_format_is_detected_from_first_bytes(head, expected):
    assert detect_file_format(head) is expected


def test_only_an_incomplete_header_is_torn():
    assert all(is_torn_header(HEADER[:length].encode() + b"\0\0") for length in range(len(HEADER) - 1))
    assert not is_torn_header(HEADER.encode())
    assert not is_torn_header(b"notes")
