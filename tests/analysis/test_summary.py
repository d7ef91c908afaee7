"""Attribution of time, steps and resource usage to the phases and epochs of a summary."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tests.support.sandbox import get_step_table
from tests.support.simulated_run import GIB, SimulatedRun


def sum_wall_time_components(run):
    epoch_seconds = sum(epoch["duration_seconds"] for epoch in run["epochs"])
    return run["startup_seconds"] + epoch_seconds + run["other_seconds"] + run["shutdown_seconds"]


def test_summary_accounts_for_all_wall_time():
    simulation = SimulatedRun()
    simulation.advance_time(5)
    for epoch in range(2):
        with simulation.open_span("epoch", epoch):
            with simulation.open_span("phase", "train"):
                simulation.run_steps(10, 1)
                with simulation.open_span("phase", "checkpoint"):
                    simulation.advance_time(3)
                simulation.run_steps(10, 1)
            simulation.advance_time(0.5)
        simulation.advance_time(2)
    with simulation.open_span("phase", "test"):
        simulation.advance_time(4)
    simulation.advance_time(1)
    simulation.emit("run_end")
    run = simulation.summarize_run()
    names = ("duration", "startup", "other", "gap", "shutdown")
    assert [run[f"{name}_seconds"] for name in names] == [61, 5, 4, 5, 1]
    durations = [(phase["phase"], phase["duration_seconds"]) for phase in run["phases"]]
    assert durations == [("train", 40), ("checkpoint", 6), ("test", 4)]
    assert [(epoch["epoch"], epoch["other_seconds"]) for epoch in run["epochs"]] == [
        (0, 0.5),
        (1, 0.5),
        (None, 0),
    ]


EVENT_NAMES = st.sampled_from(["epoch_start", "epoch_end", "phase_start", "phase_end", "step", "mark", "log"])


@given(st.lists(st.tuples(EVENT_NAMES, st.integers(0, 2), st.integers(0, 3)), max_size=25), st.booleans())
def test_time_cpu_and_step_totals_are_consistent_for_any_event_order(events, has_run_end):
    simulation = SimulatedRun()
    for event, number, seconds in events:
        simulation.advance_time(seconds)
        if "epoch" in event:
            simulation.emit(event, epoch=number)
        elif "phase" in event:
            simulation.emit(event, phase="abc"[number])
        else:
            simulation.emit(event)
    simulation.emit("run_end" if has_run_end else "mark")
    run, seconds = simulation.summarize_run(), sum(seconds for *_, seconds in events)
    assert (run["duration_seconds"], sum_wall_time_components(run), run["cpu_seconds"]) == approx(
        (seconds,) * 3, abs=0.01
    )
    assert sum(steps for *_, steps in get_step_table(run)) == [event for event, *_ in events].count("step")


def test_resource_usage_is_attributed_to_each_phase():
    simulation = SimulatedRun()
    for phase, cores, peak_bytes in (("train", 4, 3 * GIB), ("validate", 1, 2 * GIB)):
        with simulation.open_span("phase", phase):
            simulation.cores = cores
            simulation.job["memory_peak_bytes"] = peak_bytes
            simulation.advance_time(10.5)
    stats = [
        (phase_summary["cpu_seconds"], phase_summary["cpu_cores"], phase_summary["memory_peak_bytes"])
        for phase_summary in simulation.summarize_run()["phases"]
    ]
    assert stats == [(42, 4, 3 * GIB), (10.5, 1, 2 * GIB)]


def test_gpu_utilization_mean_is_weighted_by_time():
    simulation = SimulatedRun()
    with simulation.open_span("phase", "train"):
        simulation.job["gpu_utilization_percent"] = 100
        simulation.advance_time(9)
        simulation.job["gpu_utilization_percent"] = 0
        for _ in range(100):
            simulation.advance_time(0.01)
            simulation.emit("mark")
    assert simulation.summarize_run()["phases"][0]["gpu_utilization_percent"] == approx(90, abs=0.1)


def test_step_times_have_mean_median_p95_and_worst():
    simulation = SimulatedRun()
    simulation.run_steps(90, 0.1)
    simulation.run_steps(9, 1)
    simulation.run_steps(1, 12)
    simulation.emit("run_end")
    [phase] = simulation.summarize_run()["phases"]
    step_times = [phase[f"step_{name}_seconds"] for name in ("mean", "median", "p95", "worst")]
    assert step_times == approx([0.3, 0.1, 1, 12], rel=0.025)


def test_late_boundary_event_uses_its_event_time():
    simulation = SimulatedRun()
    simulation.advance_time(10)
    simulation.emit("phase_start", phase="train", time=simulation.now - 4)
    simulation.advance_time(1)
    simulation.emit("run_end")
    run = simulation.summarize_run()
    assert run["startup_seconds"] == 6
    assert run["phases"][0]["duration_seconds"] == 5


def test_backward_clock_jump_loses_no_time():
    simulation = SimulatedRun(interval_seconds=10**6)
    with simulation.open_span("phase", "train"):
        simulation.advance_time(10)
        simulation.emit("mark")
        simulation.now -= 3600
        simulation.emit("mark")
        simulation.advance_time(5)
    assert simulation.summarize_run()["phases"][0]["duration_seconds"] == 15


def test_live_summaries_match_offline_summary():
    simulation = SimulatedRun()
    for epoch in range(30):
        with simulation.open_span("epoch", epoch), simulation.open_span("phase", "train"):
            simulation.run_steps(3, 0.7, data_wait_seconds=0.1, loss=epoch)
    simulation.emit("run_end")
    run = simulation.summarize_run()
    live_summaries = [record for record in simulation.records if record["type"] == "summary"]
    assert [record["scope"] for record in live_summaries] == ["phase", "epoch"] * 30 + ["run"]
    for record, stats in ((live_summaries[-1], run), (live_summaries[-2], run["epochs"][-1])):
        expected = {key: value for key, value in stats.items() if key != "epochs"}
        assert {key: record[key] for key in expected} == expected


def test_live_memory_does_not_grow_with_epoch_count():
    simulation = SimulatedRun(retain_records=False)
    traced_bytes = []
    tracemalloc.start()
    for epoch in range(600):
        with simulation.open_span("epoch", epoch), simulation.open_span("phase", "train"):
            simulation.run_steps(1, 1, loss=1)
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert traced_bytes[-1] - traced_bytes[300] < 50_000


def simulate_short_epochs(*, coalesce, gap_seconds):
    """Simulate 600 epochs of 10 ms, with a checkpoint in every tenth."""
    simulation = SimulatedRun()
    flags = {"coalesce": coalesce, "may_coalesce": True}
    for epoch in range(600):
        simulation.emit("epoch_start", epoch=epoch, **flags)
        simulation.emit("phase_start", phase="train", **flags)
        simulation.run_steps(2, 0.005, loss=epoch)
        if epoch % 10 == 0:
            simulation.emit("phase_start", phase="checkpoint", **flags)
            simulation.advance_time(0.05)
            simulation.emit("phase_end", phase="checkpoint", **flags)
        simulation.emit("phase_end", phase="train", **flags)
        simulation.emit("epoch_end", epoch=epoch, **flags)
        simulation.advance_time(gap_seconds)
    return simulation


def test_coalesced_boundaries_give_same_summary_and_findings():
    simulations = [simulate_short_epochs(coalesce=coalesce, gap_seconds=0.005) for coalesce in (False, True)]
    for simulation in simulations:
        assert set(simulation.collect_findings()) == {"slow_checkpoint", "idle_gaps"}
    expected, run = (simulation.summarize_run() for simulation in simulations)
    assert get_step_table(run) == get_step_table(expected)
    for name in ("duration_seconds", "gap_seconds", "cpu_seconds"):
        assert run[name] == approx(expected[name], rel=0.02)
    assert [(phase["duration_seconds"], phase["cpu_seconds"]) for phase in run["phases"]] == [
        approx((6, 6), abs=0.02),
        approx((3, 3), abs=0.02),
    ]
    assert [epoch["duration_seconds"] for epoch in run["epochs"][1:10]] == [0.01] * 9
    assert simulations[1].live_analyzer.get_run_summaries()[0]["epochs_left_out"] == 600 - 9


def test_loop_overhead_of_short_epochs_is_not_idle_gap():
    simulation = SimulatedRun()
    flags = {"coalesce": True, "may_coalesce": True}
    for epoch in range(6000):
        simulation.emit("epoch_start", epoch=epoch, **flags)
        simulation.run_steps(1, 0.0005)
        simulation.emit("epoch_end", epoch=epoch, **flags)
        simulation.advance_time(0.0003)
    assert simulation.collect_findings() == {}
