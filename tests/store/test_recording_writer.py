import json
import os
import subprocess
import threading

import pytest

import sysmon
from sysmon.store import background_writer
from sysmon.store.active_file import RecordingLockedError
from sysmon.store.archiver import RotationPolicy
from sysmon.store.follower import tail_records
from sysmon.store.recording_writer import RecordingWriter
from tests.support.recordings import (
    append_numbered_records,
    create_numbered_record,
    get_record_numbers,
    write_recording,
)
from tests.support.sandbox import wait_until

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sysmon.json"


@pytest.fixture
def recording(path):
    recording_writer = RecordingWriter(str(path), "node", RotationPolicy(10**9))
    yield recording_writer
    recording_writer.close(timeout=60)


@pytest.mark.parametrize("name", ["sysmon.json", "sysmon.jsonl"])
def test_append_after_truncation_at_any_byte_yields_valid_json(tmp_path, name):
    complete_data = write_recording(tmp_path / name, range(2)).read_bytes()
    record_end_offsets = [
        offset + 1 for offset in range(len(complete_data)) if complete_data[offset : offset + 2] == b"}\n"
    ]
    paths, expected = [], []
    for length in range(len(complete_data) + 1):
        directory = tmp_path / str(length)
        directory.mkdir()
        path = directory / name
        path.write_bytes(complete_data[:length])
        retained_numbers = [*range(sum(offset <= length for offset in record_end_offsets[1:])), 9]
        assert get_record_numbers(sysmon.read(write_recording(path, [9]))) == retained_numbers
        paths.append(path)
        expected += retained_numbers
    stdout = subprocess.check_output(["jq", ".number // empty", *paths])
    assert list(map(int, stdout.split())) == expected


def test_torn_record_is_moved_to_torn_file_and_reported(path):
    path.write_bytes(write_recording(path, range(2)).read_bytes() + b'{\n  "type": "snaps')
    [gap] = [record for record in sysmon.read(write_recording(path, [2])) if record["type"] == "gap"]
    assert "sysmon.json.torn" in gap["reason"]
    assert path.with_name("sysmon.json.torn").read_bytes() == b'{\n  "type": "snaps\n'


@pytest.mark.parametrize(
    "content", [b"my notes", b'{"lr": 0.1}\n', b'{\n  "type": "module"\n}\n', b"\x89PNG\0"]
)
def test_writer_rejects_non_recording_without_modifying_it(path, content):
    path.write_bytes(content)
    with pytest.raises(sysmon.RecordingError, match="was not modified"):
        write_recording(path, [0])
    assert (path.read_bytes(), os.listdir(path.parent)) == (content, ["sysmon.json"])


def test_writer_rejects_newer_format(path):
    path.write_text(write_recording(path, [0]).read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(sysmon.RecordingError, match="format 2"):
        write_recording(path, [1])


def test_lock_rejects_second_writer(path, recording):
    with pytest.raises(RecordingLockedError):
        write_recording(path, [0])


def test_rotation_compresses_and_retains_rotated_files(path):
    write_recording(path, range(500), rotation_bytes=10_000)
    rotated_paths = sorted(path.parent.glob("sysmon.json.part*"))
    assert len(rotated_paths) > 5
    assert {rotated_path.suffix for rotated_path in rotated_paths} == {".gz"}
    assert {next(sysmon.read(rotated_path))["type"] for rotated_path in rotated_paths} == {"header"}
    assert get_record_numbers(sysmon.read(path)) == list(range(500))


def test_keep_parts_deletes_oldest_files(path):
    record_numbers = get_record_numbers(
        sysmon.read(write_recording(path, range(500), rotation_bytes=10_000, keep_parts=2))
    )
    assert len(list(path.parent.glob("*.part*"))) == 2
    assert record_numbers == list(range(record_numbers[0], 500))


def test_keep_days_deletes_only_expired_files(path):
    oldest_path, *newer_paths = sorted(
        write_recording(path, range(300), rotation_bytes=10_000).parent.glob("*.gz")
    )
    os.utime(oldest_path, (0, 0))
    write_recording(path, [], keep_days=1)
    write_recording(path, [300], keep_days=1)
    assert sorted(path.parent.glob("*.gz")) == newer_paths


@pytest.mark.parametrize("mode", ["create", "nocreate", "copytruncate", "create\ncompress\ndelaycompress"])
def test_external_logrotate_loses_no_records(path, recording, mode):
    config = path.with_name("rules")
    config.write_text(f"{path} {{\nrotate 5\n{mode}\n}}\n")
    for batch in range(3):
        append_numbered_records(recording, range(batch * 3, batch * 3 + 3))
        subprocess.run(["logrotate", "-f", "-s", path.with_name("state"), config], check=True)
    append_numbered_records(recording, [9])
    assert json.loads(path.read_text().partition("\n}")[0] + "}")["type"] == "header"
    assert get_record_numbers(sysmon.read(path)) == list(range(10))


def test_deleted_file_is_recreated_with_gap(path, recording):
    append_numbered_records(recording, [0])
    path.unlink()
    append_numbered_records(recording, [1])
    assert [record["type"] for record in sysmon.read(path)] == ["header", "gap", "event"]


def test_blocked_disk_bounds_backlog_and_counts_lost_records(path):
    class BlockedRecordingWriter(RecordingWriter):
        def append(self, records):
            released.wait()
            return super().append(records)

    released, write_errors = threading.Event(), []
    async_writer = background_writer.BackgroundWriter(
        BlockedRecordingWriter(str(path), "node", RotationPolicy(10**9))
    )
    for number in range(40):
        async_writer.write(create_numbered_record(number) | {"padding": "x" * (1 << 20)})
        async_writer.add_callback(write_errors.append)
        async_writer.flush()
    released.set()
    wait_until(lambda: len(write_errors) == 40)
    assert async_writer.close(timeout=60)
    records = list(sysmon.read(path))
    assert (
        len(get_record_numbers(records))
        == write_errors.count(None)
        == background_writer.MAX_BACKLOG_BYTES >> 20
    )
    assert sum(record["count"] for record in records if record["type"] == "gap") == 24


def test_tail_returns_last_records_across_rotated_files(path):
    write_recording(path, range(300), rotation_bytes=10_000)
    assert get_record_numbers(tail_records(str(path), 150, follow=False))[-140:] == list(range(160, 300))


def test_tail_follows_rotations_without_loss_or_duplicates(path):
    recording = RecordingWriter(str(path), "node", RotationPolicy(10_000))
    append_numbered_records(recording, [0])
    record_numbers = (
        record["number"] for record in tail_records(str(path), None, follow=True) if "number" in record
    )
    assert next(record_numbers) == 0
    thread = threading.Thread(target=append_numbered_records, args=(recording, range(1, 2000)))
    thread.start()
    assert [next(record_numbers) for _ in range(1, 2000)] == list(range(1, 2000))
    thread.join()
    recording.close(timeout=60)
