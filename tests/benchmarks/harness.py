"""Shared benchmark helpers: network isolation, a background daemon, and the cost of a process tree."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.sandbox import SYSMON


def isolate_network():
    """Re-execute in a network namespace with only loopback, because the peer tools send telemetry."""
    if any(interface.isup and name != "lo" for name, interface in psutil.net_if_stats().items()):
        shell_command = 'ip link set lo up && exec "$@"'
        module = sys.modules["__main__"].__spec__.name
        os.execvp(
            "unshare",
            ["unshare", "-rn", "sh", "-c", shell_command, "-", sys.executable, "-m", module, *sys.argv[1:]],
        )


@contextmanager
def run_daemon(directory, *options):
    """Run a daemon with `sysmon start`. Yield its process and the environment for its clients."""
    env = os.environ | {"SYSMON_SOCKET": f"{directory}/socket"}
    stdout = subprocess.check_output([*SYSMON, "start", *options], cwd=directory, env=env, text=True)
    try:
        yield psutil.Process(int(stdout.split("pid ")[1].split(",")[0])), env
    finally:
        subprocess.run([*SYSMON, "stop"], env=env, check=True, stdout=subprocess.DEVNULL)


def get_cpu_seconds(process):
    """Return the CPU time of `process` with nanosecond resolution, including exited threads."""
    return time.clock_gettime((~process.pid << 3) | 2)


def measure_cost(processes, seconds):
    """Return the CPU milliseconds per second over `seconds`, and the resident MiB at the end."""
    start_seconds = sum(map(get_cpu_seconds, processes))
    time.sleep(seconds)
    used_seconds = sum(map(get_cpu_seconds, processes)) - start_seconds
    return used_seconds / seconds * 1000, sum(process.memory_info().rss for process in processes) / 2**20


def get_script_path(name):
    return str(Path(__file__).with_name(name))


def format_ratio(ratio, target):
    return f"{ratio:.2f}x (target {target}x: {'met' if ratio <= target else 'MISSED'})"
