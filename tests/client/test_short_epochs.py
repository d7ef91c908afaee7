"""Epochs and phases above the boundary rate limit, from the trainer to the views."""

import csv
import json
import signal

import pytest
from pytest import approx

from sysmon.protocol.boundary_rate import MAX_BOUNDARY_BURST, BoundaryRateLimiter
from tests.support.sandbox import count_events, get_event_tags, get_step_table, wait_until

SCRIPT_PREFIX = """
    def train(epochs):
        for epoch in epochs:
            with run.epoch(epoch), run.phase("train"):
                for _ in run.batches(range(2)):
                    run.step({"loss": float(epoch)}, samples=8)

    def train_until_batched(first_epoch=0):
        "Train until the daemon has the journal and boundaries are batched. Return the next epoch."
        epoch = first_epoch
        while not (run._sender.connection.has_journal and run._sender._boundaries.pending):
            train([epoch])
            time.sleep(0.001)
            epoch += 1
        return epoch

    run = sysmon.Run("r")
"""


def build_script(body):
    return SCRIPT_PREFIX + "".join(f"    {line.removeprefix(' ' * 8)}\n" for line in body.splitlines())


def list_expected_steps(epoch_count):
    return [(epoch, "train", 2) for epoch in range(epoch_count)]


def list_run_findings(run):
    """Return the kinds of the run's findings, except those that other processes on the host can cause."""
    ignored_kinds = ("cpu_contention", "slowdown", "disk_full")
    return [finding["kind"] for finding in run["findings"] if finding["kind"] not in ignored_kinds]


def test_rate_limiter_allows_normal_rate_and_rejects_sustained_excess():
    def acquire_epochs(epoch_seconds):
        limiter = BoundaryRateLimiter()
        return [limiter.try_acquire(epoch * epoch_seconds) for epoch in range(1000) for _ in range(4)]

    assert all(acquire_epochs(0.21))
    for epoch_seconds in (0.001, 0.05, 0.15):
        allowed = acquire_epochs(epoch_seconds)
        assert all(allowed[:MAX_BOUNDARY_BURST]) and not any(allowed[400:])


def test_short_api_epochs_have_exact_totals_and_compact_recording(sandbox):
    sandbox.start_daemon()
    result = sandbox.run_python(build_script("train(range(10_000)), run.close(), print(run.dropped)"))
    live_summary = sandbox.wait_for_record("summary", scope="run")
    [run] = sandbox.summarize_runs()
    assert (result.stdout, result.stderr, run["notes"], list_run_findings(run)) == ("0\n", "", [], [])
    assert get_step_table(run) == list_expected_steps(10_000)
    assert [epoch["phases"][0]["metrics"]["loss"] for epoch in run["epochs"]] == list(range(10_000))
    assert (run["steps"], run["samples"]) == (20_000, 160_000)
    assert run["last"] == {"epoch": 9999, "phase": "train", "step": 20_000}
    for name in ("steps", "samples", "duration_seconds", "gap_seconds", "cpu_seconds"):
        assert live_summary[name] == approx(run[name], abs=0.002)
    assert [
        get_event_tags(record)[0]
        for record in (sandbox.read_event_snapshots()[0], sandbox.read_event_snapshots()[-1])
    ] == ["run_start", "run_end"]
    assert sandbox.recording_path.stat().st_size <= 2000 * 10_000


def test_short_instrumented_epochs_have_exact_totals_and_compact_recording(sandbox):
    sandbox.run_instrumented("""
        import torch
        model = torch.nn.Linear(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8)
        for epoch in range(3000):
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    """)
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == list_expected_steps(3000)
    assert (run["samples"], run["notes"]) == (48_000, [])
    assert "idle_gaps" not in list_run_findings(run)
    assert sandbox.recording_path.stat().st_size <= 2000 * 3000


