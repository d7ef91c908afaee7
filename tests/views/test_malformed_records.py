"""Malformed records are skipped or reported, and programming errors propagate."""

import orjson
import pytest

import sysmon
from sysmon import formatting
from sysmon.analysis.offline import node_run, time_series
from sysmon.analysis.offline.loader import guard_recordings, load_runs
from sysmon.views.tail import format_record
from sysmon.views.top.app import TopApp
from tests.support.sandbox import ROOT
from tests.support.simulated_run import SimulatedRun
from tests.support.simulated_run_files import write_simulated_run

# A simulated run omits required fields, so it would not pass validation.
VALID_RECORDING_PATH = str(ROOT / "tests/analysis/recordings/straggler.jsonl.gz")


def create_finished_run():
    simulation = SimulatedRun().run_epochs([0])
    simulation.emit("run_end")
    return simulation


def encode_records(records):
    return b"".join(orjson.dumps(record) + b"\n" for record in records)


def raise_key_error(*arguments):
    raise KeyError("injected")


def test_tail_prints_time_and_type_of_record_with_boolean_run(sandbox):
    simulation = create_finished_run()
    record = simulation.records[0]
    record["run"] = True
    path = write_simulated_run(sandbox, simulation)
    lines = sandbox.run_sysmon("tail", "--all", "--no-follow", path).stdout.splitlines()
    assert f"{record['time']}  {record['type']}" in lines
    assert "Finished" in lines[-1]


def test_tail_propagates_programming_error(monkeypatch):
    record = next(record for record in sysmon.read(VALID_RECORDING_PATH) if record["type"] == "snapshot")
    monkeypatch.setattr(formatting, "format_position", raise_key_error)
    with pytest.raises(KeyError, match="injected"):
        format_record(record)


@pytest.mark.parametrize(
    ("module", "function_name"), [(time_series, "extract_snapshot_metrics"), (node_run, "summarize_ranks")]
)
def test_loader_propagates_programming_error(monkeypatch, module, function_name):
    monkeypatch.setattr(module, function_name, raise_key_error)
    with pytest.raises(KeyError, match="injected"):
        load_runs([VALID_RECORDING_PATH], with_time_series=True)


def test_top_propagates_programming_error(monkeypatch):
    monkeypatch.setattr(formatting, "format_bytes", raise_key_error)
    with pytest.raises(KeyError, match="injected"):
        TopApp(VALID_RECORDING_PATH).show_dashboard(once=True)


def test_malformed_record_is_skipped_by_summary_and_top(sandbox):
    records = list(sysmon.read(VALID_RECORDING_PATH))
    next(record for record in records if record.get("activity"))["activity"] = 5
    sandbox.recording_path.write_bytes(encode_records(records))
    result = sandbox.run_sysmon("summary")
    assert (
        "skipped 1 malformed record(s). First error: `snapshot.activity` has the invalid value 5"
        in result.stderr
    )
    assert "Finished" in result.stdout
    assert "step 150" in sandbox.run_sysmon("top").stdout


def set_numeric_rank_phase(record):
    for rank in record["job"]["ranks"]:
        rank["phase"] = 1


def set_subnormal_step_count(record):
    for entry in record.get("activity", ()):
        entry["steps_by_rank"] = dict.fromkeys(entry.get("steps_by_rank", ()), 1e-320)


def set_huge_epoch(record):
    for entry in record.get("activity", ()):
        entry["epoch"] = 2**64 - 1


def encode_modified_recording(modify_snapshot):
    records = list(sysmon.read(VALID_RECORDING_PATH))
    for record in records:
        if record["type"] == "snapshot" and record["job"]:
            modify_snapshot(record)
    return encode_records(records)


@pytest.mark.parametrize(
    ("arguments", "modify_snapshot", "expected_violation"),
    [
        ("summary sysmon.json", set_subnormal_step_count, "has the invalid value 1e-320"),
        ("report sysmon.json -o out", set_subnormal_step_count, "has the invalid value 1e-320"),
        ("export sysmon.json -f parquet -o out", set_huge_epoch, "epoch` is out of range"),
        ("export sysmon.json -f tensorboard -o out", set_huge_epoch, "epoch` is out of range"),
    ],
)
def test_command_reports_invalid_value_that_the_analysis_accepts(
    sandbox, arguments, modify_snapshot, expected_violation
):
    sandbox.recording_path.write_bytes(encode_modified_recording(modify_snapshot))
    stderr = sandbox.run_sysmon(*arguments.split(), status=1).stderr
    assert "sysmon: Cannot process sysmon.json because of a malformed record" in stderr
    assert expected_violation in stderr
    assert "Traceback" not in stderr


def test_summary_accepts_numeric_rank_phase(sandbox):
    sandbox.recording_path.write_bytes(encode_modified_recording(set_numeric_rank_phase))
    assert "1 step 150" in sandbox.run_sysmon("summary").stdout


@pytest.mark.parametrize("elapsed_seconds", [1e308, -(2**62)])
def test_top_accepts_out_of_range_elapsed_seconds(sandbox, elapsed_seconds):
    data = encode_modified_recording(
        lambda record: record["progress"].update(elapsed_seconds=elapsed_seconds)
    )
    sandbox.recording_path.write_bytes(data)
    assert "step 150" in sandbox.run_sysmon("top").stdout


def test_malformed_record_in_pipe_gives_an_error(sandbox):
    sandbox.recording_path.write_bytes(encode_modified_recording(set_subnormal_step_count))
    stderr = sandbox.run_shell("sysmon summary <(cat sysmon.json)", status=1).stderr
    assert "A pipe cannot be read again" in stderr
    assert "Traceback" not in stderr


def test_recordings_guard_propagates_programming_error():
    with pytest.raises(KeyError, match="injected"), guard_recordings([VALID_RECORDING_PATH]):
        raise_key_error()
