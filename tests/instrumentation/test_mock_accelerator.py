"""Unmodified trainings whose tensors complete asynchronously. An epoch has 10 batches."""

import json

import pytest
from pytest import approx

from tests.support.mock_accelerator import MOCK_DEVICE_SCRIPTS
from tests.support.training_scripts import LIGHTNING_PRELUDE, PLAIN_LOOP_PRELUDE, build_script


@pytest.mark.parametrize("device", ["cuda_ready_later", "without_events"])
def test_lightning_metrics_are_recorded_in_their_epoch_and_phase(sandbox, device):
    code = "trainer(max_epochs=2).fit(Model(), train, val)"
    assert (
        "sysmon:"
        not in sandbox.run_instrumented(
            build_script(MOCK_DEVICE_SCRIPTS[device] + LIGHTNING_PRELUDE, code)
        ).stderr
    )
    [run] = sandbox.summarize_runs()
    assert len(run["epochs"]) == 2
    for index, epoch in enumerate(run["epochs"]):
        train_phase, validate_phase, _ = epoch["phases"]
        assert (train_phase["steps"], train_phase["metrics"]["by_epoch"]) == (10, index)
        assert train_phase["metrics"]["size"] == approx((36 * 4 + 2 * 2) / 38)
        assert (validate_phase["steps"], validate_phase["metrics"]) == (3, {"val_score": 10 + index})


def test_lightning_step_metrics_are_not_repeated_for_next_loader(sandbox):
    code = """
        class TwoLoaders(Model):
            def validation_step(self, batch, index, dataloader_idx):
                self.log("loader", float(dataloader_idx), on_step=True, on_epoch=False)
        trainer().validate(TwoLoaders(), [val, val], verbose=False)
    """
    sandbox.run_instrumented(build_script(MOCK_DEVICE_SCRIPTS["cuda_never_ready"] + LIGHTNING_PRELUDE, code))
    assert sandbox.summarize_runs()[0]["phases"][0]["metrics"] == {"loader": 0.5}


@pytest.mark.parametrize("device", ["cuda_ready_later", "without_events"])
def test_accumulated_loss_is_recorded_in_its_epoch_until_failure(sandbox, device):
    code = """
        train, losses = data(40), []
        for epoch in range(40):
            losses.append([])
            for index, batch in enumerate(train):
                loss = loss_of(batch)
                losses[-1].append(loss.item())
                (loss := loss / 2.0).backward()
                loss.data.zero_()
                if index % 2:
                    opt.step()
                    opt.zero_grad()
                if (epoch, index) == (39, 5):
                    print([sum(values) / len(values) for values in losses])
                    raise RuntimeError
            evaluate()
    """
    result = sandbox.run_instrumented(
        build_script(MOCK_DEVICE_SCRIPTS[device] + PLAIN_LOOP_PRELUDE, code), status=1
    )
    [run] = sandbox.summarize_runs()
    assert "sysmon:" not in result.stderr
    recorded = [epoch["phases"][0]["metrics"]["loss"] for epoch in run["epochs"]]
    assert (run["status"], recorded) == ("failed", approx(json.loads(result.stdout)))
