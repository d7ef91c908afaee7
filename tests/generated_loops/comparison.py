"""Compares a run of `sysmon summary --json` with the ground truth of a training."""

import math
from statistics import fmean

from tests.generated_loops.ground_truth import compute_totals, list_epoch_numbers

# Covers float32 rounding. An omitted or misweighted batch changes a mean by about 1% or more.
LOSS_RELATIVE_TOLERANCE = 1e-4
# Other processes on a loaded test machine cause this finding, and it is then correct.
EXTERNAL_FINDING_KIND = "cpu_contention"


def list_differences(ingredients, events_with_losses, run, save_count):
    """Describe each way in which `run` violates the specification. `save_count` is None if unknown."""
    actual = {(epoch["epoch"], phase["phase"]): phase for epoch in run["epochs"] for phase in epoch["phases"]}
    expected = compute_totals(_select_observable_events(ingredients, events_with_losses, actual))
    differences = [f"{key}: missing" for key in expected if key not in actual]
    differences += [
        f"{key}: unexpected, with {phase['steps']} steps"
        for key, phase in actual.items()
        if key not in expected
    ]
    for key, totals in expected.items():
        if key in actual:
            differences += [f"{key}: {text}" for text in _compare_phase(ingredients, totals, actual[key])]
    expected_epochs = {epoch for epoch, _ in expected}
    differences += [
        f"epoch {epoch['epoch']}: unexpected and empty"
        for epoch in run["epochs"]
        if not epoch["phases"] and epoch["epoch"] not in expected_epochs
    ]
    expected_save_count = sum(totals.save_count for totals in expected.values())
    if save_count not in (None, expected_save_count):
        differences.append(f"{save_count} checkpoint phases, expected {expected_save_count}")
    if run["status"] != "finished":
        differences.append(f"status is {run['status']}, expected finished")
    differences += [
        f"critical finding {finding['kind']}: {finding['message']}"
        for finding in run["findings"]
        if finding["severity"] == "critical" and finding["kind"] != EXTERNAL_FINDING_KIND
    ]
    return differences


def _select_observable_events(ingredients, events_with_losses, actual):
    """Where the specification allows several epochs for an event, assign the one that `actual` has."""
    last_epoch = list_epoch_numbers(ingredients)[-1]
    for event, loss in events_with_losses:
        epoch = event.epoch
        if ingredients.loader == "none":
            if event.kind == "evaluation":
                continue
            epoch = None
        elif event.kind == "save" and epoch is None and (last_epoch, "checkpoint") in actual:
            epoch = last_epoch
        elif ingredients.uses_prefetch_thread and all(number != epoch for number, _ in actual):
            epoch = None
        yield event._replace(epoch=epoch), loss


def _compare_phase(ingredients, totals, phase):
    if phase["steps"] != totals.step_count:
        yield f"steps is {phase['steps']}, expected {totals.step_count}"
    if phase["phase"] == "checkpoint":
        return
    allowed_sample_counts = [totals.sample_count]
    if ingredients.loader == "none":
        allowed_sample_counts = [None]
    elif ingredients.uses_prefetch_thread and phase["phase"] == "train":
        allowed_sample_counts.append(None)
    if phase["samples"] not in allowed_sample_counts:
        yield f"samples is {phase['samples']}, expected {' or '.join(map(str, allowed_sample_counts))}"
    if phase["phase"] == "train":
        yield from _compare_losses(ingredients, totals, phase)


def _compare_losses(ingredients, totals, phase):
    metrics = phase["metrics"]
    for name in metrics:
        if name.startswith("loss") and name not in totals.losses:
            yield f"unexpected metric {name}"
    for name, pairs in totals.losses.items():
        allowed_means = [sum(loss * size for loss, size in pairs) / totals.sample_count]
        if phase["samples"] is None:  # Unknown batch sizes can't weight the mean.
            allowed_means.append(fmean(loss for loss, _ in pairs))
        value = metrics.get(name)
        if value is None:
            is_allowed = ingredients.has_ambiguous_loss
        else:
            is_allowed = any(
                math.isclose(float(value), mean, rel_tol=LOSS_RELATIVE_TOLERANCE) for mean in allowed_means
            )
        if not is_allowed:
            yield f"{name} is {value}, expected {allowed_means[0]}"
