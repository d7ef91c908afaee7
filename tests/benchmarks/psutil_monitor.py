"""A minimal baseline monitor: it samples the host and a job with psutil, and writes JSON, at 1 Hz."""

import json
import select
import socket
import sys
import time

import psutil

job = psutil.Process(int(sys.argv[1]))
server = socket.socket(socket.AF_UNIX)
server.bind("plain.sock")
server.listen()
with open("plain.json", "a") as file:
    while True:
        select.select([server], [], [], 1)
        record = {"time": time.time(), "cpu": psutil.cpu_percent(), "cores": psutil.cpu_percent(percpu=True)}
        for source in (
            psutil.virtual_memory,
            psutil.swap_memory,
            psutil.disk_io_counters,
            psutil.net_io_counters,
        ):
            record[source.__name__] = source()._asdict()
        attributes = ["cpu_times", "memory_info", "num_threads", "io_counters"]
        record["job"] = [process.as_dict(attributes) for process in (job, *job.children(recursive=True))]
        print(json.dumps(record, indent=2), file=file, flush=True)
