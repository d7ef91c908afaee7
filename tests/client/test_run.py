"""`sysmon.Run` in real trainers, with a real daemon."""

import json

import pytest

from sysmon.client.config_redaction import redact_config
from sysmon.client.once_logger import OnceLogger
from tests.support.sandbox import count_events, get_event_tags, wait_until


@pytest.fixture(autouse=True)
def daemon(sandbox):
    return sandbox.start_daemon("--interval", 0.05)


def test_boundary_records_carry_their_epoch_and_phase(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r", epochs=9) as run, run.epoch(3), run.phase("train"), run.phase("checkpoint"):
            pass
    """)
    assert list(map(get_event_tags, sandbox.read_event_snapshots(run="r"))) == [
        ("run_start", None, None),
        ("epoch_start", 3, None),
        ("phase_start", 3, "train"),
        ("phase_start", 3, "checkpoint"),
        ("phase_end", 3, "checkpoint"),
        ("phase_end", 3, "train"),
        ("epoch_end", 3, None),
        ("run_end", None, None),
    ]
    assert sandbox.read_records(phase="checkpoint")[0]["phases"] == ["train", "checkpoint"]


def test_interval_snapshots_carry_position_until_trainer_is_killed(sandbox):
    trainer = sandbox.start_trainer("""
        with sysmon.Run("r") as run, run.epoch(2), run.phase("train"):
            time.sleep(0.06)
            run.step(step=41)
            print("ready")
            input()
    """)
    sandbox.wait_for_record(trigger="interval", run="r", epoch=2, phase="train", step=41)
    trainer.kill()
    end = sandbox.wait_for_record(trigger="run_end")
    assert (end["end"]["status"], end["end"]["signal"]) == ("killed", None)
    assert (end["epoch"], end["phase"], end["step"]) == (2, "train", 41)
    assert [
        sandbox.wait_for_interval_snapshot()[key] for key in ("run", "epoch", "phase", "step", "job")
    ] == [None] * 5


def test_steps_are_batched_and_counted_exactly(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r") as run:
            for _ in range(100_000):
                run.step({"loss": 0.5}, samples=3)
    """)
    records = sandbox.read_records(run="r")
    assert (count_events(records), sandbox.wait_for_record(trigger="run_end")["step"]) == (100_000, 100_000)
    assert sandbox.wait_for_record(trigger="run_end")["job"]["ranks"][0]["samples"] == 300_000
    assert len(sandbox.read_event_snapshots()) == 2


