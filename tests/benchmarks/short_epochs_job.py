"""Trains with two steps per epoch, and prints the CPU seconds of one epoch as JSON.

Usage: short_epochs_job.py api|pytorch EPOCH_COUNT EPOCH_SECONDS

Each step spins for half of EPOCH_SECONDS of CPU time, so waiting for a core doesn't change the result.
"""

import json
import sys
from statistics import median
from time import thread_time

BLOCK_EPOCH_COUNT = 100
WARM_UP_EPOCH_COUNT = 20  # After a block without hooks, the rate limit lets a burst of boundaries through.
PYTORCH_STEP_SECONDS = 0.0004  # Roughly what the model and the loader take themselves.


def spin(seconds):
    deadline = thread_time() + seconds
    while thread_time() < deadline:
        sum(range(100))


def measure_epoch_seconds(train_epoch):
    """The median over blocks of epochs, each long enough to include the periodic costs."""
    means = []
    for first_epoch in range(0, epoch_count, BLOCK_EPOCH_COUNT):
        start_time = thread_time()
        for epoch in range(first_epoch, first_epoch + BLOCK_EPOCH_COUNT):
            train_epoch(epoch)
        means.append((thread_time() - start_time) / BLOCK_EPOCH_COUNT)
    return median(means)


def measure_api():
    import sysmon

    def train_baseline_epoch(epoch):
        for _ in range(2):
            spin(epoch_seconds / 2)

    def train_epoch(epoch):
        with run.epoch(epoch), run.phase("train"):
            for _ in range(2):
                spin(epoch_seconds / 2)
                run.step({"loss": 1.0}, samples=8)

    baseline = measure_epoch_seconds(train_baseline_epoch)
    with sysmon.Run("short_epochs") as run:
        return {"baseline": baseline, "epoch": measure_epoch_seconds(train_epoch)}


def measure_pytorch():
    """Blocks with and without the hooks alternate, because the machine's speed drifts."""
    import torch
    from hooks import remove_hooks

    torch.set_num_threads(1)
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=8)

    def train_block(epochs):
        for epoch in epochs:
            if epoch == epochs[WARM_UP_EPOCH_COUNT]:
                start_time = thread_time()
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                spin(epoch_seconds / 2 - PYTORCH_STEP_SECONDS)
                optimizer.step()
        return (thread_time() - start_time) / (len(epochs) - WARM_UP_EPOCH_COUNT)

    baselines, differences = [], []
    for first_epoch in range(0, epoch_count, BLOCK_EPOCH_COUNT):
        epochs = range(first_epoch, first_epoch + BLOCK_EPOCH_COUNT)
        with remove_hooks():
            baselines.append(train_block(epochs))
        differences.append(train_block(epochs) - baselines[-1])
    return {"baseline": median(baselines), "epoch": median(baselines) + median(differences)}


mode, epoch_count, epoch_seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
print(json.dumps(measure_api() if mode == "api" else measure_pytorch()))
