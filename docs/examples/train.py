"""A small PyTorch training that reports its epochs, phases and steps through the trainer API.

sysmon run -- python train.py
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sysmon


def create_loader(sample_count):
    """Return a loader of noisy 16x16 images, each labeled with the index of its brightest quadrant."""
    labels = torch.randint(4, (sample_count,))
    quadrants = nn.functional.one_hot(labels, 4).float().view(sample_count, 1, 2, 2)
    images = nn.functional.interpolate(quadrants, size=16) * 0.3 + torch.randn(sample_count, 1, 16, 16)
    return DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True, num_workers=2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    train_loader = create_loader(12800)
    validation_loader = create_loader(2560)
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 14 * 14, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)

    with sysmon.Run("quarters", epochs=args.epochs, config={"lr": 0.005}) as run:
        for epoch in range(args.epochs):
            with run.epoch(epoch):
                with run.phase("train"):
                    for x, y in run.batches(train_loader):
                        loss = nn.functional.cross_entropy(model(x), y)
                        optimizer.zero_grad()
                        loss.backward()
                        optimizer.step()
                        run.step({"loss": loss}, samples=len(x))
                with run.phase("validate"), torch.no_grad():
                    correct_count = sum((model(x).argmax(1) == y).sum().item() for x, y in validation_loader)
                    accuracy = correct_count / len(validation_loader.dataset)
                    run.log({"accuracy": accuracy})
                print(f"epoch {epoch}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
