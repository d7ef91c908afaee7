"""Per-step overhead of the transformers and Keras callbacks and of the PyTorch listener.

Trainings with and without each one alternate in one process, with a tiny model and with a large one.
"""

import contextlib
import io
import os
import statistics
import tempfile
from itertools import pairwise
from time import perf_counter

import torch

import sysmon
from tests.benchmarks.harness import run_daemon

PAIR_COUNT, STEP_COUNT, BATCH_SIZE = 12, 30, 32
INPUTS = torch.randn(STEP_COUNT * BATCH_SIZE, 4)
forward_times = []


class Model(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(4, width), torch.nn.Linear(width, width))

    def forward(self, x):
        forward_times.append(perf_counter())
        return {"loss": super().forward(x).square().mean()}


def train_with_transformers(model, run):
    from transformers import Trainer, TrainingArguments

    from sysmon.integrations.transformers import SysmonCallback

    options = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "use_cpu": True, "optim": "sgd"}
    arguments = TrainingArguments(".", num_train_epochs=1, per_device_train_batch_size=BATCH_SIZE, **options)
    callbacks = [SysmonCallback(run=run)] if run else []
    Trainer(model, arguments, train_dataset=[{"x": x} for x in INPUTS], callbacks=callbacks).train()


def train_with_keras(model, run):
    import keras

    from sysmon.integrations.keras import SysmonCallback

    class KerasModel(keras.Model):
        def call(self, x):
            return self.inner(x)["loss"].expand(BATCH_SIZE, 4)

    keras_model = KerasModel()
    keras_model.inner = keras.layers.TorchModuleWrapper(model)
    keras_model.compile("sgd", "mse")
    keras_model.fit(INPUTS, INPUTS, BATCH_SIZE, verbose=0, callbacks=[SysmonCallback(run=run)] if run else [])


def train_with_listener(model, run):
    from sysmon.integrations.pytorch import Listener

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    with Listener(run, model) if run else contextlib.nullcontext():
        for x in INPUTS.split(BATCH_SIZE):
            optimizer.zero_grad()
            model(x)["loss"].backward()
            optimizer.step()
            if run:
                run.step(samples=BATCH_SIZE)


def measure_step_seconds(train, width, run):
    forward_times.clear()
    with contextlib.redirect_stdout(io.StringIO()):
        train(Model(width), run)
    return statistics.mean(
        current - previous for previous, current in pairwise(forward_times[-STEP_COUNT + 5 :])
    )


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, run_daemon(directory) as (_, env):
        os.chdir(directory)
        os.environ |= env | {"KERAS_BACKEND": "torch", "KERAS_HOME": directory, "HF_HUB_OFFLINE": "1"}
        with sysmon.Run("callbacks") as run:
            for train in (train_with_listener, train_with_transformers, train_with_keras):
                for width in (8, 1200):
                    pairs = [
                        [measure_step_seconds(train, width, optional_run) for optional_run in (None, run)]
                        for _ in range(PAIR_COUNT)
                    ]
                    overheads_us = [1e6 * (instrumented - baseline) for baseline, instrumented in pairs]
                    standard_error = 1.25 * statistics.stdev(overheads_us) / PAIR_COUNT**0.5
                    step_ms = 1000 * statistics.median(baseline for baseline, _ in pairs)
                    median_us = statistics.median(overheads_us)
                    print(
                        f"{train.__name__:24} {step_ms:5.1f} ms  {median_us:+5.0f} ± {standard_error:.0f} µs"
                    )
        os.chdir("/")


if __name__ == "__main__":
    main()
