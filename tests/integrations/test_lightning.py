import socket
import sys

import pytest
from pytest import approx

from tests.support.sandbox import get_step_table
from tests.support.training_scripts import LIGHTNING_PRELUDE, build_script

EPOCH_PHASES = [("train", 10), ("validate", 3), ("checkpoint", 0)]


def list_expected_steps(numbers, phases=EPOCH_PHASES):
    return [(epoch, *phase) for epoch in numbers for phase in phases]


@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_unmodified_script_records_epochs_phases_steps_and_metrics(sandbox, name):
    code = """
        model = Model()
        lightning_trainer = trainer(max_epochs=2)
        lightning_trainer.fit(model, train, val)
        lightning_trainer.test(model, val, verbose=False)
        lightning_trainer.predict(model, val)
        saved = torch.load(lightning_trainer.checkpoint_callback.best_model_path)
        print(model.net.weight.tolist(), list(saved["callbacks"]))
    """
    result = sandbox.run_instrumented(build_script(LIGHTNING_PRELUDE, code), env={"FRAMEWORK": name})
    assert "sysmon" not in result.stderr.replace("sysmon/integrations", "")
    assert result.stdout == sandbox.run(sys.executable, "train.py", env={"FRAMEWORK": name}).stdout
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == [*list_expected_steps(range(2)), (None, "test", 3), (None, "predict", 3)]
    train_phase, validate_phase, _ = run["epochs"][1]["phases"]
    assert train_phase["metrics"] == {
        "size": approx((36 * 4 + 2 * 2) / 38),
        "by_epoch": 1,
        "loss": approx(1.5, abs=1),
    }
    assert (train_phase["samples"], train_phase["events"]["backward_pass"]["count"]) == (38, 10)
    assert validate_phase["metrics"] == {"val_score": 11}
    assert run["epochs"][2]["phases"][0]["metrics"] == {"test_score": 7}
    assert run["last"]["step"] == 20


def test_worker_startup_is_inside_the_phase_that_waits_for_it(sandbox):
    """Lightning creates an iterator before it announces the phase."""
    code = """
        import time
        class SlowSampler(torch.utils.data.SequentialSampler):
            def __iter__(self):
                time.sleep(0.5)  # A loader with workers calls this while it creates its iterator.
                return super().__iter__()
        loaders = [
            DataLoader(loader.dataset, 4, sampler=SlowSampler(loader.dataset), num_workers=1)
            for loader in (train, val)
        ]
        trainer(max_epochs=2, enable_checkpointing=False).fit(Model(), *loaders)
    """
    sandbox.run_instrumented(build_script(LIGHTNING_PRELUDE, code))
    [run] = sandbox.summarize_runs()
    phases = [phase for epoch in run["epochs"] for phase in epoch["phases"]]
    assert [phase["phase"] for phase in phases] == ["train", "validate"] * 2
    for phase in phases:
        assert 0.5 <= phase["data_wait_seconds"] <= phase["duration_seconds"]


def test_two_fits_with_accumulation_and_mid_epoch_validation_form_two_runs(sandbox):
    code = """
        for fold in range(2):
            options = dict(accumulate_grad_batches=4, val_check_interval=0.5, enable_checkpointing=False)
            trainer(max_epochs=2, **options).fit(Model(), train, val)
    """
    sandbox.run_instrumented(build_script(LIGHTNING_PRELUDE, code))
    runs = sandbox.summarize_runs()
    assert (
        list(map(get_step_table, runs))
        == [list_expected_steps(range(2), [("train", 3), ("validate", 6)])] * 2
    )
    assert runs[0]["phases"][0]["samples"] == 76


def test_explicit_callback_records_resumed_epoch_and_exception_position(sandbox):
    sandbox.start_daemon()
    code = """
        from sysmon.integrations.lightning import SysmonCallback
        class FailingModel(Model):
            def validation_step(self, batch, index):
                assert self.current_epoch < 3
        first = trainer(max_epochs=2)
        first.fit(FailingModel(), train, val)
        resumed = trainer(max_epochs=5, callbacks=[SysmonCallback("named")])
        resumed.fit(FailingModel(), train, val, ckpt_path=first.checkpoint_callback.best_model_path)
    """
    sandbox.run_python(build_script(LIGHTNING_PRELUDE, code), status=1)
    [run] = sandbox.summarize_runs()
    assert (run["run"], run["end"]["error"]) == ("named", "AssertionError")
    assert run["last"] == {"epoch": 3, "phase": "validate", "step": 40}
    assert get_step_table(run)[:3] == list_expected_steps([2])


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_launched_ranks_form_one_run(sandbox, strategy):
    code = f"""
        if __name__ == "__main__":
            options = dict(devices=2, strategy="{strategy}", enable_checkpointing=False)
            lightning_trainer = trainer(max_epochs=2, **options)
            lightning_trainer.fit(Model(), train)
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    sandbox.run_instrumented(build_script(LIGHTNING_PRELUDE, code), env={"MASTER_PORT": port})
    [run] = sandbox.summarize_runs()
    assert (run["status"], run["samples"]) == ("finished", 76)
    assert get_step_table(run) == list_expected_steps(range(2), [("train", 5)])


def test_sigterm_is_reported_as_kill_despite_exit_status_0(sandbox):
    code = """
        class SigtermModel(Model):
            def on_train_batch_start(self, batch, index):
                if self.global_step == 13: os.kill(os.getpid(), 15)
        trainer(max_epochs=3).fit(SigtermModel(), train)
    """
    sandbox.run_instrumented(build_script(LIGHTNING_PRELUDE, code))
    assert sandbox.summarize_runs()[0]["verdict"] == "Killed by SIGTERM in epoch 1, train, step 14."
