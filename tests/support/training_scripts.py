"""Preludes of small training scripts. None of them imports sysmon."""

import textwrap

PYTORCH_PRELUDE = """
import itertools, os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

torch.manual_seed(0)

def data(samples, **options):
    return DataLoader(TensorDataset(torch.randn(samples, 4), torch.randn(samples, 1)), 4, **options)

train, val = data(38, shuffle=True), data(12)
"""

PLAIN_LOOP_PRELUDE = (
    PYTORCH_PRELUDE
    + """
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)

def loss_of(batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])

def step(batch):
    opt.zero_grad()
    loss_of(batch).backward()
    opt.step()

@torch.no_grad()
def evaluate(loader=val):
    return sum(loss_of(batch) for batch in loader)
"""
)

LIGHTNING_PRELUDE = (
    PYTORCH_PRELUDE
    + """
import importlib
pl = importlib.import_module(os.environ.get("FRAMEWORK", "lightning.pytorch"))

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
    def forward(self, batch):
        return self.net(batch[0])
    def loss(self, batch):
        return nn.functional.mse_loss(self(batch), batch[1])
    def training_step(self, batch, index):
        self.log("size", float(len(batch[0])))
        self.log("by_epoch", float(self.current_epoch), on_step=False, on_epoch=True)
        return self.loss(batch)
    def validation_step(self, batch, index):
        self.log("val_score", 10.0 + self.current_epoch)
    def test_step(self, batch, index):
        self.log("test_score", 7.0)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

def trainer(**options):
    defaults = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
    return pl.Trainer(**defaults | options)
"""
)


def build_script(prelude, code):
    return prelude + textwrap.dedent(code)
