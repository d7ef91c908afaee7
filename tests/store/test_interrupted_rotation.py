"""The directory becomes read-only between a rotation's rename and the creation of the new active file."""

import pytest

import sysmon
from tests.faults.test_system_faults import DROP_DAC_OVERRIDE_PREFIX
from tests.support.recordings import get_record_numbers
from tests.support.sandbox import ROOT

WRITER_SCRIPT = """
    sys.path.append({root!r})
    from sysmon.store.archiver import RotationPolicy
    from sysmon.store.recording_writer import RecordingWriter
    from tests.support.recordings import append_numbered_records

    def rename_and_protect(source, target):
        os.rename = rename
        rename(source, target)
        os.chmod("out", 0o555)

    recording = RecordingWriter("out/sysmon.json", "node", RotationPolicy(10_000))
    rename, os.rename = os.rename, rename_and_protect
    append_numbered_records(recording, range(200))
    assert os.listdir("out") == ["sysmon.json.part000001"]
    if {has_fault_ended}:
        os.chmod("out", 0o755)
        append_numbered_records(recording, range(200, 400))
    recording.close(timeout=60)
"""


@pytest.mark.parametrize(("has_fault_ended", "record_count"), [(True, 400), (False, 200)])
def test_interrupted_rotation_loses_no_records(sandbox, has_fault_ended, record_count):
    result = sandbox.run(
        *DROP_DAC_OVERRIDE_PREFIX,
        *sandbox.write_script(WRITER_SCRIPT.format(root=str(ROOT), has_fault_ended=has_fault_ended)),
    )
    path = sandbox.directory / "out/sysmon.json"
    path.parent.chmod(0o755)
    records = list(sysmon.read(path))
    assert get_record_numbers(records) == list(range(record_count))
    assert "gap" not in {record["type"] for record in records}
    assert result.stderr.count("Cannot rotate") == 1
    assert path.exists() == path.with_suffix(".json.part000001.gz").exists() == has_fault_ended
