"""The record types agree with the field catalog and with real output, and mypy enforces them."""

import json
import re
import sys
import textwrap
from collections import defaultdict
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import sysmon
from sysmon.analysis.model.finding import SEVERITIES
from sysmon.protocol.event_names import TIMED_EVENTS
from sysmon.schema.fields import load_catalog
from sysmon.schema.record_types import literals
from sysmon.schema.record_types.comparison import ComparisonDocument
from sysmon.schema.record_types.control import DoctorDocument, ErrorReply, StatusDocument, TriggersReply
from sysmon.schema.record_types.finding import Evidence
from sysmon.schema.record_types.records import Record, SnapshotRecord
from sysmon.schema.record_types.summary import SummaryDocument
from sysmon.schema.record_validation import find_record_violations, find_violations
from sysmon.schema.records import RECORD_TYPES
from tests.support.sandbox import ROOT

RECORDINGS = sorted((ROOT / "tests/analysis/recordings").iterdir())
TRAINING_SCRIPT = """
    with sysmon.Run("typed", epochs=2, config={"optimizer": {"lr": 0.1}}) as run:
        for epoch in range(2):
            with run.epoch(epoch), run.phase("train"), run.phase("inner"):
                for _ in run.batches(range(3)):
                    run.step({"loss": float("nan") if epoch else 1.0}, samples=2)
                run.log({"accuracy": 0.5})
                run.emit("custom", metrics={"top1": 1})
        for _ in range(200):  # Above the rate limit, so that records have `transitions`.
            with run.phase("short"):
                run.step()
"""


def list_union_members(annotation):
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def collect_field_types(annotation, path, field_types):
    """Add the types of all fields below `annotation` to `field_types`, by section path and field name."""
    for member in list_union_members(annotation):
        if is_typeddict(member) and member is not Evidence:  # Each rule adds its own evidence keys.
            for name, field_type in get_type_hints(member).items():
                field_types[path][name].update(list_union_members(field_type))
                collect_field_types(field_type, f"{path}.{name}", field_types)
        elif get_origin(member) in (list, dict):
            collect_field_types(get_args(member)[-1], path, field_types)


def get_record_field_types():
    field_types = defaultdict(lambda: defaultdict(set))
    for record_class in get_args(Record):
        [record_type] = get_args(get_type_hints(record_class)["type"])
        collect_field_types(record_class, record_type, field_types)
    return {path: dict(fields) for path, fields in field_types.items()}


def get_catalog_fields():
    fields = defaultdict(dict)
    for section in load_catalog():
        for path in RECORD_TYPES if section.field_paths == ["*"] else section.field_paths:
            fields[path] |= {field.name: field for field in section.fields}
    return dict(fields)


FIELD_TYPES = get_record_field_types()
CATALOG = get_catalog_fields()


def list_typed_catalog_fields():
    return [
        (f"{path}.{name}", field, FIELD_TYPES[path][name] - {NoneType})
        for path, fields in CATALOG.items()
        for name, field in fields.items()
        if name in FIELD_TYPES[path]
    ]


def find_undeclared_keys(value, annotation, path):
    """Yield the keys that the validator accepts only because a later version might have added them."""
    members = [member for member in list_union_members(annotation) if member is not Evidence]
    for member in (member for member in members if not any(find_violations(value, member, path))):
        if is_typeddict(member):
            field_types = get_type_hints(member)
            yield from (f"{path}.{key}" for key in value.keys() - field_types.keys())
            for key in value.keys() & field_types.keys():
                yield from find_undeclared_keys(value[key], field_types[key], f"{path}.{key}")
        elif get_origin(member) in (list, dict):
            for entry in value.values() if isinstance(value, dict) else value:
                yield from find_undeclared_keys(entry, get_args(member)[-1], path)


def assert_matches_type(document, document_type):
    assert list(find_violations(document, document_type, "document")) == []
    assert list(find_undeclared_keys(document, document_type, "document")) == []


def assert_records_are_valid(records):
    assert {violation for record in records for violation in find_record_violations(record)} == set()
    assert {key for record in records for key in find_undeclared_keys(record, Record, "record")} == set()


def test_every_catalog_field_has_a_type():
    untyped = {
        f"{path}.{name}"
        for path, fields in CATALOG.items()
        for name in fields
        if name not in FIELD_TYPES.get(path, ())
    }
    assert untyped == set()


def test_every_typed_field_is_in_the_catalog():
    """A section without a table of its own has its keys in the description of its field."""
    unlisted = set()
    for path, field_types in FIELD_TYPES.items():
        if path in CATALOG:
            listed_names = CATALOG[path].keys()
        elif path == "summary.phases.events":
            listed_names = FIELD_TYPES["summary.events"].keys()
        else:
            parent_path, _, name = path.rpartition(".")
            listed_names = re.findall(r"`(\w+)`", CATALOG[parent_path][name].description)
        unlisted |= {f"{path}.{name}" for name in field_types if name not in listed_names}
    assert unlisted == set()


