"""Plans against stock fastai's own iteration."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.data import WeightedDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.tabular.core import TabularPandas
from fastai.torch_core import set_seed
from fastcore.basics import Inf
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_memsafe.base.internals import worker_settings
from fastai_memsafe.base.ranks import Share
from fastai_memsafe.loading.adapters import adapt, plan_for
from fastai_memsafe.loading.epoch import Epoch
from fastai_memsafe.loading.plan import Assignment
from fastai_memsafe.memory.packing import pack_items


def loader(n, skip=(), **options):
    def after_item(i):
        if i in skip:
            raise SkipItemException
        return i

    set_seed(0)
    return DataLoader(list(range(n)), after_item=after_item, **options)


def as_lists(batches):
    return [batch.tolist() for batch in batches]


@given(
    n=st.integers(0, 40),
    bs=st.integers(1, 6),
    workers=st.integers(1, 4),
    skip=st.sets(st.integers(0, 39)),
    drop_last=st.booleans(),
)
@settings(max_examples=200, deadline=None, derandomize=True)
def test_an_assignment_gives_a_stock_workers_batches_from_any_point(n, bs, workers, skip, drop_last):
    plan = plan_for(loader(n, skip, bs=bs, shuffle=True, drop_last=drop_last))
    for worker in range(workers):
        stock = loader(n, skip, bs=bs, shuffle=True, drop_last=drop_last)
        stock.num_workers, stock.offs = workers, worker  # as in that worker
        expected = as_lists(stock)
        steps = list(plan.read_full(Assignment(range(worker, plan.n_batches, workers))))
        assert as_lists(batch.data for batch, _ in steps) == as_lists(batch.idxs for batch, _ in steps) == expected
        for done, (_, rest) in enumerate(steps, 1):
            assert as_lists(batch.data for batch, _ in plan.read_full(rest)) == expected[done:]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.posix)])
def test_reading_leaves_a_batch_short_and_names_what_was_skipped(workers):
    dl = loader(6, {1, 2, 3}, bs=2)
    worker_settings(dl).num_workers = workers
    batches = list(Epoch(plan_for(dl)))
    assert as_lists(batch.idxs for batch in batches) == [[0], [], [4, 5]]
    assert as_lists(batch.skipped for batch in batches) == [[1], [2, 3], []]
    assert batches[1].data is None


@pytest.mark.parametrize(
    "dataset, idxs",
    [
        ([10, 11, 12], [0, 1, 2, 2, 1, 0, 1]),
        ({"a": 1, "b": 2, "c": 3}, ["c", "a", "b"]),
        ({0.5: 1, 1.5: 2}, [1.5, 0.5]),
    ],
)
def test_a_loaders_own_order_is_kept_whole(dataset, idxs):
    dl = DataLoader(dataset, bs=2, get_idxs=lambda: idxs)
    assert as_lists(batch.data for batch in Epoch(plan_for(dl))) == as_lists(dl)


@pytest.mark.parametrize("kind", ["plain", "weighted", "tabular", "packed"])
def test_items_in_order_are_planned_without_a_list_of_them(kind):
    n = 200_000
    dl = {
        "plain": lambda: DataLoader(range(n), bs=64),
        "weighted": lambda: WeightedDL(range(n), bs=64),
        "tabular": lambda: TabularPandas(pd.DataFrame({"x": np.zeros(n)}), cont_names="x").dataloaders().train,
        "packed": lambda: DataLoader(list(range(n)), bs=64),
    }[kind]().new(shuffle=False)
    dl = pack_items(dl) if kind == "packed" else dl
    tracemalloc.start()
    order = plan_for(dl).order
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert order.tolist() == type(dl).get_idxs(dl) and peak < 20 * n


def test_an_endless_order_ends_with_the_dataset():
    assert plan_for(loader(5, bs=2, get_idxs=lambda: Inf.zeros)).order.tolist() == [0] * 5


@pytest.mark.parametrize("make", [DataLoader, torch.utils.data.DataLoader])
def test_ranks_are_dealt_whole_batches(make):
    dl = make(list(range(9)), batch_size=2)
    parts = [as_lists(batch.data for batch in Epoch(plan_for(dl, Share(rank, 2)))) for rank in range(2)]
    assert parts == [[[0, 1], [4, 5], [8]], [[2, 3], [6, 7]]]


def test_loaders_with_their_own_iteration_are_read_from_the_start():
    assert adapt(loader(4, bs=2)).unplannable is None
    assert "own `sample`" in adapt(loader(4, bs=2, sample=lambda: iter([0]))).unplannable
    assert "ready-made" in adapt(loader(4)).unplannable
    assert not plan_for(DataLoader(iter([1]), bs=1)).seekable
