"""A plain PyTorch loop with steps of about 10 ms, which trains one block of steps per request line.

It replies with the step time, with and without the large layer's matrix products, which cause most noise.
"""

import contextlib
import os
import sys
from time import perf_counter

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS_PER_BLOCK, WIDTH = 10, 1500
torch.set_num_threads(1)
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
FROZEN_WEIGHTS = torch.randn(WIDTH, WIDTH) / WIDTH
matmul_seconds = [0.0]


def multiply_and_time(left, right):
    matmul_seconds[0] -= perf_counter()
    result = left @ right
    matmul_seconds[0] += perf_counter()
    return result


class LargeLayer(torch.autograd.Function):
    forward = staticmethod(lambda context, x: multiply_and_time(x, FROZEN_WEIGHTS))
    backward = staticmethod(lambda context, gradient: multiply_and_time(gradient, FROZEN_WEIGHTS.T))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.last(LargeLayer.apply(self.first(x)))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
data = TensorDataset(torch.randn(96, 4).expand(10**5, -1, -1), torch.randint(2, (96,)).expand(10**5, -1))
step_context = contextlib.nullcontext
if sys.argv[1] == "traceml":
    import traceml_ai

    traceml_ai.init(mode="auto")
    step_context = lambda: traceml_ai.trace_step(model)  # noqa: E731

with open(f"{sys.argv[1]}.out", "w", buffering=1) as reply_pipe, open(f"{sys.argv[1]}.in") as request_pipe:
    for step, (x, y) in enumerate(DataLoader(data, None)):
        with step_context():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        if step % (STEPS_PER_BLOCK + 1) == 0:  # The first step of a block runs with cold caches.
            start_time, matmul_seconds[0] = perf_counter(), 0.0
        elif step % (STEPS_PER_BLOCK + 1) == STEPS_PER_BLOCK:
            total_seconds = perf_counter() - start_time
            print(
                total_seconds / STEPS_PER_BLOCK,
                (total_seconds - matmul_seconds[0]) / STEPS_PER_BLOCK,
                file=reply_pipe,
            )
            if not request_pipe.readline():
                break
