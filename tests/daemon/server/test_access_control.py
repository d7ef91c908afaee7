"""Socket access control, with two users in the socket's group and one outside it."""

import grp
import json

import pytest

from tests.support.sandbox import get_event_tags

pytestmark = pytest.mark.root
ALICE_UID = 61001
BOB_UID = 61002
OUTSIDER_UID = 61003
SOCKET_GROUP = grp.getgrnam("users")


def start_client(sandbox, uid):
    """Start a client process as `uid`. Its `send_as_user` attribute sends a message and returns the reply."""
    process = sandbox.start_trainer(f"""
        import socket
        os.setgroups([{SOCKET_GROUP.gr_gid}] if {uid != OUTSIDER_UID} else [])
        os.setgid({uid})
        os.setuid({uid})
        connection = socket.socket(socket.AF_UNIX)
        print(os.strerror(connection.connect_ex("{sandbox.socket_path}")))
        for line in sys.stdin:
            connection.sendall(line.encode())
            print(connection.recv(65536).decode(), end="")
    """)

    def send_as_user(**message):
        print(json.dumps(message | {"wait": True}), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    process.send_as_user = send_as_user
    return process


@pytest.fixture
def alice(sandbox):
    sandbox.start_daemon("--interval", 0.05, env={"SYSMON_SOCKET_GROUP": SOCKET_GROUP.gr_name})
    process = start_client(sandbox, ALICE_UID)
    reply = process.send_as_user(
        event="run_start", run="alice_run", run_id="a1", pid=process.pid, epoch=1, phase="train"
    )
    assert reply["ok"]
    return process


def test_other_user_cannot_connect_by_default(sandbox):
    sandbox.start_daemon()
    assert start_client(sandbox, ALICE_UID).first_line == "Permission denied"


def test_user_outside_group_cannot_connect(sandbox, alice):
    assert start_client(sandbox, OUTSIDER_UID).first_line == "Permission denied"


def test_user_cannot_attach_to_other_users_process(sandbox, alice):
    reply = start_client(sandbox, BOB_UID).send_as_user(event="run_start", run="bob_run", pid=alice.pid)
    error = f'"pid": process {alice.pid} belongs to another user; send the event as that user or as root'
    assert reply == {"ok": False, "error": error}


@pytest.mark.parametrize("run_selector", [{"run": "alice_run"}, {"run_id": "a1"}, {}])
def test_user_cannot_retag_or_end_other_users_run(sandbox, alice, run_selector):
    bob = start_client(sandbox, BOB_UID)
    bob.send_as_user(event="epoch_start", epoch=99, **run_selector)
    bob.send_as_user(event="run_end", **run_selector)
    assert get_event_tags(sandbox.wait_for_interval_snapshot(run_id="a1")) == ("interval", 1, "train")
    assert sandbox.read_records(run_id="a1", epoch=99) == []


def test_status_lists_only_runs_of_requesting_user(sandbox, alice):
    assert [run["run"] for run in alice.send_as_user(ask="status")["runs"]] == ["alice_run"]
    assert start_client(sandbox, BOB_UID).send_as_user(ask="status")["runs"] == []
