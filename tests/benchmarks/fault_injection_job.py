"""A small real training that doesn't import sysmon. Its JSON argument selects the workload and the fault."""

import json
import os
import signal
import sys
import time
from collections import deque
from itertools import pairwise
from statistics import median
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

DEFAULT_WORKLOAD = {
    "loop": "plain",
    "model": "mlp",
    "epochs": 5,
    "seconds": 1.3,
    "batch": 32,
    "workers": 0,
    "threads": 1,
}
DEFAULT_OPTIONS = DEFAULT_WORKLOAD | {
    "persistent": False,
    "validate": True,
    "save": True,
    "fault": None,
    "size": 0,
    "fault_epoch": 2,
    "rank": 0,
}
options = SimpleNamespace(**DEFAULT_OPTIONS | json.loads(sys.argv[1]))
RANK = int(os.environ.get("RANK", 0))
IS_DISTRIBUTED = "RANK" in os.environ
STEP_SECONDS = 0.02  # Roughly, with the models below.
retained = []
epoch = 0
step_cpu_times = deque(maxlen=20)  # The thread's CPU time at the most recent steps.


def is_injected(fault):
    return options.fault == fault


def inject_delay():
    """Sleep in proportion to the step time, so that the fault's time fraction is the same on any machine."""
    step_seconds = 0
    if len(step_cpu_times) > 5:
        step_seconds = median(current - previous for previous, current in pairwise(step_cpu_times))
    time.sleep(options.size * max(1, step_seconds / STEP_SECONDS))


def allocate_memory(mebibytes):
    retained.append(bytearray(b"x") * int(mebibytes * 2**20))


def set_gpu_values(**settings):
    """Set values of the mock GPU."""
    for name, value in settings.items():
        temporary_path = f"{os.environ['FAKE_NVML']}/draft"
        with open(temporary_path, "w") as file:
            file.write(str(value))
        os.rename(temporary_path, f"{os.environ['FAKE_NVML']}/0.{name}")


class FaultyDataset(Dataset):
    def __init__(self, count):
        self.count = count
        self.x = torch.randn(options.batch, 16, 64)
        self.y = torch.randint(10, (options.batch,))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if is_injected("slow data") or (is_injected("slow rank data") and options.rank == RANK):
            inject_delay()
        if is_injected("bursts") and index % 20 == 10:
            inject_delay()
        if is_injected("cold cache") and epoch == 0:
            time.sleep(options.size)
        if is_injected("worker leak"):
            allocate_memory(options.size)
        if is_injected("large batches"):
            return self.x, self.y, torch.zeros(options.size << 18)
        if is_injected("worker crash") and epoch == options.fault_epoch and index == 9:
            os.kill(os.getpid(), signal.SIGSEGV)
        return self.x.clone(), self.y.clone()


def start_worker(_):
    if is_injected("slow worker start"):
        inject_delay()


def create_loader(count):
    data = FaultyDataset(count * int(os.environ.get("WORLD_SIZE", 1)))
    worker_options = {
        "num_workers": options.workers,
        "persistent_workers": options.persistent,
        "worker_init_fn": start_worker,
    }
    sampler = DistributedSampler(data) if IS_DISTRIBUTED else None
    return DataLoader(data, batch_size=None, sampler=sampler, **worker_options)


def create_model():
    if options.model == "conv":
        layers = [nn.Conv1d(16, 256, 5), nn.BatchNorm1d(256), nn.ReLU(), nn.Conv1d(256, 128, 5), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(128 * 56, 10))
    if options.model == "attention":
        blocks = [nn.TransformerEncoderLayer(64, 4, 1024, batch_first=True) for _ in range(3)]
        return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 10))
    return nn.Sequential(
        nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.Flatten(), nn.Linear(8192, 10)
    )


def compute_loss(model, batch, index):
    """Run the forward pass of a training step, including any injected fault."""
    is_fault_step = (epoch, index) == (options.fault_epoch, 10)
    has_fault_started = (epoch, index) >= (options.fault_epoch, 0)
    if (
        is_injected("leak")
        or is_injected("sawtooth")
        or (is_injected("cache") and epoch < options.fault_epoch)
    ):
        allocate_memory(options.size)
    step_cpu_times.append(time.thread_time())
    if (is_injected("slowdown") and has_fault_started) or (is_injected("slow rank") and options.rank == RANK):
        inject_delay()
    if is_injected("warm-up") and (epoch, index) == (0, 0):
        time.sleep(options.size)
    if is_injected("page cache"):
        with open("scratch/log", "ab") as file:
            file.write(bytes(options.size << 20))
    if is_injected("descriptors") and len(retained) < options.size:
        retained.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(2))
    if is_injected("gpu leak"):
        retained.append(None)
        set_gpu_values(used=(10 << 30) + len(retained) * (options.size << 20))
    if is_fault_step and options.rank == RANK:
        inject_one_time_fault()
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    return loss * float("nan") if is_injected("nan") and has_fault_started else loss


def inject_one_time_fault():
    if is_injected("hang"):
        time.sleep(options.size)
    elif is_injected("signal"):
        os.kill(os.getpid(), options.size)
    elif is_injected("raise"):
        raise torch.OutOfMemoryError("CUDA out of memory.") if options.size else KeyError("label")
    elif is_injected("allocate"):
        allocate_memory(options.size)
    elif is_injected("gpu"):
        set_gpu_values(**options.size)
    elif is_injected("xid"):
        with open(f"{os.environ['FAKE_NVML']}/events", "a") as events:
            print(0, options.size, 0xFFFFFFFF, file=events)  # The last value means no MIG instance.


def end_epoch():
    if is_injected("pause"):
        inject_delay()
    if is_injected("sawtooth"):
        retained.clear()
    if is_injected("writes"):
        with open(f"scratch/{epoch}", "wb") as file:
            file.write(bytes(options.size << 20))


class SlowToPickle:
    def __reduce__(self):
        if is_injected("slow save"):
            inject_delay()
        return int, ()


def train_plain_loop(train, validation):
    global epoch
    model = local_model = create_model()
    if IS_DISTRIBUTED:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for number in range(options.epochs):
        epoch = number
        for index, batch in enumerate(train):
            optimizer.zero_grad()
            compute_loss(model, batch, index).backward()
            optimizer.step()
        with torch.no_grad():
            for batch in validation or ():
                local_model(batch[0])
        if options.save and RANK == 0:
            torch.save([local_model.state_dict(), SlowToPickle()], "model.pt")
        end_epoch()


def train_lightning(train, validation):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = create_model()

        def on_train_epoch_start(self):
            global epoch
            epoch = self.current_epoch

        def training_step(self, batch, index):
            return compute_loss(self.net, batch, index)

        def validation_step(self, batch, index):
            self.net(batch[0])

        def on_train_epoch_end(self):
            end_epoch()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["slow"] = SlowToPickle()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    device_options = {"strategy": "ddp", "devices": 2} if IS_DISTRIBUTED else {"devices": 1}
    trainer = pl.Trainer(
        max_epochs=options.epochs,
        accelerator="cpu",
        enable_checkpointing=options.save,
        logger=False,
        **device_options,
    )
    trainer.fit(Module(), train, validation)


if __name__ == "__main__":
    torch.set_num_threads(options.threads)
    if IS_DISTRIBUTED:
        torch.distributed.init_process_group("gloo")
    step_count = round(options.seconds / STEP_SECONDS)
    run_training = {"plain": train_plain_loop, "lightning": train_lightning}[options.loop]
    run_training(create_loader(step_count), create_loader(step_count // 5) if options.validate else None)
