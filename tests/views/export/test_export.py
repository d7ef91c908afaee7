"""`sysmon export`: each format is read back with the library that consumes it."""

import csv
import json

import duckdb
import pandas
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sysmon
from tests.support.simulated_run import SimulatedRun
from tests.support.simulated_run_files import write_simulated_run


def export_recording(sandbox, source_path, output_format, *options):
    output_path = sandbox.directory / f"out.{output_format}"
    sandbox.run_sysmon("export", source_path, "--format", output_format, "-o", output_path, *options)
    return output_path


def export_data_frame(sandbox, source_path, output_format, *options):
    read_table = {"csv": pandas.read_csv, "parquet": pandas.read_parquet}[output_format]
    return read_table(export_recording(sandbox, source_path, output_format, *options))


def test_json_is_one_document_and_jsonl_is_recording(sandbox, recording_path):
    records = list(sysmon.read(recording_path))
    assert json.loads(export_recording(sandbox, recording_path, "json").read_text()) == records
    assert list(sysmon.read(export_recording(sandbox, recording_path, "jsonl"))) == records


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_flat_formats_are_typed_include_late_columns_and_match_summary(
    sandbox, recording_path, output_format
):
    table = export_data_frame(sandbox, recording_path, output_format)
    [run] = sandbox.summarize_runs(recording_path)
    assert table["job.memory_peak_bytes"].max() == run["memory_peak_bytes"]
    assert table[table.type == "activity"].samples.sum() == run["samples"]
    assert set(table["metrics.late"].dropna()) == {7}
    assert set(table["metrics.top1"].dropna()) == {70, 71, 72}
    assert table["cpu.per_core_percent.0"].dtype == float
    ranks = (
        export_data_frame(sandbox, recording_path, output_format, "--table", "ranks")
        .groupby("rank")[["steps", "step_seconds"]]
        .sum()
    )
    assert ranks.steps.tolist() == [rank["steps"] for rank in run["ranks"]]
    assert (ranks.step_seconds / ranks.steps).tolist() == pytest.approx(
        [rank["step_mean_seconds"] for rank in run["ranks"]], 0.1
    )
    epochs = export_data_frame(
        sandbox, recording_path, output_format, "--table", "epochs", "--phase", "train"
    )
    assert epochs.samples_per_second.tolist() == [
        epoch["phases"][0]["samples_per_second"] for epoch in run["epochs"]
    ]


def test_parquet_column_types_are_read_by_duckdb(sandbox, recordings_directory):
    output_path = export_recording(sandbox, recordings_directory / "healthy.json", "parquet")
    column_types = dict(row[:2] for row in duckdb.sql(f"describe select * from '{output_path}'").fetchall())
    names = (
        "time",
        "epoch",
        "phase",
        "job.memory_bytes",
        "job.cpu_limit_cores",
        "metrics.top1",
        "job.memory_is_upper_bound",
    )
    expected = ["TIMESTAMP WITH TIME ZONE", "BIGINT", "VARCHAR", "BIGINT", "DOUBLE", "DOUBLE", "BOOLEAN"]
    assert [column_types[name] for name in names] == expected
    assert duckdb.sql(f"""select max("config.seed") from '{output_path}'""").fetchall() == [(str(2**63),)]


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_column_may_appear_or_change_type_after_many_rows(sandbox, output_format):
    sandbox.start_daemon("--interval", 0)
    client = sandbox.connect_client()
    client.send("run_start", run="a", config={"size": 1})
    for step in range(1500):
        client.send("log", step=step, metrics={"early": step})
    client.send("log", metrics={"late": "Infinity"})
    client.send_and_confirm("run_start", run="b", config={"size": "large"})
    table = export_data_frame(sandbox, sandbox.recording_path, output_format)
    assert table["metrics.early"].count() == 1500
    assert table["metrics.late"].max() == float("inf")
    assert table["config.size"].dropna().tolist() == ["1", "large"]


