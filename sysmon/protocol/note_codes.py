"""Codes with which a trainer reports why a value is missing, or how to interpret it."""

from collections.abc import Mapping
from typing import Any

EPOCHS_FROM_LAUNCH = "epochs_from_launch"
LOSS_DIVIDED = "loss_divided"
LOSS_SCALED = "loss_scaled"
NO_OPTIMIZER_STEPS = "no_optimizer_steps"
TRAININGS_MERGED = "trainings_merged"

DESCRIPTIONS = {
    EPOCHS_FROM_LAUNCH: "Epochs count from this launch: the script has no `for epoch in ...` loop.",
    LOSS_DIVIDED: "Some losses are omitted: they may or may not have been divided for gradient accumulation.",
    LOSS_SCALED: "Some losses are omitted: they were scaled for mixed precision by an unknown factor.",
    NO_OPTIMIZER_STEPS: "The step count is unknown: no `torch.optim` optimizer reported a step.",
    TRAININGS_MERGED: "This run contains several trainings, each shorter than a second.",
}


def list_notes(summary: Mapping[str, Any]) -> list[str]:
    """Return a run summary's `notes` on missing data, and the description of each of its `note_codes`."""
    descriptions = [DESCRIPTIONS[code] for code in summary.get("note_codes", ()) if code in DESCRIPTIONS]
    return [*summary.get("notes", ()), *descriptions]


def format_epoch(tags: Mapping[str, object]) -> str | None:
    """Return text such as `epoch 3`, or None if `tags` has no epoch."""
    epoch = tags.get("epoch")
    if epoch is None:
        return None
    codes = tags.get("note_codes")
    is_relative = isinstance(codes, (list, tuple)) and EPOCHS_FROM_LAUNCH in codes
    return f"epoch {epoch} of this launch" if is_relative else f"epoch {epoch}"
