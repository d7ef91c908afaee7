"""Findings about lost time: data waits, checkpoints, idle gaps, slowdowns, stragglers and CPU limits."""

import pytest
from pytest import approx

from tests.support.simulated_run import SimulatedRun, create_gpu_metrics


def test_healthy_run_has_no_findings():
    assert SimulatedRun().run_epochs(range(5), data_wait_seconds=0.005, loss=1).collect_findings() == {}


def test_input_bound_counts_rare_long_waits_by_wall_time_fraction():
    simulation = SimulatedRun(interval_seconds=10)
    for epoch in range(3):
        with simulation.open_span("epoch", epoch), simulation.open_span("phase", "train"):
            for _ in range(5):
                simulation.run_steps(9, 1, data_wait_seconds=0.001)
                simulation.run_steps(1, 151, data_wait_seconds=150)
    assert simulation.collect_findings()["input_bound"]["evidence"]["wall_time_percent"] == approx(
        93.8, abs=0.5
    )


def test_finding_is_emitted_once_during_run():
    simulation = SimulatedRun().run_epochs(range(20), data_wait_seconds=0.05)
    [finding] = [record for record in simulation.records if record["type"] == "finding"]
    assert finding["kind"] == "input_bound"
    assert finding["epoch"] == 3


@pytest.mark.parametrize(("steps", "seconds"), [(3, 10), (100, 0.01)])
def test_rules_report_nothing_with_insufficient_data(steps, seconds):
    assert (
        SimulatedRun().run_epochs([0], steps, seconds, data_wait_seconds=0.9 * seconds).collect_findings()
        == {}
    )


def test_cold_first_epoch_and_compilation_cause_no_findings():
    simulation = (
        SimulatedRun()
        .run_epochs([0], steps=1, seconds=90)
        .run_epochs([0], seconds=0.4, data_wait_seconds=0.3)
    )
    assert simulation.run_epochs(range(1, 5), data_wait_seconds=0).collect_findings() == {}


def test_data_wait_with_busy_gpu_is_not_input_bound():
    simulation = SimulatedRun()
    simulation.host["gpus"] = [create_gpu_metrics()]
    assert simulation.run_epochs(range(5), data_wait_seconds=0.06).collect_findings() == {}


def simulate_epochs_with_hook(hook):
    """Simulate 5 epochs, and call `hook` before and after the training steps of each."""
    simulation = SimulatedRun()
    for epoch in range(5):
        with simulation.open_span("epoch", epoch):
            with simulation.open_span("phase", "train"):
                hook(simulation, "before_steps")
                simulation.run_steps(30, 0.1, data_wait_seconds=0)
            hook(simulation, "after_training")
    return simulation


def create_phase_hook(name, seconds):
    def hook(simulation, hook_point):
        if hook_point == "after_training":
            with simulation.open_span("phase", name):
                simulation.advance_time(seconds)

    return hook


def test_slow_checkpoint_is_reported_and_long_validation_is_not():
    finding = simulate_epochs_with_hook(create_phase_hook("checkpoint", 1)).collect_findings()[
        "slow_checkpoint"
    ]
    assert finding["evidence"]["wall_time_percent"] == 25
    assert simulate_epochs_with_hook(create_phase_hook("checkpoint", 0.2)).collect_findings() == {}
    assert simulate_epochs_with_hook(create_phase_hook("validate", 9)).collect_findings() == {}


def test_finding_states_its_window():
    finding = simulate_epochs_with_hook(create_phase_hook("checkpoint", 1)).collect_findings()[
        "slow_checkpoint"
    ]
    assert finding["message"].endswith("4 checkpoints, 1 s each. Measured over steps 31 to 150 (16 s).")
    window = [finding["evidence"][f"window_{name}"] for name in ("start_step", "end_step", "seconds")]
    assert window == [30, 150, approx(16)]


