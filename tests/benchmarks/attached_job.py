"""A job with two idle workers, attached to a monitor. It reports a metric at the given rate."""

import os
import sys
import time

monitor, rate = sys.argv[1], float(sys.argv[2])
worker_pids = []
for _ in range(2):
    if not (pid := os.fork()):
        sys.stdin.read()
        os._exit(0)
    worker_pids.append(pid)

if monitor == "sysmon":
    import sysmon

    report_metrics = sysmon.Run("bench").step
elif monitor == "wandb":
    import wandb

    settings = wandb.Settings(mode="offline", silent=True, console="off", x_stats_sampling_interval=1)
    report_metrics = wandb.init(settings=settings).log

print(*worker_pids, flush=True)
while True:
    time.sleep(1 / rate if rate else 3600)
    report_metrics({"loss": time.time() % 1})
