"""Every kind of loader gets what is safe for it, and gives the batches that it gives without the guard."""

import multiprocessing
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.data import PartialDL, WeightedDL
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.learner import Learner
from fastai.tabular.all import Categorify, Normalize, TabularPandas
from fastai.text.data import LMDataLoader, SortedDL, TensorText, pad_input
from fastai.torch_core import set_seed
from memory_learners import Numbers, WorkerBallast, assert_same_fit, learner_on, limit_with_room, make_learner, notes
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset

from fastai_memsafe.base.sizes import MB
from fastai_memsafe.loading.adapters import adapt
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.memory.packing import pack_items
from fastai_memsafe.text.rnn.language_model import LazyLMDataLoader


def texts():
    return [TensorText(range(100 * i, 100 * i + random.randint(3, 20))) for i in range(40)]


def table():
    frame = pd.DataFrame({"kind": list("abcd") * 10, "size": np.arange(40.0), "y": list("xy") * 20})
    frame["source"] = pd.Series([f"row {i}" for i in range(40)], dtype=object)
    return TabularPandas(frame, [Categorify, Normalize], ["kind"], ["size"], "y")


def parity(number):
    return number % 2


LOADERS = {
    "language model": lambda **options: LMDataLoader(texts(), seq_len=9, **options),
    "sorted": lambda **options: SortedDL([(text, 0) for text in texts()], before_batch=pad_input, **options),
    "lazy language model": lambda **options: LazyLMDataLoader(texts(), seq_len=9, **options),
    "weighted": lambda **options: WeightedDL(Numbers(40), wgts=np.arange(40), **options),
    "partial": lambda **options: PartialDL(Numbers(80), partial_n=37, **options),
    "datasets": lambda **options: TfmdDL(Datasets(range(39), [[abs], [parity]]), drop_last=True, **options),
    "tabular": lambda **options: table().dataloaders(**options).train,
    "packed tabular": lambda **options: pack_items(table().dataloaders(**options)).train,
}


class Batches(Callback):
    "Keeps the batches instead of training on them, and kills a worker at each of the batches `kills`."

    def __init__(self, kills=()):
        self.kept, self.kills = [], kills

    def before_batch(self):
        self.kept.append([(type(part), part.tolist()) for part in self.xb + self.yb])
        if len(self.kept) in self.kills:
            multiprocessing.active_children()[0].kill()
        self.learn.yb = ()
        raise CancelBatchException


def two_epochs(name, path, *cbs):
    set_seed(0)
    dls = DataLoaders(LOADERS[name](bs=3, shuffle=True, num_workers=3), TfmdDL([], bs=1, num_workers=0))
    learn = Learner(dls, nn.Linear(1, 1), loss_func=nn.MSELoss(), path=path, cbs=cbs)
    learn.remove_cbs([learn.progress, learn.recorder]).fit(2)
    return learn


@pytest.mark.parametrize("name", LOADERS)
def test_fastais_loaders_go_on_at_the_same_batch(tmp_path, name):
    learn = two_epochs(name, tmp_path, Batches(kills=(1,)), MemoryGuard())
    assert learn.batches.kept == two_epochs(name.removeprefix("packed "), tmp_path, Batches()).batches.kept
    assert "a worker was killed" in notes(learn, "shed")[0]
    assert not notes(learn, "advice")


class Reversed(TfmdDL):
    def __iter__(self):
        yield from reversed(list(super().__iter__()))


class Stream(IterableDataset):
    def __len__(self):
        return 24

    def __iter__(self):
        return iter(Numbers(24))


def fit_on(make_loader, path, *cbs):
    set_seed(0)
    learn = learner_on(DataLoaders(make_loader(), TfmdDL(Numbers(8), bs=4, num_workers=0)), path, cbs)
    learn.fit(2)
    return learn


