"""Epochs whose numbers can't be read from the script are labeled in every view."""

import json

from sysmon.protocol import note_codes as notes
from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script

NOTE_TEXT = "Epochs count from this launch"


def test_launch_relative_epochs_are_labeled_in_every_view(sandbox):
    code = """
        for index in range(40, 42):
            for batch in train: step(batch)
        for batch in train: step(batch), 1 / 0
    """
    result = sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, code), env={"SYSMON_QUIET": None}, status=1
    )
    [run] = sandbox.summarize_runs()
    assert run["note_codes"] == [notes.EPOCHS_FROM_LAUNCH]
    assert run["notes"] == []
    assert "in epoch 2 of this launch, train" in run["verdict"]
    assert NOTE_TEXT in result.stderr
    assert NOTE_TEXT in sandbox.run_sysmon("summary").stdout
    assert NOTE_TEXT in sandbox.run_sysmon("compare", sandbox.recording_path, sandbox.recording_path).stdout
    assert "epoch 1 of this launch" in sandbox.run_sysmon("tail", "--all", "--no-follow").stdout
    assert "epoch 2 of this launch" in " ".join(sandbox.run_sysmon("top", "--once").stdout.split())
    sandbox.run_sysmon("report", "-o", "report.html")
    assert NOTE_TEXT in (sandbox.directory / "report.html").read_text()
    assert NOTE_TEXT in sandbox.run_sysmon("export", "--table", "epochs", "-o", "epochs.csv").stderr
    records = map(json.loads, sandbox.run_sysmon("export", "--format", "jsonl").stdout.splitlines())
    note_codes = {tuple(record["note_codes"]) for record in records if record.get("epoch") is not None}
    assert note_codes == {(notes.EPOCHS_FROM_LAUNCH,)}


def test_epoch_numbers_read_from_script_have_no_label(sandbox):
    sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, "for epoch in range(40, 42):\n for batch in train: step(batch)")
    )
    assert sandbox.summarize_runs()[0]["note_codes"] == []
    assert "launch" not in sandbox.run_sysmon("summary").stdout
