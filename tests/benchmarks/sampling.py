"""The daemon's cost at 1 Hz, compared with wandb's helper processes, a minimal psutil monitor and sadc.

The argument is the Python interpreter that has the peer tools installed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

from tests.benchmarks.harness import format_ratio, get_script_path, isolate_network, measure_cost, run_daemon

WARM_UP_SECONDS = 8
DURATION_SECONDS = float(os.environ.get("BENCH_SECONDS", 30))
ROUND_COUNT = int(os.environ.get("BENCH_ROUNDS", 3))


@contextmanager
def start_job(python, monitor, rate, directory, env):
    """Run a job. Yield wandb's helper processes if `monitor` is wandb, otherwise the job's pid."""
    command = [python, get_script_path("attached_job.py"), monitor, str(rate)]
    with subprocess.Popen(
        command, cwd=directory, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as trainer:
        worker_pids = set(map(int, trainer.stdout.readline().split()))
        time.sleep(WARM_UP_SECONDS)
        helpers = [
            child for child in psutil.Process(trainer.pid).children(True) if child.pid not in worker_pids
        ]
        try:
            yield helpers if monitor == "wandb" else trainer.pid
        finally:
            trainer.kill()
            for helper in helpers:
                with suppress(psutil.NoSuchProcess):
                    helper.kill()


def measure_sysmon(rate, directory):
    with run_daemon(directory) as (process, env), start_job(sys.executable, "sysmon", rate, directory, env):
        return measure_cost([process, *process.children(True)], DURATION_SECONDS)


def measure_wandb(rate, directory):
    env = os.environ | {
        "HOME": directory,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    with start_job(sys.argv[1], "wandb", rate, directory, env) as helpers:
        return measure_cost(helpers, DURATION_SECONDS)


def measure_external_monitor(command, directory):
    with start_job(sys.executable, "none", 0, directory, None) as pid:
        process = psutil.Popen([argument.format(pid=pid) for argument in command], cwd=directory)
        try:
            time.sleep(2)
            return measure_cost([process], DURATION_SECONDS)
        finally:
            process.kill()


def main():
    busy_job_monitors = {"sysmon": measure_sysmon, "wandb": measure_wandb}
    psutil_command = [sys.executable, get_script_path("psutil_monitor.py"), "{pid}"]
    sadc_command = ["/usr/lib/sysstat/sadc", "-S", "DISK", "1", "9999", "sa"]
    idle_job_monitors = busy_job_monitors | {
        "psutil": lambda _, directory: measure_external_monitor(psutil_command, directory),
        "sadc": lambda _, directory: measure_external_monitor(sadc_command, directory),
    }
    for rate, monitors in ((0, idle_job_monitors), (100, busy_job_monitors)):
        results = {name: [] for name in monitors}
        for _ in range(ROUND_COUNT):
            for name, measure in monitors.items():
                with tempfile.TemporaryDirectory() as directory:
                    results[name].append(measure(rate, directory))
        medians = {
            name: list(map(statistics.median, zip(*costs, strict=True))) for name, costs in results.items()
        }
        print(f"job at {rate} steps/s")
        for name, (cpu, memory) in medians.items():
            ratios = [
                sysmon_value / peer_value
                for sysmon_value, peer_value in zip(medians["sysmon"], (cpu, memory), strict=True)
            ]
            comparisons = {
                "wandb": f"CPU {format_ratio(ratios[0], 0.5)}, memory {format_ratio(ratios[1], 0.5)}",
                "psutil": f"CPU {format_ratio(ratios[0], 1)}",
                "sadc": f"CPU {ratios[0]:.2f}x",
            }
            print(f"  {name:7}{cpu:6.2f} ms/s {memory:6.1f} MiB  {comparisons.get(name, '')}", flush=True)


if __name__ == "__main__":
    isolate_network()
    main()
