from pytest import approx

from tests.support.sandbox import get_step_table
from tests.support.training_scripts import build_script

SCRIPT_PREFIX = """
import keras, numpy as np
x, y = np.random.rand(38, 4), np.random.rand(38, 1)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=["mae"])
"""


def test_unmodified_script_records_epochs_phases_steps_and_metrics(sandbox):
    code = """
        saver = keras.callbacks.ModelCheckpoint("model.keras")
        history = model.fit(x, y, 4, epochs=2, validation_data=(x[:12], y[:12]), callbacks=[saver], verbose=0)
        model.evaluate(x, y, 8, verbose=0)
        model.predict(x, 16, verbose=0)
        print(*(history.history[name][1] for name in ("loss", "mae", "val_loss")))
    """
    result = sandbox.run_instrumented(build_script(SCRIPT_PREFIX, code))
    assert "sysmon:" not in result.stderr
    [run] = sandbox.summarize_runs()
    phases = [("train", 10), ("validate", 3), ("checkpoint", 0)]
    expected = [(epoch, *phase) for epoch in (0, 1) for phase in phases]
    assert get_step_table(run) == [*expected, (None, "test", 5), (None, "predict", 3)]
    train_phase, validate_phase, _ = run["epochs"][1]["phases"]
    recorded = [
        train_phase["metrics"]["loss"],
        train_phase["metrics"]["mae"],
        validate_phase["metrics"]["loss"],
    ]
    printed = [float(value) for value in result.stdout.split()]
    assert recorded == approx(printed)
    assert train_phase["samples"] == 38


def test_callback_uses_keras_epoch_numbers_and_keeps_dispatch_asynchronous(sandbox):
    sandbox.start_daemon()
    code = """
        from sysmon.integrations.keras import SysmonCallback
        callback = SysmonCallback("named")
        CallbackList = keras.callbacks.CallbackList
        model.fit(x, y, 4, initial_epoch=3, epochs=5, callbacks=[callback], verbose=0)
        assert CallbackList([callback])._async_train == CallbackList([])._async_train
    """
    sandbox.run_python(build_script(SCRIPT_PREFIX, code))
    [run] = sandbox.summarize_runs()
    assert (run["run"], get_step_table(run)) == ("named", [(3, "train", 10), (4, "train", 10)])
