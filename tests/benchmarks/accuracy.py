"""The error of the job's CPU time, memory and peak against known loads, at the default interval."""

import os
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.cgroups import CgroupFactory
from tests.support.sandbox import Sandbox
from tests.support.workloads import MIB, Workload

ROUND_COUNT = int(os.environ.get("BENCH_ROUNDS", 3))
CPU_LOADS = {
    "one busy process": "burn(4)",
    "200 workers of 20 ms": "for _ in range(200): os.waitpid(fork(lambda: burn(0.02), stay=False), 0)",
    "6 workers of 0.7 s": "for _ in range(6): os.waitpid(fork(lambda: burn(0.7), stay=False), 0)",
}
MEMORY_LOADS = {
    "1 GiB, 8 idle forks": "data = hold(1024)\nfor _ in range(8): fork(int)",
    "1 GiB, 8 forks with 100 MiB each": "data = hold(1024)\nfor _ in range(8): fork(lambda: hold(100))",
    "1 GiB, 8 forks that each copy a tenth": """
        data = hold(1024)
        def write_pages(): data[: 100 << 20 : 4096] = bytes(25600)
        for _ in range(8): fork(write_pages)
    """,
    "1 GiB of shared memory, 8 forks": """
        mapping = mmap.mmap(-1, 1 << 30)
        for _ in range(8): fork(lambda: mapping[::4096])
    """,
    "PyTorch, 8 loader workers, Python objects": """
        import torch
        data = [(float(n), str(n)) for n in range(3_000_000)]
        batches = iter(torch.utils.data.DataLoader(data, 512, shuffle=True, num_workers=8))
        for _ in range(400): next(batches)
    """,
}
PEAK_LOADS = {
    "1 GiB in the trainer": "hold(1024)",
    "1 GiB in a worker": "fork(lambda: len(hold(1024)))",
    "1 GiB in a worker that then exits": "os.waitpid(fork(lambda: len(hold(1024)), stay=False), 0)",
}


@contextmanager
def start_workload(*options):
    """Yield a workload. With the argument `cgroup` (needs root), it has its own cgroup, as in a container."""
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(CgroupFactory()) as cgroups,
        closing(Sandbox(Path(directory), f"{directory}/cache")) as sandbox,
    ):
        sandbox.start_daemon(*options)
        if "cgroup" not in sys.argv:
            Workload(sandbox).run_code("unrelated_data = hold(1024); run.close()")
        yield Workload(sandbox, cgroups.create_cgroup() if "cgroup" in sys.argv else ())


def measure_cpu_ratios(code):
    with start_workload() as workload:
        workload.run_code(code)
        return [workload.sample_metrics()["cpu_seconds"] / workload.run_code("answer = cpu_seconds()")]


def measure_memory_ratios(code):
    with start_workload() as workload:
        workload.run_code(code)
        ratios = []
        for delay_seconds in (1, 5):
            time.sleep(delay_seconds)
            ratios.append(workload.sample_metrics()["memory_bytes"] / workload.measure_true_memory())
        return ratios


def measure_peak_ratios(code):
    with start_workload("--interval", 0) as workload:
        workload.run_code("baseline_data = hold(200)")
        workload.sample_metrics()
        workload.run_code(code)
        return [
            workload.sample_metrics()["memory_peak_bytes"] / (workload.measure_true_memory() + 1024 * MIB)
        ]


def main():
    benchmarks = (
        ("cpu", measure_cpu_ratios, CPU_LOADS),
        ("memory", measure_memory_ratios, MEMORY_LOADS),
        ("peak", measure_peak_ratios, PEAK_LOADS),
    )
    for metric_name, measure, loads in benchmarks:
        for name, code in loads.items():
            columns = zip(*(measure(code) for _ in range(ROUND_COUNT)), strict=True)
            worst_errors = [max((ratio - 1 for ratio in column), key=abs) for column in columns]
            print(f"{metric_name:7}{name:44}", *(f"{error:+7.1%}" for error in worst_errors), flush=True)


if __name__ == "__main__":
    main()
