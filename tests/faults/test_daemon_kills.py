"""SIGKILL of the daemon at random times. A small `--rotate-size` makes it rotate continuously."""

import itertools
import json
import random
import threading
import warnings
from collections import Counter
from contextlib import closing, suppress

import pytest

import sysmon
from tests.support.sandbox import RawClient, wait_until


@pytest.mark.timeout(1800)
def test_acknowledged_events_are_recorded_exactly_once(sandbox, is_long_suite):
    random_generator = random.Random(1)
    step_counter = itertools.count()
    acknowledged_steps = []
    kill_counts_by_state = Counter()

    def send_events():
        with suppress(OSError, json.JSONDecodeError), closing(RawClient(sandbox.socket_path)) as client:
            while True:
                sent_steps = [next(step_counter) for _ in range(3)]
                for step in sent_steps:
                    client.send("mark", run="r", step=step, wait=True)
                acknowledged_steps.extend(step for step in sent_steps if client.read_reply() == {"ok": True})

    for _ in range(200 if is_long_suite else 10):
        daemon = sandbox.start_daemon(
            "--interval", 0.01, "--rotate-size", random_generator.choice(["10kB", "30kB", "300kB"])
        )
        target_count = len(acknowledged_steps) + random_generator.randrange(60)
        senders = [threading.Thread(target=send_events) for _ in range(2)]
        for sender in senders:
            sender.start()
        wait_until(lambda target_count=target_count: len(acknowledged_steps) >= target_count)
        if random_generator.random() < 0.5:  # Kill the daemon while it compresses a rotated file.
            wait_until(lambda: any(sandbox.directory.glob("*.tmp")), poll_seconds=0)
        daemon.kill()
        daemon.wait()
        for sender in senders:
            sender.join()
        kill_counts_by_state.update(
            compressing=any(sandbox.directory.glob("*.tmp")),
            rotating=not sandbox.recording_path.exists() or not sandbox.recording_path.stat().st_size,
        )
    sandbox.stop_daemon(sandbox.start_daemon())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        record_counts_by_step = Counter(
            record["step"]
            for record in sysmon.read(sandbox.recording_path)
            if record.get("trigger") == "mark"
        )
    print(f"{len(acknowledged_steps)} acknowledged; kills by daemon state: {dict(kill_counts_by_state)}")
    assert max(record_counts_by_step.values()) == 1
    assert set(acknowledged_steps) <= set(record_counts_by_step)
    assert sandbox.read_types_with_jq()[0] == "header"