def test_filters_select_steps_by_their_epoch_and_phase(sandbox, recordings_directory):
    table = export_data_frame(
        sandbox, recordings_directory, "csv", "--run", "net", "--epoch", "1-", "--phase", "train"
    )
    assert set(table.epoch) == {1, 2}
    assert set(table.phase) == {"train"}
    assert table.run_id.nunique() == 3
    assert table[table.type == "activity"].samples.sum() == 2 * 32 * 4
    healthy_table = export_data_frame(sandbox, recordings_directory / "healthy.json", "csv", "--run", "net")
    assert healthy_table.trigger[0] == "run_start"  # This record precedes the naming of the run.


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (["-f", "csv", "--run", "nets"], "No run has the name or id 'nets'. Available runs: net"),
        (["-f", "csv", "--epoch", "5-2"], "expected epoch numbers or ranges, such as 3"),
        (["-f", "json", "--phase", "Train", "-o", "x"], "No data matches"),
        (["-f", "trace", "--epoch", "9", "-o", "x"], "No data matches"),
        (["-f", "parquet"], "Pass a path to `--output`"),
        (["-f", "logdir", "-o", "."], "is not empty"),
        (["-f", "csv", "-o", "runtime"], "Is a directory"),
    ],
)
def test_invalid_options_are_reported_and_create_no_file(
    sandbox, recordings_directory, options, expected_text
):
    result = sandbox.run_sysmon("export", recordings_directory / "healthy.json", *options, status=None)
    assert result.returncode != 0, result.stderr
    assert expected_text in result.stderr, result.stderr
    assert [path.name for path in sandbox.directory.iterdir()] == ["runtime"]


def test_tensorboard_has_system_metrics_by_step_and_training_metrics_by_epoch(sandbox, recording_path):
    [directory] = export_recording(sandbox, recording_path, "tensorboard").iterdir()
    [run] = sandbox.summarize_runs(recording_path)
    events = EventAccumulator(str(directory)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("Train/loss")] == [(0, 3), (1, 2), (2, 1)]
    assert [(event.step, event.value) for event in events.Scalars("Val/top1")] == [(0, 70), (1, 71), (2, 72)]
    memory_peaks = events.Scalars("System/memory_peak_bytes")
    assert max(event.value for event in memory_peaks) == pytest.approx(run["memory_peak_bytes"])
    assert memory_peaks[0].step == 0
    assert memory_peaks[-1].step == 24
    assert ("System/gpu1/power_watts" in events.Tags()["scalars"]) == (recording_path.stem == "two_ranks")


def load_tensorboard_events(sandbox, source_path):
    [directory] = export_recording(sandbox, source_path, "tensorboard").iterdir()
    return EventAccumulator(str(directory)).Reload()


def test_tensorboard_steps_increase_strictly_and_include_every_snapshot(sandbox, recording_path):
    events = load_tensorboard_events(sandbox, recording_path)
    for tag in events.Tags()["scalars"]:
        steps = [event.step for event in events.Scalars(tag)]
        assert steps == sorted(set(steps)), tag
    snapshots = [
        record for record in sandbox.read_records("snapshot", file=recording_path) if record["run_id"]
    ]
    assert len(events.Scalars("System by time/host_memory_bytes")) == len(snapshots)


def test_tensorboard_has_point_for_each_snapshot_of_run_without_steps(sandbox):
    simulation = SimulatedRun()
    simulation.advance_time(5)
    simulation.emit("run_end")
    events = load_tensorboard_events(sandbox, write_simulated_run(sandbox, simulation))
    steps = [event.step for event in events.Scalars("System/memory_bytes")]
    assert steps == [0, 1000, 2000, 3000, 4000, 5000, 5001]


def test_tensorboard_has_throughput_step_time_and_data_wait(sandbox):
    simulation = SimulatedRun().run_epochs(
        range(2), steps=20, seconds=0.125, data_wait_seconds=0.025, samples=8
    )
    with simulation.open_span("phase", "train"):
        simulation.run_steps(4, 0.25)
    simulation.emit("run_end")
    events = load_tensorboard_events(sandbox, write_simulated_run(sandbox, simulation))
    expected = {"samples_per_second": 64, "steps_per_second": 8, "step_mean_seconds": 0.125}
    for name, value in (expected | {"data_wait_percent": 20}).items():
        by_epoch = {event.step: event.value for event in events.Scalars(f"Train performance/{name}")}
        assert by_epoch == pytest.approx({0: value, 1: value})
    assert events.Scalars("Train outside epochs performance/steps_per_second")[0].value == 4
    for name, value in (expected | {"data_wait_mean_seconds": 0.025}).items():
        scalars = events.Scalars(f"Train step performance/{name}")
        values = [scalar.value for scalar in scalars if scalar.step <= 40]
        assert values == pytest.approx([value] * 7)


