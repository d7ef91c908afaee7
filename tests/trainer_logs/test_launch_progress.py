"""Logs of SlowFast's AVA meter, logs with only epoch rows, and test launches, imported and followed."""

import json

import pytest
from pytest import approx

from sysmon.trainer_logs.event_translator import LogTranslator
from tests.support.sandbox import SYSMON, get_step_table


def format_row(row_type, timestamp=None, **fields):
    prefix = f"[03/04 {timestamp}][INFO] " if timestamp else ""
    return f"{prefix}json_stats: {json.dumps({'_type': row_type, **fields})}\n"


def create_pycls_phase_rows(phase, epoch, error):
    """Return the rows of a phase with 20 steps. The first step takes 2 s, and each other step 0.1 s."""
    rows = [
        format_row(
            f"{phase}_iter", epoch=epoch, iter=f"{step}/20", time_avg=(1.9 + 0.1 * step) / step, time_diff=0.1
        )
        for step in (5, 10, 15, 20)
    ]
    return [*rows, format_row(f"{phase}_epoch", epoch=epoch, time_avg=0.195, time_epoch=3.9, error=error)]


def create_slowfast_test_rows(minute, accuracy):
    rows = [
        format_row(None, f"{minute}:0{step}", split="test_iter", cur_iter=step, time_diff=1)
        for step in (1, 2)
    ]
    return [*rows, format_row(None, f"{minute}:03", split="test_final", accuracy=accuracy)]


def import_rows(sandbox, rows):
    (sandbox.directory / "train.log").write_text("".join(rows))
    sandbox.run_sysmon("import", "train.log", "-o", sandbox.recording_path)
    return sandbox.summarize_runs()


def follow_rows(sandbox, rows):
    (sandbox.directory / "rows").write_text("".join(rows))
    sandbox.run(*SYSMON, "run", "--follow", "train.log", "--", "sh", "-c", "cat rows >> train.log")
    return sandbox.summarize_runs()


def get_metric_by_phase(runs, metric):
    """Return, for each run, a `(phase, value)` pair for each phase that has `metric`."""
    return [
        [
            (phase["phase"], phase["metrics"][metric])
            for epoch in run["epochs"]
            for phase in epoch["phases"]
            if metric in phase["metrics"]
        ]
        for run in runs
    ]


parametrize_import_and_follow = pytest.mark.parametrize("read_rows", [import_rows, follow_rows])
EPOCH_ROWS = [
    format_row("train_epoch", f"{hour}:00:{epoch}0", epoch=f"{epoch}/3", loss=hour + epoch)
    for hour, epoch_count in ((10, 1), (11, 2), (12, 3))
    for epoch in range(1, epoch_count + 1)
]


@parametrize_import_and_follow
def test_cur_epoch_field_sets_epoch(sandbox, read_rows):
    rows = [
        format_row(
            "train_iter", f"10:0{epoch}:{step}", cur_epoch=f"{epoch}/2", cur_iter=str(step), dt=1, loss=1
        )
        for epoch in (1, 2)
        for step in (10, 20)
    ]
    rows.append(format_row("val_epoch", "10:02:30", cur_epoch="2", map=0.3))
    rows.append(format_row(None, "10:02:50", mode="test", map=0.4))
    [run] = read_rows(sandbox, rows)
    assert run["status"] == "finished"
    assert get_step_table(run) == [(1, "train", 20), (2, "train", 20), (2, "validate", 0), (2, "test", 0)]
    assert [phase["metrics"] for phase in run["phases"]] == [{"loss": 1}, {"map": 0.3}, {"map": 0.4}]


@parametrize_import_and_follow
def test_launches_with_only_epoch_rows_are_separate_runs(sandbox, read_rows):
    runs = read_rows(sandbox, EPOCH_ROWS)
    assert [[loss for _, loss in run] for run in get_metric_by_phase(runs, "loss")] == [
        [11],
        [12, 13],
        [13, 14, 15],
    ]
    assert [run["status"] for run in runs] == ["unknown", "unknown", "finished"]


