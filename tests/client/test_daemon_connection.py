"""A trainer whose daemon is absent, stopped, killed or restarted."""

import signal

import pytest

from tests.support.sandbox import count_events, create_listening_socket, get_event_tags, wait_until

TRAINER_SCRIPT = """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with sysmon.Run("r") as run, run.epoch(4), run.phase("train"):
        run.emit("ready", wait=True)
        print("ready")
        while input() == "more":
            for _ in range(100):
                run.step({"loss": 1.0})
            run.emit("mark")
            print("ready")
"""


def run_100_steps(trainer):
    trainer.stdin.write("more\n")
    trainer.stdin.flush()
    assert trainer.stdout.readline() == "ready\n"


def finish_training(trainer):
    """End the trainer, assert that it exits with status 0, and return its only warning."""
    [warning] = trainer.communicate("end\n")[1].splitlines()
    assert trainer.returncode == 0
    return warning


def test_absent_daemon_causes_one_warning_and_training_finishes(sandbox):
    trainer = sandbox.start_trainer(TRAINER_SCRIPT, env={"PYTHONWARNINGS": "error"})
    run_100_steps(trainer)
    assert "run `sysmon start`" in finish_training(trainer)


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM])
def test_daemon_failure_causes_one_warning(sandbox, signal_number):
    daemon = sandbox.start_daemon()
    trainer = sandbox.start_trainer(TRAINER_SCRIPT)
    daemon.send_signal(signal_number)
    if signal_number != signal.SIGSTOP:
        daemon.wait()
    for _ in range(500):
        run_100_steps(trainer)
    assert "Training continues" in finish_training(trainer)


def test_client_resumes_run_and_sends_backlog_after_daemon_restart(sandbox):
    daemon = sandbox.start_daemon()
    trainer = sandbox.start_trainer(TRAINER_SCRIPT)
    daemon.kill()
    daemon.wait()
    run_100_steps(trainer)
    sandbox.start_daemon("--interval", 0.05)
    run_100_steps(trainer)
    assert get_event_tags(sandbox.wait_for_interval_snapshot(run="r")) == ("interval", 4, "train")
    finish_training(trainer)
    assert count_events(sandbox.read_records()) == 200
    assert len({record["run_id"] for record in sandbox.read_records(run="r")}) == 1
    assert sandbox.wait_for_record("gap", run="r")["reason"] == "no daemon was recording this run"
    assert "Incomplete: the daemon died after epoch 4 train," in sandbox.run_sysmon("summary").stdout


def test_late_daemon_receives_run_from_start(sandbox):
    trainer = sandbox.start_trainer(TRAINER_SCRIPT)
    sandbox.start_daemon()
    finish_training(trainer)
    assert [record["trigger"] for record in sandbox.read_event_snapshots()][:3] == [
        "run_start",
        "epoch_start",
        "phase_start",
    ]


def test_backlog_is_bounded_and_dropped_events_are_counted(sandbox):
    daemon = sandbox.start_daemon("--on", "none", "--interval", 0)
    daemon.send_signal(signal.SIGSTOP)
    trainer = sandbox.start_trainer("""
        with sysmon.Run("r") as run, run.epoch(4):
            for _ in range(2_000):
                run.emit("mark", metrics={os.urandom(128).hex(): 1 for _ in range(30)})
            print(run.dropped)
            input()
            while not run.emit("caught_up", wait=True):
                pass
            print(run.dropped)
    """)
    daemon.send_signal(signal.SIGCONT)
    dropped = int(trainer.communicate("\n")[0])
    assert 1_000 < int(trainer.first_line) <= dropped
    assert sum(gap["count"] for gap in sandbox.read_records("gap", lost="events")) == dropped
    assert count_events(sandbox.read_records(), "mark") + dropped == 2_000
    assert sandbox.wait_for_record(event="epoch_end")["epoch"] == 4
    assert f"the recording lacks {dropped:,} events" in sandbox.summarize_runs()[0]["notes"][0]


