import json

import pytest
from click.testing import CliRunner

from sysmon.cli import main
from tests.golden.golden_files import GOLDEN_DIRECTORY, INPUT_DIRECTORY, assert_matches_golden

RECORDING_DIRECTORY = GOLDEN_DIRECTORY.parent / "analysis" / "recordings"
RECORDING_NAMES = sorted(path.name for path in RECORDING_DIRECTORY.glob("*.jsonl.gz"))


def run_json_command(*arguments):
    result = CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("file_name", RECORDING_NAMES)
def test_summary_of_test_recording(file_name, monkeypatch):
    monkeypatch.chdir(RECORDING_DIRECTORY)
    summary = run_json_command("summary", file_name)
    assert_matches_golden(f"summary/{file_name.removesuffix('.jsonl.gz')}", summary)


@pytest.mark.parametrize("file_name", ["pytorch.jsonl.gz", "failed_two_ranks.jsonl.gz", "rotated.json"])
def test_summary_of_version_0_2_1_recording(file_name, monkeypatch):
    monkeypatch.chdir(INPUT_DIRECTORY / "0.2.1")
    summary = run_json_command("summary", file_name)
    assert_matches_golden(f"summary_0.2.1/{file_name.partition('.')[0]}", summary)


def test_comparison_of_two_recordings(monkeypatch):
    monkeypatch.chdir(RECORDING_DIRECTORY)
    comparison = run_json_command("compare", "healthy_persistent_workers.jsonl.gz", "input_bound.jsonl.gz")
    assert_matches_golden("compare", comparison)