def test_emit_with_wait_returns_after_record_is_written(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r") as run:
            for number in range(50):
                assert run.emit("mark", step=number, wait=True)
                records = sysmon.read("sysmon.json")
                steps = [record["step"] for record in records if record.get("trigger") == "mark"]
                assert steps[-1] == number
    """)
    assert len(sandbox.read_event_snapshots(trigger="mark")) == 50


def test_exception_propagates_and_run_end_records_its_position(sandbox):
    result = sandbox.run_python(
        """
        with sysmon.Run("r") as run, run.epoch(1), run.phase("validate"):
            raise KeyError("hunter2")
        """,
        status=1,
    )
    end = sandbox.wait_for_record(trigger="run_end")
    assert "KeyError" in result.stderr
    assert get_event_tags(end) == ("run_end", 1, "validate")
    assert (end["end"]["status"], end["end"]["error"]) == ("failed", "KeyError")
    assert "hunter2" not in sandbox.recording_path.read_text()


@pytest.mark.parametrize(("last_line", "status"), [("pass", "finished"), ("1 / 0", "failed")])
def test_unclosed_run_ends_at_process_exit(sandbox, last_line, status):
    sandbox.run_python(f"sysmon.Run('r').step()\n{last_line}", status=None)
    assert sandbox.wait_for_record(trigger="run_end")["end"]["status"] == status


def test_run_starts_no_thread_and_changes_no_signal_handler(sandbox):
    result = sandbox.run_python("""
        signal.signal(signal.SIGTERM, print)
        def get_state():
            return os.listdir("/proc/self/task"), list(map(signal.getsignal, signal.valid_signals()))
        initial_state = get_state()
        with sysmon.Run("r") as run, run.epoch(0):
            run.step({"loss": 1.0})
            run.emit("mark", wait=True)
            print(get_state() == initial_state, signal.set_wakeup_fd(-1))
    """)
    assert (result.stdout, result.stderr) == ("True -1\n", "")


@pytest.mark.parametrize(
    "call",
    [
        "run.step(samples=Interrupted())",
        "run.emit('upload', seconds=Interrupted())",
        "sysmon.Run('other', config=Interrupted())",
    ],
)
def test_signal_handler_exception_during_conversion_propagates(sandbox, call):
    result = sandbox.run_python(f"""
        def raise_preempted(*_):
            raise RuntimeError("preempted")
        class Interrupted:
            def interrupt(self):
                signal.raise_signal(signal.SIGUSR1)
            __index__ = __int__ = __float__ = __bool__ = interrupt
        signal.signal(signal.SIGUSR1, raise_preempted)
        run = sysmon.Run("r")
        try:
            {call}
        except RuntimeError as error:
            print(error)
    """)
    assert result.stdout == "preempted\n"


def test_signal_handler_can_emit_during_send(sandbox):
    result = sandbox.run_python("""
        with sysmon.Run("r") as run:
            handler_calls = []
            def handle_alarm(*_):
                handler_calls.append(1)
                run.emit("backward_pass")
            signal.signal(signal.SIGALRM, handle_alarm)
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            for _ in range(100_000):
                run.step()
            signal.setitimer(signal.ITIMER_REAL, 0)
        print(len(handler_calls))
    """)
    assert (count_events(sandbox.read_records()), count_events(sandbox.read_records(), "backward_pass")) == (
        100_000,
        int(result.stdout),
    )


def test_concurrent_threads_lose_no_steps(sandbox):
    sandbox.run_python("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        def run_steps(_):
            for number in range(10_000):
                run.step({"loss": 1.0})
                if number % 1000 == 0:
                    run.emit("mark")
        with sysmon.Run("r") as run, ThreadPoolExecutor(4) as pool:
            list(pool.map(run_steps, range(4)))
    """)
    assert (count_events(sandbox.read_records()), len(sandbox.read_event_snapshots(trigger="mark"))) == (
        40_000,
        40,
    )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_started_during_send_do_not_hang_or_end_run(sandbox, method):
    result = sandbox.run_python(f"""
        import gc, multiprocessing, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def run_worker(run):
            assert run.emit("from_worker", wait=True)
            run.close()
            del run
            gc.collect()
        def send_events():
            while not stop_event.is_set():
                run.step()
                run.emit("forward_pass")
        if __name__ == "__main__":
            stop_event = threading.Event()
            with sysmon.Run("r") as run, run.phase("train"):
                thread = threading.Thread(target=send_events)
                thread.start()
                for _ in range(4):
                    context = multiprocessing.get_context("{method}")
                    child = context.Process(target=run_worker, args=[run])
                    child.start()
                    child.join()
                stop_event.set()
                thread.join()
    """)
    assert result.stderr == ""
    expected = ["run_start", "phase_start", *["from_worker"] * 4, "phase_end", "run_end"]
    assert [record["trigger"] for record in sandbox.read_event_snapshots(run="r")] == expected
    assert {record["phase"] for record in sandbox.read_event_snapshots(trigger="from_worker")} == {"train"}


