import codecs
import gzip
import itertools
import json
import tracemalloc
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sysmon
from sysmon.store import rotated_files
from sysmon.store.codec import RecordDecoder
from tests.support.recordings import create_numbered_record, get_record_numbers, write_recording

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return write_recording(tmp_path / "sysmon.json", range(5))


def test_recording_is_indented_json_with_header(path):
    records = list(sysmon.read(path))
    assert (records[0]["type"], records[0]["format"]) == ("header", 1)
    expected = "".join(json.dumps(record, indent=2, ensure_ascii=False) + "\n" for record in records)
    assert path.read_text() == expected


def test_jsonl_suffix_selects_json_lines(tmp_path):
    path = write_recording(tmp_path / "run.JSONL", range(3))
    assert list(map(json.loads, path.read_text().splitlines())) == list(sysmon.read(path))


@pytest.mark.parametrize(
    "rewrite", [lambda data: data.replace(b"\n", b"\r\n"), lambda data: codecs.BOM_UTF8 + data, bytes.rstrip]
)
def test_read_accepts_crlf_bom_and_missing_newline(path, rewrite):
    expected = list(sysmon.read(path))
    path.write_bytes(rewrite(path.read_bytes()))
    assert list(sysmon.read(path)) == expected


def test_read_accepts_gzip_copy(path):
    compressed_path = path.with_name("copy.json.gz")
    compressed_path.write_bytes(gzip.compress(path.read_bytes()))
    assert list(sysmon.read(compressed_path)) == list(sysmon.read(path))


def test_read_skips_corrupt_records_with_one_warning(path):
    data = path.read_bytes().replace(b'"number": 1', b"\0\0\0").replace(b'"number": 3,', b'"numb')
    path.write_bytes(data)
    with pytest.warns(UserWarning, match="bytes of corrupt data") as caught_warnings:
        assert get_record_numbers(sysmon.read(path)) == [0, 2, 4]
    assert len(caught_warnings) == 1


def test_read_rejects_newer_format(path):
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(sysmon.RecordingError, match=r"format 2.*Upgrade"):
        list(sysmon.read(path))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"epoch,loss\n1,0.5\n", "not a sysmon recording"),
        (b'{"type": "module"}\n', "not a sysmon recording"),
        (b'[{"type": "header"}]', "JSON array"),
        ('{"type": "header"}'.encode("utf-16"), "UTF-16"),
        (gzip.compress(b"{}", mtime=0), "compressed"),
    ],
)
def test_read_reports_cause_for_non_recording(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(sysmon.RecordingError, match=cause):
        list(sysmon.read(path))


def test_read_reports_missing_file(tmp_path):
    with pytest.raises(sysmon.RecordingError, match=r"nowhere\.json does not exist"):
        list(sysmon.read(tmp_path / "nowhere.json"))


def test_read_uses_bounded_memory(path):
    record = json.dumps(create_numbered_record(0) | {"padding": "x" * 2000}, indent=2) + "\n"
    with path.open("a") as file:
        file.writelines(itertools.repeat(record, 20_000))
    tracemalloc.start()
    record_count = sum(1 for _ in sysmon.read(path))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (record_count, peak_bytes < 4 << 20) == (20_006, True)


@given(chunk_size=st.integers(1, 300), garbage=st.binary(max_size=40), garbage_index=st.integers(1, 3))
def test_decoder_handles_any_chunk_size_and_garbage(chunk_size, garbage, garbage_index):
    encoded_records = [
        json.dumps(create_numbered_record(number), indent=2).encode() + b"\n" for number in range(4)
    ]
    data = b"".join([*encoded_records[:garbage_index], garbage, *encoded_records[garbage_index:]])
    decoder = RecordDecoder()
    records = []
    for offset in range(0, len(data), chunk_size):
        records += decoder.decode_chunk(data[offset : offset + chunk_size])
    assert get_record_numbers(records + decoder.decode_remaining()) == [0, 1, 2, 3]


def test_truncated_gzip_file_loses_only_its_last_records(tmp_path):
    path = write_recording(tmp_path / "sysmon.json", range(300), rotation_bytes=10_000)
    oldest_path = min(tmp_path.glob("*.gz"))
    oldest_path.write_bytes(oldest_path.read_bytes()[:-60])
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        record_numbers = get_record_numbers(sysmon.read(path))
    assert (record_numbers[0], record_numbers[-1], len(caught_warnings)) == (0, 299, 1)


@pytest.mark.parametrize("offset", [-8, -4], ids=["crc", "length"])
def test_invalid_gzip_trailer_gives_one_warning_and_keeps_the_records(tmp_path, offset):
    path = write_recording(tmp_path / "sysmon.json", range(300), rotation_bytes=10_000)
    oldest_path = min(tmp_path.glob("*.gz"))
    data = bytearray(oldest_path.read_bytes())
    data[offset] ^= 0xFF
    oldest_path.write_bytes(data)
    with pytest.warns(UserWarning, match="bytes of corrupt data") as caught_warnings:
        assert get_record_numbers(sysmon.read(path)) == list(range(300))
    assert len(caught_warnings) == 1


def test_read_rejects_uncompressed_file_with_gzip_suffix(path):
    with pytest.raises(sysmon.RecordingError, match="Not a gzipped file"):
        list(sysmon.read(path.rename(path.with_name("copy.json.gz"))))


def test_read_accepts_multi_member_gzip_file(path):
    data = path.read_bytes()
    compressed_path = path.with_name("copy.json.gz")
    compressed_path.write_bytes(gzip.compress(data[:300]) + gzip.compress(data[300:]))
    assert list(sysmon.read(compressed_path)) == list(sysmon.read(path))


def test_read_ignores_corrupt_logrotate_file(path):
    gzip_header = gzip.compress(b"")[:10]
    path.with_name("sysmon.json.1.gz").write_bytes(gzip_header + b"\xff" * 100)
    assert get_record_numbers(sysmon.read(path)) == list(range(5))


def test_read_finds_rotated_file_that_is_compressed_just_before_it_is_opened(path, monkeypatch):
    rotated_path = path.rename(path.with_name("sysmon.json.part000001"))
    write_recording(path.with_name("next.json"), [5]).rename(path)

    def compress_and_open(file_path, mode):
        if file_path == str(rotated_path):
            path.with_name("sysmon.json.part000001.gz").write_bytes(gzip.compress(rotated_path.read_bytes()))
            rotated_path.unlink()
        return open(file_path, mode)

    monkeypatch.setattr(rotated_files, "open", compress_and_open, raising=False)
    assert get_record_numbers(sysmon.read(path)) == list(range(6))
    assert not rotated_path.exists()
