"""The report names what is wrong, and nothing on a healthy run."""

import os
import re
import time
from contextlib import ExitStack, nullcontext
from functools import partial

import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.data.core import TfmdDL
from fastai.metrics import AccumMetric
from memory_learners import Numbers, ballast, limit_with_room, make_learner, notes, report_of

from fastai_memsafe.base.sizes import MB
from fastai_memsafe.base.workers import SMALL_TENSOR
from fastai_memsafe.memory.epoch_end import MemoryBudgetError
from fastai_memsafe.memory.explain.history import EpochEnd
from fastai_memsafe.memory.explain.report import forecast
from fastai_memsafe.memory.explain.speed import describe_speed
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.memory.policy import Decision, Timing


def test_a_healthy_run_raises_no_alarm(tmp_path):
    learn = make_learner(tmp_path, workers=1, cbs=[MemoryGuard(max_workers=1)])
    assert "fit first" in report_of(learn)
    learn.fit(4)
    memory, speed = (" ".join(part.split()) for part in learn.memory_guard.report().split("\n\n"))
    assert memory.startswith("Peak memory was") and memory.endswith("Memory looks healthy.") and "-bound" in speed
    assert len(report_of(learn).split()) < 100
    assert not learn.memory_guard._history.notes


@pytest.mark.parametrize(
    "sizes, epoch",
    [
        ([1000, 1100, 1200], 10),
        ([1000, 1500], 2),  # too close to wait for a third epoch
        ([1000 + 2 * epoch for epoch in range(40)], 500),
        ([1000, 1100], None),
        ([1000, 1300, 1310, 1312, 1312], None),
        ([1000, 1000, 1000, 1400], None),
        ([1000, 1040, 1000, 1040, 1000, 1040], None),
        ([1200, 1100, 1000], None),
    ],
)
def test_the_forecast_against_a_limit_of_2000(sizes, epoch):
    found = forecast([EpochEnd(0, i, size * MB, (2000 - size) * MB) for i, size in enumerate(sizes)])
    assert (found and found.epoch) == epoch


def test_growth_is_announced_two_epochs_ahead_and_its_owner_named(tmp_path):
    class Hoarder(Callback):
        kept = ()

        def before_train(self):
            self.kept = [*self.kept, ballast(50)]

    make_learner(tmp_path).fit(1)  # a process's first fit grows it, too
    learn = make_learner(tmp_path, cbs=[MemoryGuard(limit_with_room(300)), Hoarder()])
    with pytest.raises(MemoryBudgetError, match="Memory keeps rising"):
        learn.fit(30)
    said, named = map(int, re.match(r"epoch (\d+).*limit in epoch (\d+)", notes(learn, "advice")[0]).groups())
    assert said + 2 <= learn.epoch and abs(named - learn.epoch) <= 1
    assert "`learn.hoarder.kept`, a list in a `Hoarder`, grows by 50.0 MB an epoch" in report_of(learn)


def test_a_metric_that_keeps_every_batch_is_named(tmp_path):
    def spread(preds, targs):
        return preds.std()

    learn = make_learner(tmp_path, cbs=[MemoryGuard()], metrics=AccumMetric(spread, flatten=False))
    widen = Callback(after_loss=lambda self: setattr(self.learn, "pred", torch.ones(4, MB)))
    learn.fit(1, cbs=widen)
    assert "The metric `spread` keeps every batch until the epoch ends: 32.0 MB" in report_of(learn)


