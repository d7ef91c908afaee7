"""Metrics that an accelerator computes asynchronously, from the trainer to the summary."""

import pytest
from pytest import approx

from sysmon.client.pending_metrics import MAX_PENDING_VALUES
from tests.support.mock_accelerator import MOCK_DEVICE_SCRIPTS
from tests.support.training_scripts import build_script

# Like a JAX array, but never ready before a blocking read.
DEVICE_SCALAR = """
class DeviceScalar:
    shape = ()
    def __init__(self, value): self.value = value
    def is_ready(self): return False
    def item(self): return self.value
"""


def get_phase_metrics(run):
    return {
        (epoch["epoch"], phase["phase"]): phase["metrics"]
        for epoch in run["epochs"]
        for phase in epoch["phases"]
    }


@pytest.mark.parametrize("device", MOCK_DEVICE_SCRIPTS)
def test_device_values_keep_epoch_and_phase_after_mutation_coalescing_and_failure(sandbox, device):
    code = """
        value = torch.zeros(())
        with sysmon.Run("r") as run:
            for epoch in range(200):
                with run.epoch(epoch), run.phase("train"):
                    run.step({"loss": value.fill_(epoch)}, samples=3)
                    with run.phase("validate"):
                        run.step({"loss": value.fill_(-epoch)})
                        if epoch % 7 == 0:
                            run.log({"top1": value.fill_(2 * epoch)})
                    run.step({"loss": value.fill_(epoch + 4)}, samples=1)
                    value.fill_(1e6)
                    assert epoch < 199
    """
    sandbox.start_daemon()
    result = sandbox.run_python(build_script(MOCK_DEVICE_SCRIPTS[device], code), status=1)
    [run] = sandbox.summarize_runs()
    expected = {(epoch, "train"): {"loss": epoch + 1} for epoch in range(200)}
    for epoch in range(200):
        expected[epoch, "validate"] = {"loss": -epoch}
        if epoch % 7 == 0:
            expected[epoch, "validate"]["top1"] = 2 * epoch
    assert "sysmon:" not in result.stderr
    assert any("transitions" in record for record in sandbox.read_records())
    assert (run["status"], get_phase_metrics(run)) == ("failed", expected)


def test_device_values_keep_epoch_that_is_numbered_at_epoch_end(sandbox):
    code = """
        with sysmon.Run("r") as run:
            for epoch in range(100):
                with run.phase("train"):
                    run.step({"loss": DeviceScalar(epoch)})
                    run.log({"lr": DeviceScalar(epoch)})
                run.emit("epoch_end", epoch=epoch)
            run.emit("phase_end", epoch=100, phase="test", metrics={"top1": DeviceScalar(7)})
            run.emit("epoch_end")
            run.emit("epoch_end", epoch=101, metrics={"top5": DeviceScalar(8)})
    """
    sandbox.start_daemon()
    sandbox.run_python(build_script(DEVICE_SCALAR, code))
    [run] = sandbox.summarize_runs()
    expected = {(epoch, "train"): {"loss": epoch, "lr": epoch} for epoch in range(100)}
    assert get_phase_metrics(run) == expected | {(100, "test"): {"top1": 7}}
    assert (run["epochs"][-1]["epoch"], run["epochs"][-1]["metrics"]) == (101, {"top5": 8})


def test_unpollable_values_have_exact_mean_without_read_during_step(sandbox):
    step_count = 3 * MAX_PENDING_VALUES // 2
    code = f"""
        is_stepping, max_pending_count = True, 0
        def read_item(tensor):
            assert not is_stepping
            return torch._C.TensorBase.item(tensor)
        torch.Tensor.item = read_item
        with sysmon.Run("r") as run, run.phase("train"):
            for index in range({step_count}):
                half = torch.tensor([60000.0], dtype=torch.float16)
                metrics = {{"loss": torch.tensor(index / 7), "half": half, "index": torch.tensor(index)}}
                run.step(metrics, samples=1 + index % 5)
                max_pending_count = max(max_pending_count, len(run._sender.buffer.pending_values))
            run.emit("flush", wait=True)
            is_stepping = False
        print(max_pending_count)
    """
    sandbox.start_daemon()
    result = sandbox.run_python(build_script(MOCK_DEVICE_SCRIPTS["without_events"], code))
    weights = [1 + index % 5 for index in range(step_count)]
    mean_index = sum(index * weight for index, weight in enumerate(weights)) / sum(weights)
    assert result.stderr == ""
    assert int(result.stdout) <= MAX_PENDING_VALUES
    assert sandbox.summarize_runs()[0]["phases"][0]["metrics"] == approx(
        {"loss": mean_index / 7, "half": 60000, "index": mean_index}
    )


