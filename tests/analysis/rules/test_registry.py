"""The rule interface: adding a rule, the generated threshold page, and an exception in a rule."""

import json
import logging
import shutil
import subprocess
import sys

import pytest

from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.rule import Detector
from sysmon.analysis.rules import RULES
from sysmon.analysis.run_analyzer import sort_findings
from sysmon.analysis.stream_analyzer import StreamAnalyzer
from sysmon.schema.record_guard import MalformedRecordError, RecordGuard
from sysmon.store.reader import read
from sysmon.views.threshold_reference import render_threshold_reference
from tests.support.sandbox import ROOT
from tests.support.simulated_run import SimulatedRun

RECORDING_PATH = ROOT / "tests/analysis/recordings/input_bound.jsonl.gz"
NEW_RULE_SOURCE = """
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

MIN_EPOCHS = Threshold(2, "count", "One epoch is not many.")


class ManyEpochsDetector(Detector):
    def __init__(self):
        self._epoch_count = 0

    def process_update(self, update, history):
        self._epoch_count += update.event == "epoch_end"

    def detect_finding(self, history):
        if self._epoch_count < MIN_EPOCHS.value:
            return None
        message = f"{self._epoch_count} epochs ended."
        return Finding(RULE.kind, "warning", message, "Train less.", {"epoch_count": self._epoch_count})


RULE = Rule(
    kind="many_epochs",
    description="The run has many epochs.",
    schedule=Schedule.EVERY_SAMPLE,
    detector=ManyEpochsDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("input_bound",),
)
"""


class FailingCheck(Detector):
    def detect_finding(self, history):
        raise ZeroDivisionError("injected")


class FailingUpdate(Detector):
    def process_update(self, update, history):
        raise ZeroDivisionError("injected")

    def detect_finding(self, history):
        return None


@pytest.fixture(params=[FailingCheck, FailingUpdate])
def failing_first_rule(request, monkeypatch):
    monkeypatch.setitem(RULES, "gpu_error", RULES["gpu_error"]._replace(detector=request.param))


def run_module(directory, *arguments):
    """Return the stdout of `python -m`, which imports sysmon from `directory`."""
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_new_rule_needs_one_file_and_one_line(tmp_path):
    shutil.copytree(ROOT / "sysmon", tmp_path / "sysmon")
    rule_directory = tmp_path / "sysmon/analysis/rules"
    (rule_directory / "many_epochs.py").write_text(NEW_RULE_SOURCE)
    registry = rule_directory / "__init__.py"
    registry.write_text(registry.read_text().replace('"gpu_error",\n', '"gpu_error",\n    "many_epochs",\n'))

    [run] = json.loads(run_module(tmp_path, "sysmon", "summary", "--json", RECORDING_PATH))["runs"]
    new_finding, symptom = run["findings"]
    epoch_count = len(run["epochs"])
    assert (new_finding["kind"], new_finding["evidence"]) == ("many_epochs", {"epoch_count": epoch_count})
    assert new_finding["severity"] == symptom["severity"] == "critical"
    text = run_module(tmp_path, "sysmon", "summary", RECORDING_PATH)
    assert f"CRITICAL many_epochs: {epoch_count} epochs ended." in text
    page = run_module(tmp_path, "sysmon.views.threshold_reference")
    assert "| `MIN_EPOCHS` | 2 | One epoch is not many. |" in page


def test_threshold_reference_matches_rules():
    assert (ROOT / "docs/thresholds.md").read_text() == render_threshold_reference(), "run `make docs`"


def test_every_rule_module_is_registered_under_its_name():
    module_names = {path.stem for path in (ROOT / "sysmon/analysis/rules").glob("[!_]*.py")}
    assert set(RULES) == module_names


def test_causes_precede_their_symptoms():
    kinds = list(RULES)
    for index, rule in enumerate(RULES.values()):
        assert set(rule.symptoms) <= set(kinds[index + 1 :]), rule.kind
        assert set(rule.causes) <= set(kinds[:index]), rule.kind


def test_symptom_can_declare_its_cause(monkeypatch):
    findings = {
        "fd_limit": Finding("fd_limit", "warning", "", "", {}),
        "slowdown": Finding("slowdown", "critical", "", "", {}),
    }
    assert [finding.kind for finding in sort_findings(findings)] == ["slowdown", "fd_limit"]
    monkeypatch.setitem(RULES, "slowdown", RULES["slowdown"]._replace(causes=("fd_limit",)))
    assert [finding[:2] for finding in sort_findings(findings)] == [
        ("fd_limit", "critical"),
        ("slowdown", "critical"),
    ]


@pytest.mark.usefixtures("failing_first_rule")
def test_live_rule_error_is_logged_once_and_other_rules_run(caplog):
    caplog.set_level(logging.DEBUG, "sysmon")
    simulation = SimulatedRun().run_epochs(range(5), data_wait_seconds=0.05)
    simulation.emit("run_end")
    assert [record["kind"] for record in simulation.records if record["type"] == "finding"] == ["input_bound"]
    warning, traceback = caplog.records
    assert (warning.levelname, warning.exc_info) == ("WARNING", None)
    assert "gpu_error" in warning.message
    assert (traceback.levelname, traceback.exc_info[0]) == ("DEBUG", ZeroDivisionError)


@pytest.mark.usefixtures("failing_first_rule")
def test_offline_rule_error_is_raised_after_other_rules_run():
    analyzer = StreamAnalyzer(live=False)
    snapshots = [record for record in read(RECORDING_PATH) if record["type"] == "snapshot" and record["run"]]
    error_count = 0
    for snapshot in snapshots:
        try:
            analyzer.process_record(snapshot)
        except ZeroDivisionError:
            error_count += 1
    assert error_count > 0
    assert not analyzer.open_runs
    assert [finding.kind for finding in analyzer.runs[-1].findings] == ["input_bound"]


def test_malformed_value_in_rule_reaches_record_guard():
    snapshot = next(record for record in read(RECORDING_PATH) if record.get("trigger") == "epoch_start")
    snapshot["filesystems"] = None
    snapshot["job"]["open_files_limit"] = "many"
    with pytest.raises(MalformedRecordError, match="open_files_limit"):
        RecordGuard().process_record(StreamAnalyzer(live=False).process_record, snapshot)
