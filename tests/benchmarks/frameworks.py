"""sysmon's overhead on a Lightning step, and on the startup and exit of an unmodified script."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import get_script_path, run_daemon
from tests.support.sandbox import SYSMON
from tests.support.training_scripts import LIGHTNING_PRELUDE

PAIR_COUNT = int(os.environ.get("BENCH_ROUNDS", 20))
# The script times its own imports, which take seconds and vary by more than sysmon's total overhead.
TIMED_SCRIPT = f"""
import sys, time
start_time, hooks = time.perf_counter(), sys.modules.get("sysmon_import_hooks")
attach_seconds = [0.0]
if hasattr(hooks, "_attach_framework"):
    def time_attach(name, attach=hooks._attach_framework):
        attach_seconds[0] -= time.perf_counter()
        attach(name)
        attach_seconds[0] += time.perf_counter()
    hooks._attach_framework = time_attach
{LIGHTNING_PRELUDE}
import_seconds = time.perf_counter() - start_time - attach_seconds[0]
trainer(max_epochs=1, enable_checkpointing=False).fit(Model(), train, val)
print(import_seconds)
"""


def print_overhead(name, differences, unit, target):
    median = statistics.median(differences)
    standard_error = 1.25 * statistics.stdev(differences) / len(differences) ** 0.5
    outcome = "met" if median < target else "MISSED"
    print(f"{name:42} {median:5.0f} ± {standard_error:.0f} {unit}  (target {target}: {outcome})")


def measure_runtime_ms(command, directory):
    start_time = time.perf_counter()
    import_seconds = subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout
    return (time.perf_counter() - start_time - float(import_seconds)) * 1000


def main():
    with tempfile.TemporaryDirectory() as directory:
        with run_daemon(directory, "-o", "steps.json") as (_, env):
            for name, sizes in (("tiny model", ["1", "300"]), ("10 ms of compute", ["850", "50"])):
                command = [sys.executable, get_script_path("lightning_job.py"), *sizes]
                times = json.loads(subprocess.run(command, env=env, check=True, capture_output=True).stdout)
                pairs = zip(times["with"][1:], times["without"], strict=True)
                overheads = [instrumented - baseline for instrumented, baseline in pairs]
                print_overhead(f"Lightning step, {name}", overheads, "µs", 50)
        Path(directory, "train.py").write_text(TIMED_SCRIPT)
        baseline_command = [sys.executable, "train.py"]
        sysmon_command = [*SYSMON, "run", "--", *baseline_command]
        overheads = [
            measure_runtime_ms(sysmon_command, directory) - measure_runtime_ms(baseline_command, directory)
            for _ in range(PAIR_COUNT)
        ]
        print_overhead("startup and exit under sysmon run", overheads, "ms", 300)


if __name__ == "__main__":
    main()