def test_idle_gaps_include_first_batch_wait_and_time_between_phases():
    def hook(simulation, hook_point):
        if hook_point == "before_steps":
            simulation.emit_timed_event("first_batch", 1.5)
            simulation.run_steps(1, 1.5, data_wait_seconds=1.5)
        else:
            simulation.advance_time(0.5)

    [(kind, finding)] = simulate_epochs_with_hook(hook).collect_findings().items()
    assert kind == "idle_gaps"
    assert finding["evidence"]["wall_time_percent"] == approx(40, abs=2)
    assert "persistent_workers" in finding["advice"]


def test_startup_and_shutdown_are_not_idle_gaps():
    simulation = SimulatedRun()
    simulation.advance_time(50)
    simulation.run_epochs(range(5))
    simulation.advance_time(50)
    assert simulation.collect_findings() == {}


def test_inactivity_before_failure_is_not_idle_gap():
    simulation = SimulatedRun(interval_seconds=100).run_epochs(range(3))
    simulation.emit("phase_start", phase="train")
    simulation.run_steps(1, 0.1)
    simulation.advance_time(8)
    assert simulation.collect_findings(error="KeyError") == {}


def test_steps_lost_in_daemon_restart_are_not_idle_gap():
    simulation = SimulatedRun().run_epochs(range(2))
    with simulation.open_span("epoch", 2), simulation.open_span("phase", "train"):
        simulation.run_steps(5, 0.1)
        simulation.advance_time(6)
        simulation.records.append(
            simulation.last_record | {"type": "event", "trigger": None, "event": "run_resume", "activity": []}
        )
        simulation.run_steps(5, 0.1)
    simulation.emit("run_end")
    simulation.records = [record for record in simulation.records if record["type"] != "finding"]
    assert simulation.summarize_run()["findings"] == []


def test_slowdown_reports_first_slow_epoch():
    finding = (
        SimulatedRun()
        .run_epochs(range(6))
        .run_epochs(range(6, 9), seconds=0.17)
        .collect_findings()["slowdown"]
    )
    assert finding["evidence"]["epoch"] == 6
    assert "1.7 times slower since epoch 6" in finding["message"]


def test_slowdown_without_epochs_reports_first_slow_step():
    simulation = SimulatedRun()
    simulation.run_steps(300, 0.1)
    simulation.run_steps(100, 0.2)
    assert simulation.collect_findings()["slowdown"]["evidence"]["step"] == approx(300, abs=35)


def test_slowdown_is_reported_during_run_only_if_it_persists():
    temporary_slowdown = (
        SimulatedRun().run_epochs(range(4)).run_epochs(range(4, 7), seconds=0.17).run_epochs(range(7, 9))
    )
    assert temporary_slowdown.collect_findings() == {}
    persistent_slowdown = SimulatedRun().run_epochs(range(4)).run_epochs(range(4, 12), seconds=0.17)
    assert list(persistent_slowdown.collect_findings(end=False)) == ["slowdown"]


def test_single_slow_epoch_or_larger_batch_is_not_slowdown():
    assert (
        SimulatedRun()
        .run_epochs(range(4))
        .run_epochs([4], seconds=0.3)
        .run_epochs(range(5, 8))
        .collect_findings()
        == {}
    )
    assert (
        SimulatedRun()
        .run_epochs(range(4))
        .run_epochs(range(4, 8), seconds=0.2, samples=16)
        .collect_findings()
        == {}
    )


@pytest.mark.parametrize(("later_step_seconds", "expected"), [(0.1, []), (0.2, ["slowdown"])])
def test_fast_rank_finishing_early_is_not_slowdown(later_step_seconds, expected):
    simulation = SimulatedRun()
    simulation.emit("phase_start", phase="train", rank=1)
    for epoch in range(17):
        with simulation.open_span("epoch", epoch), simulation.open_span("phase", "train"):
            for _ in range(30):
                simulation.run_steps(1, 0.1 if epoch < 5 else later_step_seconds)
                for _ in range(4 if epoch < 5 else 0):
                    simulation.emit("step", rank=1, seconds=0.025, samples=8)
    assert list(simulation.collect_findings()) == expected


