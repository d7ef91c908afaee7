"""A directory in which a test runs sysmon, trainers and raw clients as real processes."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

import sysmon
from sysmon.protocol.socket_paths import connect_to_daemon

ROOT = Path(__file__).parents[2]
SYSMON = [sys.executable, "-m", "sysmon"]
TIMEOUT_SECONDS = 60


def wait_until(condition, timeout=TIMEOUT_SECONDS, poll_seconds=0.01):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(poll_seconds)
    return value


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_event_tags(record):
    return record.get("trigger") or record["event"], record["epoch"], record["phase"]


def get_step_table(run):
    """Return `(epoch, phase, step count)` for each phase of a run's summary."""
    return [
        (epoch["epoch"], phase["phase"], phase["steps"])
        for epoch in run["epochs"]
        for phase in epoch["phases"]
    ]


def count_events(records, event="step"):
    """Return the total count of `event` in the records' `activity`."""
    entries = (entry for record in records for entry in record.get("activity", ()))
    return sum(entry["events"][event]["count"] for entry in entries if event in entry["events"])


def _has_fields(record, expected_fields):
    return all(record.get(key) == value for key, value in expected_fields.items())


class RawClient:
    """A client that exchanges JSON lines directly, without sysmon's client library."""

    def __init__(self, path):
        self.socket, _ = connect_to_daemon([str(path)])
        self.socket.settimeout(TIMEOUT_SECONDS)
        self._replies = self.socket.makefile("rb")

    def send(self, event=None, **fields):
        self.socket.sendall(json.dumps({"event": event, **fields}).encode() + b"\n")

    def read_reply(self):
        return json.loads(self._replies.readline())

    def send_request(self, event=None, **fields):
        self.send(event, wait=True, **fields)
        return self.read_reply()

    def send_and_confirm(self, event, **fields):
        assert (reply := self.send_request(event, **fields)) == {"ok": True}, reply

    def close(self):
        with self.socket:
            self._replies.close()


