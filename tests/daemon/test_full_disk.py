import subprocess

import pytest

from tests.support.sandbox import wait_until

pytestmark = pytest.mark.root


@pytest.fixture
def small_disk(sandbox):
    mount_point = sandbox.directory / "disk"
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", mount_point], check=True)
    sandbox.recording_path = mount_point / "sysmon.json"
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(small_disk):
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(2 << 20))


@pytest.mark.parametrize("is_full_at_start", [False, True])
def test_full_disk_does_not_block_clients_and_records_gap(sandbox, small_disk, is_full_at_start):
    if is_full_at_start:
        fill_disk(small_disk)
    sandbox.start_daemon("-o", sandbox.recording_path, "--interval", 0.02)
    if not is_full_at_start:
        sandbox.wait_for_interval_snapshot()
        fill_disk(small_disk)
    wait_until(lambda: "No space left on device" in sandbox.daemon_log)
    assert (
        sandbox.run_python("with sysmon.Run('r') as run: print(run.emit('x', wait=True))").stdout == "False\n"
    )
    assert "records are being lost" in sandbox.run_sysmon("status").stdout
    (small_disk / "filler").unlink()
    gap = sandbox.wait_for_record("gap", lost="records")
    assert gap["count"] >= 3
    assert gap["reason"] == "No space left on device"
    sandbox.wait_for_interval_snapshot()
    assert sandbox.read_types_with_jq()[0] == "header"
    assert sandbox.daemon_log.count("Cannot write") == 1
