"""The protocol in docs/wire.md, spoken through a raw socket."""

import json
import socket

from tests.golden.golden_files import assert_matches_golden

TIMEOUT_SECONDS = 60
REQUEST_LINES = b"""\
{"ask": "on"}
{"event": "run_start", "run": "wire", "epochs": 2, "unknown_key": 1, "wait": true}
{"event": "epoch_start", "epoch": 0}
{"event": "phase_start", "phase": "train", "batches": 3, "total_samples": 16}
{"event": "data_wait", "seconds": 0.25}
{"event": "forward_pass", "seconds": 0.125}
{"event": "backward_pass", "seconds": 0.25}
{"event": "gradient_calculation", "seconds": 0.125}
{"event": "step", "samples": 4, "seconds": 1, "metrics": {"loss": 4}}
{"event": "step", "samples": 4, "seconds": 1, "metrics": {"loss": 2}}
{"event": "step", "samples": 8, "seconds": 2, "metrics": {"loss": 1}}
{"event": "phase_end", "phase": "train", "wait": true}
{"event": "log", "group": "eval", "metrics": {"top1": 0.5, "a": "NaN", "b": "Infinity", "c": "-Infinity"}}
not json
[]
{"run": "wire"}
{"event": "interval"}
{"event": "step", "epoch": "first"}
{"event": "step", "samples": -1}
{"event": "step", "metrics": {"loss": NaN}}
{"event": "step", "step": 9007199254740993}
{"event": "epoch_end", "epoch": 0, "metrics": {"top1": 0.75}}
{"event": "custom", "epoch": 1, "phase": "validate", "step": 10, "wait": true}
{"event": "run_end", "wait": true}
"""
# The remaining keys of a reply are private, and those of a record or a summary depend on time or the host.
REPLY_KEYS = ("ok", "error", "on")
RECORD_KEYS = ("run", "rank", "epoch", "phase", "step", "group", "metrics")
SPAN_KEYS = ("epoch", "phase", "steps", "samples", "events", "metrics")


def select_keys(mapping, keys):
    return {key: mapping[key] for key in keys if key in mapping}


def exchange_lines(socket_path):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(TIMEOUT_SECONDS)
        client.connect(str(socket_path))
        client.sendall(REQUEST_LINES)
        client.shutdown(socket.SHUT_WR)
        with client.makefile("rb") as reply_lines:
            return [json.loads(line) for line in reply_lines]


def test_replies_records_and_summary(sandbox):
    daemon = sandbox.start_daemon("--interval", 0)
    replies = exchange_lines(sandbox.socket_path)
    sandbox.stop_daemon(daemon)
    records = [
        {"type": record["type"], "event": record.get("trigger") or record.get("event")}
        | select_keys(record, RECORD_KEYS)
        for record in sandbox.read_records(run="wire")
        if record["type"] in ("snapshot", "event", "metrics")
    ]
    [run] = sandbox.summarize_runs(sandbox.recording_path)
    exchange = {
        "replies": [select_keys(reply, REPLY_KEYS) for reply in replies],
        "records": records,
        "summary": select_keys(run, ("run", "status", "last", "steps", "samples")),
        "epochs": [select_keys(epoch, SPAN_KEYS) for epoch in run["epochs"]],
        "phases": [select_keys(phase, SPAN_KEYS) for phase in run["phases"]],
    }
    assert_matches_golden("wire", exchange, message_keys=("error",))
