"""Small learners on datasets that misbehave on request."""

from pathlib import Path

import fastai.callback.schedule  # noqa: F401
import psutil
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.learner import Learner
from fastai.torch_core import set_seed
from torch import nn
from torch.utils.data import get_worker_info

from fastai_memsafe.base.sizes import MB
from fastai_memsafe.memory.measure.monitor import free_memory
from fastai_memsafe.memory.measure.processes import make_probe
from fastai_memsafe.memory.policy import SHED_AT


class Numbers:
    "Item `i` has `i` as its input. Each read calls `hook(i)` first."

    def __init__(self, n, hook=None, skip=(), noise=0.0):
        self.n, self.hook, self.skip, self.noise = n, hook, skip, noise

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if i >= self.n:
            raise IndexError(i)
        if i in self.skip:
            raise SkipItemException
        if self.hook:
            self.hook(i)
        return torch.tensor([float(i)]), torch.tensor([i % 3 + (self.noise and self.noise * torch.rand(()).item())])

    def new_empty(self):
        return Numbers(0)


class Seen(Callback):
    "Keeps each training batch's items and learning rate."

    def __init__(self):
        self.batches, self.rates = [], []

    def before_batch(self):
        if self.training:
            self.batches.append(self.xb[0].flatten().long().tolist())

    def after_step(self):
        self.rates.append(self.opt.hypers[-1]["lr"])


def make_learner(path, train=None, workers=0, cbs=(), dl_type=TfmdDL, valid=None, metrics=None, **dl_options):
    "A seeded learner with dropout, so that any change to the random state shows in its weights."
    set_seed(1)
    options = {"bs": 4, "shuffle": True, "num_workers": workers, **dl_options}
    dls = DataLoaders(dl_type(train or Numbers(48), **options), valid or TfmdDL(Numbers(8), bs=4, num_workers=0))
    return learner_on(dls, path, cbs, metrics)


def learner_on(dls, path, cbs=(), metrics=None):
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))
    return Learner(dls, model, loss_func=nn.MSELoss(), cbs=[Seen(), *cbs], path=path, metrics=metrics)


def assert_same_fit(learn, stock):
    assert learn.seen.batches == stock.seen.batches
    assert learn.seen.rates == stock.seen.rates
    assert all(map(torch.equal, learn.model.parameters(), stock.model.parameters()))
    assert [list(row) for row in learn.recorder.values] == [list(row) for row in stock.recorder.values]


def limit_with_room(mb):
    "A limit at which the guard steps in once this process and its workers have grown by `mb`."
    free_memory()
    reading = make_probe().read()
    return int((reading.main + reading.workers + mb * MB) / SHED_AT)


def ballast(mb):
    return b"x" * int(mb * MB)


class WorkerBallast:
    "A hook with which each worker takes `mb`, on every read if `leak`, once it meets an item from `start` on."

    def __init__(self, mb, start=0, leak=False):
        self.mb, self.start, self.leak, self.kept = mb, start, leak, []

    def __call__(self, i):
        if get_worker_info() and i >= self.start and (self.leak or not self.kept):
            self.kept.append(ballast(self.mb))


class InWorker:
    "A hook that calls `action` when a worker reads `item`: every time, or only once if given a `marker` file."

    def __init__(self, item, action, marker=None):
        self.item, self.action, self.marker = item, action, marker

    def __call__(self, i):
        if i == self.item and get_worker_info() and not (self.marker and Path(self.marker).exists()):
            if self.marker:
                Path(self.marker).touch()
            self.action()


def die():
    psutil.Process().kill()


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, newline="\n")
    return root


def notes(learn, *kinds):
    return [note.text for note in learn.memory_guard._history.notes if note.kind in kinds]


def report_of(learn):
    return " ".join(learn.memory_guard.report().split())
