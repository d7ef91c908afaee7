"""The cost of 5 ms epochs to the trainer, the daemon and the recording. The argument is the epoch count."""

import json
import os
import subprocess
import sys
import tempfile
import time

import psutil

from tests.benchmarks.harness import format_ratio, get_cpu_seconds, get_script_path, run_daemon
from tests.support.sandbox import SYSMON

EPOCH_SECONDS = 0.005
MAX_SLOWDOWN = 1.05
MAX_BYTES_PER_EPOCH = 2000


def build_command(mode, epoch_count):
    return [
        sys.executable,
        get_script_path("short_epochs_job.py"),
        mode,
        str(epoch_count),
        str(EPOCH_SECONDS),
    ]


def measure_api(directory, epoch_count):
    """Returns an epoch's CPU seconds without and with sysmon, and the daemon's total CPU seconds."""
    with run_daemon(directory) as (process, env):
        start_seconds = get_cpu_seconds(process)
        result = json.loads(subprocess.check_output(build_command("api", epoch_count), env=env))
        return result["baseline"], result["epoch"], get_cpu_seconds(process) - start_seconds


def measure_instrumentation(directory, epoch_count):
    """Like `measure_api`. The daemon's CPU seconds include its startup."""
    command = build_command("pytorch", epoch_count)
    wrapper = psutil.Popen([*SYSMON, "run", "-q", "--", *command], cwd=directory, stdout=subprocess.PIPE)
    daemon_seconds = 0.0
    while wrapper.poll() is None:
        try:
            for child in wrapper.children(recursive=True):
                if "sysmon.daemon" in child.cmdline():
                    daemon_seconds = get_cpu_seconds(child)
        except (psutil.NoSuchProcess, OSError):
            pass
        time.sleep(0.2)
    result = json.loads(wrapper.communicate()[0])
    return result["baseline"], result["epoch"], daemon_seconds


def main(epoch_count):
    for name, measure in (("API", measure_api), ("instrumentation", measure_instrumentation)):
        with tempfile.TemporaryDirectory() as directory:
            baseline, epoch_seconds, daemon_seconds = measure(directory, epoch_count)
            path = f"{directory}/sysmon.json"
            [run] = json.loads(subprocess.check_output([*SYSMON, "summary", "--json", path]))["runs"]
            epoch_bytes = os.path.getsize(path) / epoch_count
        print(f"{name}: {len(run['epochs'])} epochs, {run['steps']} steps")
        print(
            f"  trainer    {baseline * 1e6:.0f} µs + {(epoch_seconds - baseline) * 1e6:.0f} µs per epoch  "
            f"{format_ratio(epoch_seconds / baseline, MAX_SLOWDOWN)}"
        )
        print(f"  daemon     {daemon_seconds / epoch_count / epoch_seconds:.2f} cores")
        if name == "API":  # The bursts after the blocks without hooks would inflate the other.
            print(f"  recording  {epoch_bytes:.0f} bytes per epoch (limit: {MAX_BYTES_PER_EPOCH})")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)