class Sandbox:
    def __init__(self, directory, cache):
        self.directory = directory
        self.recording_path = directory / "sysmon.json"
        self.socket_path = directory / "socket"
        runtime_directory = directory / "runtime"
        runtime_directory.mkdir(mode=0o700)
        excluded_prefixes = (
            "SYSMON_",
            "SLURM_",
            "OMPI_",
            "RANK",
            "WORLD_SIZE",
            "NOTIFY_SOCKET",
            "PYTHONDONTWRITE",
        )
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
        }
        self.env |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SYSMON_SOCKET": str(self.socket_path),
            "XDG_RUNTIME_DIR": str(runtime_directory),
            "XDG_CACHE_HOME": str(cache),
            "PYTHONUNBUFFERED": "1",
            "SYSMON_QUIET": "1",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "KERAS_BACKEND": "torch",
            "KERAS_HOME": str(directory / "keras"),
            "HF_HUB_OFFLINE": "1",
        }
        self._spawned_processes = []
        self._registered_processes = []
        self._raw_clients = []

    def spawn(self, *argv, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.directory, "text": True, "start_new_session": True} | pipes | options
        environ = {name: value for name, value in (self.env | (env or {})).items() if value is not None}
        process = subprocess.Popen(list(map(str, argv)), env=environ, **options)
        self._spawned_processes.append(process)
        return process

    def run(self, *argv, status=0, input=None, **options):
        process = self.spawn(*argv, **options)
        stdout, stderr = process.communicate(input, timeout=2 * TIMEOUT_SECONDS)
        assert status in (None, process.returncode), f"status {process.returncode}: {stdout}{stderr}"
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def run_sysmon(self, *arguments, **options):
        return self.run(*SYSMON, *arguments, **options)

    def run_shell(self, commands, **options):
        """Run `commands` in bash, with `sysmon` and `python` on PATH."""
        return self.run("bash", "-ec", commands, **options)

    def write_script(self, code, name=None):
        """Write `code` to a script that imports os, signal, sys, time and sysmon. Return its command line."""
        path = self.directory / (name or f"job{len(list(self.directory.glob('job*.py')))}.py")
        path.write_text("import os, signal, sys, time\nimport sysmon\n" + textwrap.dedent(code))
        return [sys.executable, str(path)]

    def run_python(self, code, **options):
        return self.run(*self.write_script(code), **options)

    def start_trainer(self, code, **options):
        """Start `code` as a script, and return its process once it has printed a line."""
        process = self.spawn(*self.write_script(code), **options)
        process.first_line = process.stdout.readline().strip()
        assert process.first_line, process.stderr.read()
        return process

    def start_daemon(self, *options, prefix=(), **spawn_options):
        """Start `sysmon serve`, and return its process once it listens. It logs to daemon.log."""
        previous_count = self.daemon_log.count("listening at")
        with open(self.directory / "daemon.log", "a") as log:
            daemon = self.spawn(*prefix, *SYSMON, "serve", *options, stderr=log, **spawn_options)
        wait_until(
            lambda: self.daemon_log.count("listening at") > previous_count or daemon.poll() is not None
        )
        assert daemon.poll() is None, self.daemon_log
        return daemon

    def start_background_daemon(self, *options, **spawn_options):
        """Run `sysmon start`, and return the daemon's pid."""
        self.run_sysmon("start", *options, **spawn_options)
        return self.register_process(
            json.loads(self.run_sysmon("status", "--json", **spawn_options).stdout)["pid"]
        )

    def register_process(self, pid):
        """Register an indirectly started process, so that it is killed when the test ends."""
        self._registered_processes.append(psutil.Process(pid))
        return pid

    def stop_daemon(self, daemon):
        daemon.terminate()
        assert daemon.wait(TIMEOUT_SECONDS) == 0, self.daemon_log

    @property
    def daemon_log(self):
        path = self.directory / "daemon.log"
        return path.read_text() if path.exists() else ""

    def connect_client(self, path=None):
        client = RawClient(path or self.socket_path)
        self._raw_clients.append(client)
        return client

    def read_records(self, record_type=None, /, file=None, **expected_fields):
        """Return the records written so far that have `record_type` and all of `expected_fields`."""
        if record_type:
            expected_fields["type"] = record_type
        with warnings.catch_warnings(), suppress(sysmon.RecordingError):
            warnings.simplefilter("ignore")  # The last record may be partly written.
            all_records = sysmon.read(self.directory / (file or self.recording_path))
            return [record for record in all_records if _has_fields(record, expected_fields)]
        return []

    def wait_for_record(self, record_type=None, /, **expected_fields):
        """Wait until a matching record exists, and return the first one."""
        return wait_until(lambda: self.read_records(record_type, **expected_fields))[0]

    def read_event_snapshots(self, **expected_fields):
        """Return the snapshots that were triggered by events."""
        return [
            record
            for record in self.read_records("snapshot", **expected_fields)
            if record["trigger"] != "interval"
        ]

    def wait_for_interval_snapshot(self, **expected_fields):
        """Return an interval snapshot that was taken after this call."""
        previous_count = len(self.read_records(trigger="interval", **expected_fields))
        return wait_until(
            lambda: self.read_records(trigger="interval", **expected_fields)[previous_count + 1 :]
        )[-1]

    def summarize_runs(self, *paths):
        """Return the `runs` of `sysmon summary --json`."""
        return json.loads(self.run_sysmon("summary", "--json", *paths).stdout)["runs"]

    def run_instrumented(self, code, *options, **spawn_options):
        """Run a script under `sysmon run`. No imports are prepended to `code`."""
        (self.directory / "train.py").write_text(textwrap.dedent(code))
        result = self.run_sysmon("run", *options, "--", sys.executable, "train.py", **spawn_options)
        # Tests that run in parallel cause this finding in each other.
        for finding in self.read_records("finding", kind="cpu_contention"):
            lines = result.stderr.splitlines(keepends=True)
            result.stderr = "".join(line for line in lines if finding["message"] not in line)
        return result

    def read_types_with_jq(self):
        return self.run("jq", "-r", ".type", self.recording_path).stdout.split()

    def close(self):
        for client in self._raw_clients:
            client.close()
        running_pids = [process.pid for process in self._spawned_processes if process.poll() is None]
        processes = self._registered_processes + [psutil.Process(pid) for pid in running_pids]
        for process in list(processes):
            with suppress(psutil.NoSuchProcess):
                processes += process.children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._spawned_processes:
            with suppress(OSError), process:
                pass


def create_listening_socket(path):
    """Return a listening socket that never reads from its connections."""
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen()
    return server
