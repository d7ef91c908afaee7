"""The duration of each NVML call of the NVML worker, and the daemon's cost, on a real GPU under load."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from statistics import median

import pynvml

from sysmon.collectors.gpu.nvidia.device import PROCESS_LIST_INTERVAL_SECONDS, NvmlDevice
from sysmon.collectors.gpu.nvidia.nvml_caller import NvmlCaller
from sysmon.collectors.gpu.nvidia.xid import XidMonitor
from tests.benchmarks.harness import measure_cost, run_daemon

ROUND_COUNT = 30
GPU_LOAD_SCRIPT = """
import torch
x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
print(flush=True)
while True: (x @ x).sum().item()
"""
durations_by_function = defaultdict(list)


def call_and_time(function, *arguments, **options):
    wall_start, cpu_start = time.perf_counter(), time.thread_time()
    try:
        return function(*arguments, **options)
    finally:
        durations_by_function[function.__name__].append(
            (time.perf_counter() - wall_start, time.thread_time() - cpu_start)
        )


def measure_nvml_calls():
    for name, function in list(vars(pynvml).items()):
        if name.startswith(("nvmlInit", "nvmlDevice", "nvmlGpm", "nvmlEventSet")) and callable(function):
            setattr(pynvml, name, partial(call_and_time, function))
    pynvml.nvmlInit()
    missing = {}
    xid_monitor = XidMonitor(NvmlCaller(missing))
    device = NvmlDevice(0, NvmlCaller(missing), xid_monitor)
    for round_index in range(ROUND_COUNT):
        time.sleep(1)
        xid_monitor.poll()
        device.read(round_index * PROCESS_LIST_INTERVAL_SECONDS)
    print(f"{device.read_inventory()['name']}; missing: {missing}")
    print(f"{'ms':48} calls  median  maximum  CPU median")
    for name, durations in durations_by_function.items():
        wall_ms = [1000 * wall_seconds for wall_seconds, _ in durations]
        cpu_ms = [1000 * cpu_seconds for _, cpu_seconds in durations]
        print(f"{name:48} {len(wall_ms):5} {median(wall_ms):7.3f} {max(wall_ms):8.3f} {median(cpu_ms):7.3f}")


def main():
    with subprocess.Popen([sys.executable, "-c", GPU_LOAD_SCRIPT], stdout=subprocess.PIPE) as load_process:
        try:
            load_process.stdout.readline()
            with tempfile.TemporaryDirectory() as directory, run_daemon(directory) as (process, _):
                time.sleep(3)
                for name, processes in (("daemon", [process]), ("NVML worker", process.children())):
                    print(
                        "{}: {:.2f} ms of CPU per second, {:.1f} MiB".format(
                            name, *measure_cost(processes, 10)
                        )
                    )
            measure_nvml_calls()
        finally:
            load_process.kill()


if __name__ == "__main__":
    main()
