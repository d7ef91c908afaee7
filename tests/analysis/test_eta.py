"""Progress, throughput and ETA estimates."""

import pytest
from pytest import approx

from sysmon.views.tail import format_record
from tests.support.simulated_run import SimulatedRun

DAY_SECONDS = 86400


def simulate_epoch(simulation, epoch, seconds=1, batches=100, stop_after_steps=None):
    """Simulate 100 steps and a validation of 20 step durations, and return the latest progress."""
    simulation.emit("epoch_start", epoch=epoch)
    simulation.emit("phase_start", phase="train", batch=0, batches=batches)
    simulation.run_steps(stop_after_steps or 100, seconds)
    simulation.emit("mark")
    if not stop_after_steps:
        simulation.emit("phase_end", phase="train")
        with simulation.open_span("phase", "validate"):
            simulation.advance_time(20 * seconds)
        simulation.emit("epoch_end", epoch=epoch)
    return simulation.last_record["progress"]


def get_etas(progress):
    return progress["epoch_eta_seconds"], progress["run_eta_seconds"]


def test_first_epoch_eta_uses_batch_count():
    progress = simulate_epoch(SimulatedRun(epochs=10), 0, stop_after_steps=25)
    assert progress["batch"] == 25
    assert progress["batches"] == 100
    assert progress["samples"] == 200
    assert progress["elapsed_seconds"] == 25
    assert progress["samples_per_second"] == 8
    assert get_etas(progress) == (75, 975)


@pytest.mark.parametrize("first_epoch", [0, 1, 50], ids=["from 0", "from 1", "resumed"])
def test_later_epoch_eta_includes_validation_time(first_epoch):
    simulation = SimulatedRun(epochs=60)
    simulate_epoch(simulation, first_epoch, seconds=3)
    simulate_epoch(simulation, first_epoch + 1)
    remaining_epoch_count = 57 if first_epoch < 2 else 7
    assert get_etas(simulate_epoch(simulation, first_epoch + 2, stop_after_steps=40)) == (
        80,
        80 + remaining_epoch_count * 120,
    )


def test_eta_after_mid_epoch_resume_uses_only_new_steps():
    simulation = SimulatedRun(epochs=2, last_epoch=1)
    simulation.emit("epoch_start", epoch=1, step=180)
    simulation.emit("phase_start", phase="train", batch=80, batches=100)
    simulation.run_steps(5, 2)
    simulation.emit("mark")
    assert simulation.last_record["progress"]["batch"] == 85
    assert get_etas(simulation.last_record["progress"]) == (30, 30)


def test_eta_without_totals_is_null_until_first_epoch_ends():
    simulation = SimulatedRun()
    assert get_etas(simulate_epoch(simulation, 0, batches=None, stop_after_steps=100)) == (None, None)
    simulation.emit("epoch_end", epoch=0)
    assert get_etas(simulate_epoch(simulation, 1, batches=None, stop_after_steps=30)) == (70, None)


def test_eta_without_epochs_uses_last_step():
    simulation = SimulatedRun()
    simulation.advance_time(50)
    simulation.emit("phase_start", phase="train", step=1000, last_step=2000)
    simulation.run_steps(100, 0.5)
    simulation.emit("mark")
    assert get_etas(simulation.last_record["progress"]) == (None, approx(450))


def test_long_eta_is_formatted_in_days():
    simulation = SimulatedRun(interval_seconds=DAY_SECONDS, epochs=9)
    for epoch in range(3):
        simulate_epoch(simulation, epoch, seconds=DAY_SECONDS / 10)
    progress = simulate_epoch(simulation, 3, seconds=DAY_SECONDS / 10, stop_after_steps=50)
    assert progress["elapsed_seconds"] == 41 * DAY_SECONDS
    assert get_etas(progress) == (7 * DAY_SECONDS, 67 * DAY_SECONDS)
    output = format_record(simulation.last_record | {"cpu": None, "memory": None, "job": None})
    assert "50/100" in output
    assert "ETA: epoch 7d00h, run 67d00h" in output


def test_throughput_and_samples_are_summed_over_ranks():
    simulation = SimulatedRun()
    for rank in range(2):
        simulation.emit("phase_start", phase="train", rank=rank, batches=10, total_samples=80)
    simulation.advance_time(2)
    for rank in range(2):
        simulation.emit("step", rank=rank, samples=8)
    simulation.emit("mark")
    field_names = ("batch", "samples", "total_samples", "samples_per_second")
    assert [simulation.last_record["progress"][name] for name in field_names] == [1, 16, 160, 8]
