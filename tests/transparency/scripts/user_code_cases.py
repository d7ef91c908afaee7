"""User-defined classes and hooks, each of which counts its calls. The runner compares the counts."""

import random
from collections.abc import Mapping

import torch
from probes import (
    BATCH_SIZE,
    EPOCH_COUNT,
    call_counts,
    compute_loss,
    count_calls,
    create_loader,
    create_model,
    create_tensors,
    create_training,
    observe_training,
    train_model,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate


def train_on_loader(loader, loss_function=compute_loss):
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train_model(model, optimizer, loader, loss_function)
    return observe_training(model, optimizer)


@count_calls
class ShuffledStream(IterableDataset):
    def __init__(self, step_count):
        self.samples = list(zip(*create_tensors(step_count), strict=True))

    def __iter__(self):
        return iter(random.sample(self.samples, len(self.samples)))

    def __len__(self):
        return sum(1 for _ in self)


def case_stream_length(step_count):
    return train_on_loader(DataLoader(ShuffledStream(step_count), batch_size=BATCH_SIZE))


@count_calls
class DelegatingDataset(Dataset):
    def __init__(self, step_count):
        self.source = TensorDataset(*create_tensors(step_count))

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[index]

    def __getattr__(self, name):
        return getattr(vars(self).get("source"), name)  # Unpickling looks up attributes before it has one.

    def __repr__(self):
        return "DelegatingDataset()"

    @property
    def shape(self):
        return self.source.tensors[0].shape


def case_dataset(step_count):
    return train_on_loader(DataLoader(DelegatingDataset(step_count), batch_size=BATCH_SIZE, shuffle=True))


@count_calls
class ShuffledSampler:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(random.sample(self.items, len(self.items)))

    def __len__(self):
        return len(self.items)

    def __getattr__(self, name):
        raise AttributeError(name)

    @property
    def batch_size(self):
        return BATCH_SIZE

    @property
    def epoch(self):
        return 0


def case_sampler(step_count):
    sampler = ShuffledSampler(range(step_count // EPOCH_COUNT * BATCH_SIZE))
    return train_on_loader(create_loader(step_count, sampler=sampler))


def case_batch_sampler(step_count):
    dataset = TensorDataset(*create_tensors(step_count))
    batches = [indexes.tolist() for indexes in torch.arange(len(dataset)).split(BATCH_SIZE)]
    return train_on_loader(DataLoader(dataset, batch_sampler=ShuffledSampler(batches)))


@count_calls
class CountingLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()

    def __len__(self):
        return super().__len__()

    def __getattribute__(self, name):
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        super().__setattr__(name, value)

    def __hash__(self):
        return 0

    def __eq__(self, other):
        return self is other


def case_loader_subclass(step_count):
    return train_on_loader(CountingLoader(TensorDataset(*create_tensors(step_count)), batch_size=BATCH_SIZE))


@count_calls
class CustomBatch:
    def __init__(self, samples):
        self.tensors = default_collate(samples)

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return self.tensors[index]

    def __getattribute__(self, name):
        return super().__getattribute__(name)

    @property
    def shape(self):
        return self.tensors[0].shape


@count_calls
class MappingBatch(Mapping):
    def __init__(self, samples):
        self.columns = dict(zip(("inputs", "targets"), default_collate(samples), strict=True))

    def __getitem__(self, key):
        return self.columns[key]

    def __iter__(self):
        return iter(self.columns)

    def __len__(self):
        return len(self.columns)


@count_calls
class ListBatch(list):
    def __init__(self, samples):
        super().__init__(default_collate(samples))

    def __getitem__(self, index):
        return super().__getitem__(index)

    def __iter__(self):
        return super().__iter__()

    def __len__(self):
        return super().__len__()


def create_unbatched_loader(step_count, batch_class):
    """With batch_size=None, only the batch itself has its sample count."""
    samples = list(zip(*create_tensors(step_count), strict=True))
    batches = [samples[start : start + BATCH_SIZE] for start in range(0, len(samples), BATCH_SIZE)]
    return DataLoader(batches, batch_size=None, collate_fn=batch_class)


def case_custom_batch(step_count):
    return train_on_loader(create_loader(step_count, collate_fn=CustomBatch))


def case_custom_batch_without_batch_size(step_count):
    return train_on_loader(create_unbatched_loader(step_count, CustomBatch))


def case_mapping_batch(step_count):
    loader = create_unbatched_loader(step_count, MappingBatch)
    return train_on_loader(loader, lambda model, batch: compute_loss(model, batch.values()))


def case_list_subclass_batch(step_count):
    return train_on_loader(create_unbatched_loader(step_count, ListBatch))


class CountingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        call_counts[f"__torch_function__({torch.overrides.resolve_name(function)})"] += 1
        return super().__torch_function__(function, types, arguments, keywords)


def case_tensor_subclass(step_count):
    def collate_samples(samples):
        return [tensor.as_subclass(CountingTensor) for tensor in default_collate(samples)]

    model, optimizer, loader = create_training(2 * step_count)
    loader = DataLoader(loader.dataset, batch_size=BATCH_SIZE, collate_fn=collate_samples)
    train_model(model, optimizer, loader, accumulation_count=2)
    return observe_training(model, optimizer)


class CountingFunctionMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        call_counts[torch.overrides.resolve_name(function) or function.__name__] += 1
        return function(*arguments, **(keywords or {}))


class CountingDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        call_counts[str(function)] += 1
        return function(*arguments, **(keywords or {}))


def train_with_accumulation(step_count, context):
    model, optimizer, loader = create_training(2 * step_count)
    with context:
        train_model(model, optimizer, loader, accumulation_count=2)
    return observe_training(model, optimizer)


def case_torch_function_mode(step_count):
    return train_with_accumulation(step_count, CountingFunctionMode())


def case_torch_dispatch_mode(step_count):
    return train_with_accumulation(step_count, CountingDispatchMode())


def case_saved_tensor_hooks(step_count):
    def pack_tensor(tensor):
        call_counts["pack"] += 1
        return [tensor.detach()]

    def unpack_tensor(packed):
        call_counts["unpack"] += 1
        return packed[0]

    return train_with_accumulation(
        step_count, torch.autograd.graph.saved_tensors_hooks(pack_tensor, unpack_tensor)
    )


@count_calls
class CountingOptimizer(torch.optim.SGD):
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return self is other

    def __bool__(self):
        return True

    def __repr__(self):
        return "CountingOptimizer()"

    def __getattribute__(self, name):
        return super().__getattribute__(name)

    def step(self, closure=None):
        return super().step(closure)


def case_optimizer_subclass(step_count):
    torch.optim.SGD(create_model().parameters())  # Makes torch wrap the base class's step as well.
    model, optimizer, loader = create_training(step_count, CountingOptimizer)
    train_model(model, optimizer, loader)
    return observe_training(model, optimizer)


class UnhashableOptimizer(torch.optim.SGD):
    __hash__ = None


def case_unhashable_optimizer(step_count):
    model, optimizer, loader = create_training(step_count, UnhashableOptimizer)
    train_model(model, optimizer, loader)
    return observe_training(model, optimizer)


@count_calls
class CountingModule(torch.nn.Sequential):
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return self is other

    def __getattribute__(self, name):
        return super().__getattribute__(name)


def case_module_subclass(step_count):
    model = CountingModule(*create_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train_model(model, optimizer, create_loader(step_count))
    return observe_training(model, optimizer)


@count_calls
class EpochNumber(int):
    def __int__(self):
        return super().__int__()

    def __index__(self):
        return super().__index__()

    def __eq__(self, other):
        return super().__eq__(other)

    def __hash__(self):
        return super().__hash__()

    def __repr__(self):
        return super().__repr__()


def case_epoch_variable(step_count):
    model, optimizer, loader = create_training(step_count)
    for epoch in map(EpochNumber, range(EPOCH_COUNT)):
        for batch in loader:
            compute_loss(model, batch).backward()
            optimizer.step()
        print(epoch)
    return observe_training(model, optimizer)


@count_calls
class CheckpointPath:
    def __fspath__(self):
        return "model.pt"

    def __str__(self):
        return "model.pt"

    def __getattr__(self, name):
        raise AttributeError(name)


@count_calls
class CheckpointFile:
    def write(self, data):
        return len(data)

    def flush(self):
        return None

    def __getattr__(self, name):
        raise AttributeError(name)

    @property
    def name(self):
        return "model.pt"


def case_checkpoint_destination(step_count):
    model, optimizer, loader = create_training(step_count)
    train_model(model, optimizer, loader)
    torch.save(model.state_dict(), CheckpointPath())
    torch.save(model.state_dict(), CheckpointFile())
    return observe_training(model, optimizer)
