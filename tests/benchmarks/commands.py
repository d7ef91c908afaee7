"""Wall time of each command, including process startup, and the throughput of reading a recording."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import sysmon
from sysmon.analysis.offline.loader import load_runs
from sysmon.trainer_logs.importer import import_log
from tests.benchmarks.harness import run_daemon
from tests.support.sandbox import SYSMON

ROUND_COUNT = 15


def measure_median_ms(command, directory, env):
    durations = []
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        subprocess.run(command, cwd=directory, env=env, check=True, capture_output=True)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations) * 1000


TRAINER_SCRIPT = """
import sysmon
with sysmon.Run() as run:
    for epoch in range({epochs}):
        with run.epoch(epoch), run.phase("train"):
            for _ in range(100):
                run.step({{"loss": 1.0}}, samples=8)
                run.emit("mark", wait=True)
"""
LOG_LINE = (
    'json_stats: {{"_type": "train_iter", "epoch": "{}/1000", "iter": "{}/100", "dt": 0.5, "loss": 1}}\n'
)


def measure_rate(function, record_count):
    start_time = time.perf_counter()
    function()
    return record_count / (time.perf_counter() - start_time)


def main():
    with tempfile.TemporaryDirectory() as directory, run_daemon(directory) as (_, env):
        subprocess.run([sys.executable, "-c", TRAINER_SCRIPT.format(epochs=300)], env=env, check=True)
        small_job = [sys.executable, "-c", TRAINER_SCRIPT.format(epochs=1)]
        subprocess.run(
            [*SYSMON, "run", "-q", "-o", "small.json", "--", *small_job], cwd=directory, check=True
        )
        recording_path, log_path = Path(directory, "sysmon.json"), Path(directory, "train.log")
        log_path.write_text("".join(LOG_LINE.format(line // 100, line % 100 + 1) for line in range(30_000)))
        record_count = sum(1 for _ in sysmon.read(recording_path))
        rates = {
            "sysmon.read": measure_rate(lambda: deque(sysmon.read(recording_path), 0), record_count),
            "sysmon.columns": measure_rate(lambda: sysmon.columns(recording_path), record_count),
            "sysmon summary": measure_rate(lambda: load_runs([str(recording_path)]), record_count),
            "sysmon import": measure_rate(lambda: import_log(str(log_path), f"{directory}/log.json"), 30_000),
        }
        for name, rate in rates.items():
            print(f"{name:32} {rate:7,.0f} records/s")
        commands = {
            "python (baseline)": [sys.executable, "-c", ""],
            "from sysmon import Run": [sys.executable, "-c", "from sysmon import Run"],
            "sysmon emit": [*SYSMON, "emit", "mark"],
            "sysmon status": [*SYSMON, "status"],
            f"sysmon tail, {record_count:,} records": [*SYSMON, "tail", "--no-follow"],
            "sysmon summary, 100 records": [*SYSMON, "summary", "small.json"],
            "sysmon run -- true": [*SYSMON, "run", "-o", "true.json", "--", "true"],
        }
        for name, command in commands.items():
            print(f"{name:32} {measure_median_ms(command, directory, env):7.0f} ms")


if __name__ == "__main__":
    main()
