import subprocess
import sys

from tests.support.sandbox import ROOT

SOURCE = """\
from sysmon.analysis.model.counter_window import CounterWindow
def read_counters(window: CounterWindow) -> None:
    window.get_delta(("rank", "train", "step", "0"))
    window.get_mean(("memory", "trainer"))
    window.get_delta(("stepz", "train"))
    window.get_delta(("seconds", "train", "data_wiat"))
    window.get_rate(("cpu", "train"))
    window.get_mean(("memory", "worker"))
"""


def test_mypy_rejects_mistyped_counter_keys(tmp_path):
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--cache-dir", tmp_path, "-c", SOURCE]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    error_lines = [line for line in result.stdout.splitlines() if ": error: " in line]
    assert [int(line.split(":")[1]) for line in error_lines] == [5, 6, 7, 8], result.stdout + result.stderr
