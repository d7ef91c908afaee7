"""Small recordings, written by the store itself."""

import time

from sysmon.schema.records import format_timestamp
from sysmon.store.archiver import RotationPolicy
from sysmon.store.recording_writer import RecordingWriter


def create_numbered_record(number):
    # The text imitates the start and the end of a record.
    return {
        "type": "event",
        "time": format_timestamp(time.time()),
        "host": "node",
        "event": "n",
        "number": number,
        "text": 'é\n}\n{\n  "type": "header"',
    }


def append_numbered_records(recording, numbers):
    for number in numbers:
        assert recording.append([recording.encode_record(create_numbered_record(number))]) is None


def write_recording(path, numbers, rotation_bytes=10**9, **retention):
    recording = RecordingWriter(str(path), "node", RotationPolicy(rotation_bytes, **retention))
    append_numbered_records(recording, numbers)
    recording.close(timeout=60)
    return path


def get_record_numbers(records):
    return [record["number"] for record in records if "number" in record]
