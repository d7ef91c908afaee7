import copy
import operator
from functools import reduce

import pytest

import sysmon
from sysmon.schema.record_guard import MalformedRecordError, RecordGuard
from sysmon.schema.record_validation import find_first_violation
from tests.support.sandbox import ROOT

RECORDS = list(sysmon.read(ROOT / "tests/analysis/recordings/straggler.jsonl.gz"))
SNAPSHOT = next(
    record for record in RECORDS if any("step_histogram" in e for e in record.get("activity", ()))
)
DELETED = object()


def modify_snapshot(path, value):
    record = copy.deepcopy(SNAPSHOT)
    section = reduce(operator.getitem, path[:-1], record)
    if value is DELETED:
        del section[path[-1]]
    else:
        section[path[-1]] = value
    return record


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        (["step"], DELETED, "`snapshot.step` is missing"),
        (["step"], True, "`snapshot.step` has the invalid value True"),
        (["progress", "elapsed_seconds"], 1e308, "elapsed_seconds` is out of range: 1e+308"),
        (["progress", "elapsed_seconds"], 1e-320, "elapsed_seconds` is out of range: 1e-320"),
        (["progress", "elapsed_seconds"], 1e20, "elapsed_seconds` is out of range: 1e+20"),
        (["job", "write_bytes"], 2**63, "`snapshot.job.write_bytes` is out of range"),
        (["time"], "noon", "`snapshot.time` is not an ISO 8601 time: 'noon'"),
        (["type"], 1, "must be an object with a string `type`"),
        (["job", "ranks", 1, "status"], "x", "`snapshot.job.ranks[1].status` has the invalid value 'x'"),
        (["job", "workers"], DELETED, "`snapshot.job.workers` is missing"),
        (["job", "trainer", "memory_bytes"], None, "has a live trainer"),
        (["trigger"], "run_end", "`snapshot.end` is missing"),
        (["progress"], DELETED, "`snapshot.progress` is missing"),
        (["run"], None, "`snapshot.run` is null"),
        (["phases"], ["train"], "`snapshot.phases` has one entry"),
        (["activity", 0, "steps_by_rank"], {"first": 1}, "a rank that is not an integer"),
        (["activity", 0, "step_histogram"], {"long": 1}, "a key that is not a number"),
        (["activity", 0, "metrics"], {"loss": {"mean": "NaN", "weight": 0}}, "weight` is not positive"),
        (
            ["transitions"],
            {"unix_seconds": [1.0], "rank": [], "event": [], "epoch": [], "phase": [], "step": []},
            "columns of different lengths",
        ),
    ],
)
def test_violation_names_the_field(path, value, expected):
    assert expected in find_first_violation([SNAPSHOT, modify_snapshot(path, value)])


def test_keys_and_record_types_of_a_later_version_are_valid():
    assert find_first_violation([modify_snapshot(["job", "new_field"], 1), {"type": "new_type"}]) is None


@pytest.mark.parametrize("value", [1e308, -1e308, 1e-320, "NaN"])
def test_metric_value_has_no_range_limit(value):
    assert find_first_violation([modify_snapshot(["metrics"], {"loss": value})]) is None


def test_guard_returns_the_result_without_validating():
    assert RecordGuard().process_record(lambda record: record["step"], {"type": "snapshot", "step": 3}) == 3


def test_failure_on_an_invalid_record_raises_malformed_record_error():
    with pytest.raises(MalformedRecordError, match=r"snapshot\.step") as raised:
        RecordGuard().process_record(lambda record: record["step"], modify_snapshot(["step"], DELETED))
    assert isinstance(raised.value.__cause__, KeyError)


def test_programming_error_on_valid_records_propagates():
    guard = RecordGuard(lambda: RECORDS)
    with pytest.raises(KeyError, match="stpe"):
        guard.process_record(lambda record: record["stpe"], SNAPSHOT)
    with pytest.raises(KeyError, match="stpe"):
        guard.compute_result(lambda: SNAPSHOT["stpe"])


def test_later_failure_is_attributed_to_an_earlier_record_with_one_scan():
    invalid_record = modify_snapshot(["step"], "1")
    remaining_inputs = iter([invalid_record])
    guard = RecordGuard(lambda: remaining_inputs)
    with pytest.raises(MalformedRecordError, match=r"snapshot\.step"):
        guard.process_record(lambda record: record["step"] - invalid_record["step"], SNAPSHOT)
    with pytest.raises(MalformedRecordError, match=r"snapshot\.step"):
        guard.compute_result(lambda: invalid_record["step"] + 1)


def test_os_error_is_not_attributed_to_an_invalid_record(tmp_path):
    guard = RecordGuard(lambda: [modify_snapshot(["step"], "1")])
    with pytest.raises(FileNotFoundError):
        guard.compute_result((tmp_path / "absent").read_text)


def test_importing_the_guard_does_not_load_the_record_types(sandbox):
    result = sandbox.run_python("""
        import sysmon.schema.record_guard
        print([name for name in sys.modules if "record_types" in name])
    """)
    assert result.stdout == "[]\n"
