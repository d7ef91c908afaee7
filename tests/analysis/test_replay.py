"""Short recordings of real jobs, in format 1. Each is named after its first finding.

Their hardware, file systems, summaries and findings were removed, so the analysis recomputes the verdict.
"""

from pathlib import Path

import pytest

from sysmon.analysis.offline.loader import load_runs

RECORDING_PATHS = sorted(Path(__file__).with_name("recordings").iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", RECORDING_PATHS, ids=lambda path: path.name)
def test_replayed_recording_has_expected_first_finding_and_status(path):
    [run] = (run.summary for run in load_runs([str(path)]))
    name = path.name.partition(".")[0]
    expected_kinds = [] if name.startswith("healthy") else [name]
    assert [finding["kind"] for finding in run["findings"]][:1] == expected_kinds
    assert run["status"] == ("out_of_memory" if path.name == "memory_pressure.jsonl.gz" else "finished")