def test_unpollable_irreducible_values_are_not_dropped(sandbox):
    step_count = 2 * MAX_PENDING_VALUES + 1
    code = f"""
        with sysmon.Run("r") as run, run.phase("train"):
            for index in range({step_count}):
                run.step({{"index": DeviceScalar(index)}})
    """
    sandbox.start_daemon()
    assert sandbox.run_python(build_script(DEVICE_SCALAR, code)).stderr == ""
    assert sandbox.summarize_runs()[0]["phases"][0]["metrics"] == approx({"index": MAX_PENDING_VALUES})


def test_device_error_omits_only_unreadable_values(sandbox):
    code = """
        class FailedScalar(DeviceScalar):
            def item(self): raise ValueError("device-side assert")
            is_ready = item
        with sysmon.Run("r") as run, run.epoch(0), run.phase("train"):
            run.step({"loss": DeviceScalar(2), "failed": FailedScalar(0)})
            run.log({"failed": FailedScalar(0), "lr": 3})
            with run.phase("checkpoint"):
                raise RuntimeError
    """
    sandbox.start_daemon()
    result = sandbox.run_python(build_script(DEVICE_SCALAR, code), status=1)
    [run] = sandbox.summarize_runs()
    warnings = [line for line in result.stderr.splitlines() if line.startswith("sysmon:")]
    assert warnings == ["sysmon: Cannot read metric 'failed' from its device: device-side assert"]
    assert run["status"] == "failed"
    assert get_phase_metrics(run) == {(0, "train"): {"loss": 2, "lr": 3}, (0, "checkpoint"): {}}


@pytest.mark.parametrize("call", ["step", "log"])
def test_signal_handler_exception_during_read_propagates_without_value_loss(sandbox, call):
    code = f"""
        def raise_preempted(*_):
            signal.signal(signal.SIGUSR2, lambda *_: None)
            raise RuntimeError("preempted")
        class InterruptedScalar(DeviceScalar):
            def item(self):
                if signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL:
                    signal.raise_signal(signal.SIGUSR1)
                return self.value
        signal.signal(signal.SIGUSR1, raise_preempted)
        with sysmon.Run("r") as run, run.phase("train"):
            run.{call}({{"loss": DeviceScalar(1)}})
            run.{call}({{"loss": InterruptedScalar(3)}})
    """
    sandbox.start_daemon()
    result = sandbox.run_python(build_script(DEVICE_SCALAR, code), status=1)
    [run] = sandbox.summarize_runs()
    assert result.stderr.endswith("RuntimeError: preempted\n")
    assert (run["status"], run["phases"][0]["metrics"]) == ("failed", {"loss": 2})


def test_hung_device_does_not_block_exit_of_failing_trainer(sandbox):
    code = """
        from sysmon.client import event_sender
        event_sender.FAILURE_TIMEOUT_SECONDS = 0.05
        MockDevice.is_hung = True
        with sysmon.Run("r") as run, run.phase("train"):
            run.step({"loss": torch.ones(()), "lr": 2})
            run.log({"top1": torch.ones(())})
            raise KeyboardInterrupt
    """
    sandbox.start_daemon()
    result = sandbox.run_python(build_script(MOCK_DEVICE_SCRIPTS["cuda_never_ready"], code), status=None)
    [run] = sandbox.summarize_runs()
    assert result.stderr.count("the device did not compute it before the timeout") == 2
    assert (run["end"]["error"], run["phases"][0]["metrics"]) == ("KeyboardInterrupt", {"lr": 2})
