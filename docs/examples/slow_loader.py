"""A plain PyTorch loop with an input bottleneck. It doesn't import sysmon.

The dataset has a read latency, and by default no worker process overlaps the reads with training:

    sysmon run -- python slow_loader.py
    sysmon run -- python slow_loader.py --num-workers 4
"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

READ_LATENCY_SECONDS = 0.002
SAMPLE_COUNT = 1280
FEATURE_COUNT = 1024
CLASS_COUNT = 4
EPOCH_COUNT = 4


class RemoteDataset(Dataset):
    """Generated samples, each delayed as if it were read from network storage."""

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        time.sleep(READ_LATENCY_SECONDS)
        label = index % CLASS_COUNT
        features = torch.randn(FEATURE_COUNT)
        features[label] += 5
        return features, label


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-workers", type=int, default=0)
    worker_count = parser.parse_args().num_workers
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(
        RemoteDataset(),
        batch_size=32,
        shuffle=True,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )
    model = nn.Sequential(nn.Linear(FEATURE_COUNT, 2048), nn.ReLU(), nn.Linear(2048, CLASS_COUNT))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    for epoch in range(EPOCH_COUNT):
        for features, labels in loader:
            loss = nn.functional.cross_entropy(model(features), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
