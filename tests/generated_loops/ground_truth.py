"""Computes what a generated training does, from its ingredients and the losses that it logs."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.generated_loops.ingredients import (
    BATCH_INTERVAL,
    EVALUATION_BATCH_SIZE,
    EVALUATION_SAMPLE_COUNTS,
    RESUMED_BATCH_COUNT,
    RESUMED_EPOCH,
    STEP_INTERVAL,
)


class Event(NamedTuple):
    """One line of a script's log. `kind` is its first word."""

    kind: str
    epoch: int | None
    phase: str | None
    batch_size: int | None = None


@dataclass
class PhaseTotals:
    step_count: int = 0
    sample_count: int = 0
    save_count: int = 0
    losses: dict = field(default_factory=lambda: defaultdict(list))  # By metric: (value, batch_size) pairs.


def list_epoch_numbers(ingredients):
    first_epoch = {"from_one": 1, "resumed": RESUMED_EPOCH}.get(ingredients.epoch_loop, 0)
    return range(first_epoch, first_epoch + ingredients.epoch_count)


def simulate_training(ingredients):
    """Yield the events of the training in order. A save after the epoch loop has epoch None."""
    step_count = batch_count = 0
    for epoch_index, epoch in enumerate(list_epoch_numbers(ingredients)):
        yield Event("pass", epoch, None)
        batch_sizes = ingredients.batch_sizes
        if ingredients.resumes_in_mid_epoch and epoch_index == 0:
            batch_sizes = batch_sizes[RESUMED_BATCH_COUNT:]
        for number, batch_size in enumerate(batch_sizes, start=1):
            batch_count += 1
            yield Event("loss", epoch, "train", batch_size)
            if ingredients.has_second_loss:
                yield Event("loss_2", epoch, "train", batch_size)
            counter = batch_count if ingredients.leftover == "carry_by_counter" else number
            is_boundary = counter % ingredients.accumulation_count == 0
            is_flush = ingredients.leftover.startswith("flush") and number == len(batch_sizes)
            update, validation = [], []
            if is_boundary or is_flush:
                step_count += 1
                update = list(_simulate_update(ingredients, epoch, step_count))
            if ingredients.validation == "by_batch" and number % BATCH_INTERVAL == 0:
                validation = list(_simulate_evaluation(epoch, "validate"))
            is_flush_after_loop = ingredients.leftover == "flush_after_loop" and not is_boundary
            if is_flush_after_loop or ingredients.prefetch == "grouped":
                yield from validation + update
            else:
                yield from update + validation
        is_second_epoch = ingredients.validation == "second_epoch" and epoch_index % 2 == 1
        if ingredients.validation in ("epoch", "by_step_and_epoch") or is_second_epoch:
            yield from _simulate_evaluation(epoch, "validate")
        if ingredients.checkpoint == "epoch":
            yield Event("save", epoch, "checkpoint")
    if ingredients.checkpoint == "final":
        yield Event("save", None, "checkpoint")
    if ingredients.final_evaluation == "test":
        yield from _simulate_evaluation(None, "test")
    elif ingredients.final_evaluation == "validate":
        yield from _simulate_evaluation(None, "validate")


def _simulate_update(ingredients, epoch, step_count):
    yield Event("update", epoch, "train")
    if step_count % STEP_INTERVAL == 0:
        if ingredients.validation in ("by_step", "by_step_and_epoch"):
            yield from _simulate_evaluation(epoch, "validate")
        if ingredients.checkpoint == "by_step":
            yield Event("save", epoch, "checkpoint")


def _simulate_evaluation(epoch, phase):
    sample_count = EVALUATION_SAMPLE_COUNTS[phase]
    for start in range(0, sample_count, EVALUATION_BATCH_SIZE):
        yield Event("evaluation", epoch, phase, min(EVALUATION_BATCH_SIZE, sample_count - start))


def pair_events_with_losses(training, stdout):
    """Return (event, loss or None) pairs, after asserting that the log equals the simulation."""
    log = [line.split()[1:] for line in stdout.splitlines() if line.startswith(f"{training.name} ")]
    events = list(simulate_training(training.ingredients))
    logged = [(tokens[0], int(tokens[2]) if tokens[1:] else None) for tokens in log]
    simulated = [(event.kind, event.batch_size) for event in events]
    assert logged == simulated, (
        f"Generator error: the log of {training.name} differs from its simulation.\n"
        f"{training.ingredients}\nlogged: {logged}\nsimulated: {simulated}\n{training.source}"
    )
    return [
        (event, float(tokens[1]) if tokens[1:] else None) for event, tokens in zip(events, log, strict=True)
    ]


def compute_totals(events_with_losses):
    """Return PhaseTotals by (epoch, phase)."""
    totals = defaultdict(PhaseTotals)
    for event, loss in events_with_losses:
        if event.kind == "pass":
            continue
        phase_totals = totals[event.epoch, event.phase]
        if event.kind in ("update", "evaluation"):
            phase_totals.step_count += 1
        if event.kind in ("loss", "evaluation"):
            phase_totals.sample_count += event.batch_size
        if event.kind in ("loss", "loss_2"):
            phase_totals.losses[event.kind].append((loss, event.batch_size))
        if event.kind == "save":
            phase_totals.save_count += 1
    return dict(totals)
