import stat

from tests.support.recordings import write_recording


def test_rotated_and_torn_files_inherit_recording_mode(tmp_path):
    path = write_recording(tmp_path / "sysmon.json", [0])
    path.chmod(0o600)
    with open(path, "a") as file:
        file.write('{\n  "type": "eve')
    write_recording(path, range(200), rotation_bytes=10_000)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes.keys() >= {"sysmon.json", "sysmon.json.torn", "sysmon.json.part000002.gz"}
    assert set(modes.values()) == {0o600}
