"""Step batches, which are sent unaggregated and don't wake the daemon."""

import json
import signal

import psutil
from pytest import approx

from sysmon.schema.packed_message import unpack_message
from tests.support.sandbox import count_events, create_listening_socket

SLOW_STEPS_SCRIPT = """
    with sysmon.Run("r") as run, run.phase("train"):
        run.emit("ready", wait=True)
        for _ in range(5):
            time.sleep(0.06)
            run.step({"loss": 1.0}, samples=2)
        run.emit("mark")
        print("marked")
        input()
"""


def receive_step_batches(sandbox, daemon_reply):
    """Mock the daemon. Return the messages between `ready` and `mark`, after the wakeup connection."""
    with create_listening_socket(sandbox.socket_path) as server:
        sandbox.spawn(*sandbox.write_script(SLOW_STEPS_SCRIPT))
        connection, _ = server.accept()
        with connection, connection.makefile("rw", buffering=1) as pipe:
            lines = map(json.loads, iter(pipe.readline, ""))
            ready = next(line for line in lines if line.get("event") == "ready")
            acknowledgment = {"ok": True, "id": ready["id"]}
            connection.sendall(f"{json.dumps(daemon_reply)}\n{json.dumps(acknowledgment)}\n".encode())
            batches = [next(lines) for _ in range(5)]
            assert next(lines)["event"] == "mark"
            server.settimeout(60)
            server.accept()[0].close()
    return batches


def test_steps_are_sent_unaggregated_and_next_event_wakes_daemon(sandbox):
    batches = receive_step_batches(sandbox, {"ok": True, "on": ["default"]})
    assert [line["quiet"] for line in batches] == [True] * 5
    messages = [unpack_message(line["packed"]) if "packed" in line else line for line in batches]
    assert [message["step"] for message in messages] == list(range(1, 6))
    assert messages[-1]["tally"][-1] == ["loss", 1.0, 2]


def test_keys_of_str_subclasses_lose_no_step(sandbox):
    sandbox.start_daemon()
    result = sandbox.run_python("""
        import enum, numpy
        Key = enum.Enum("Key", {"LOSS": "loss"}, type=str)
        with sysmon.Run("r") as run, run.phase("train"):
            run.emit("ready", wait=True)
            for key in ["loss", "loss", numpy.str_("loss"), Key.LOSS] * 2:
                time.sleep(0.06)  # Longer than the send interval, so that each step is a batch.
                run.step({key: 2.0})
    """)
    [phase] = sandbox.summarize_runs()[0]["phases"]
    assert (result.stderr, phase["steps"], phase["metrics"]) == ("", 8, {"loss": 2})


def test_steps_do_not_wake_daemon_and_appear_in_next_snapshot(sandbox):
    daemon = psutil.Process(sandbox.start_daemon().pid)
    sandbox.wait_for_record("hardware")
    trainer = sandbox.start_trainer("""
        run = sysmon.Run("r")
        print(run.emit("ready", wait=True))
        input()
        for _ in range(60):
            time.sleep(0.051)
            run.step()
        print("done")
        input()
    """)
    initial_switch_count = daemon.num_ctx_switches().voluntary
    print(file=trainer.stdin, flush=True)
    trainer.stdout.readline()
    assert daemon.num_ctx_switches().voluntary - initial_switch_count < 50
    assert sandbox.wait_for_interval_snapshot()["step"] == count_events(sandbox.read_records()) == 60


def test_irregular_metric_values_do_not_change_totals(sandbox):
    sandbox.start_daemon()
    result = sandbox.run_python("""
        import numpy
        irregular = [{"loss": numpy.float32(2)}, {"inf": float("inf")}, {7: 1.0}, {"": 1.0}, {"\\ud800": 1.0}]
        with sysmon.Run("r") as run:
            run.emit("ready", wait=True)
            for metrics in irregular * 2:
                time.sleep(0.051)
                run.step({"loss": 2.0, "inf": 1.0}, samples=numpy.int64(2))
                time.sleep(0.051)
                run.step(metrics, samples=2)
            time.sleep(0.051)
            run.step({"loss": 2.0}, samples="many", step=2**60)
    """)
    [phase] = sandbox.summarize_runs()[0]["phases"]
    assert (phase["steps"], phase["samples"], len(phase["metrics"])) == (21, 40, 5)
    assert phase["metrics"].items() >= {"loss": 2, "inf": "Infinity", "7": 1, "unnamed": 1}.items()
    assert result.stderr.count("is not recorded") == result.stderr.count("\n") == 2


def test_event_record_includes_earlier_steps_of_all_ranks(sandbox):
    daemon = sandbox.start_daemon("--interval", 0)
    clients = [sandbox.connect_client() for _ in range(3)]

    def send_step(rank):
        line = {"quiet": True, "event": "tally", "tally": [None, None, 0, [0.5, 8, None], [], []]}
        clients[rank].socket.sendall(json.dumps(line, separators=(",", ":")).encode() + b"\n")

    for rank, client in enumerate(clients):
        client.send_and_confirm("run_start", run="r", rank=rank)
    for iteration in range(1, 4):
        daemon.send_signal(signal.SIGSTOP)
        for rank in range(3):
            send_step(rank)
        clients[0].send("mark", wait=True)
        daemon.send_signal(signal.SIGCONT)
        clients[0].read_reply()
        assert count_events(sandbox.read_records()) == 3 * iteration
    assert sandbox.read_event_snapshots()[-1]["activity"][0]["events"]["step"]["seconds"] == approx(1.5)
