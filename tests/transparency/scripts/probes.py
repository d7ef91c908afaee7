"""What the cases share: a small training, and functions that turn objects into comparable JSON values."""

import functools
import hashlib
import inspect
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

EPOCH_COUNT = 2
BATCH_SIZE = 4

case_name = None
call_counts = Counter()
pickle_digests = {}


def create_model():
    # Dropout makes the weights depend on torch's RNG state. Muon accepts only matrices, so there is no bias.
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8, bias=False),
        torch.nn.Tanh(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(8, 1, bias=False),
    )


def create_tensors(step_count):
    """Return the inputs and targets that give `step_count` batches in EPOCH_COUNT epochs."""
    sample_count = step_count // EPOCH_COUNT * BATCH_SIZE
    return torch.randn(sample_count, 4), torch.randn(sample_count, 1)


def create_loader(step_count, **options):
    return DataLoader(TensorDataset(*create_tensors(step_count)), batch_size=BATCH_SIZE, **options)


def create_training(step_count, optimizer_class=torch.optim.AdamW):
    model = create_model()
    return model, optimizer_class(model.parameters(), lr=0.01), create_loader(step_count, shuffle=True)


def compute_loss(model, batch):
    inputs, targets = batch
    return torch.nn.functional.mse_loss(model(inputs), targets)


def train_model(model, optimizer, loader, loss_function=compute_loss, accumulation_count=1):
    for epoch in range(EPOCH_COUNT):
        for index, batch in enumerate(loader):
            loss = loss_function(model, batch)
            (loss / accumulation_count).backward()
            if (index + 1) % accumulation_count == 0:
                optimizer.step()
                optimizer.zero_grad()
        print("epoch", epoch, "loss", loss.item())


def compute_digest(value):
    """Hash the exact bits of nested tensors, arrays and plain values."""
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    if isinstance(value, np.ndarray):
        value = (value.dtype, value.shape, value.tobytes())
    elif isinstance(value, dict):
        value = [(key, compute_digest(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        value = [compute_digest(item) for item in value]
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def describe_value(value, depth=3):
    """Describe containers by their items, and other objects by type. Floats can be times, so by type too."""
    if value is None or type(value) in (bool, int, str):
        return value
    if depth and isinstance(value, dict):
        # Keys other than strings can be memory addresses, so their index replaces them.
        return {
            str(key if type(key) is str else index): describe_value(item, depth - 1)
            for index, (key, item) in enumerate(value.items())
        }
    if depth and isinstance(value, list | tuple):
        return [describe_value(item, depth - 1) for item in value]
    if inspect.isroutine(value):
        return f"{value.__module__}.{value.__qualname__}"
    return f"{type(value).__module__}.{type(value).__qualname__}"


def describe_attributes(**objects):
    return {name: describe_value(vars(item)) for name, item in objects.items()}


def observe_training(model, optimizer, **other_objects):
    return {
        "weights": compute_digest(model.state_dict()),
        "optimizer_state": compute_digest(optimizer.state_dict()),
        "attributes": describe_attributes(model=model, optimizer=optimizer, **other_objects),
        "parameter_attributes": [describe_value(vars(parameter)) for parameter in model.parameters()],
    }


def save_pickle(name, value, is_deterministic=True):
    """The runner loads the file with sysmon blocked, and compares its bytes if `is_deterministic`."""
    path = Path(f"{case_name}.{name}.pickle")
    torch.save(value, path)
    pickle_digests[name] = compute_digest(path.read_bytes()) if is_deterministic else None


def count_calls(cls):
    """Class decorator: count each call of the methods and properties that `cls` itself defines."""

    def wrap_function(function, name):
        @functools.wraps(function)
        def counted_function(*arguments, **keywords):
            suffix = f"({arguments[1]})" if name in ("__getattr__", "__getattribute__") else ""
            call_counts[f"{cls.__name__}.{name}{suffix}"] += 1
            return function(*arguments, **keywords)

        return counted_function

    for name, member in list(vars(cls).items()):
        if isinstance(member, property):
            setattr(cls, name, property(wrap_function(member.fget, name), member.fset))
        elif inspect.isfunction(member) and name != "__init__":
            setattr(cls, name, wrap_function(member, name))
    return cls
