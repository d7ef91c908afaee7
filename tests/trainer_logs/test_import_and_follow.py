import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from sysmon.errors import SysmonError
from sysmon.trainer_logs.importer import import_log
from tests.support.sandbox import SYSMON, get_step_table


def format_row(timestamp, row_type, epoch, batch=None, **metrics):
    fields = {"_type": row_type, "epoch": epoch, "iter": batch, "eta": "0:01:00", **metrics}
    text = json.dumps({key: value for key, value in fields.items() if value is not None})
    return f"[{timestamp}][INFO] logging.py:  99: json_stats: {text}\n"


def create_epoch_rows(minute, epoch):
    """Return the rows of 25 training and 10 validation batches. `minute` 0 is after a year rollover."""
    time_prefix = f"12/31 23:{minute}" if minute else "01/01 00:00"
    return [
        format_row(
            f"{time_prefix}:10", "train_iter_", epoch, "10/25", dt=1.0, dt_data=0.0, loss=4.0, gpu_mem="1.5G"
        ),
        format_row(
            f"{time_prefix}:20",
            "train_iter_",
            epoch,
            "20/25",
            dt=3.0,
            dt_data=2.0,
            loss="2",
            norm=float("nan"),
        ),
        format_row(f"{time_prefix}:25", "train_epoch", epoch, dt=99.0, dt_data=99.0, top1_err=40.0, loss=2.5),
        format_row(f"{time_prefix}:50", "val_iter", epoch, "5/10", time_diff=5.0, top1_err=10.0),
        format_row(f"{time_prefix}:59", "val_epoch", epoch, top1_err=45.0),
    ]


LAUNCH_ROWS = create_epoch_rows(59, "1/2") + create_epoch_rows(0, "2/2")
EXPECTED_TABLE = [(epoch, *phase) for epoch in (1, 2) for phase in (("train", 25), ("validate", 10))]


def import_text(sandbox, text, encoding="utf-8"):
    (sandbox.directory / "train.log").write_bytes(text.encode(encoding))
    sandbox.import_stdout = sandbox.run_sysmon("import", "train.log", "-o", sandbox.recording_path).stdout
    return sandbox.summarize_runs()


