"""Generates long recordings by repeating a real snapshot with advancing timestamps and counters."""

import os
import random
from contextlib import closing
from pathlib import Path

import orjson

from sysmon.schema.records import format_timestamp
from sysmon.store.codec import get_encoder_options
from tests.support import nvml
from tests.support.sandbox import Sandbox

TEMPLATE_SCRIPT = """
    ranks = int(sys.argv[1])
    rank = next((rank for rank in range(1, ranks) if not os.fork()), 0)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "MASTER_PORT": "1"}
    with sysmon.Run("long", config={"lr": 0.1}) as run, run.epoch(0), run.phase("train"):
        for step in run.batches(range(35)):
            time.sleep(0.09 + step % 7 / 300)
            run.step({"loss": 1.0, "lr": 0.1}, samples=32)
    for _ in range(0 if rank else ranks - 1):
        os.wait()
"""
START_TIME = 1_700_000_000
STEPS_PER_SECOND = 10


def record_template(directory, ranks=1, gpus=0):
    """Record a real job. Return its header, its hardware record and a snapshot from mid-training."""
    os.makedirs(directory)
    with closing(Sandbox(Path(directory), Path(directory))) as sandbox:
        if gpus:
            sandbox.env |= nvml.FakeNvml(
                nvml.build_library(sandbox.directory), sandbox.directory / "nvml", count=gpus
            ).environ
        sandbox.run_sysmon("run", "--", *sandbox.write_script(TEMPLATE_SCRIPT), ranks)
        candidates = sandbox.read_records(trigger="interval", phase="train")
        steady_snapshot = max(candidates, key=lambda record: len(orjson.dumps(record["activity"])))
        steady_snapshot.pop("missing", None)
        steady_snapshot.pop("moves", None)
        return sandbox.wait_for_record("header"), sandbox.wait_for_record("hardware"), steady_snapshot


def generate_recording(path, template, seconds, node=0, nodes=1, epoch_seconds=600, modify_snapshot=None):
    """Write one node's recording. The callback may modify each snapshot; it also gets the elapsed seconds."""
    header, hardware, snapshot = orjson.loads(orjson.dumps(template))
    rng = random.Random(node)
    job = snapshot["job"]
    [activity] = snapshot["activity"]
    host = f"node{node}"
    ranks = job["ranks"]
    encoder_options = get_encoder_options(str(path))
    for index, rank in enumerate(ranks):
        rank["rank"] = node * len(ranks) + index
    rank_names = [str(rank["rank"]) for rank in ranks]
    snapshot |= {"host": host, "run_id": f"{node:012x}", "launch_id": "one"}
    clock_skew = rng.uniform(-30, 30)
    start_time = START_TIME + (clock_skew if node else 0)
    base_memory_bytes = job["memory_bytes"]
    bucket_names = list(activity["step_histogram"])
    activity |= {
        "steps_by_rank": dict.fromkeys(rank_names, STEPS_PER_SECOND),
        "samples": 32 * STEPS_PER_SECOND * len(ranks),
    }
    activity["step_histogram"] = dict.fromkeys(bucket_names, 0)
    for index in range(STEPS_PER_SECOND * len(ranks)):
        activity["step_histogram"][bucket_names[index % len(bucket_names)]] += 1

    with open(path, "wb") as file:

        def write_snapshot(second, trigger, epoch, phase, **extra_fields):
            snapshot.update(
                time=format_timestamp(start_time + second), trigger=trigger, epoch=epoch, phase=phase
            )
            snapshot["activity"] = [activity] if trigger == "interval" else []
            for rank in ranks:
                rank.update(epoch=epoch, phase=phase, step=snapshot["step"])
            if modify_snapshot:
                modify_snapshot(snapshot, second)
            output_record = snapshot | extra_fields
            if trigger != "interval":
                output_record["rank"] = ranks[0]["rank"]
            file.write(orjson.dumps(output_record, option=encoder_options))

        for record in (header, hardware):
            file.write(
                orjson.dumps(
                    record | {"host": host, "time": format_timestamp(start_time)}, option=encoder_options
                )
            )
        snapshot["step"] = 0
        write_snapshot(0, "run_start", None, None, world_size=nodes * len(ranks), config={"lr": 0.1})
        for second in range(seconds):
            epoch, epoch_second = divmod(second, epoch_seconds)
            phase = "train" if epoch_second < 0.9 * epoch_seconds else "validate"
            if not epoch_second:
                write_snapshot(second, "epoch_start", epoch, None)
            if not epoch_second or phase != activity["phase"]:
                if epoch_second:
                    write_snapshot(second, "phase_end", epoch, "train")
                write_snapshot(second, "phase_start", epoch, phase)
            activity.update(epoch=epoch, phase=phase)
            for event, event_seconds in (("step", 1.0), ("data_wait", 0.02)):
                seconds_by_rank = {
                    name: round(event_seconds * rng.uniform(0.98, 1), 6) for name in rank_names
                }
                activity["events"][event] = {
                    "count": STEPS_PER_SECOND * len(ranks),
                    "seconds": sum(seconds_by_rank.values()),
                }
                if len(ranks) > 1:
                    activity["seconds_by_rank"][event] = seconds_by_rank
            activity["metrics"]["loss"]["mean"] = 2 / (1 + second / 5000) + rng.random() / 10
            if phase == "train":
                snapshot["step"] += STEPS_PER_SECOND
            snapshot["progress"]["elapsed_seconds"] = second + 1
            job["cpu_cores"] = round(rng.uniform(0.7, 1), 2)
            job["cpu_seconds"] = round(job["cpu_seconds"] + job["cpu_cores"], 2)
            job["memory_bytes"] = base_memory_bytes + rng.randrange(base_memory_bytes // 20)
            job["memory_peak_bytes"] = job["memory_bytes"]
            for gpu in snapshot["gpus"] or ():
                gpu.update(utilization_percent=rng.randint(80, 100), power_watts=rng.uniform(300, 400))
            write_snapshot(second + 1, "interval", epoch, phase)
            if epoch_second == epoch_seconds - 1 or second == seconds - 1:
                write_snapshot(second + 1, "phase_end", epoch, phase)
                write_snapshot(second + 1, "epoch_end", epoch, None)
        end = dict.fromkeys(("error", "cause", "exit_code", "signal", "rank")) | {"status": "finished"}
        write_snapshot(seconds, "run_end", None, None, end=end)
    return path
