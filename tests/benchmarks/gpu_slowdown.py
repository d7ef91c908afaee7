"""Slowdown of a PyTorch job on a real GPU under sysmon. Run it with `sysmon run`.

One-second blocks alternate in one process. In a baseline block, the hooks are removed and the daemon and its
NVML worker are suspended, because NVML calls would also slow down an uninstrumented job.
"""

import json
import os
import random
import statistics
import subprocess
from contextlib import ExitStack
from time import perf_counter

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.benchmarks.hooks import remove_hooks
from tests.support.sandbox import SYSMON

PAIR_COUNT = int(os.environ.get("BENCH_ROUNDS", 25))
# Layer count, layer width, batch size, and whether the script reads its loss at each step.
WORKLOADS = {
    "GPU-bound": (4, 8192, 4096, False),
    "GPU-bound, loss read each step": (4, 8192, 4096, True),
    "CPU-bound": (100, 256, 64, False),
}


def suspend_sysmon(daemon):
    stack = remove_hooks()
    for process in (daemon, *daemon.children()):
        process.suspend()
        stack.callback(process.resume)
    return stack


def measure_slowdown(daemon, layer_count, width, batch_size, reads_loss):
    model = nn.Sequential(*(nn.Linear(width, width, device="cuda") for _ in range(layer_count))).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    x = torch.randn(batch_size, width, device="cuda", dtype=torch.bfloat16)
    batches = iter(DataLoader(range(10**9)))

    def train(step_count):
        start_time = perf_counter()
        for _ in range(step_count):
            next(batches)
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            if reads_loss:
                loss.item()
        torch.cuda.synchronize()
        return (perf_counter() - start_time) / step_count

    def measure_block(is_baseline):
        with suspend_sysmon(daemon) if is_baseline else ExitStack():
            train(5)
            return train(step_count)

    train(20)
    step_count = round(1 / train(50))
    rng = random.Random(0)
    pairs = [
        {is_baseline: measure_block(is_baseline) for is_baseline in rng.sample([True, False], 2)}
        for _ in range(PAIR_COUNT)
    ]
    overheads = [100 * (pair[False] / pair[True] - 1) for pair in pairs]
    step_seconds = statistics.median(pair[True] for pair in pairs)
    return 1000 * step_seconds, statistics.mean(overheads), statistics.stdev(overheads) / PAIR_COUNT**0.5


if __name__ == "__main__":
    daemon = psutil.Process(json.loads(subprocess.check_output([*SYSMON, "status", "--json"]))["pid"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])  # The backward pass has its own thread.
    for name, workload in WORKLOADS.items():
        step_ms, mean_percent, error_percent = measure_slowdown(daemon, *workload)
        print(f"{name:32} {step_ms:.1f} ms per step: {mean_percent:+.2f}% ± {error_percent:.2f}", flush=True)