def test_time_between_launches_is_excluded_from_epochs(sandbox):
    runs = import_rows(sandbox, EPOCH_ROWS[1:])
    assert [[epoch["duration_seconds"] for epoch in run["epochs"]] for run in runs] == [[10] * 2, [10] * 3]
    assert [run["duration_seconds"] for run in runs] == [20, 30]


def test_follow_estimates_first_epoch_duration_from_second():
    translator = LogTranslator("train.log", is_live=True)
    assert translator.translate_chunk(EPOCH_ROWS[3].encode()) == []
    events = translator.translate_chunk(EPOCH_ROWS[4].encode())
    start_times = [event.time for event in events if event.event == "phase_start"]
    end_times = [event.time for event in events if event.event == "phase_end"]
    assert end_times[0] > start_times[0]
    assert end_times[0] - start_times[0] == approx(end_times[1] - start_times[1], abs=1e-6)


def test_follow_records_single_epoch_row_at_command_exit(sandbox):
    assert get_metric_by_phase(follow_rows(sandbox, EPOCH_ROWS[:1]), "loss") == [[("train", 11)]]


def test_evaluation_launch_has_separate_duration_and_step_time(sandbox):
    [run] = import_rows(sandbox, create_pycls_phase_rows("test", "1/50", 20))
    [phase] = run["phases"]
    assert (run["status"], run["duration_seconds"]) == ("finished", approx(3.9, abs=0.002))
    assert phase["steps"] == 20
    assert phase["step_median_seconds"] == approx(0.1, 0.03)
    assert phase["metrics"] == {"error": 20}


@parametrize_import_and_follow
def test_pycls_test_launches_are_separate_from_training_and_each_other(sandbox, read_rows):
    rows = create_pycls_phase_rows("test", "1/2", 90)
    for epoch in (1, 2):
        for phase in ("train", "test", "test_ema"):
            rows += create_pycls_phase_rows(phase, f"{epoch}/2", epoch)
    rows += create_pycls_phase_rows("test", "1/2", 30) + create_pycls_phase_rows("test", "1/2", 40)
    rows += create_pycls_phase_rows("train", "1/2", 0)[:2] + create_pycls_phase_rows("test", "1/2", 50)
    runs = read_rows(sandbox, rows)
    assert get_metric_by_phase(runs, "error") == [
        [("test", 90)],
        [(phase, epoch) for epoch in (1, 2) for phase in ("train", "test", "test_ema")],
        [("test", 30)],
        [("test", 40)],
        [],
        [("test", 50)],
    ]
    assert [run["status"] for run in runs] == ["finished"] * 4 + ["unknown", "finished"]


@parametrize_import_and_follow
@pytest.mark.parametrize(("minute", "run_count"), [("10:00", 2), ("11:00", 3)])
def test_slowfast_test_joins_only_directly_preceding_training(sandbox, read_rows, minute, run_count):
    training = format_row("train_epoch", "09:59:50", epoch="1/1", loss=1)
    runs = read_rows(
        sandbox, [training, *create_slowfast_test_rows(minute, 70), *create_slowfast_test_rows("12:00", 80)]
    )
    assert [run["status"] for run in runs] == ["finished"] * run_count
    assert get_metric_by_phase(runs, "accuracy")[-2:] == [[("test", 70)], [("test", 80)]]


def test_duplicate_rank_rows_and_mid_epoch_validation_add_no_steps(sandbox):
    rows = [
        format_row(row_type, f"10:00:{second}", epoch="1/1", iter=batch, dt=dt, loss=float("nan"))
        for row_type, second, batch in (
            ("train_iter", 10, "10/20"),
            ("val_iter", 15, "5/5"),
            ("train_iter", 25, "20/20"),
        )
        for dt in (1.0, 1.1)
    ]
    [run] = import_rows(sandbox, rows)
    assert (run["status"], get_step_table(run)) == ("finished", [(1, "train", 20), (1, "validate", 5)])
