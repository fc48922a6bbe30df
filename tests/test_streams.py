"""Iterable datasets on several workers, and errors that are not an item's fault."""

import errno
import os

import pytest
import torch
from fastai.data.load import DataLoader
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, get_worker_info

from fastai_memsafe.loading.adapters import plan_for
from fastai_memsafe.loading.epoch import Epoch


class Repeated(IterableDataset):
    def __iter__(self):
        return (i + torch.rand(1) / 2 for i in range(10))


class Sharded(IterableDataset):
    "It takes its two workers for granted, so one worker would lose half of the items."

    def __iter__(self):
        return (torch.tensor([i]) for i in range(get_worker_info().id, 10, 2))


class AlikeAtFirst(Sharded):
    def __iter__(self):
        return (item * (item > 5) for item in super().__iter__())


class Named(Sharded):
    def __iter__(self):
        return ((torch.zeros(1), str(item)) for item in super().__iter__())


class Unseedable(IterableDataset):
    def __iter__(self):
        return (torch.tensor(list(os.urandom(8))) for _ in range(10))


class OwnItems(DataLoader):
    def create_item(self, s):
        return next(self.it)


def rows(dl):
    return [int(row) for batch in Epoch(plan_for(dl)) for row in batch.data]


@pytest.mark.posix
@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_that_every_worker_repeats_is_read_once(persistent):
    dl = TorchLoader(Repeated(), batch_size=2, num_workers=2, persistent_workers=persistent)
    assert sum(map(len, dl)) == 20
    assert rows(dl) == list(range(10)) and dl.num_workers == 2
    assert rows(OwnItems(Repeated(), bs=2, num_workers=2)) == list(range(10))


@pytest.mark.posix
def test_a_stream_that_shards_itself_keeps_its_workers_and_its_order():
    dl = TorchLoader(Sharded(), batch_size=2, num_workers=2)
    assert rows(dl) == [int(row) for batch in dl for row in batch]
    assert sorted(rows(dl)) == list(range(10))


@pytest.mark.posix
def test_shards_that_begin_alike_lose_no_rows():
    dl = TorchLoader(AlikeAtFirst(), batch_size=2, num_workers=2)
    assert sorted(rows(dl)) == [0] * 6 + [6, 7, 8, 9]
    named = Epoch(plan_for(TorchLoader(Named(), batch_size=2, num_workers=2)))
    assert len({name for batch in named for name in batch.data[1]}) == 10


@pytest.mark.posix
def test_a_stream_that_cannot_be_judged_is_refused():
    with pytest.raises(ValueError, match="num_workers=1"):
        plan_for(TorchLoader(Unseedable(), batch_size=2, num_workers=2))
    assert len(list(Epoch(plan_for(TorchLoader(Unseedable(), batch_size=2, num_workers=1))))) == 5


def allocate():
    torch.empty(2**60, dtype=torch.uint8)


def allocate_and_wrap():
    try:
        bytearray(2**60)
    except MemoryError as error:
        raise ValueError("cannot read the image") from error


def map_file():
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


@pytest.mark.parametrize("fail", [allocate, allocate_and_wrap, map_file])
def test_a_lack_of_memory_is_never_a_bad_item(fail):
    plan = plan_for(DataLoader(list(range(4)), bs=2, after_item=lambda i: fail() if i == 3 else i))
    plan.drops_errors = True
    with pytest.raises((RuntimeError, ValueError, OSError), match="Memory ran out while loading item 3"):
        list(Epoch(plan))
