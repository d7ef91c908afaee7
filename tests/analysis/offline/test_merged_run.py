"""Merging of per-node recordings. They are generated, with clock offsets of up to 30 seconds."""

import json
import re

import duckdb
import orjson
import pytest

import sysmon
from tests.support.recording_generator import generate_recording
from tests.support.sandbox import ROOT

DURATION_SECONDS = 60


def generate_node_recordings(sandbox, template, node_count=3, modify_snapshot=None):
    directory = sandbox.directory / "run"
    directory.mkdir()
    return [
        generate_recording(
            directory / f"{index}.json", template, DURATION_SECONDS, index, node_count, 20, modify_snapshot
        )
        for index in range(node_count)
    ]


def truncate_recording(path, elapsed_seconds, **end_fields):
    """Truncate the recording at `elapsed_seconds`. With `end_fields`, append a `run_end` record."""
    records = list(sysmon.read(path))
    last_index = next(
        index
        for index, record in enumerate(records)
        if record.get("progress", {}).get("elapsed_seconds") == elapsed_seconds and record["step"]
    )
    retained_records = records[: last_index + 1]
    if end_fields:
        end = records[-1]["end"] | end_fields
        retained_records.append(records[last_index] | {"trigger": "run_end", "activity": [], "end": end})
    path.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in retained_records))


def test_merged_run_sums_totals_but_not_durations(sandbox, recording_template):
    paths = generate_node_recordings(sandbox, recording_template)
    [run] = sandbox.summarize_runs("run")
    [node_run] = sandbox.summarize_runs(paths[0])
    assert sandbox.summarize_runs(*reversed(paths))[0] | {"file": 0, "nodes": 0} == run | {
        "file": 0,
        "nodes": 0,
    }
    assert run["duration_seconds"] == DURATION_SECONDS
    assert run["steps"] == node_run["steps"]
    assert run["samples"] == 3 * node_run["samples"]
    assert run["cpu_cores"] == pytest.approx(3 * node_run["cpu_cores"], 0.05)
    assert run["data_wait_percent"] == pytest.approx(node_run["data_wait_percent"], 0.05)
    assert [node["ranks"] for node in run["nodes"]] == [[0], [1], [2]]
    assert run["findings"] == []
    assert run["notes"] == []
    events = json.loads(sandbox.run_sysmon("export", "run", "-f", "trace").stdout)["traceEvents"]
    start_timestamps = [event["ts"] for event in events if event["name"] == "epoch 2"]
    assert start_timestamps == pytest.approx([40e6] * 3, abs=2000)


def test_node_waiting_for_data_is_straggler_before_input_bound(sandbox, recording_template):
    def add_data_wait(snapshot, elapsed_seconds):
        if snapshot["host"] == "node2":
            for activity in snapshot["activity"]:
                activity["events"]["data_wait"]["seconds"] = 0.6

    generate_node_recordings(sandbox, recording_template, modify_snapshot=add_data_wait)
    first, second = sandbox.summarize_runs("run")[0]["findings"]
    assert first["kind"] == "straggler"
    assert first["evidence"]["rank"] == 2
    assert second["kind"] == "input_bound"
    assert second["message"][:9] == "On node2:"


@pytest.mark.parametrize("first_rank", range(3))
@pytest.mark.parametrize(
    ("delay_seconds", "first_end", "other_end"),
    [
        (10, {"status": "failed", "error": "KeyError"}, {"status": "killed", "signal": "SIGKILL"}),
        (-1, {"status": "killed", "signal": "SIGKILL"}, {"status": "failed", "error": "RuntimeError"}),
        (1, {"status": "failed", "error": "ValueError"}, {"status": "killed"}),
        (
            -1,
            {"status": "failed", "error": "KeyError"},
            {"status": "failed", "error": "RuntimeError", "cause": "peer_lost"},
        ),
    ],
)
def test_first_failed_rank_is_identified_despite_clock_skew(
    sandbox, recording_template, first_rank, delay_seconds, first_end, other_end
):
    for node, path in enumerate(generate_node_recordings(sandbox, recording_template)):
        if node == first_rank:
            truncate_recording(path, 45, rank=node, **first_end)
        else:
            truncate_recording(path, 45 + delay_seconds, rank=node, **other_end)
    [run] = sandbox.summarize_runs("run")
    assert run["status"] == first_end["status"]
    assert f"Rank {first_rank}, on node{first_rank}, was the first" in run["verdict"]


