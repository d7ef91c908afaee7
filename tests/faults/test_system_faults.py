"""System faults under a running daemon. The trainer keeps its exit status, and gaps count all lost events."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.sandbox import wait_until

TRAINING_SCRIPT = """
    with sysmon.Run("net") as run, run.epoch(0), run.phase("train"):
        print("up")
        for line in sys.stdin:
            for _ in range(int(line)):
                run.step({"loss": 1.0}), run.emit("mark")
            print("done")
    sys.exit(3)
"""
# With CAP_DAC_OVERRIDE, root can write to a directory regardless of its mode.
DROP_DAC_OVERRIDE_PREFIX = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []


class FaultScenario:
    def __init__(self, sandbox, library_path, is_long_suite):
        self.sandbox = sandbox
        self.sent_count = 0
        self._default_step_count = 1000 if is_long_suite else 30
        (sandbox.directory / "out").mkdir(exist_ok=True)
        sandbox.recording_path = sandbox.directory / "out/sysmon.json"
        sandbox.env["FAULTS"] = str(sandbox.directory)
        self._preload_environment = {"LD_PRELOAD": str(library_path)}

    def start_processes(self, *options, before_trainer_start=lambda: None):
        self.daemon = self.sandbox.start_daemon(
            "-o",
            self.sandbox.recording_path,
            "--interval",
            0.05,
            *options,
            prefix=DROP_DAC_OVERRIDE_PREFIX,
            env=self._preload_environment,
        )
        before_trainer_start()
        self.trainer = self.sandbox.start_trainer(TRAINING_SCRIPT, env=self._preload_environment)
        self.control_client = self.sandbox.connect_client()
        self.run_steps()
        self.wait_for_delivery()

    def run_steps(self, step_count=None):
        """Make the trainer run `step_count` steps. This returns only if the trainer is not blocked."""
        self.sent_count += step_count or self._default_step_count
        print(step_count or self._default_step_count, file=self.trainer.stdin, flush=True)
        assert self.trainer.stdout.readline() == "done\n"

    def is_daemon_responsive(self):
        return self.control_client.send_request(ask="ping") == {"ok": True}

    def wait_for_delivery(self):
        """Wait until the daemon has received every step. Each new step flushes the trainer's backlog."""

        def is_delivered():
            self.run_steps(1)
            runs = self.control_client.send_request(ask="status")["runs"]
            return any(run["run"] == "net" and run["ranks"][0]["step"] == self.sent_count for run in runs)

        wait_until(is_delivered)

    def stop_and_count_losses(self):
        """Stop both processes, and check that the gap records account for every missing event.

        Return the number of missing events, and the gap counts by kind.
        """
        wait_until(lambda: self.control_client.send_request("over")["ok"])
        self.wait_for_delivery()
        self.trainer.communicate("")
        self.sandbox.stop_daemon(self.daemon)
        assert self.trainer.returncode == 3
        assert "Traceback" not in self.sandbox.daemon_log
        gap_counts = {}
        for gap in self.sandbox.read_records("gap"):
            gap_counts[gap["lost"]] = gap_counts.get(gap["lost"], 0) + (gap["count"] or 0)
        missing_count = self.sent_count - len(self.sandbox.read_records(trigger="mark"))
        assert 0 <= missing_count <= gap_counts.get("records", 0) + gap_counts.get("events", 0)
        [self.run_summary] = (
            run for run in self.sandbox.summarize_runs(self.sandbox.recording_path) if run["run"] == "net"
        )
        assert self.run_summary["status"] == "finished"
        return missing_count, gap_counts


@pytest.fixture
def fault_scenario(sandbox, fault_injection_library, is_long_suite):
    return FaultScenario(sandbox, fault_injection_library, is_long_suite)


@pytest.fixture
def small_disk(sandbox):
    directory = sandbox.directory / "out"
    directory.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", directory], check=True)
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.mark.root
def test_full_disk_losses_are_counted_in_gaps(small_disk, fault_scenario):
    fault_scenario.start_processes()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(65 << 20))
    wait_until(lambda: "No space left" in fault_scenario.control_client.send_request("x").get("error", ""))
    fault_scenario.run_steps()
    fault_scenario.wait_for_delivery()
    fault_scenario.control_client.send_request("x")
    (small_disk / "filler").unlink()
    assert fault_scenario.stop_and_count_losses()[0] > 0