@pytest.fixture
def few_files():
    "Lowers the soft limit on descriptors, and gives the module that sets it."
    resource = pytest.importorskip("resource", reason="Windows has no limit on descriptors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    restore = partial(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 130, limits[1]))
    yield resource
    restore()


class WideTargets(Numbers):
    "Only a target this large comes from its worker in shared memory."

    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x, y.repeat(SMALL_TENSOR)


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_metric_that_keeps_descriptors_is_named_and_the_fit_finishes(tmp_path, few_files):
    def spread(preds, targs):
        return targs.std()

    valid, allowed = TfmdDL(WideTargets(200), bs=1, num_workers=1), few_files.getrlimit(few_files.RLIMIT_NOFILE)
    learn = make_learner(tmp_path, valid=valid, cbs=[MemoryGuard()], metrics=AccumMetric(spread, flatten=False))
    learn.fit(1)
    assert "`learn.metrics[0].targs`, a list in the metric `spread`, kept" in report_of(learn)
    assert few_files.getrlimit(few_files.RLIMIT_NOFILE) == allowed


@pytest.mark.parametrize("can_raise", [True, False])
def test_files_that_stay_open_raise_the_limit_or_stop_the_fit(tmp_path, few_files, monkeypatch, can_raise):
    with ExitStack() as files:
        keep = Callback(after_step=lambda self: files.enter_context(open(os.devnull)))
        learn = make_learner(tmp_path, Numbers(200), cbs=[MemoryGuard(), keep], bs=1)
        if not can_raise:
            monkeypatch.setattr(few_files, "setrlimit", lambda *args: None)
        with nullcontext() if can_raise else pytest.raises(MemoryBudgetError, match="files are open"):
            learn.fit(1)
    assert (len(learn.seen.batches) == 200) == can_raise != (tmp_path / "models/memory_guard.pth").exists()


def test_the_report_gives_the_tables_data_wait(tmp_path):
    learn = make_learner(tmp_path, workers=1, cbs=[MemoryGuard(), CSVLogger()])
    learn.fit(2)
    assert f"waited for data {learn.csv_logger.read_log().data_wait_pct.iloc[-1]}% of the time" in report_of(learn)


@pytest.mark.parametrize(
    "timing, words",
    [
        (Timing(100, 2, load=0.01, load_cpu=0.01, step=0.1, wait=0), "model-bound"),
        (Timing(100, 0, load=0.03, load_cpu=0.03, step=0.01, wait=0.03), "data-bound.*`max_workers=3`"),
        (Timing(100, 4, load=0.01, load_cpu=0.01, step=0.01, wait=0.03), "data-bound.*more would not help"),
        (Timing(100, 4, load=0.4, load_cpu=0.4, step=0.01, wait=0.09), "data-bound.*the cores are full"),
    ],
)
def test_the_bottleneck_is_named(timing, words):
    assert re.search(words, describe_speed(timing, cores=4))


def test_no_more_workers_are_advised_than_fit():
    timing = Timing(100, 1, load=0.04, load_cpu=0.04, step=0.01, wait=0.03)
    assert "`num_workers=2`" in describe_speed(timing, cores=4, room=Decision(2))
    assert "cannot have more: it is full" in describe_speed(timing, cores=4, room=Decision(1, "it is full"))


def slowly(x):
    time.sleep(0.02)
    return x


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "place, words", [("after_batch", "bound by the batch transforms"), ("after_item", "data-bound")]
)
def test_the_slow_step_is_named(tmp_path, place, words, workers):
    learn = make_learner(tmp_path, Numbers(16), workers, [MemoryGuard()], bs=2, **{place: [slowly]})
    learn.fit(1)
    assert re.search(f"Training is {words}.*`slowly`", report_of(learn))


@pytest.mark.linux
def test_a_loader_without_workers_is_advised_none_that_would_not_fit(tmp_path):
    def decode(i):
        _pixels = ballast(120)
        time.sleep(0.1)

    make_learner(tmp_path).fit(1)  # a process's first fit grows it, too
    learn = make_learner(tmp_path, Numbers(10, decode), cbs=[MemoryGuard(limit_with_room(200))], bs=1)
    learn.fit(1)
    assert "cannot have more: each adds" in report_of(learn) and "_workers=" not in report_of(learn)


@pytest.mark.linux
def test_the_optimizers_state_is_not_taken_for_a_leak(tmp_path):
    make_learner(tmp_path).fit(1)
    learn = make_learner(tmp_path, cbs=[Callback(after_step=lambda self: time.sleep(0.05))])
    learn.model = torch.nn.Sequential(torch.nn.Linear(1, 3500), torch.nn.Linear(3500, 3500), torch.nn.Linear(3500, 1))
    with pytest.raises(MemoryBudgetError, match="gradients and optimizer takes 187 MB") as caught:
        learn.fit(1, cbs=MemoryGuard(limit_with_room(60)))
    assert "learn.opt" not in str(caught.value) and "learn.model" not in str(caught.value)