def test_fields_with_a_unit_are_numeric_and_bytes_are_integers():
    mismatches = {}
    for path, field, field_types in list_typed_catalog_fields():
        allowed_types = {int} if field.unit == "bytes" else {int, float, list[float | None]}
        if field.unit and not field_types <= allowed_types:
            mismatches[path] = field_types
    assert mismatches == {}


def test_literal_values_are_those_in_the_catalog():
    compared_paths = []
    for path, field, field_types in list_typed_catalog_fields():
        values = {
            value for member in field_types if get_origin(member) is Literal for value in get_args(member)
        }
        # `type` has no list of values, and a rank's `status` refers to that of `end`.
        if values and field.name != "type" and path != "snapshot.job.ranks.status":
            assert values <= set(re.findall(r"`(\w+)`", field.description)), path
            compared_paths.append(path)
    assert {"gap.lost", "summary.status", "snapshot.gpus.fault", "finding.severity"} <= set(compared_paths)


def test_literal_aliases_match_the_runtime_constants():
    assert get_args(literals.Severity) == SEVERITIES
    assert get_args(literals.TimedEventName) == TIMED_EVENTS


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_stored_recordings_match_the_types(path):
    records = list(sysmon.read(path))
    for record in records:
        if record["type"] == "snapshot":
            record.setdefault("filesystems", None)  # Removed from some of these files.
    assert_records_are_valid(records)


def test_summary_and_compare_output_match_the_types(sandbox):
    assert_matches_type({"runs": sandbox.summarize_runs(*RECORDINGS)}, SummaryDocument)
    comparison = sandbox.run_sysmon("compare", "--json", RECORDINGS[0], RECORDINGS[1]).stdout
    assert_matches_type(json.loads(comparison), ComparisonDocument)


def test_live_recording_and_its_summary_match_the_types(sandbox, mock_gpus):
    sandbox.run_sysmon("run", "--", *sandbox.write_script(TRAINING_SCRIPT))
    records = sandbox.read_records()
    assert {record["type"] for record in records} >= RECORD_TYPES - {"gap"}
    assert any("transitions" in record for record in records)
    assert_records_are_valid(records)
    assert_matches_type(json.loads(sandbox.run_sysmon("summary", "--json").stdout), SummaryDocument)
    snapshot = json.loads(sandbox.run_sysmon("snapshot").stdout)
    assert snapshot["gpus"]
    assert_matches_type(snapshot, SnapshotRecord)


def test_control_replies_match_the_types(sandbox):
    daemon = sandbox.start_daemon()
    client = sandbox.connect_client()
    client.send_and_confirm("epoch_start", run="typed", epoch=0)
    client.send(ask="on", id=1)
    assert_matches_type(client.read_reply(), TriggersReply)
    assert_matches_type(client.send_request("phase_start"), ErrorReply)
    status = json.loads(sandbox.run_sysmon("status", "--json").stdout)
    assert status["runs"][0]["ranks"]
    assert_matches_type(status, StatusDocument)
    assert_matches_type(json.loads(sandbox.run_sysmon("doctor", "--json").stdout), DoctorDocument)
    sandbox.stop_daemon(daemon)
    assert_records_are_valid(sandbox.read_records())
    assert_matches_type({"runs": sandbox.summarize_runs()}, SummaryDocument)


def test_mypy_rejects_mistyped_fields(sandbox):
    pytest.importorskip("mypy", reason="needs the lint extra")
    source = textwrap.dedent("""
        from sysmon.schema.record_types.records import Record

        def read_fields(record: Record, key: str) -> int | None:
            record.get("job")  # rejected
            if record["type"] != "snapshot":
                return None
            record["epoc"]  # rejected
            record.get("epoc")  # rejected
            record.get(key)  # rejected
            record.get("progress", {}).get("bach")  # rejected
            record["step"] = "1"  # rejected
            if record["end"]["status"] == "kiled":  # rejected
                return None
            return record.get("progress", {}).get("batch")
    """)
    (path := sandbox.directory / "consumer.py").write_text(source)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={sandbox.directory / 'cache'}"]
    output = sandbox.run(sys.executable, "-m", "mypy", *options, path, cwd=ROOT, status=1).stdout
    expected_lines = {number for number, line in enumerate(source.splitlines(), 1) if "# rejected" in line}
    assert set(map(int, re.findall(r"consumer\.py:(\d+): error", output))) == expected_lines, output