def check_rotation_is_delayed(fault_scenario, block_rotation, unblock_rotation):
    fault_scenario.start_processes("--rotate-size", "50kB", before_trainer_start=block_rotation)
    wait_until(lambda: fault_scenario.run_steps() or "Cannot rotate" in fault_scenario.sandbox.daemon_log)
    fault_scenario.wait_for_delivery()
    fault_scenario.control_client.send_and_confirm("x")
    unblock_rotation()
    assert fault_scenario.stop_and_count_losses()[0] == 0
    assert fault_scenario.sandbox.recording_path.stat().st_size < 60_000


def test_read_only_directory_only_delays_rotation(fault_scenario):
    directory = fault_scenario.sandbox.recording_path.parent
    check_rotation_is_delayed(fault_scenario, lambda: directory.chmod(0o555), lambda: directory.chmod(0o755))


@pytest.mark.root
def test_inode_limit_only_delays_rotation(small_disk, fault_scenario):
    def limit_inodes(free_inode_count):
        disk_stats = os.statvfs(small_disk)
        inode_count = disk_stats.f_files - disk_stats.f_ffree + free_inode_count
        subprocess.run(["mount", "-o", f"remount,nr_inodes={inode_count}", small_disk], check=True)

    check_rotation_is_delayed(fault_scenario, lambda: limit_inodes(0), lambda: limit_inodes(1000))


@pytest.mark.parametrize("is_read_only", [False, True])
def test_deleted_directory_losses_are_counted_in_gaps(fault_scenario, is_read_only):
    fault_scenario.start_processes()
    fault_scenario.control_client.send_and_confirm("x")
    deleted_event_count = fault_scenario.sent_count
    fault_scenario.daemon.send_signal(signal.SIGSTOP)
    shutil.rmtree(fault_scenario.sandbox.recording_path.parent)
    fault_scenario.sandbox.directory.chmod(0o555 if is_read_only else 0o755)
    fault_scenario.daemon.send_signal(signal.SIGCONT)
    fault_scenario.run_steps()
    fault_scenario.wait_for_delivery()
    assert fault_scenario.control_client.send_request("x")["ok"] != is_read_only
    fault_scenario.sandbox.directory.chmod(0o755)
    assert fault_scenario.stop_and_count_losses()[0] >= deleted_event_count


def test_deleted_socket_is_recreated_without_loss(fault_scenario):
    fault_scenario.start_processes()
    fault_scenario.sandbox.socket_path.unlink()
    fault_scenario.run_steps()
    wait_until(fault_scenario.sandbox.socket_path.exists)
    fault_scenario.sandbox.connect_client().send_and_confirm("newcomer")
    assert fault_scenario.stop_and_count_losses()[0] == 0


def test_hung_write_bounds_memory_and_counts_losses(fault_scenario):
    fault_scenario.start_processes()
    hang_flag_file = fault_scenario.sandbox.directory / "hang"
    hang_flag_file.touch()
    wait_until(
        lambda: (
            fault_scenario.run_steps(500)
            or fault_scenario.control_client.send_request(ask="status")["problem"]
        )
    )
    assert psutil.Process(fault_scenario.daemon.pid).memory_info().rss < 100 << 20
    hang_flag_file.unlink()
    missing_count, gap_counts = fault_scenario.stop_and_count_losses()
    assert missing_count > 0
    assert gap_counts["records"] > 0


@pytest.mark.parametrize("seconds", [86_400, -86_400])
def test_clock_jump_is_recorded_and_does_not_affect_durations(fault_scenario, seconds):
    fault_scenario.start_processes()
    (fault_scenario.sandbox.directory / "draft").write_text(str(seconds))
    (fault_scenario.sandbox.directory / "draft").rename(fault_scenario.sandbox.directory / "clock")
    fault_scenario.run_steps()
    assert fault_scenario.sandbox.wait_for_interval_snapshot()["clock_shift_seconds"] == pytest.approx(
        seconds, abs=1
    )
    assert fault_scenario.stop_and_count_losses()[0] == 0
    assert (
        0
        < fault_scenario.run_summary["phases"][0]["duration_seconds"]
        <= fault_scenario.run_summary["duration_seconds"]
        < 600
    )


