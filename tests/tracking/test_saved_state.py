"""The state file from which a launcher restarts its daemon."""

import os
import pickle
import signal
import stat
from pathlib import Path

import psutil
import pytest

from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.schema.event import Event
from sysmon.schema.records import VERSION
from sysmon.tracking.peer import Peer
from sysmon.tracking.run_tracker import RunTracker
from sysmon.tracking.saved_state import SavedState, StateFile, parse_state
from tests.faults.test_daemon_restart import kill_daemon
from tests.support.sandbox import SYSMON, wait_until


def create_state(**fields):
    return SavedState("sysmon.json", "sysmon.sock", False, "2027-01-01T00:00:00.000Z", **fields)


def serialize_state(state):
    state_file = StateFile(state)
    return Path(f"/proc/self/fd/{state_file.descriptor}").read_bytes()


def get_header():
    return serialize_state(create_state()).splitlines(keepends=True)[0]


@pytest.fixture
def tracker():
    """A tracker with a launcher, and a run whose rank 0 has trained one step and whose rank 1 has failed."""
    process_table = ProcessTable(KernelPaths())
    tracker = RunTracker(process_table)
    launcher = Peer(os.geteuid(), os.getpid(), process_table.list_ancestry(os.getpid()))
    tracker.add_launcher(launcher)
    tracker.apply_event(launcher, Event("run_start", pid=os.getpid(), gpus=GpuEnvironment(cuda="0")))
    peers = [Peer(os.geteuid(), 0, [], is_subscribed=True) for _ in range(2)]
    for rank, peer in enumerate(peers):
        tracker.apply_event(peer, Event("run_start", run="r", rank=rank, pid=1))
    tracker.apply_event(peers[0], Event("phase_start", epoch=3, phase="train"))
    tracker.apply_event(peers[0], Event("step", samples=8))
    tracker.apply_event(peers[1], Event("run_end", error="ValueError"))
    return tracker


def test_state_preserves_runs_and_launchers_without_pending_activity(tracker):
    data = serialize_state(create_state(runs=tracker.runs, launchers=tracker.launchers.active_launchers))
    state = parse_state(data)
    [run], [launcher] = state.runs, state.launchers
    assert (run.name, run.position.epoch, run.ranks[0].sample_count) == ("r", 3, 8)
    assert run.first_failure.error == "ValueError"
    assert run.commands == {launcher.command}
    assert run.drain_activity(run.position)["activity"] == []
    assert len(tracker.runs[0].drain_activity(run.position)["activity"]) == 1


@pytest.mark.parametrize(
    ("current_name", "other_name"),
    [("RankState", "RankStats"), ("step_count", "step_total"), (f"sysmon {VERSION}", "sysmon 0.0.1")],
)
def test_state_of_other_version_is_ignored(tracker, caplog, current_name, other_name):
    data = serialize_state(create_state(runs=tracker.runs))
    assert parse_state(data.replace(current_name.encode(), other_name.encode())) is None
    assert "another version of sysmon" in caplog.text


def test_state_without_header_is_ignored(caplog):
    assert parse_state(pickle.dumps(create_state())) is None
    assert "another version of sysmon" in caplog.text


def test_truncated_state_is_ignored(tracker, caplog):
    assert parse_state(serialize_state(create_state(runs=tracker.runs))[:-20]) is None
    assert "is corrupt" in caplog.text


def test_pickle_of_other_type_is_ignored(caplog):
    assert parse_state(get_header() + pickle.dumps([1, 2])) is None
    assert "is corrupt" in caplog.text


def test_loading_state_calls_no_function(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    assert parse_state(get_header() + pickle.dumps(DirectoryCreator())) is None
    assert not (tmp_path / "created").exists()


def test_state_file_is_unnamed_and_private():
    state_file = StateFile(create_state())
    status = os.fstat(state_file.descriptor)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)


def test_daemon_restart_with_state_of_other_version_records_new_run(sandbox):
    launcher = sandbox.spawn(*SYSMON, "run", "--", "sh", "-c", "echo ready; cat; exit 3")
    launcher.stdout.readline()
    sandbox.wait_for_record(trigger="run_start")
    launcher.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(launcher.pid).status() == psutil.STATUS_STOPPED)
    kill_daemon(launcher)
    [state_path] = [
        path
        for path in Path(f"/proc/{launcher.pid}/fd").iterdir()
        if path.is_file() and path.read_bytes().startswith(get_header())
    ]
    state_path.write_bytes(state_path.read_bytes().replace(b"RunState", b"RunStats"))
    launcher.send_signal(signal.SIGCONT)
    warning = launcher.stderr.readline()
    assert warning.startswith("sysmon: ") and "another version of sysmon" in warning
    assert "restarted" in launcher.stderr.readline()
    wait_until(lambda: len(sandbox.read_records(trigger="run_start")) == 2)
    stderr = launcher.communicate("")[1]
    assert (launcher.returncode, "Traceback" in stderr) == (3, False)
    last_run = sandbox.summarize_runs()[-1]
    assert (last_run["status"], last_run["end"]["exit_code"]) == ("failed", 3)
