"""Compares `run.step` with a buffered DogStatsD call. The argument is a Python that has the peer tools."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading

from tests.benchmarks.harness import format_ratio, get_script_path, isolate_network, run_daemon
from tests.support.sandbox import ROOT


def drain_socket(receiver):
    while True:
        receiver.recv(1 << 16)


def main(peer_python):
    with tempfile.TemporaryDirectory() as directory, run_daemon(directory) as (_, env):
        receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        statsd_path = f"{directory}/statsd"
        receiver.bind(statsd_path)
        threading.Thread(target=drain_socket, args=[receiver], daemon=True).start()
        command = [peer_python, get_script_path("step_loop.py"), statsd_path]
        times = json.loads(subprocess.check_output(command, env=env | {"PYTHONPATH": str(ROOT)}))
    for statistic, target in ((statistics.median, 0.5), (statistics.mean, 1)):
        sysmon_us, dogstatsd_us = statistic(times["sysmon"]), statistic(times["dogstatsd"])
        comparison = f"sysmon {sysmon_us:5.2f}  DogStatsD {dogstatsd_us:5.2f}"
        print(f"{statistic.__name__:6} µs  {comparison}  {format_ratio(sysmon_us / dogstatsd_us, target)}")


if __name__ == "__main__":
    isolate_network()
    main(sys.argv[1])