def test_lost_node_is_reported_as_first_failure(sandbox, recording_template):
    for node, path in enumerate(generate_node_recordings(sandbox, recording_template)):
        if node == 1:
            truncate_recording(path, 45)
        else:
            truncate_recording(path, 45, status="failed", error="RuntimeError", cause="peer_lost")
    assert "The recording of node1 stops in epoch 2, train" in sandbox.summarize_runs("run")[0]["verdict"]


def test_missing_and_truncated_recordings_are_noted_in_every_view(sandbox, recording_template):
    paths = generate_node_recordings(sandbox, recording_template, 5)
    truncate_recording(paths[0], 25)
    paths[2].unlink()
    paths[3].unlink()
    [run] = sandbox.summarize_runs("run")
    assert run["status"] == "finished"
    assert run["duration_seconds"] == DURATION_SECONDS
    assert len(run["epochs"]) == 3
    for command in (
        ["summary"],
        ["report", "-o", "-"],
        ["compare", "run"],
        ["export", "-f", "csv"],
        ["export", "-f", "trace"],
    ):
        result = sandbox.run_sysmon(*command, "run")
        assert "Missing: ranks 2-3 of 5" in result.stdout + result.stderr
        assert "Truncated: the recording of node0 (epoch 1 train" in result.stdout + result.stderr


def test_relaunches_with_same_id_are_paired_and_duplicate_ranks_are_separate_runs(
    sandbox, recording_template
):
    for path in generate_node_recordings(sandbox, recording_template, 2):
        path.write_bytes(path.read_bytes() * 2)
    assert [len(run["nodes"]) for run in sandbox.summarize_runs("run")] == [2, 2]
    content = (sandbox.directory / "run/0.json").read_text()
    (sandbox.directory / "other.json").write_text(content.replace("node0", "other-host"))
    assert [len(run["nodes"]) for run in sandbox.summarize_runs("run/0.json", "other.json")] == [1] * 4


def test_report_of_many_nodes_draws_min_max_band(sandbox, recording_template, browser):
    generate_node_recordings(sandbox, recording_template, 12)
    page_path = sandbox.directory / "page.html"
    sandbox.run_sysmon("report", "run", "-o", page_path)
    browser.open_page(page_path)
    min_values, max_values, mean_values = browser.evaluate_expression(
        "document.querySelector('.charts').data.filter(trace => trace.yaxis == 'y2').map(trace => trace.y)"
    )
    assert min_values[5] < mean_values[5] < max_values[5]
    assert "Nodes" in browser.get_texts("h2")
    assert browser.drain_errors() == []


def test_documented_query_finds_rank_waiting_for_data(sandbox, recording_template, monkeypatch):
    def add_data_wait(snapshot, elapsed_seconds):
        if snapshot["host"] == "node1":
            for activity in snapshot["activity"]:
                activity["events"]["data_wait"]["seconds"] = 0.5

    generate_node_recordings(sandbox, recording_template, modify_snapshot=add_data_wait)
    manual_text = (ROOT / "docs/clusters.md").read_text()
    [(commands, query)] = re.findall(r"```sh\n(for file.*?)```\s+```sql\n(.*?)```", manual_text, re.DOTALL)
    sandbox.run_shell(commands)
    monkeypatch.chdir(sandbox.directory)
    rows = duckdb.sql(query).fetchall()
    assert len(rows) == 3
    assert rows[0][:2] == ("node1", 1)
    assert rows[0][-1] == pytest.approx(0.05)