@pytest.mark.parametrize("position", ["inside_epoch", "between_epochs"])
def test_instrumented_position_is_exact_after_kill_with_batched_boundaries(sandbox, position):
    kill = "kill_if_batched(epoch)"
    result = sandbox.run_instrumented(
        f"""
        import itertools, os, signal, torch
        from sysmon.instrumentation.context import context

        def kill_if_batched(epoch):
            sender = context.thread.reporter.sender
            pending = sender._boundaries.pending if sender else []
            if sum("epoch_gap" in entry[0] for entry in pending) >= 2 and sender.connection.has_journal:
                print(epoch, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

        model = torch.nn.Linear(16, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8)
        for epoch in itertools.count():
            for batch in loader:
                model(batch).square().mean().backward()
                {kill if position == "inside_epoch" else ""}
                optimizer.step()
            {kill if position == "between_epochs" else ""}
        """,
        status=None,
    )
    epoch = int(result.stdout)
    expected_phase = "train" if position == "inside_epoch" else None
    assert get_event_tags(sandbox.wait_for_record(trigger="run_end")) == ("run_end", epoch, expected_phase)
    assert [entry["epoch"] for entry in sandbox.summarize_runs()[0]["epochs"]] == list(range(epoch + 1))


@pytest.mark.parametrize("fault", ["hang", "kill"])
def test_position_is_exact_when_trainer_stops_with_batched_boundaries(sandbox, fault):
    sandbox.start_daemon("--interval", 0.05)
    stop_statement = "input()" if fault == "hang" else "os.kill(os.getpid(), signal.SIGKILL)"
    trainer = sandbox.start_trainer(
        build_script(f"""
        epoch = 0
        while True:
            epoch = train_until_batched(epoch)
            with run.epoch(epoch), run.phase("train"):
                run.step(samples=8)
                run.step(samples=8)
                with run.phase("checkpoint"):
                    if run._sender._boundaries.pending:
                        print(epoch)
                        {stop_statement}
                        break
            epoch += 1
        train([epoch + 1])
        """)
    )
    epoch = int(trainer.first_line)
    if fault == "kill":
        assert get_event_tags(sandbox.wait_for_record(trigger="run_end")) == ("run_end", epoch, "checkpoint")
        assert [entry["epoch"] for entry in sandbox.summarize_runs()[0]["epochs"]] == list(range(epoch + 1))
        return
    sandbox.wait_for_record(trigger="interval", epoch=epoch, phase="checkpoint")
    trainer.communicate("\n")
    sandbox.wait_for_record(trigger="run_end")
    [run] = sandbox.summarize_runs()
    assert [row for row in get_step_table(run) if row[1] == "train"] == list_expected_steps(epoch + 2)
    assert run["epochs"][epoch]["phases"][1]["duration_seconds"] >= 0.09


def test_boundary_snapshots_resume_below_rate_limit(sandbox):
    sandbox.start_daemon("--interval", 0)
    sandbox.run_python(build_script("train(range(500)), time.sleep(1), train([500]), run.close()"))
    assert [get_event_tags(record)[0] for record in sandbox.read_event_snapshots(epoch=500)] == [
        "epoch_start",
        "phase_start",
        "phase_end",
        "epoch_end",
    ]


def test_coalesced_boundaries_share_one_snapshot_if_interval_is_zero(sandbox):
    sandbox.start_daemon("--interval", 0)
    sandbox.start_trainer(
        build_script("train_until_batched(), run.emit('phase_start', phase='test'), print('done'), input()")
    )
    assert get_event_tags(sandbox.wait_for_record(trigger="activity", phase="test")) == (
        "activity",
        None,
        "test",
    )


def test_wait_and_explicit_triggers_are_not_rate_limited(sandbox):
    sandbox.start_daemon("--on", "default,epoch_end")
    sandbox.run_python(
        build_script("""
        train(range(200))
        assert run.emit("phase_start", phase="test", wait=True)
        records = sysmon.read("sysmon.json")
        assert ("phase_start", "test") in [(record.get("trigger"), record.get("phase")) for record in records]
        """)
    )
    assert [record["epoch"] for record in sandbox.read_event_snapshots(trigger="epoch_end")] == list(
        range(200)
    )
    assert get_step_table(sandbox.summarize_runs()[0])[:200] == list_expected_steps(200)