@pytest.mark.parametrize(
    "make_loader, workers, words",
    [
        (lambda: TorchLoader(Numbers(24), 4, True, num_workers=2), 1, "only between epochs"),
        (lambda: Reversed(Numbers(24), bs=4, shuffle=True, num_workers=2), 1, "its own `__iter__`"),
        (lambda: TorchLoader(Numbers(24), 4, num_workers=2, persistent_workers=True), 2, "persistent"),
        (lambda: TorchLoader(Stream(), 4, num_workers=2), 2, "iterable"),
        (lambda: TfmdDL(Stream(), bs=4, num_workers=2), 2, "iterable"),
    ],
)
def test_other_loaders_get_what_is_safe_and_say_so_once(tmp_path, capsys, make_loader, workers, words):
    learn = fit_on(make_loader, tmp_path, MemoryGuard(max_workers=1))
    assert capsys.readouterr().out.count(words) == 1
    assert adapt(learn.dls.train).workers == workers
    stock = fit_on(make_loader, tmp_path)
    assert_same_fit(learn, stock)
    learn.dls = stock.dls = None  # which ends persistent workers


@pytest.mark.linux  # the limit has room for forked workers only
def test_a_plain_pytorch_loader_is_protected_from_its_first_epoch(tmp_path):
    limit = limit_with_room(400)
    train = TorchLoader(Numbers(48, WorkerBallast(100)), 4, num_workers=12)
    learn = fit_on(lambda: train, tmp_path, MemoryGuard(limit))
    assert 1 <= learn.memory_guard.history.workers.max() <= 5  # the margin under the limit grows with this process
    assert learn.memory_guard.history.mem.max() < limit


@pytest.mark.linux  # needs /dev/shm, and gives a closure to the workers
def test_workers_are_fitted_to_a_small_shared_memory_beforehand(tmp_path, monkeypatch):
    def with_padding(items):
        return (*torch.utils.data.default_collate(items), torch.zeros(MB // 4))

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=8 * MB, used=0, free=8 * MB))
    drop = Callback(before_batch=lambda self: setattr(self.learn, "xb", self.xb[:1]))
    train = TorchLoader(Numbers(24), 4, num_workers=8, collate_fn=with_padding)
    learn = fit_on(lambda: train, tmp_path, MemoryGuard(), drop)
    assert "8 -> 2: /dev/shm has 8.0 MB free" in notes(learn, "shed")[0]
    assert "--shm-size" in learn.memory_guard.report()


@pytest.mark.linux  # elsewhere fastai may run no workers
@pytest.mark.parametrize("workers", [0, 1])
def test_our_own_loaders_may_be_resized_from_any_count(workers):
    assert adapt(LazyLMDataLoader(texts(), bs=3, seq_len=9, num_workers=workers)).fixed is None


def test_no_workers_are_added_where_fastai_runs_none(monkeypatch):
    dl = TfmdDL(Numbers(8), bs=4, num_workers=0)
    assert adapt(dl).fixed is None
    monkeypatch.setattr("sys.platform", "darwin")
    assert "no workers on this system" in adapt(dl).fixed


def test_workers_that_shuffle_for_themselves_still_agree_on_the_order(tmp_path):
    class OwnShuffle(TfmdDL):
        def sample(self):
            return iter(self.rng.sample(range(self.n), self.n)[self.offs :: self.num_workers])

    learn = make_learner(tmp_path, workers=2, cbs=[MemoryGuard(min_workers=3)], dl_type=OwnShuffle)
    learn.fit(1)
    assert sorted(sum(learn.seen.batches, [])) == list(range(48))


def test_a_loader_with_its_own_sample_gets_no_second_worker(tmp_path):
    class Unsharded(TfmdDL):
        def sample(self):
            return iter(range(self.n))

    learn = make_learner(tmp_path, cbs=[MemoryGuard(min_workers=2)], dl_type=Unsharded)
    learn.fit(1)
    assert sum(learn.seen.batches, []) == list(range(48))
