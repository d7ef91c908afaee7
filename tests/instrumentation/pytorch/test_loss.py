"""The recorded loss is the one that the script would print. Every batch of `train` has the loss 8."""

import pytest
from pytest import approx

from sysmon.protocol import note_codes
from tests.support.forked_scripts import run_forked_scripts
from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script

SCRIPT_PREFIX = build_script(
    PLAIN_LOOP_PRELUDE,
    """
    train = data(48)
    def compute_loss(batch, value=8.0): return loss_of(batch) * 0 + value
    def accumulate(backward, count=3, should_step=lambda index, count: (index + 1) % count == 0):
        for epoch in range(2):
            for index, batch in enumerate(train):
                backward(batch)
                if should_step(index, count): opt.step()
    """,
)
# The code, the expected loss, and the note that explains an omitted loss.
CASES = {
    "divided": ("accumulate(lambda batch: (compute_loss(batch) / 3).backward())", 8, None),
    "not divided": ("accumulate(lambda batch: compute_loss(batch).backward())", 8, None),
    "a short first step": (
        """
        def should_step(index, _): return index % 3 == 0
        accumulate(lambda batch: (compute_loss(batch) / 3).backward(), should_step=should_step)
        """,
        8,
        None,
    ),
    "a division that is part of the loss": (
        "accumulate(lambda batch: (compute_loss(batch, 16) / 2).backward(), count=1)",
        8,
        None,
    ),
    "a weight, with undivided accumulation": (
        "accumulate(lambda batch: (0.5 * compute_loss(batch, 16)).backward(), count=4)",
        8,
        None,
    ),
    "a static loss scale": ("accumulate(lambda batch: (compute_loss(batch) * 1024 / 3).backward())", 8, None),
    "divided after scaling": (
        """
        scaler = torch.amp.GradScaler("cpu")
        accumulate(lambda batch: (scaler.scale(compute_loss(batch)) / 3).backward())
        """,
        8,
        None,
    ),
    "a sum over the step's samples": (
        "accumulate(lambda batch: ((model(batch[0]) * 0 + 8).sum() / 12).backward())",
        8,
        None,
    ),
    "two terms on one batch": (
        """
        def backward(batch):
            compute_loss(batch, 3).backward()
            compute_loss(batch, 5).backward()
        accumulate(backward, count=1)
        """,
        8,
        None,
    ),
    "the last micro-batch on a separate line": (
        """
        for epoch in range(2):
            for index, batch in enumerate(train):
                if index % 2 == 0:
                    compute_loss(batch).backward()
                else:
                    compute_loss(batch).backward()
                    opt.step()
        """,
        8,
        None,
    ),
    "no loader, as in nanoGPT": (
        """
        for _ in range(10):
            for _ in range(8): (compute_loss(train.dataset[:4]) / 8).backward()
            opt.step()
        """,
        8,
        None,
    ),
    "steps that a scaler skips": (
        """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        model[0].weight.register_hook(lambda gradient: gradient + (1e76 if scaler.get_scale() > 5e37 else 0))
        for index, batch in enumerate(train):
            scaler.scale(compute_loss(batch) / 3).backward()
            if index % 3 == 2:
                scaler.step(opt)
                scaler.update()
                opt.zero_grad()
        """,
        8,
        None,
    ),
    "divided by the step's token count": (
        "accumulate(lambda batch: (compute_loss(batch) / 500).backward())",
        None,
        note_codes.LOSS_DIVIDED,
    ),
    "a batch size that equals the accumulation count": (
        """
        train = data(40)
        accumulate(lambda batch: ((model(batch[0]) * 0 + 8).sum() / 4).backward(), count=4)
        """,
        None,
        note_codes.LOSS_DIVIDED,
    ),
    "a sum of scaled losses": (
        """
        scaler = torch.amp.GradScaler("cpu")
        accumulate(lambda batch: (scaler.scale(loss_of(batch)) + scaler.scale(loss_of(batch))).backward())
        """,
        None,
        note_codes.LOSS_SCALED,
    ),
    "scaled inside a compiled function": (
        """
        class Scaler(torch.amp.GradScaler):
            def scale(self, loss): return loss * 1024
        scaler = Scaler("cpu")
        scale = torch.compile(lambda batch: scaler.scale(compute_loss(batch)), backend="aot_eager")
        accumulate(lambda batch: scale(batch).backward(), count=1)
        """,
        None,
        note_codes.LOSS_SCALED,
    ),
}


@pytest.fixture(scope="module")
def results(module_sandbox):
    sources = {name: build_script(SCRIPT_PREFIX, code) for name, (code, _, _) in CASES.items()}
    return run_forked_scripts(module_sandbox, sources)


@pytest.mark.parametrize("name", CASES)
def test_recorded_loss_equals_script_loss_or_is_omitted_with_note(results, name):
    _, expected_loss, expected_note = CASES[name]
    [run] = results[name].runs
    losses = [epoch["phases"][0]["metrics"].get("loss") for epoch in run["epochs"]]
    assert losses == [approx(expected_loss)] * max(len(losses), 1), results[name].stderr
    loss_notes = [code for code in run["note_codes"] if code.startswith("loss")]
    assert loss_notes == ([expected_note] if expected_note else [])
