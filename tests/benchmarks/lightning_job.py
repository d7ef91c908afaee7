"""A Lightning fit that alternates epochs with and without sysmon. Prints their µs per step as JSON."""

import json
import sys
from time import perf_counter

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from sysmon.instrumentation.context import context
from sysmon.integrations.lightning import SysmonCallback

WIDTH, STEP_COUNT, EPOCH_COUNT = int(sys.argv[1]), int(sys.argv[2]), 61
step_times = {"with": [], "without": []}


class Model(pl.LightningModule):
    """Times each step without the matrix product, whose jitter exceeds the overhead being measured."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)
        self.matrix = torch.randn(WIDTH, WIDTH)

    def training_step(self, batch, index):
        start_time = perf_counter()
        self.matrix @ self.matrix
        self.compute_seconds += perf_counter() - start_time
        self.log("train_loss", loss := self.net(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_epoch_start(self):
        self.variant = "without" if self.current_epoch % 2 else "with"
        self.trainer.callbacks[:] = [callback] if self.variant == "with" else []
        context.thread.adapter = callback if self.variant == "with" else None
        iterator_class._next_data = fetch_functions.setdefault(self.variant, iterator_class._next_data)
        self.epoch_start_time, self.compute_seconds = perf_counter(), 0

    def on_train_epoch_end(self):
        epoch_seconds = perf_counter() - self.epoch_start_time - self.compute_seconds
        step_times[self.variant].append(epoch_seconds / STEP_COUNT * 1e6)


torch.set_num_threads(1)
iterator_class = torch.utils.data.dataloader._SingleProcessDataLoaderIter
fetch_functions, callback = {"without": iterator_class._next_data}, SysmonCallback("bench")
disabled_features = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
trainer = pl.Trainer(max_epochs=EPOCH_COUNT, callbacks=[callback], **disabled_features)
trainer.fit(Model(), DataLoader(torch.randn(4 * STEP_COUNT, 8), 4))
print(json.dumps(step_times))
