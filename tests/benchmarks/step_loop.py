"""Times each monitor's call in a loop with 1 ms of work between calls. Prints the times in µs, as JSON.

The monitors alternate in one process, so that drift in the machine's speed affects both equally.
"""

import json
import sys
from time import perf_counter_ns as clock

from datadog import DogStatsd

import sysmon

BLOCK_COUNT, CALLS_PER_BLOCK = 20, 500


def simulate_step():
    deadline = clock() + 1_000_000
    while clock() < deadline:
        sum(range(200))
    return deadline / 1e15


def time_sysmon():
    loss = simulate_step()
    start_time = clock()
    run.step({"loss": loss}, samples=32)
    return clock() - start_time


def time_dogstatsd():
    loss = simulate_step()
    start_time = clock()
    statsd.gauge("loss", loss)
    return clock() - start_time


run = sysmon.Run("bench")
statsd = DogStatsd(socket_path=sys.argv[1], disable_buffering=False, disable_telemetry=True)
times = {"sysmon": [], "dogstatsd": []}
for _ in range(BLOCK_COUNT):
    times["sysmon"] += [time_sysmon() / 1000 for _ in range(CALLS_PER_BLOCK)]
    times["dogstatsd"] += [time_dogstatsd() / 1000 for _ in range(CALLS_PER_BLOCK)]
print(json.dumps(times))
