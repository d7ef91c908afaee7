"""A loader's batch and sample counts are computed without calling user code."""

import numpy as np
import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils import data

from sysmon.client.timed_loader import get_loader_totals
from tests.support.sandbox import get_step_table


class ListDataset(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        """This docstring must not prevent the bytecode match."""
        return len(self.rows)

    def __getitem__(self, index):
        return index


class ArrayDataset(ListDataset):
    def __len__(self):
        return self.rows.shape[0]


class SizedStream(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size))


class CountingDataset(data.Dataset):
    call_count = 0

    def __len__(self):
        CountingDataset.call_count += 1
        return 10


class CountingStream(SizedStream):
    __len__ = CountingDataset.__len__


class CountingSampler(data.Sampler):
    __len__ = CountingDataset.__len__


class PropertyDataset(ListDataset):
    def __init__(self):
        self.__dict__["rows"] = range(10)

    @property
    def rows(self):
        return range(len(CountingDataset()))


class CountingRandomSampler(data.RandomSampler):
    num_samples = property(CountingDataset.__len__)


class CountingList(list):
    __len__ = CountingDataset.__len__


class CountingLoader(data.DataLoader):
    __len__ = CountingDataset.__len__


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (list(range(10)), {}),
        (torch.zeros(10, 2), {"shuffle": True}),
        (data.TensorDataset(torch.zeros(10)), {}),
        (data.Subset(CountingDataset(), range(10)), {}),
        (data.ConcatDataset([ListDataset(range(4)), ListDataset(range(6))]), {}),
        (ListDataset(list(range(10))), {"shuffle": True}),
        (ArrayDataset(np.zeros((10, 2))), {}),
        (SizedStream(10), {}),
        (range(20), {"sampler": data.DistributedSampler(range(20), 2, 0)}),
        (range(20), {"sampler": data.RandomSampler(range(20), num_samples=10)}),
    ],
)
def test_totals_equal_loader_length(dataset, options, drop_last):
    loader = data.DataLoader(dataset, batch_size=4, drop_last=drop_last, **options)
    actual = get_loader_totals(loader)
    assert loader._IterableDataset_len_called is None
    assert actual == {"batch": 0, "batches": len(loader), "total_samples": 8 if drop_last else 10}


@pytest.mark.parametrize("even_batches", [False, True])
@pytest.mark.parametrize("process_index", [0, 1])
def test_totals_equal_sharded_batch_sampler_length(process_index, even_batches):
    batch_sampler = data.BatchSampler(range(20), 4, drop_last=False)
    shard = BatchSamplerShard(batch_sampler, 2, process_index, even_batches=even_batches)
    assert get_loader_totals(data.DataLoader(range(20), batch_sampler=shard))["batches"] == len(shard)


@pytest.mark.parametrize(
    "loader",
    [
        data.DataLoader(CountingDataset()),
        data.DataLoader(CountingDataset(), shuffle=True),
        data.DataLoader(CountingStream(10)),
        data.DataLoader(range(10), sampler=CountingSampler()),
        data.DataLoader(range(10), batch_sampler=CountingSampler()),
        data.DataLoader(range(10), sampler=CountingRandomSampler(range(10))),
        data.DataLoader(PropertyDataset()),
        data.DataLoader(ListDataset(CountingList())),
        CountingLoader(range(10)),
        CountingList(),
    ],
    ids=lambda loader: type(loader).__name__,
)
def test_totals_omit_length_that_requires_user_code(loader):
    CountingDataset.call_count = 0
    assert (get_loader_totals(loader), CountingDataset.call_count) == ({"batch": 0}, 0)


def test_run_batches_does_not_iterate_stream_for_length(sandbox):
    sandbox.start_daemon()
    result = sandbox.run_python("""
        from torch.utils.data import DataLoader, IterableDataset
        class Stream(IterableDataset):
            pass_count = 0
            def __iter__(self):
                Stream.pass_count += 1
                return iter(range(64))
            def __len__(self):
                return sum(1 for _ in self)
        with sysmon.Run("r") as run:
            for epoch in range(3):
                with run.epoch(epoch):
                    for _ in run.batches(DataLoader(Stream(), batch_size=8)):
                        run.step()
        print(Stream.pass_count)
    """)
    assert (result.stdout, get_step_table(sandbox.summarize_runs()[0])) == (
        "3\n",
        [(epoch, None, 8) for epoch in range(3)],
    )