def get_findings_for_ranks(*rank_timings):
    """Each of `rank_timings` is a rank's data wait, forward and backward seconds in a step of 0.1 s."""
    simulation = SimulatedRun()
    for rank in range(len(rank_timings)):
        simulation.emit("phase_start", phase="train", rank=rank)
    events = ("data_wait", "forward_pass", "backward_pass", "step")
    for _ in range(150):
        simulation.advance_time(0.1)
        for rank, timings in enumerate(rank_timings):
            for event, seconds in zip(events, (*timings, 0.1), strict=True):
                simulation.emit(event, rank=rank, seconds=seconds)
    return simulation.collect_findings()


@pytest.mark.parametrize(
    ("slow_timings", "other_timings"),
    [
        ((0.0, 0.07, 0.03), (0.0, 0.02, 0.08)),
        ((0.05, 0.02, 0.03), (0.0, 0.07, 0.03)),
        ((0.0, 0.02, 0.03), (0.0, 0.07, 0.03)),
    ],
    ids=["slow forward pass", "slow data loading", "outside the model"],
)
def test_straggler_is_detected_from_time_before_synchronization(slow_timings, other_timings):
    findings = get_findings_for_ranks(other_timings, other_timings, slow_timings, other_timings)
    kind, finding = next(iter(findings.items()))
    assert kind == "straggler"
    assert finding["evidence"]["rank"] == 2


def test_balanced_ranks_have_no_straggler():
    assert get_findings_for_ranks((0.001, 0.03, 0.065), (0.002, 0.035, 0.06)) == {}


def test_cpu_throttled_is_ordered_before_symptoms_and_reports_thread_count():
    simulation = SimulatedRun()
    simulation.job |= {"cpu_quota_cores": 8, "threads": 192, "cpu_throttled_percent": 90}
    simulation.cores = 8
    simulation.rates = {("job", "cpu_throttled_seconds"): 4, ("job", "cpu_wait_seconds"): 90}
    findings = simulation.run_epochs(range(5), data_wait_seconds=0.08).collect_findings()
    assert list(findings) == ["cpu_throttled", "oversubscribed", "input_bound"]
    assert "quota of 8 cores" in findings["cpu_throttled"]["message"]
    assert "192 threads" in findings["cpu_throttled"]["message"]


@pytest.mark.parametrize(
    ("job_cores", "waiting_threads", "host_busy_cores", "stolen_cores", "expected"),
    [
        (8, 56, 8, 0, ["oversubscribed"]),
        (3, 3, 8, 0, ["cpu_contention"]),
        (3, 0, 3, 2, ["cpu_contention"]),
        (8, 2, 8, 0, []),
        (3, 0.1, 60, 0, []),
    ],
)
def test_cpu_wait_is_attributed_to_job_or_other_processes(
    job_cores, waiting_threads, host_busy_cores, stolen_cores, expected
):
    simulation = SimulatedRun()
    simulation.cores = job_cores
    simulation.rates = {
        ("job", "cpu_wait_seconds"): waiting_threads,
        ("cpu", "busy_seconds"): host_busy_cores,
        ("cpu", "steal_seconds"): stolen_cores,
    }
    assert list(simulation.run_epochs(range(5)).collect_findings()) == expected


def test_cpu_contention_on_last_day_of_two_week_run_is_detected():
    simulation = SimulatedRun(interval_seconds=600, retain_records=False).run_epochs(
        range(26), steps=72, seconds=600, data_wait_seconds=1
    )
    simulation.cores = 3
    simulation.rates = {("job", "cpu_wait_seconds"): 3, ("cpu", "busy_seconds"): 8}
    simulation.run_epochs([26], steps=700, seconds=30, data_wait_seconds=1)
    findings = simulation.live_analyzer.get_run_summaries()[0]["findings"]
    assert [finding["kind"] for finding in findings] == ["cpu_contention"]


def test_late_phase_end_event_is_not_idle_gap():
    simulation = SimulatedRun(interval_seconds=1000)
    simulation.emit("phase_start", phase="train")
    simulation.run_steps(35, 0.1)
    simulation.emit("mark")
    simulation.run_steps(35, 0.1)
    end_time = simulation.now
    simulation.advance_time(3)
    simulation.emit("phase_end", phase="train", time=end_time)
    assert simulation.collect_findings() == {}
