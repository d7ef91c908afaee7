"""The daemon under load. Arguments select benchmarks: latency, ranks, node, memory."""

import os
import statistics
import sys
import tempfile
import time
import zlib
from contextlib import closing
from pathlib import Path

import psutil

import sysmon
from tests.benchmarks.harness import format_ratio, measure_cost
from tests.support import nvml
from tests.support.sandbox import Sandbox, count_events, wait_until

DURATION_SECONDS = float(os.environ.get("BENCH_SECONDS", 30))
RANKS_SCRIPT = """
    ranks, workers, rate, seconds = map(int, sys.argv[1:])
    rank = next((rank for rank in range(1, ranks) if not os.fork()), 0)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "MASTER_PORT": "1"}
    for _ in range(workers):
        if not os.fork():
            time.sleep(seconds)
            os._exit(0)
    with sysmon.Run("load") as run, run.epoch(0), run.phase("train"):
        start_time = time.monotonic()
        for step in range(rate * seconds):
            time.sleep(max(0, start_time + step / rate - time.monotonic()))
            run.step({"loss": step / 7}, samples=32)
        time.sleep(0 if rate else seconds)
"""
# Writes a mock /proc/stat for 256 cores, whose counters advance as a real host's do.
PROC_STAT_SCRIPT = """
    import random
    ticks = [[random.randrange(10**7) for _ in range(10)] for _ in range(257)]
    with open("stat", "r+") as file:
        while True:
            ticks = [[count + random.randrange(20) for count in row] for row in ticks]
            rows = (f"cpu{n - 1 if n else ' '} {' '.join(map(str, row))}" for n, row in enumerate(ticks))
            file.seek(0)
            print(*rows, "btime 1", sep="\\n", file=file, flush=True)
            time.sleep(0.9)
"""


def benchmark_latency(sandbox):
    """Measure the time from `run.emit` until a reader sees the recording grow."""
    sandbox.start_daemon("--interval", 0)
    sandbox.wait_for_record("hardware")
    latencies_ms = []
    with sysmon.Run("latency", socket=sandbox.socket_path) as run:
        for _ in range(1000):
            run.step()  # After a batch of steps, the daemon has to be woken.
            time.sleep(0.02)
            size, start_time = sandbox.recording_path.stat().st_size, time.perf_counter()
            run.emit("mark")
            wait_until(lambda size=size: sandbox.recording_path.stat().st_size > size, poll_seconds=0)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
    p99 = statistics.quantiles(latencies_ms, n=100)[-1]
    print(
        f"event to file: median {statistics.median(latencies_ms):.1f} ms, "
        f"p99 {p99:.1f} ms, {format_ratio(p99 / 10, 1)} of 10 ms"
    )


def measure_under_load(sandbox, daemon, *job_arguments):
    """Return the daemon's steady-state CPU ms per second, its resident MiB, and the data that it wrote."""
    job = sandbox.spawn(*sandbox.write_script(RANKS_SCRIPT), *job_arguments, round(DURATION_SECONDS) + 12)
    time.sleep(8)
    process = psutil.Process(daemon.pid)
    processes = [process, *process.children()]
    start_offset = sandbox.recording_path.stat().st_size
    usage = measure_cost(processes, DURATION_SECONDS)
    written_data = sandbox.recording_path.read_bytes()[start_offset:]
    job.communicate()
    sandbox.stop_daemon(daemon)
    return *usage, written_data


def benchmark_ranks(sandbox):
    cpu_ms, memory_mib, _ = measure_under_load(sandbox, sandbox.start_daemon(), 64, 0, 100)
    is_exact = count_events(sandbox.read_records()) == 64 * 100 * (round(DURATION_SECONDS) + 12)
    print(
        f"64 ranks at 100 steps/s: {cpu_ms / 10:.1f}% of a core, {format_ratio(cpu_ms / 150, 1)} of 15%; ",
        end="",
    )
    print(f"{memory_mib:.0f} MiB; counts {'exact' if is_exact else 'WRONG'}")


def benchmark_node(sandbox):
    sandbox.env |= nvml.FakeNvml(
        nvml.build_library(sandbox.directory), sandbox.directory / "nvml", count=8
    ).environ
    stat_path = sandbox.directory / "stat"
    stat_path.touch()
    sandbox.spawn(*sandbox.write_script(PROC_STAT_SCRIPT))
    wait_until(stat_path.read_text)
    prefix = ["unshare", "-rm", "sh", "-c", 'mount --bind stat /proc/stat && exec "$@"', "-"]
    cpu_ms, memory_mib, written_data = measure_under_load(
        sandbox, sandbox.start_daemon(prefix=prefix), 8, 8, 1
    )
    snapshot = sandbox.read_records(trigger="interval")[10]
    assert (snapshot["cpu"]["cores"], len(snapshot["gpus"]), snapshot["job"]["processes"]) == (256, 8, 72)
    raw_mb, compressed_mb = (
        len(data) * 86_400 / DURATION_SECONDS / 1e6 for data in (written_data, zlib.compress(written_data))
    )
    print(
        f"8 GPUs, 8 ranks, 64 workers, 256 cores: {cpu_ms / 10:.2f}% of a core, "
        f"{format_ratio(cpu_ms / 20, 1)} of 2%; ",
        end="",
    )
    print(f"{memory_mib:.0f} MiB; {raw_mb:.0f} MB per day, {compressed_mb:.0f} compressed")


def benchmark_memory(sandbox):
    daemon = psutil.Process(sandbox.start_daemon("--keep-parts", 0).pid)
    client = sandbox.connect_client()

    def send_events(round_index):
        for number in range(100_000):
            step = round_index * 100_000 + number
            event = "step" if step % 100 else "epoch_start"
            client.send(event, run="long", epoch=step // 100, metrics={"loss": 1.0})

    def send_runs(round_index):
        for number in range(1000):
            for event in ("run_start", "epoch_start", "step", "run_end"):
                client.send(event, run=f"short {round_index} {number}", epoch=0, pid=os.getpid())

    for name, send_load in (("1,000,000 events", send_events), ("10,000 short runs", send_runs)):
        sizes = []
        for round_index in range(10):
            send_load(round_index)
            client.send_and_confirm("mark")
            sizes.append(f"{daemon.memory_info().rss / 2**20:.1f}")
        print(f"MiB after each 10% of {name}:", *sizes)


if __name__ == "__main__":
    benchmarks = {
        "latency": benchmark_latency,
        "ranks": benchmark_ranks,
        "node": benchmark_node,
        "memory": benchmark_memory,
    }
    for benchmark_name, benchmark in benchmarks.items():
        if benchmark_name in sys.argv or not sys.argv[1:]:
            with (
                tempfile.TemporaryDirectory() as directory,
                closing(Sandbox(Path(directory), Path.home() / ".cache")) as sandbox,
            ):
                benchmark(sandbox)
