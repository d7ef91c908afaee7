from sysmon.views.field_reference import render_field_reference
from tests.support.field_validation import find_unlisted_fields
from tests.support.sandbox import ROOT, SYSMON


def test_field_reference_matches_catalog():
    assert (ROOT / "docs/fields.md").read_text() == render_field_reference(), "run `make docs`"


def test_catalog_lists_every_recorded_field(sandbox, mock_gpus):
    job = sandbox.write_script("""
        with sysmon.Run("r", epochs=1, config={"lr": 1}) as run, run.epoch(0), run.phase("a"), run.phase("b"):
            run.step({"loss": 1.0}, samples=2)
            run.emit("mark", metrics={"top1": 1})
    """)
    sandbox.run(*SYSMON, "run", "--", *job)
    assert {record["type"] for record in sandbox.read_records()} >= {
        "header",
        "hardware",
        "snapshot",
        "event",
    }
    assert set().union(*map(find_unlisted_fields, sandbox.read_records())) == set()


def test_unlisted_field_is_detected_at_any_depth():
    snapshot = {"type": "snapshot", "job": {"ranks": [{"rank": 0, "new": 1}]}, "config": {"any": 1}}
    assert find_unlisted_fields(snapshot) == {"snapshot.job.ranks.new"}
    assert find_unlisted_fields({"type": "hardware", "os": {"name": "", "new": 1}}) == {"hardware.os.new"}