def test_rows_metrics_and_device_values_keep_their_epochs(sandbox):
    sandbox.start_daemon()
    sandbox.run_python(
        build_script("""
        class DeviceScalar:
            shape = ()
            def __init__(self, value): self.value = value
            def is_ready(self): return False
            def item(self): return self.value
        for epoch in range(1500):
            run.emit("epoch_start", epoch=epoch)
            with run.phase("train"):
                run.step({"loss": DeviceScalar(epoch), "nested": {"value": epoch}})
                if epoch % 10 == 0:
                    run.log({"row": epoch})
            run.emit("epoch_end", metrics={"top1": epoch})
        """)
    )
    live_summary = sandbox.wait_for_record("summary", scope="run")
    [run] = sandbox.summarize_runs()
    expected = []
    for epoch in range(1500):
        phase_metrics = {"loss": epoch, "nested/value": epoch}
        if epoch % 10 == 0:
            phase_metrics["row"] = epoch
        expected.append(({"top1": epoch}, phase_metrics))
    assert [(epoch["metrics"], epoch["phases"][0]["metrics"]) for epoch in run["epochs"]] == expected
    assert (live_summary["steps"], live_summary["phases"][0]["metrics"]["loss"]) == (1500, 1499)


def test_raw_client_boundaries_are_rate_limited(sandbox):
    sandbox.start_daemon()
    client = sandbox.connect_client()
    client.socket.sendall(
        b"".join(
            json.dumps({"event": event, "epoch": epoch}).encode() + b"\n"
            for epoch in range(2000)
            for event in ("epoch_start", "step", "epoch_end")
        )
    )
    client.send_and_confirm("run_end")
    assert get_step_table(sandbox.summarize_runs()[0]) == [(epoch, None, 1) for epoch in range(2000)]
    assert sandbox.recording_path.stat().st_size <= 2000 * 2000


def test_daemon_restart_loses_no_batched_boundaries(sandbox):
    daemon = sandbox.start_daemon()
    trainer = sandbox.start_trainer(
        build_script("""
        print(epoch := train_until_batched())
        input()
        train(range(epoch, epoch + 100))
        """)
    )
    sandbox.stop_daemon(daemon)
    sandbox.start_daemon()
    trainer.communicate("\n")
    assert get_step_table(sandbox.summarize_runs()[0]) == list_expected_steps(int(trainer.first_line) + 100)


def test_suspended_daemon_records_all_steps_after_resuming(sandbox):
    daemon = sandbox.start_daemon()
    daemon.send_signal(signal.SIGSTOP)
    trainer = sandbox.start_trainer(build_script("train(range(3000)), print('done'), input()"))
    daemon.send_signal(signal.SIGCONT)
    trainer.communicate("\n")
    wait_until(lambda: sandbox.read_records(trigger="run_end"))
    assert count_events(sandbox.read_records()) == 6000


def test_views_report_same_totals_for_two_nodes_of_two_ranks(sandbox):
    trainers = []
    for node in range(2):
        socket_path = str(sandbox.directory / f"socket{node}")
        sandbox.start_daemon("-o", f"node{node}.json", env={"SYSMON_SOCKET": socket_path})
        for rank in (2 * node, 2 * node + 1):
            env = {"SYSMON_SOCKET": socket_path, "RANK": str(rank), "WORLD_SIZE": "4"}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
            body = """
        print(run.emit("ready", wait=True))
        input()
        train(range(400))
        print(run.emit("trained", wait=True))
        input()
            """
            trainers.append(sandbox.start_trainer(build_script(body), env=env))
    for trainer in trainers:
        print(file=trainer.stdin, flush=True)
    for trainer in trainers:
        trainer.stdout.readline()
    for trainer in trainers:
        trainer.communicate("\n")
    files = ["node0.json", "node1.json"]
    [run] = sandbox.summarize_runs(*files)
    assert get_step_table(run) == list_expected_steps(400)
    assert (run["samples"], [rank["steps"] for rank in run["ranks"]]) == (400 * 64, [800] * 4)

    def export_rows(table_name, *options):
        output_name = f"{table_name}{len(options)}.csv"
        sandbox.run_sysmon("export", *files, "--table", table_name, "-o", output_name, *options)
        with open(sandbox.directory / output_name) as file:
            return list(csv.DictReader(file))

    assert [row["steps"] for row in export_rows("epochs")] == ["2"] * 400
    assert sum(int(row["steps"]) for row in export_rows("ranks")) == 3200
    assert sum(int(row["steps"]) for row in export_rows("ranks", "--epoch", "300")) == 8
    activity_rows = [row for row in export_rows("records") if row["type"] == "activity"]
    assert sum(int(row["samples"] or 0) for row in activity_rows) == 25_600
    sandbox.run_sysmon("export", *files, "--format", "trace", "-o", "trace.json")
    events = json.loads((sandbox.directory / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "train" for event in events) == 4 * 400
