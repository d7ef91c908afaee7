"""Slowdown of a real PyTorch job under `sysmon run` and under TraceML.

The argument is the Python interpreter that has the peer tools installed.
Copies of the job alternate on one core, in random order. Two are unmonitored, to show the measurement error.
Memory layout varies between launches, so the uncertainty is computed over launches.
"""

import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.benchmarks.harness import get_script_path, isolate_network
from tests.support.sandbox import SYSMON

LAUNCH_COUNT, BLOCK_COUNT = int(os.environ.get("BENCH_ROUNDS", 10)), 30
# Otherwise malloc returns memory to the kernel at every step in some launches, and never in others.
MALLOC_ENV = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def measure_launch(directory, rng):
    job_path, peer_directory = get_script_path("slowdown_job.py"), Path(sys.argv[1]).parent
    commands = {
        "baseline": [sys.executable, job_path],
        "control": [sys.executable, job_path],
        "sysmon": [*SYSMON, "run", "--", sys.executable, job_path],
        "traceml": [peer_directory / "traceml", "run", job_path, "--args"],
    }
    # TraceML imports PyTorch from this environment.
    traceml_env = {
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "PATH": f"{peer_directory}:{os.environ['PATH']}",
    }
    pipes, times = {}, {name: [] for name in commands}
    with ExitStack() as stack:
        for name, command in commands.items():
            os.mkfifo(directory / f"{name}.in")
            os.mkfifo(directory / f"{name}.out")
            env = os.environ | MALLOC_ENV | {"HOME": str(directory)}
            if name == "traceml":
                env |= traceml_env
            log = stack.enter_context(open(directory / f"{name}.log", "w"))
            stack.enter_context(
                subprocess.Popen([*command, name], cwd=directory, env=env, stdout=log, stderr=log)
            )
            reply_pipe = stack.enter_context(open(directory / f"{name}.out"))
            pipes[name] = reply_pipe, stack.enter_context(open(directory / f"{name}.in", "w", buffering=1))
            reply_pipe.readline()
        for _ in range(BLOCK_COUNT):
            for name in rng.sample(list(pipes), len(pipes)):
                reply_pipe, request_pipe = pipes[name]
                print(file=request_pipe)
                times[name].append(list(map(float, reply_pipe.readline().split())))
    step_seconds = statistics.median(total for total, _ in times["baseline"])
    overheads = {name: [] for name in times}
    for name, measurements in times.items():
        for index in range(2):  # The total step time, then the time outside the matrix products.
            pairs = zip(measurements, times["baseline"], strict=True)
            differences = [measured[index] - baseline[index] for measured, baseline in pairs]
            overheads[name].append(100 * statistics.median(differences) / step_seconds)
    return step_seconds, overheads


def format_mean_and_error(percentages):
    standard_error = statistics.stdev(percentages) / len(percentages) ** 0.5
    return f"{statistics.mean(percentages):+6.2f}% ± {standard_error:.2f}"


def main():
    rng, results = random.Random(0), []
    for _ in range(LAUNCH_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            results.append(measure_launch(Path(directory), rng))
    step_seconds = statistics.median(step_seconds for step_seconds, _ in results)
    print(
        f"overhead on a {1000 * step_seconds:.1f} ms step: total, and outside matrix products (target: 0.5%)"
    )
    for name in ("control", "sysmon", "traceml"):
        components = zip(*(overheads[name] for _, overheads in results), strict=True)
        print(f"  {name:12}", *map(format_mean_and_error, components))


if __name__ == "__main__":
    isolate_network()
    main()
