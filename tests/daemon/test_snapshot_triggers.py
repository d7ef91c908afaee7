import signal
from datetime import datetime

import pytest

from sysmon.daemon.interval_timer import IntervalTimer
from tests.support.sandbox import count_events, get_event_tags, wait_until

ALL_EVENTS_SCRIPT = """
    with sysmon.Run("r") as run, run.epoch(7), run.phase("train"):
        for _ in range(3):
            for event in ("forward_pass", "backward_pass", "gradient_calculation"):
                run.emit(event)
            run.step()
        run.emit("custom")
"""
EXPECTED_POSITIONS = {
    "run_start": [(None, None)],
    "epoch_start": [(7, None)],
    "phase_start": [(7, "train")],
    **{
        name: [(7, "train")] * 3 for name in ("forward_pass", "backward_pass", "gradient_calculation", "step")
    },
    "custom": [(7, "train")],
    "phase_end": [(7, "train")],
    "epoch_end": [(7, None)],
    "run_end": [(None, None)],
}


@pytest.mark.parametrize("event", EXPECTED_POSITIONS)
def test_each_trigger_takes_snapshots_only_for_its_event(sandbox, event):
    sandbox.start_daemon("--interval", 0, "--on", event)
    sandbox.run_python(ALL_EVENTS_SCRIPT)
    assert list(map(get_event_tags, sandbox.read_records("snapshot"))) == [
        (event, *position) for position in EXPECTED_POSITIONS[event]
    ]
    assert [count_events(sandbox.read_records(), name) for name in ("step", "backward_pass")] == [3, 3]


def test_default_triggers_are_boundaries_and_custom_events(sandbox):
    sandbox.start_daemon("--interval", 0)
    sandbox.run_python(ALL_EVENTS_SCRIPT)
    assert [record["trigger"] for record in sandbox.read_records("snapshot")] == [
        name for name, positions in EXPECTED_POSITIONS.items() if len(positions) == 1
    ]


def test_position_is_tracked_without_triggers(sandbox):
    sandbox.start_daemon("--interval", 0.05, "--on", "none")
    sandbox.connect_client().send_and_confirm("epoch_start", epoch=3, phase="train")
    assert get_event_tags(sandbox.wait_for_interval_snapshot()) == ("interval", 3, "train")
    assert sandbox.read_event_snapshots() == []


def test_batched_events_are_each_recorded_in_order(sandbox):
    sandbox.start_daemon("--interval", 0)
    client = sandbox.connect_client()
    client.socket.sendall(b"".join(b'{"event": "mark", "step": %d}\n' % step for step in range(500)))
    client.send_and_confirm("last")
    assert [record["step"] for record in sandbox.read_event_snapshots(trigger="mark")] == list(range(500))


def test_late_ticks_do_not_cause_timer_drift():
    timer = IntervalTimer(100.0, 0.01)
    for _ in range(100_000):
        assert timer.consume_tick(timer.next_tick_time + 0.007)
    assert (timer.next_tick_time, timer.skipped_tick_count) == (pytest.approx(1100.0, abs=1e-9), 0)


def test_every_10_ms_tick_is_recorded_or_counted_as_lost(sandbox):
    daemon = sandbox.start_daemon("--interval", 0.01)
    sandbox.wait_for_interval_snapshot()
    daemon.send_signal(signal.SIGSTOP)
    sandbox.run_sysmon("snapshot")  # Takes at least 0.2 s.
    daemon.send_signal(signal.SIGCONT)
    wait_until(lambda: sum(gap["count"] for gap in sandbox.read_records("gap", lost="snapshots")) >= 15)
    sandbox.stop_daemon(daemon)
    interval_snapshots = sandbox.read_records(trigger="interval")
    first_time = datetime.fromisoformat(interval_snapshots[0]["time"][:-1])
    last_time = datetime.fromisoformat(interval_snapshots[-1]["time"][:-1])
    lost_count = sum(gap["count"] for gap in sandbox.read_records("gap"))
    assert len(interval_snapshots) + lost_count == pytest.approx(
        (last_time - first_time).total_seconds() * 100, abs=10
    )


def test_unmatched_run_end_opens_no_run(sandbox):
    sandbox.start_daemon("--interval", 0)
    for event in ("run_start", "run_end", "run_end"):
        sandbox.connect_client().send_and_confirm(event, run="once")
    assert [record["run"] for record in sandbox.read_event_snapshots()] == ["once", "once", None]