def test_trace_has_counters_and_phases_nested_in_epochs_for_each_rank(sandbox, recording_path):
    events = json.loads(export_recording(sandbox, recording_path, "trace").read_text())["traceEvents"]
    [run] = sandbox.summarize_runs(recording_path)
    thread_ids = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert sorted(thread_ids) == [f"rank {rank['rank']}" for rank in run["ranks"]]
    for thread_id in thread_ids.values():
        thread_events = [event for event in events if event.get("tid") == thread_id]
        epochs = [event for event in thread_events if event.get("cat") == "epoch"]
        phases = [event for event in thread_events if event.get("cat") == "phase"]
        assert [span["name"] for span in phases] == ["train", "validate"] * 3
        for span in phases:
            epoch_span = epochs[span["args"]["epoch"]]
            assert (
                epoch_span["ts"]
                <= span["ts"]
                <= span["ts"] + span["dur"]
                <= epoch_span["ts"] + epoch_span["dur"]
            )
    if len(thread_ids) == 1:
        train_seconds = sum(event["dur"] for event in events if event["name"] == "train") / 1e6
        assert train_seconds == pytest.approx(run["phases"][0]["duration_seconds"], abs=0.002)
    peaks = [event["args"]["value"] for event in events if event["name"] == "memory_peak_bytes"]
    assert max(peaks) == run["memory_peak_bytes"]
    assert ("killed" in {event["name"] for event in events if event["ph"] == "i"}) == (
        recording_path.stem == "killed"
    )


def test_logdir_has_config_steps_and_each_group(sandbox, recording_path):
    directory = export_recording(sandbox, recording_path, "logdir")
    [run] = sandbox.summarize_runs(recording_path)
    assert sorted(path.name for path in directory.iterdir()) == ["acc.csv", "cfg.yaml", "loss.csv"]
    assert yaml.safe_load((directory / "cfg.yaml").read_text()) == run["config"]
    steps = pandas.read_csv(directory / "loss.csv")
    assert steps.samples.sum() == run["samples"]
    assert steps.groupby("epoch").loss.mean().tolist() == [3, 2, 1]
    assert pandas.read_csv(directory / "acc.csv").query("rank == 0").top1.tolist() == [70, 71, 72]


def test_deferred_device_metric_is_exported(sandbox):
    sandbox.start_daemon("--interval", 0)
    sandbox.run_python("""
        class DeviceScalar:
            shape, is_ready, item = (), lambda self: False, lambda self: 5.0
        with sysmon.Run("r") as run, run.phase("train"):
            run.step({"loss": DeviceScalar()})
            run.emit("mark")
    """)
    steps = pandas.read_csv(export_recording(sandbox, sandbox.recording_path, "logdir") / "loss.csv")
    assert steps.steps.sum() == 1
    assert steps.loss.dropna().tolist() == [5]


def test_hostile_names_cause_no_formula_or_path_injection(sandbox, hostile_recording):
    path, hostile_text = hostile_recording
    [run] = sandbox.summarize_runs(path)
    directory = export_recording(sandbox, path, "logdir")
    tensorboard_directory = export_recording(sandbox, path, "tensorboard")
    names = {file.name for file in directory.iterdir()}
    assert len(names) == 9
    assert names > {
        "escape.csv",
        "tmp_escape.csv",
        "loss.csv",
        "loss-2.csv",
        "Acc.csv",
        "acc-2.csv",
        "log.csv",
    }
    assert [
        len(file.relative_to(tensorboard_directory).parts) for file in tensorboard_directory.rglob("events*")
    ] == [2]
    assert yaml.safe_load((directory / "cfg.yaml").read_text()) == run["config"]
    assert list(run["config"]) == [hostile_text]
    for file in (export_recording(sandbox, path, "csv"), *directory.glob("*.csv")):
        cells = {cell for row in csv.reader(file.read_text().splitlines()) for cell in row}
        assert f"'{hostile_text}" in cells
        assert not any(cell.startswith("=") for cell in cells)
    assert hostile_text in set(export_data_frame(sandbox, path, "parquet").run)
