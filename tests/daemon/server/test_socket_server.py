"""The socket server with raw protocol lines: valid input, invalid input and resource limits."""

import os
import resource
import socket
import stat
import tempfile

import psutil
import pytest

from sysmon.daemon.server.socket_server import MAX_CONNECTIONS_PER_USER
from sysmon.protocol.limits import MAX_LINE_BYTES
from sysmon.tracking.run_tracker import MAX_RANKS, MAX_RUNS_PER_USER
from tests.support.sandbox import get_event_tags, wait_until


@pytest.fixture
def daemon(sandbox):
    return sandbox.start_daemon("--interval", 0.05)


def test_position_persists_after_client_disconnects(sandbox, daemon):
    client = sandbox.connect_client()
    client.socket.sendall(b'{"event": "epoch_start", "epoch": 3, "phase": "train"}')
    client.close()
    sandbox.wait_for_record(trigger="epoch_start")
    assert get_event_tags(sandbox.wait_for_interval_snapshot()) == ("interval", 3, "train")
    sandbox.connect_client().send_and_confirm("epoch_end")
    assert get_event_tags(sandbox.wait_for_interval_snapshot()) == ("interval", None, None)


def test_only_wait_events_and_invalid_lines_get_ordered_replies(sandbox, daemon):
    client = sandbox.connect_client()
    client.socket.sendall(b'{"event": "a"}\n{"event": "b", "wait": true}\n\r\nnonsense\n{"event": "c"}\n')
    client.socket.shutdown(socket.SHUT_WR)
    assert client.read_reply()["ok"] is True
    assert client.read_reply()["ok"] is False
    assert client.socket.recv(1) == b""


def test_run_with_pid_ends_when_process_exits(sandbox, daemon):
    job = sandbox.spawn("cat")
    sandbox.run_sysmon("emit", "run_start", "--run", "r", "--pid", job.pid, "--wait")
    assert sandbox.wait_for_interval_snapshot()["job"]["ranks"][0]["pid"] == job.pid
    job.kill()
    assert sandbox.wait_for_record(trigger="run_end", run="r")["end"]["status"] == "ended"


def test_invalid_lines_each_get_error_and_log_one_warning(sandbox, daemon):
    client = sandbox.connect_client()
    client.socket.sendall(b"\xff\x1b[2J\n" * 200)
    assert all(client.read_reply()["error"].startswith("not JSON") for _ in range(200))
    client.send_and_confirm("fine")
    assert sandbox.daemon_log.count("Rejected a message") == 1


def test_partial_line_does_not_block_other_clients(sandbox, daemon):
    slow_client = sandbox.connect_client()
    slow_client.socket.sendall(b'{"event": "slow", ')
    sandbox.connect_client().send_and_confirm("quick")
    slow_client.socket.sendall(b'"wait": true}\n')
    assert slow_client.read_reply() == {"ok": True}
    assert [record["trigger"] for record in sandbox.read_event_snapshots()] == ["quick", "slow"]


def test_oversized_line_is_rejected_before_its_newline(sandbox, daemon):
    client = sandbox.connect_client()
    client.socket.sendall(b"x" * (MAX_LINE_BYTES + 1))
    assert "longer than" in client.read_reply()["error"]
    client.socket.sendall(b"x" * MAX_LINE_BYTES + b"\n")
    client.send_and_confirm("fine")


def test_unread_error_replies_do_not_block_other_clients(sandbox, daemon):
    sandbox.connect_client().socket.sendall(b"?\n" * 50_000)
    sandbox.connect_client().send_and_confirm("fine")
    assert daemon.poll() is None


def test_connections_over_limit_get_error(sandbox, daemon):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 4096), hard_limit))
    clients = [sandbox.connect_client() for _ in range(MAX_CONNECTIONS_PER_USER)]
    clients[-1].send_and_confirm("fine")
    assert "too many connections" in sandbox.connect_client().read_reply()["error"]
    clients[0].close()
    clients[-1].send_and_confirm("fine")
    sandbox.connect_client().send_and_confirm("fine")


def test_runs_and_ranks_over_limit_are_rejected(sandbox):
    sandbox.start_daemon("--interval", 0, "--on", "none")
    client = sandbox.connect_client()
    for index in range(MAX_RUNS_PER_USER):
        client.send("run_start", run=f"r{index}")
    assert "too many open runs" in client.send_request("run_start", run="more")["error"]
    for index in range(MAX_RANKS):
        client.send("step", run="r0", rank=index)
    assert "1024 ranks" in client.send_request("step", run="r0", rank=MAX_RANKS)["error"]


def test_client_strings_are_not_used_as_paths(sandbox, daemon):
    sandbox.wait_for_record("hardware")
    initial_paths = set(sandbox.directory.rglob("*"))
    target = str(sandbox.directory / "evil")
    sandbox.connect_client().send_and_confirm(target, run=target, phase=target, output=target, path=target)
    assert set(sandbox.directory.rglob("*")) == initial_paths


def test_socket_mode_is_owner_only_regardless_of_umask(sandbox):
    sandbox.start_daemon(umask=0)
    assert stat.S_IMODE(sandbox.socket_path.stat().st_mode) == 0o600


def test_long_socket_path_accepts_clients(sandbox):
    sandbox.env["SYSMON_SOCKET"] = str(sandbox.directory / ("deep" * 40) / ("name" * 40))
    sandbox.start_daemon()
    sandbox.run_python("with sysmon.Run('r'): pass")
    sandbox.run_sysmon("emit", "mark", "--wait")
    assert [record["trigger"] for record in sandbox.read_event_snapshots()] == [
        "run_start",
        "run_end",
        "mark",
    ]


def test_deleted_socket_is_recreated(sandbox, daemon):
    sandbox.socket_path.unlink()
    wait_until(lambda: "again" in sandbox.daemon_log)
    sandbox.connect_client().send_and_confirm("fine")
    assert sandbox.read_event_snapshots(trigger="fine")


def test_regular_file_at_socket_path_is_preserved(sandbox):
    sandbox.socket_path.write_text("notes")
    assert "is not a socket" in sandbox.run_sysmon("serve", status=1).stderr
    assert sandbox.socket_path.read_text() == "notes"


def test_journal_is_accepted_only_as_shared_memory(sandbox):
    daemon = psutil.Process(sandbox.start_daemon("--interval", 0).pid)
    client = sandbox.connect_client()
    client.send_and_confirm("run_start", run="r", sequence=1)
    read_end, write_end = os.pipe()
    socket.send_fds(client.socket, [b"\n"], [read_end])
    os.close(read_end)
    client.send_and_confirm("mark")
    with pytest.raises(BrokenPipeError):  # The daemon has closed its copy.
        os.write(write_end, b"x")
    os.close(write_end)
    with tempfile.TemporaryFile(dir="/dev/shm") as journal:
        journal.write(b"\xff" * 100)
        journal.flush()
        socket.send_fds(client.socket, [b"\n"], [journal.fileno()])
    assert client.read_reply() == {"ok": True, "journal": True}
    client.send_and_confirm("run_end")
    client.close()

    def list_journals():
        paths = (f"/proc/{daemon.pid}/fd/{name}" for name in os.listdir(f"/proc/{daemon.pid}/fd"))
        return [path for path in paths if os.path.realpath(path).startswith("/dev/shm/")]

    wait_until(lambda: not list_journals())
    assert [record["trigger"] for record in sandbox.read_event_snapshots()] == [
        "run_start",
        "mark",
        "run_end",
    ]