def test_suspended_daemon_counts_lost_snapshots(fault_scenario):
    fault_scenario.start_processes()
    fault_scenario.daemon.send_signal(signal.SIGSTOP)
    fault_scenario.run_steps(20_000)
    fault_scenario.daemon.send_signal(signal.SIGCONT)
    missing_count, gap_counts = fault_scenario.stop_and_count_losses()
    # The trainer's backlog is large enough for all events, so only the daemon can lose records.
    assert (missing_count, fault_scenario.run_summary["steps"]) == (
        0,
        fault_scenario.sent_count,
    ) or "records" in gap_counts
    assert gap_counts["snapshots"] > 0


def test_descriptor_exhaustion_delays_new_client_without_loss(fault_scenario):
    fault_scenario.start_processes()
    process = psutil.Process(fault_scenario.daemon.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    new_client = fault_scenario.sandbox.connect_client()
    new_client.send("newcomer", wait=True)
    wait_until(lambda: "Too many open files" in fault_scenario.sandbox.daemon_log)
    fault_scenario.run_steps()
    fault_scenario.sandbox.wait_for_interval_snapshot()
    fault_scenario.control_client.send_and_confirm("x")
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert (new_client.read_reply(), fault_scenario.stop_and_count_losses()[0]) == ({"ok": True}, 0)


@pytest.mark.parametrize(
    "line",
    [b'{"event": "step", "run": "flood"}\n', b'{"event": "x"}\n', b'{"ask": "status"}\n', b"junk\n", b"x"],
    ids=["steps", "snapshots", "requests", "invalid JSON", "unterminated line"],
)
def test_flooding_client_does_not_affect_other_clients(fault_scenario, line):
    fault_scenario.start_processes()
    completed_sends = []

    def flood_socket(connection):
        with suppress(OSError):
            while True:
                completed_sends.append(connection.sendall(line * (20_000 // len(line))))

    with ExitStack() as stack:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(str(fault_scenario.sandbox.socket_path))
        thread = threading.Thread(target=flood_socket, args=[connection])
        thread.start()
        stack.callback(thread.join)
        stack.callback(connection.shutdown, socket.SHUT_RDWR)
        wait_until(lambda: len(completed_sends) > 14)
        fault_scenario.run_steps()
        fault_scenario.wait_for_delivery()
        assert fault_scenario.is_daemon_responsive()
        assert psutil.Process(fault_scenario.daemon.pid).memory_info().rss < 100 << 20
    assert fault_scenario.stop_and_count_losses()[0] == 0


@pytest.mark.parametrize("failure_mode", ["hang", "crash"])
def test_gpu_library_failure_counts_missing_samples_and_recovers(mock_gpus, fault_scenario, failure_mode):
    fault_scenario.start_processes()
    wait_until(lambda: fault_scenario.sandbox.wait_for_interval_snapshot()["gpus"])
    mock_gpus.set(nvmlDeviceGetPowerUsage=failure_mode, nvmlInitWithFlags="crash")
    wait_until(lambda: fault_scenario.sandbox.wait_for_interval_snapshot()["gpus"][0]["power_watts"] is None)
    fault_scenario.run_steps()
    fault_scenario.control_client.send_and_confirm("x")
    mock_gpus.set(nvmlDeviceGetPowerUsage=None, nvmlInitWithFlags=None)
    wait_until(lambda: fault_scenario.sandbox.wait_for_interval_snapshot()["gpus"][0]["power_watts"])
    missing_count, gap_counts = fault_scenario.stop_and_count_losses()
    records_without_power = [
        record
        for record in fault_scenario.sandbox.read_records(trigger="interval")
        if record["gpus"] and record["gpus"][0]["power_watts"] is None
    ]
    assert (missing_count, gap_counts["gpu_readings"]) == (0, len(records_without_power))