def test_forked_child_exit_does_not_end_parent_spans(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r") as run, run.epoch(0):
            run.step()
            if not os.fork():
                sys.exit()
            os.wait()
            run.emit("after")
    """)
    assert [get_event_tags(record)[:2] for record in sandbox.read_event_snapshots()][2:] == [
        ("after", 0),
        ("epoch_end", 0),
        ("run_end", None),
    ]
    assert count_events(sandbox.read_records()) == 1


def test_eight_ranks_share_one_record_per_interval_and_boundary(sandbox):
    code = """
        with sysmon.Run("ddp") as run:
            print("ready")
            input()
            with run.epoch(0):
                run.step(samples=4)
    """
    ranks = [sandbox.start_trainer(code, env={"RANK": str(rank), "WORLD_SIZE": "8"}) for rank in range(8)]

    def has_snapshot_of_all_ranks():
        snapshots = sandbox.read_records(trigger="interval", run="ddp")
        return any(len(snapshot["job"]["ranks"]) == 8 for snapshot in snapshots)

    wait_until(has_snapshot_of_all_ranks)
    for rank in ranks:
        rank.communicate("\n")
    assert [record["trigger"] for record in sandbox.read_event_snapshots()] == [
        "run_start",
        "epoch_start",
        "epoch_end",
        "run_end",
    ]
    snapshot_times = [record["time"] for record in sandbox.read_records(trigger="interval", run="ddp")]
    assert len(snapshot_times) == len(set(snapshot_times))
    assert count_events(sandbox.read_records()) == 8


def test_runs_with_same_name_have_separate_positions_and_share_host_sample(sandbox):
    code = "with sysmon.Run('same') as run, run.epoch({}):\n print('ready')\n input()"
    first_trainer = sandbox.start_trainer(code.format(1))
    sandbox.start_trainer(code.format(2))
    second_snapshot = sandbox.wait_for_interval_snapshot(epoch=2)
    first_snapshot = sandbox.wait_for_record(trigger="interval", epoch=1, time=second_snapshot["time"])
    assert first_snapshot["cpu"] == second_snapshot["cpu"]
    assert first_snapshot["run_id"] != second_snapshot["run_id"]
    first_trainer.communicate("\n")
    assert sandbox.wait_for_interval_snapshot()["epoch"] == 2


def test_invalid_values_warn_once_each_and_run_finishes(sandbox):
    result = sandbox.run_python("""
        with sysmon.Run(object(), epochs="many", config=3) as run, run.epoch("first"), run.phase("\\udce9"):
            for _ in range(3):
                run.step({"good": 1.0, "text": "high"}, samples="some")
                run.step(0.5)
    """)
    assert len(result.stderr.splitlines()) == 6
    assert count_events(sandbox.read_records()) == 6
    assert sandbox.wait_for_record(trigger="run_end")["end"]["status"] == "finished"


def test_config_secrets_are_masked(sandbox):
    config = {
        "lr": 0.1,
        "max_tokens": 5,
        "hf": {"apiKey": "s3cr3t", "HF_TOKEN": "s3cr3t"},
        "db": "x://u:s3cr3t@h",
    }
    sandbox.run_python(f"sysmon.Run('r', config={json.dumps(config)}).close()")
    expected = {"lr": 0.1, "max_tokens": 5, "hf": {"apiKey": "***", "HF_TOKEN": "***"}, "db": "x://***@h"}
    assert sandbox.wait_for_record(trigger="run_start")["config"] == expected


@pytest.mark.parametrize(
    "value",
    [
        ["train.py", "--token", "s3cr3t", "--lr", "0.1"],
        ["--password=s3cr3t", "--lr", "0.1"],
        "HF_TOKEN=s3cr3t python train.py --api-key 's3cr3t s3cr3t' --lr 0.1",
        [("token", "s3cr3t"), ("lr", "0.1")],
        "postgres://user:s3cr3t/s3cr3t@127.0.0.1/db",
        "Authorization: Bearer s3cr3t, q=0.1",
        {"tokens": {"hf": "s3cr3t"}, "lr": 0.1},
        [{"name": "WANDB_API_KEY", "value": "s3cr3t"}, {"name": "LR", "value": "0.1"}],
        {"fetch": "curl -u me:s3cr3t 127.0.0.1", "hub": "hf_s3cr3tAAAAAAAAAAAAAAAA"},
        {"pem": "-----BEGIN RSA PRIVATE KEY-----\ns3cr3t", "sort_key": "0.1"},
        '{"apiKey": "s3cr3t", "lr": 0.1}',
    ],
)
def test_secret_inside_value_is_masked_and_other_settings_are_kept(value):
    recorded = json.dumps(redact_config({"launch": value}, OnceLogger()))
    assert "s3cr3t" not in recorded
    assert "0.1" in recorded


def test_span_without_with_statement_logs_warning(sandbox):
    stderr = sandbox.run_python("run = sysmon.Run()\nrun.epoch(1)\nrun.epoch(2)").stderr
    assert (
        stderr
        == "sysmon: run.epoch(...) has no effect outside a `with` statement: write `with run.epoch(...):`\n"
    )
