"""Shows that the daemon's cost scales with the job's process count, and not with the host's."""

import os
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from tests.benchmarks.harness import format_ratio, measure_cost
from tests.support.sandbox import Sandbox
from tests.support.workloads import Workload

DURATION_SECONDS = float(os.environ.get("BENCH_SECONDS", 30))
ROUND_COUNT = int(os.environ.get("BENCH_ROUNDS", 3))


@contextmanager
def record_workload(code):
    """Run `code` in a monitored workload. Yield the daemon's process and the sandbox."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Sandbox(Path(directory), f"{directory}/cache")) as sandbox,
    ):
        daemon = sandbox.start_daemon()
        Workload(sandbox).run_code(code)
        sandbox.wait_for_record("hardware")
        yield psutil.Process(daemon.pid), sandbox


def measure_cpu_ms(worker_count, mebibytes=0, unrelated_count=0):
    with record_workload(f"data = hold({mebibytes})\nfor _ in range({worker_count}): fork(int)") as (
        daemon,
        sandbox,
    ):
        if unrelated_count:
            # A new process starts each second, so that the host's process list keeps changing.
            spawn_command = (
                f"for n in $(seq {unrelated_count}); do sleep 999 & done; echo; while sleep 1; do :; done"
            )
            sandbox.spawn("sh", "-c", spawn_command).stdout.readline()
        time.sleep(3)
        return measure_cost([daemon], DURATION_SECONDS)[0]


def main():
    rounds = [(measure_cpu_ms(8), measure_cpu_ms(8, unrelated_count=1000)) for _ in range(ROUND_COUNT)]
    baseline_ms, loaded_ms = map(statistics.median, zip(*rounds, strict=True))
    print(f"8 workers                          {baseline_ms:5.2f} ms/s")
    print(
        f"and 1,000 unrelated processes      {loaded_ms:5.2f} ms/s  "
        f"{format_ratio(loaded_ms / baseline_ms, 1.3)}"
    )
    print(f"8 workers that share 4 GiB         {measure_cpu_ms(8, 4096):5.2f} ms/s")
    print(f"64 workers                         {measure_cpu_ms(64):5.2f} ms/s")


if __name__ == "__main__":
    main()
