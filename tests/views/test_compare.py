"""`sysmon compare`, and the table that `sysmon summary` prints for a directory."""

import json
import random

import orjson
import pytest

from sysmon.analysis.offline.comparison import compare_runs
from sysmon.analysis.offline.loader import load_runs
from tests.support.simulated_run import GIB, SimulatedRun, create_gpu_metrics
from tests.support.simulated_run_files import write_simulated_run


def write_run(
    sandbox,
    name,
    seconds=0.1,
    epochs=6,
    warm_up_seconds=0,
    jitter=0.02,
    samples=8,
    end=None,
    config=None,
    **options,
):
    simulation = SimulatedRun(config={"lr": 0.1, "net": {"depth": 3}} | (config or {}))
    generator = random.Random(name)
    simulation.job |= {"memory_peak_bytes": options.pop("memory", GIB), "gpu_energy_joules": 0.0}
    simulation.host["gpus"] = [create_gpu_metrics(utilization_percent=50)]
    simulation.rates["job", "gpu_energy_joules"] = 300
    for epoch in range(epochs):
        with simulation.open_span("epoch", epoch), simulation.open_span("phase", "train"):
            if warm_up_seconds and epoch == 0:
                simulation.run_steps(1, warm_up_seconds)
            for _ in range(max(3, 18 // epochs)):
                simulation.run_steps(
                    10, seconds * (1 + generator.uniform(-jitter, jitter)), samples=samples, **options
                )
    simulation.emit("run_end", **(end or {}))
    with open(sandbox.directory / name, "ab") as file:
        file.writelines(orjson.dumps(entry) + b"\n" for entry in simulation.records)
    return name


def run_compare_command(sandbox, *arguments, status=0):
    return json.loads(sandbox.run_sysmon("compare", "--json", *arguments, status=status).stdout)


@pytest.mark.parametrize("epochs", [1, 6])
def test_difference_is_tested_against_within_run_variation(sandbox, epochs):
    a = write_run(sandbox, "a", 0.1, epochs, jitter=0.1)
    equal_run = write_run(sandbox, "b", 0.1, epochs, jitter=0.1)
    slow_run = write_run(sandbox, "c", 0.15, epochs, jitter=0.1)
    equal_comparison = run_compare_command(sandbox, a, equal_run, "--threshold", 0.1)
    assert equal_comparison["figures"]["step_mean_seconds"]["outcome"] == "within_variation"
    assert "within normal variation" in sandbox.run_sysmon("compare", a, equal_run).stdout
    slow_comparison = run_compare_command(sandbox, a, slow_run, "--threshold", 10, status=1)
    assert slow_comparison["figures"]["step_mean_seconds"]["change_percent"] == pytest.approx(50, abs=8)
    assert {"samples_per_second", "gpu_energy_per_sample_joules"} < set(slow_comparison["regressions"])
    assert run_compare_command(sandbox, a, slow_run)["regressions"] == []
    assert run_compare_command(sandbox, a, slow_run, "--threshold", 70)["regressions"] == []
    assert (
        run_compare_command(sandbox, slow_run, a, "--threshold", 10)["figures"]["samples_per_second"][
            "outcome"
        ]
        == "better"
    )


SPEED_ROWS = ("samples_per_second", "steps_per_second", "step_mean_seconds")


def write_epochs(sandbox, name, step_seconds_by_epoch, step_count=10, memory_bytes=GIB, pause_seconds=0):
    simulation = SimulatedRun()
    simulation.job["memory_peak_bytes"] = simulation.job["trainer"]["memory_bytes"] = memory_bytes
    for epoch, seconds in enumerate(step_seconds_by_epoch):
        with simulation.open_span("epoch", epoch), simulation.open_span("phase", "train"):
            simulation.run_steps(step_count, seconds)
            simulation.advance_time(pause_seconds)
    simulation.emit("run_end")
    return write_simulated_run(sandbox, simulation, name)


def get_speed_outcomes(comparison):
    return [comparison["figures"][name]["outcome"] for name in SPEED_ROWS]


@pytest.mark.parametrize("epoch_count", [1, 3, 8])
def test_short_runs_are_inconclusive_and_pass(sandbox, epoch_count):
    a = write_epochs(sandbox, "a", [0.010] * epoch_count)
    b = write_epochs(sandbox, "b", [0.013] * epoch_count, memory_bytes=GIB + (16 << 20))
    comparison = run_compare_command(sandbox, a, b, "--threshold", 1)
    assert get_speed_outcomes(comparison) == ["inconclusive"] * 3
    assert comparison["figures"]["memory_peak_bytes"]["outcome"] == "inconclusive"
    assert "inconclusive (insufficient data)" in sandbox.run_sysmon("compare", a, b).stdout


def test_large_slowdown_of_short_run_is_regression(sandbox):
    a = write_epochs(sandbox, "a", [0.05] * 6)
    b = write_epochs(sandbox, "b", [0.1] * 6)
    assert run_compare_command(sandbox, a, b, "--threshold", 5, status=1)["regressions"] == list(SPEED_ROWS)


def test_speed_rows_agree_when_threshold_is_between_their_changes(sandbox):
    a = write_epochs(sandbox, "a", [1.0] * 6)
    b = write_epochs(sandbox, "b", [1.25] * 6)  # -20% and +25%.
    assert run_compare_command(sandbox, a, b, "--threshold", 22, status=1)["regressions"] == list(SPEED_ROWS)


def test_speed_rows_agree_at_variation_boundary(sandbox):
    step_seconds = [1.0, 0.8, 1.2, 0.8, 1.2, 1.0]
    [a] = load_runs([str(write_epochs(sandbox, "a", step_seconds))])
    outcomes = set()
    for percent in range(140, 180, 2):
        [b] = load_runs(
            [str(write_epochs(sandbox, "b", [seconds * percent / 100 for seconds in step_seconds]))]
        )
        outcomes.add(tuple(get_speed_outcomes(compare_runs(a, b, 5))))
    assert outcomes == {("within_variation",) * 3, ("worse",) * 3}


def test_time_lost_between_steps_does_not_change_step_outcome(sandbox):
    a = write_epochs(sandbox, "a", [1.0] * 6)
    b = write_epochs(sandbox, "b", [1.0] * 6, pause_seconds=5)
    assert get_speed_outcomes(run_compare_command(sandbox, a, b)) == ["worse", "worse", "same"]


def test_memory_regression_is_detected_in_single_long_epoch(sandbox):
    a = write_epochs(sandbox, "a", [0.1], step_count=200)
    b = write_epochs(sandbox, "b", [0.1], step_count=200, memory_bytes=2 * GIB)
    assert run_compare_command(sandbox, a, b, "--threshold", 5, status=1)["regressions"] == [
        "memory_peak_bytes"
    ]


def test_long_warm_up_neither_causes_nor_hides_regression(sandbox):
    a = write_run(sandbox, "a")
    comparison = run_compare_command(
        sandbox, a, write_run(sandbox, "b", warm_up_seconds=20), "--threshold", 5
    )
    assert comparison["figures"]["samples_per_second"]["outcome"] == "only_in_warm_up"
    baseline = write_run(sandbox, "c", warm_up_seconds=20)
    slow_run = write_run(sandbox, "d", 0.13, warm_up_seconds=20)
    assert run_compare_command(sandbox, baseline, slow_run, "--threshold", 5, status=1)


def test_larger_batch_is_compared_by_sample_throughput(sandbox):
    metrics = run_compare_command(
        sandbox, write_run(sandbox, "a"), write_run(sandbox, "b", 0.15, samples=16), "--threshold", 5
    )["figures"]
    assert metrics["samples_per_second"]["outcome"] == "better"
    assert metrics["step_mean_seconds"]["outcome"] == "other_batch_size"


def test_higher_memory_failure_and_critical_finding_are_regressions(sandbox):
    a = write_run(sandbox, "a")
    b = write_run(sandbox, "b", memory=2 * GIB, end={"signal": "SIGKILL"})
    assert run_compare_command(sandbox, a, b, "--threshold", 5, status=1)["regressions"] == [
        "status",
        "memory_peak_bytes",
    ]
    diverged_run = write_run(sandbox, "c", loss=float("nan"))
    assert run_compare_command(sandbox, a, diverged_run, "--threshold", 5, status=1)["regressions"] == [
        "findings"
    ]


def test_differing_findings_and_config_are_listed(sandbox):
    a = write_run(sandbox, "a", data_wait_seconds=0.001)
    b = write_run(sandbox, "b", data_wait_seconds=0.06, config={"net": {"depth": 4}})
    rows = [line.split() for line in sandbox.run_sysmon("compare", a, b).stdout.splitlines()]
    assert ["input_bound", "-", "critical"] in rows
    assert ["net.depth", "3", "4"] in rows
    assert "lr" not in {row[0] for row in rows if row}


def test_single_file_compares_its_last_two_runs(sandbox):
    write_run(sandbox, "a")
    assert "has only one matching run" in sandbox.run_sysmon("compare", "a", status=1).stderr
    write_run(sandbox, "a", 0.2)
    write_run(sandbox, "a", 0.4)
    assert run_compare_command(sandbox, "a")["figures"]["step_mean_seconds"][
        "change_percent"
    ] == pytest.approx(100, abs=5)
    first_run_id = sandbox.summarize_runs("a")[0]["run_id"]
    assert (
        run_compare_command(sandbox, "a", "--run", first_run_id, "--run", "story")["a"]["run_id"]
        == first_run_id
    )


def test_comparison_of_real_runs_matches_summary_and_lists_hardware_differences(
    sandbox, recordings_directory, recording_path
):
    [run] = sandbox.summarize_runs(recording_path)
    comparison = run_compare_command(sandbox, recordings_directory / "healthy.json", recording_path)
    assert comparison["figures"]["memory_peak_bytes"]["b"] == run["memory_peak_bytes"]
    for name in ("samples_per_second", "step_mean_seconds", "data_wait_percent"):
        assert comparison["figures"][name]["b"] == run["phases"][0][name]
    assert ({"gpus", "ranks"} <= set(comparison["hardware"])) == (recording_path.stem == "two_ranks")


def test_directory_summary_lists_differing_config_keys(sandbox):
    (sandbox.directory / "sweep").mkdir()
    write_run(sandbox, "sweep/a.json", loss=2)
    write_run(sandbox, "sweep/b.json", config={"lr": 0.5}, data_wait_seconds=0.06, loss=1)
    titles, *rows = (line.split() for line in sandbox.run_sysmon("summary", "sweep").stdout.splitlines())
    assert titles[:3] == ["run", "status", "lr"]
    assert [(row[2], *row[-4:-2], row[-1]) for row in rows] == [
        ("0.1", "-", "loss=2", "sweep/a.json"),
        ("0.5", "input_bound", "loss=1", "sweep/b.json"),
    ]
    assert sandbox.run_sysmon("summary", "sweep", "--full").stdout.count("Wall time") == 2


def test_compare_and_summary_escape_hostile_names(sandbox, recordings_directory, hostile_recording):
    for arguments in (
        ("compare", recordings_directory / "healthy.json", hostile_recording[0]),
        ("summary", recordings_directory),
    ):
        assert sandbox.run_sysmon(*arguments).stdout.replace("\n", "").isprintable()
