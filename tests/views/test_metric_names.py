"""Metrics with the same name in different phases are distinct in every view."""

import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sysmon.formatting import qualify_metric_names
from sysmon.views.tail import format_record
from tests.support.simulated_run import SimulatedRun


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            [("validate", "value_loss"), ("test", "tessellation")],
            ["validate/value_loss", "test/tessellation"],
        ),
        ([("validate", "val_loss"), ("test", "test/acc")], ["val_loss", "test/acc"]),
        ([("train", "val_loss"), ("validate", "val_loss")], ["val_loss", "validate/val_loss"]),
        ([("train", "test/acc"), ("test", "acc")], ["train/test/acc", "test/acc"]),
        ([(None, "val_loss"), ("validate", "val_loss")], ["val_loss", "val_loss"]),
    ],
)
def test_metric_names_are_qualified_by_phase(keys, expected):
    assert list(qualify_metric_names(keys).values()) == expected


def test_top_and_prometheus_keep_training_and_validation_values(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    sandbox.start_daemon("--interval", 0, "--prometheus", port)
    client = sandbox.connect_client()
    for phase, value in (("train", 1), ("validate", 2)):
        client.send_and_confirm("phase_start", run="r", phase=phase)
        client.send("step", metrics={"value_loss": value})
        client.send_and_confirm("phase_end", phase=phase)
    assert "value_loss=1 validate/value_loss=2" in sandbox.run_sysmon("top").stdout
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        families = {
            family.name: family for family in text_string_to_metric_families(response.read().decode())
        }
    values = {sample.labels["name"]: sample.value for sample in families["sysmon_run_metric"].samples}
    assert values == {"value_loss": 1, "validate/value_loss": 2}


def test_tail_keeps_both_values_of_record_that_covers_two_phases():
    record = SimulatedRun().records[0] | {"type": "event", "event": "activity"}
    activity = [
        {"phase": phase, "metrics": {"loss": {"mean": mean}}}
        for phase, mean in (("train", 1), ("validate", 2))
    ]
    assert format_record(record | {"activity": activity}).endswith("loss=1 validate/loss=2")
