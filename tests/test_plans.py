"""Plans against stock fastai's own iteration."""

import pytest
from fastai.data.load import DataLoader, SkipItemException
from fastai.torch_core import set_seed
from fastcore.basics import Inf
from hypothesis import given, settings
from hypothesis import strategies as st

from fastai_memsafe.base.internals import worker_settings
from fastai_memsafe.base.ranks import Share
from fastai_memsafe.loading.batches import run_plan
from fastai_memsafe.loading.plan import Lane, plan_epoch, why_unplannable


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
def test_a_lane_gives_a_stock_workers_batches_from_any_point(n, bs, workers, skip, drop_last):
    plan = plan_epoch(loader(n, skip, bs=bs, shuffle=True, drop_last=drop_last))
    for worker in range(workers):
        stock = loader(n, skip, bs=bs, shuffle=True, drop_last=drop_last)
        stock.num_workers, stock.offs = workers, worker  # as in that worker
        expected = as_lists(stock)
        steps = list(plan.follow(Lane(range(worker, len(plan), workers))))
        assert as_lists(batch.data for batch, _ in steps) == as_lists(batch.idxs for batch, _ in steps) == expected
        for done, (_, rest) in enumerate(steps, 1):
            assert as_lists(batch.data for batch, _ in plan.follow(rest)) == expected[done:]


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_leaves_a_batch_short_and_names_what_was_skipped(workers):
    dl = loader(6, {1, 2, 3}, bs=2)
    worker_settings(dl).num_workers = workers
    batches = list(run_plan(dl, plan_epoch(dl)))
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
    assert as_lists(batch.data for batch in run_plan(dl, plan_epoch(dl))) == as_lists(dl)


def test_an_endless_order_ends_with_the_dataset():
    assert plan_epoch(loader(5, bs=2, get_idxs=lambda: Inf.zeros)).order.tolist() == [0] * 5


def test_a_ranks_share_cannot_be_refilled():
    with pytest.raises(ValueError, match="whole epoch"):
        next(plan_epoch(loader(8, bs=2), Share(0, 2)).follow(Lane(range(2))))


def test_loaders_with_their_own_iteration_are_refused():
    assert why_unplannable(loader(4, bs=2)) is None
    assert "own `sample`" in why_unplannable(loader(4, bs=2, sample=lambda: iter([0])))
    assert "ready-made" in why_unplannable(loader(4))
    with pytest.raises(TypeError, match="iterable"):
        plan_epoch(DataLoader(iter([1]), bs=1))