@pytest.mark.parametrize(("line_terminator", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_import_of_slowfast_log_gives_epochs_durations_and_metrics(sandbox, line_terminator, encoding):
    [run] = import_text(sandbox, "".join(LAUNCH_ROWS).replace("\n", line_terminator), encoding)
    assert (run["status"], get_step_table(run), run["duration_seconds"]) == ("finished", EXPECTED_TABLE, 119)
    train_phase, validate_phase = run["epochs"][0]["phases"]
    assert train_phase["metrics"] == {"loss": 2.5, "top1_err": 40, "gpu_mem": 1.5, "norm": "NaN"}
    assert (train_phase["data_wait_percent"], train_phase["step_mean_seconds"]) == (50, 2)
    assert (validate_phase["metrics"], validate_phase["data_wait_seconds"]) == ({"top1_err": 45}, None)


def test_import_separates_launches_and_skips_truncated_and_duplicate_lines(sandbox):
    first_launch_rows = create_epoch_rows(50, "1/2")[:2]
    truncated_rows = [
        LAUNCH_ROWS[0][:70] + LAUNCH_ROWS[0],
        LAUNCH_ROWS[0],
        LAUNCH_ROWS[1][:90] + "\n",
        *LAUNCH_ROWS[1:],
    ]
    runs = import_text(
        sandbox,
        "".join(
            first_launch_rows + truncated_rows + create_epoch_rows(0, "7/9") + create_epoch_rows(0, "9/9")[:1]
        ).rstrip(),
    )
    assert [(run["status"], get_step_table(run)) for run in runs] == [
        ("unknown", [(1, "train", 20)]),
        ("finished", EXPECTED_TABLE),
        ("unknown", [(7, "train", 25), (7, "validate", 10), (9, "train", 10)]),
    ]
    assert "skipped 2 " in sandbox.import_stdout


def test_import_of_detectron_log_needs_no_epochs_types_or_timestamps(sandbox):
    lines = [
        f'json_stats: {{"iter": {step}, "loss": "{step / 20}", "time": "0.5"}}\n' for step in (0, 20, 40)
    ]
    [run] = import_text(sandbox, "".join(lines))
    assert get_step_table(run) == [(None, "train", 41)]
    assert run["last"]["step"] == 40
    assert run["duration_seconds"] == approx(20.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_import_without_stats_lines_fails_and_writes_no_file(sandbox, encoding):
    stats_row = LAUNCH_ROWS[0] if encoding == "utf-16" else ""
    (sandbox.directory / "train.log").write_text("loss 3\n" + stats_row, encoding)
    result = sandbox.run_sysmon("import", "train.log", "-o", "x", status=1)
    assert "no `json_stats: {...}` lines in UTF-8" in result.stderr
    assert not (sandbox.directory / "x").exists()


def test_import_does_not_overwrite_existing_output(sandbox):
    import_text(sandbox, "".join(LAUNCH_ROWS))
    assert (
        "already exists"
        in sandbox.run_sysmon("import", "train.log", "-o", sandbox.recording_path, status=1).stderr
    )


def test_follow_tags_command_run_from_end_of_existing_log(sandbox):
    (sandbox.directory / "train.log").write_text("".join(create_epoch_rows(50, "5/9")))
    writer_command = sandbox.write_script(f"""
        for line in {LAUNCH_ROWS!r}:
            for half in (line[:60], line[60:]):
                print(half, end="", file=open("train.log", "a"))
    """)
    stderr = sandbox.run(*SYSMON, "run", "--follow", "train.log", "--", *writer_command).stderr
    assert stderr == "sysmon: train.log: INFO nonfinite_metric: norm became NaN by epoch 1 train step 25.\n"
    [run] = sandbox.summarize_runs()
    assert (run["status"], get_step_table(run)) == ("finished", EXPECTED_TABLE)
    assert sandbox.wait_for_record(trigger="phase_end", epoch=2)["job"]["cpu_seconds"] is not None


def test_follow_waits_for_log_and_reopens_replaced_file(sandbox):
    sandbox.start_daemon("--follow", "train.log", "--interval", 0.05)
    for epoch, lines in enumerate((LAUNCH_ROWS[:2], LAUNCH_ROWS[5:6]), 1):
        (sandbox.directory / "next").write_text("".join(lines))
        (sandbox.directory / "next").rename(sandbox.directory / "train.log")
        assert (
            sandbox.wait_for_record(trigger="interval", epoch=epoch, phase="train")["progress"]["batches"]
            == 25
        )


def test_follow_warns_once_about_log_without_stats_lines(sandbox):
    stderr = sandbox.run_sysmon("run", "--follow", "out.log", "--", "sh", "-c", "echo loss > out.log").stderr
    assert stderr.count("no `json_stats: {...}` lines were appended to") == 1


FIELD_VALUES = st.one_of(
    st.none(), st.floats(), st.integers(), st.text(max_size=5), st.sampled_from(["3/5", "0/0", "9" * 15])
)
ROW_TYPES = st.sampled_from(["train_iter", "train_epoch", "val_iter", "test_final", None])
TIMESTAMPS = st.sampled_from(
    ["02/29 00:00:00", "99/99 99:99:99", "0001-01-01 00:00:00", "9999-12-31 00:00:00", ""]
)


@given(st.lists(st.tuples(TIMESTAMPS, ROW_TYPES, FIELD_VALUES, FIELD_VALUES, FIELD_VALUES), max_size=8))
def test_import_of_arbitrary_rows_does_not_crash(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("log")
    (directory / "log").write_text(
        "".join(format_row(*line[:4], dt=line[4], dt_data=line[4], loss=line[4]) for line in rows)
    )
    try:
        assert import_log(str(directory / "log"), str(directory / "out.json")).run_count > 0
    except SysmonError as error:
        assert "has no `json_stats" in str(error)