@pytest.mark.parametrize(
    "send_events",
    [
        'run.step({"loss": random.random()}), run.emit("mark")',
        'with run.epoch(random.getrandbits(50)), run.phase("train"): run.step({"loss": random.random()})',
        "run.log({str(index): random.random() for index in range(100)})",
    ],
    ids=["events", "epochs", "rows"],
)
def test_full_backlog_uses_at_most_4_mib(sandbox, send_events):
    result = sandbox.run_python(f"""
        import logging, psutil, random
        def send_events():
            {send_events}
        run = sysmon.Run("r")
        initial_bytes = psutil.Process().memory_info().rss
        for _ in range(2):
            dropped = run.dropped
            while run.dropped <= 2 * dropped + 1000:
                send_events()
        print(psutil.Process().memory_info().rss - initial_bytes)
    """)
    assert 1 << 20 < int(result.stdout) <= 4 << 20


@pytest.mark.parametrize(
    ("daemon_state", "expected"), [("running", "True"), ("stopped", "False"), ("absent", "False")]
)
def test_run_end_wait_returns_whether_event_was_recorded(sandbox, daemon_state, expected):
    if daemon_state != "absent":
        daemon = sandbox.start_daemon()
    if daemon_state == "stopped":
        daemon.send_signal(signal.SIGSTOP)
    result = sandbox.run_python("""
        run = sysmon.Run("r")
        print(run.emit("run_end", wait=True), run.emit("run_end", wait=True))
    """)
    assert result.stdout.split() == [expected, "False"]
    assert len(sandbox.read_event_snapshots(trigger="run_end")) == (expected == "True")


def test_metric_warnings_do_not_suppress_daemon_warning(sandbox):
    daemon = sandbox.start_daemon()
    trainer = sandbox.start_trainer("""
        with sysmon.Run("r") as run:
            run.step({f"bad{index}": "text" for index in range(100)})
            print(run.emit("ready", wait=True))
            input()
    """)
    daemon.kill()
    daemon.wait()
    *metric_warnings, daemon_warning = trainer.communicate("\n")[1].splitlines()
    assert len(metric_warnings) == 32
    assert "Lost the connection to the daemon" in daemon_warning


def test_client_does_not_block_if_socket_is_never_read(sandbox):
    with create_listening_socket(sandbox.socket_path):
        result = sandbox.run_python("""
            run = sysmon.Run("r")
            import select
            select.poll = None  # Any blocking wait then raises, which logs a warning.
            while not run.dropped:
                run.step({"loss": 1.0})
                run.emit(os.urandom(128).hex())
            os._exit(0)
        """)
    assert (
        result.stderr
        == "sysmon: The daemon is not reading events, so some are dropped. Training continues.\n"
    )


def test_graceful_daemon_restart_loses_no_events(sandbox):
    daemon = sandbox.start_daemon("--on", "none", "--interval", 0)
    trainer = sandbox.start_trainer("""
        import select
        with sysmon.Run("r") as run:
            print(run.emit("ready", wait=True))
            event_count = 0
            while not select.select([0], [], [], 0.0005)[0]:
                event_count += 1
                run.emit("mark")
            while not run.emit("caught_up", wait=True):
                pass
            print(event_count, run.dropped)
    """)
    for restart_count in range(1, 6):
        sandbox.stop_daemon(daemon)
        daemon = sandbox.start_daemon("--on", "none", "--interval", 0)
        wait_until(
            lambda restart_count=restart_count: len(sandbox.read_records(event="run_resume")) == restart_count
        )
    event_count, dropped = map(int, trainer.communicate("\n")[0].split())
    assert (count_events(sandbox.read_records(), "mark"), dropped, sandbox.summarize_runs()[0]["notes"]) == (
        event_count,
        0,
        [],
    )
