"""Real workers that grow, die and stall. Whatever the guard does about it, the fit equals stock fastai's."""

import faulthandler
import gc
import multiprocessing
import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from fastai.callback.all import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.torch_core import set_seed
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from memory_learners import (
    InWorker,
    Numbers,
    WorkerBallast,
    assert_same_fit,
    ballast,
    learner_on,
    limit_with_room,
    make_learner,
    notes,
    write_tree,
)
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, get_worker_info

from fastai_memsafe.base.limits import Machine
from fastai_memsafe.base.sizes import GB, MB
from fastai_memsafe.checkpoints.callback import Checkpoints
from fastai_memsafe.memory.epoch_end import MemoryBudgetError
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.memory.measure.processes import make_probe
from fastai_memsafe.memory.policy import SHED_AT

pytestmark = pytest.mark.linux  # needs fork, signals and /proc


class Slow(Callback):
    "A model that takes a while, which gives the monitor's thread its turns even on a busy machine."

    def after_batch(self):
        time.sleep(0.03)


class Leak(Callback):
    def __init__(self, mb):
        self.mb, self.kept = mb, []

    def after_step(self):
        self.kept.append(ballast(self.mb))
        time.sleep(0.05)


def fit_both(path, hook, workers, guard, n=96, skip=(), cbs=(), **options):
    "Fit with `hook` under `guard`, and check it against an undisturbed stock fit."
    stock = make_learner(path, Numbers(n, skip=skip), workers, **options)
    stock.fit_one_cycle(1)
    learn = make_learner(path, Numbers(n, hook, skip), workers, [guard, *cbs], **options)
    learn.fit_one_cycle(1)
    assert_same_fit(learn, stock)
    return learn


def test_workers_that_do_not_fit_are_never_started(tmp_path, capsys):
    limit = limit_with_room(400)
    learn = make_learner(tmp_path, Numbers(160, WorkerBallast(100)), 30, [MemoryGuard(limit)])
    learn.fit(1)
    history = learn.memory_guard.history
    assert 1 <= history.workers.max() == learn.dls.train.fake_l.num_workers <= 3
    assert history.mem.max() < limit
    assert sorted(sum(learn.seen.batches, [])) == list(range(160))
    assert capsys.readouterr().out.count("training workers 30 -> ") == 1
    assert "Workers need much memory of their own" in learn.memory_guard.report()


@pytest.mark.parametrize("skip", [(), {1, 6, 7, 30, 70}])
def test_workers_are_shed_inside_an_epoch(tmp_path, skip):
    guard = MemoryGuard(limit_with_room(250))
    learn = fit_both(tmp_path, WorkerBallast(100, start=40), 3, guard, n=200, skip=skip, cbs=[Slow()], shuffle=False)
    assert ", batch " in notes(learn, "shed")[0]
    assert learn.dls.train.fake_l.num_workers < 3


def test_a_worker_that_leaks_is_restarted_rather_than_removed(tmp_path, capsys):
    guard = MemoryGuard(limit_with_room(150))
    learn = fit_both(tmp_path, WorkerBallast(2, leak=True), 1, guard, n=240, cbs=[Slow()])
    assert notes(learn, "restart")
    assert learn.dls.train.fake_l.num_workers == 1
    assert capsys.readouterr().out.count("restarted the training workers") == 1


def test_garbage_is_freed_before_the_fit_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("fastai_memsafe.memory.leaks.growth_watch.STEP", GB)  # or the search for a leak frees it first

    class Garbage(Callback):
        "Cycles that are old when they die, so that Python is in no hurry to collect them."

        def after_step(self):
            cycle = [ballast(10)]
            cycle.append(cycle)
            gc.collect(1)
            time.sleep(0.05)

    learn = fit_both(tmp_path, None, 0, MemoryGuard(limit_with_room(200)), n=120, cbs=[Garbage()])
    assert notes(learn, "freed")


def test_garbage_from_before_the_fit_costs_no_workers(tmp_path):
    learn = make_learner(tmp_path, workers=2, cbs=[MemoryGuard(limit_with_room(250))])
    cycle = [ballast(250)]
    cycle.append(cycle)
    gc.collect()
    del cycle
    learn.fit(1)
    assert not notes(learn, "shed", "restart")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGBUS", "SIGTERM"])
def test_a_lost_worker_is_survived(tmp_path, name):
    def quietly():
        faulthandler.disable()
        os.kill(os.getpid(), signal.Signals[name])

    hook = InWorker(50, quietly, tmp_path / "once")
    learn = fit_both(tmp_path, hook, 3, MemoryGuard(), skip={5, 33}, shuffle=False)
    assert "a worker " in notes(learn, "shed", "restart")[0]
    assert "The guard stepped in 1 time" in learn.memory_guard.report()


def test_workers_killed_in_the_middle_of_a_step_are_survived(tmp_path):
    class Kill(Callback):
        def before_step(self):
            if self.iter % 5 == 2 and (children := multiprocessing.active_children()):
                children[0].kill()
                time.sleep(0.05)

    learn = fit_both(tmp_path, None, 3, MemoryGuard(), cbs=[Kill()])
    assert len(notes(learn, "shed", "restart")) >= 3


def test_an_item_that_always_crashes_its_worker_is_an_error(tmp_path):
    learn = make_learner(tmp_path, Numbers(48, InWorker(30, partial(os._exit, 3))), 2, [MemoryGuard()], shuffle=False)
    with pytest.raises(RuntimeError, match="exited with code 3 while loading item 30"):
        learn.fit(1)


def small_shm():
    "Makes shared memory fail in this worker, as a full /dev/shm does, by capping the size of its files."
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))


def test_a_full_shared_memory_is_survived_and_named(tmp_path):
    learn = fit_both(tmp_path, InWorker(50, small_shm), 2, MemoryGuard(), shuffle=False)
    assert "found /dev/shm full" in notes(learn, "shed")[0]
    assert learn.dls.train.fake_l.num_workers == 0
    assert "--shm-size" in learn.memory_guard.report()


def test_a_full_shared_memory_ends_the_fit_if_workers_are_demanded(tmp_path):
    learn = make_learner(tmp_path, Numbers(96, InWorker(50, small_shm)), 2, [MemoryGuard(min_workers=1)], shuffle=False)
    with pytest.raises(MemoryBudgetError, match="found /dev/shm full"):
        learn.fit(1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError, EOFError, ConnectionResetError, RuntimeError])
def test_an_error_in_the_dataset_surfaces_as_in_stock(tmp_path, workers, error):
    def fail(i):
        if i == 30:
            raise error("item 30 is broken")

    learn = make_learner(tmp_path, Numbers(48, fail), workers, [MemoryGuard()], shuffle=False)
    with pytest.raises(error, match="item 30 is broken"):
        learn.fit(1)
    assert len(learn.seen.batches) == 7
    assert not notes(learn, "shed", "restart")


def test_a_worker_that_hangs_is_named_and_replaced(tmp_path, capsys):
    def hang_once():
        if not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(1000)

    learn = fit_both(tmp_path, InWorker(30, hang_once), 1, MemoryGuard(stall_after=1), n=48, shuffle=False)
    for said in (capsys.readouterr().out, learn.memory_guard.report()):
        assert "while loading item 30 of batch 7" in said and "in hang_once" in said


@pytest.mark.parametrize("workers", [1, 2])
def test_an_item_that_sets_off_the_alarm_never_moves_into_the_main_process(tmp_path, workers):
    main = os.getpid()

    def huge(i):
        if i == 40:
            assert os.getpid() != main
            _kept = ballast(250)
            time.sleep(60)  # until the guard ends this worker

    learn = make_learner(tmp_path, Numbers(64, huge), workers, [MemoryGuard(limit_with_room(150))], shuffle=False)
    with pytest.raises(MemoryBudgetError, match="was loading item 40") as caught:
        learn.fit(1)
    assert caught.value.checkpoint.exists() and len(learn.seen.batches) <= 10


def test_a_peak_that_comes_back_in_every_step_is_put_up_with(tmp_path):
    def spike(self):
        _kept = ballast(size / MB)
        time.sleep(0.03)

    make_learner(tmp_path).fit(1)  # a process's first fit grows it, too
    floor, size = limit_with_room(0) * 0.9, 200 * MB
    guard = MemoryGuard(int((floor + size) / 0.96))
    learn = make_learner(tmp_path, Numbers(80), cbs=[guard, Callback(after_step=spike)])
    learn.fit(1)
    assert len(notes(learn, "freed")) <= 4


def test_the_loaders_time_out_still_applies(tmp_path):
    hook = InWorker(30, partial(time.sleep, 3))
    with pytest.raises(RuntimeError, match="timed out"):
        make_learner(tmp_path, Numbers(48, hook), 1, [MemoryGuard()], timeout=1).fit(1)


def test_a_limit_that_cannot_be_held_ends_with_a_checkpoint(tmp_path):
    limit = limit_with_room(100)
    learn = make_learner(tmp_path, Numbers(800), 2, [MemoryGuard(limit), Leak(5)])
    with pytest.raises(MemoryBudgetError, match=r"(?s)main process went from.*`learn.leak.kept`") as caught:
        learn.fit(1)
    assert "-> 0" in notes(learn, "shed")[-1]
    assert learn.dls.train.fake_l.num_workers == 2  # or the cured fit would run without workers
    assert caught.value.checkpoint == tmp_path / "models/memory_guard.pth"
    resumed = make_learner(tmp_path).load("memory_guard")
    assert all(map(torch.equal, resumed.model.parameters(), learn.model.parameters()))
    assert resumed.opt.state_dict()["state"][0]["step"] == len(learn.seen.batches)


def first_batch(learn):
    "How many training batches were done before this process's first, in epochs of up to 40."
    first = learn.memory_guard.history.iloc[0]
    return 40 * first.epoch + first.iter


def test_a_stopped_fit_carries_on_as_its_message_says(tmp_path):
    stock = make_learner(tmp_path, Numbers(160))
    stock.fit_one_cycle(2)
    with pytest.raises(MemoryBudgetError, match=r"add `Checkpoints\('models/memory_guard'\)`") as caught:
        make_learner(tmp_path, Numbers(160), cbs=[MemoryGuard(limit_with_room(10)), Leak(4)]).fit_one_cycle(2)
    learn = make_learner(tmp_path, Numbers(160), cbs=[MemoryGuard(), Checkpoints("models/memory_guard")])
    learn.fit_one_cycle(2)
    assert all(map(torch.equal, learn.model.parameters(), stock.model.parameters()))
    assert "start_epoch" not in str(caught.value) and first_batch(learn) > 0


def test_the_remedy_for_a_stop_works_in_a_script_with_folds(tmp_path):
    def folds(cbs_of):
        learners = []
        for fold in range(3):
            learners.append(make_learner(tmp_path, Numbers(80 + fold), cbs=cbs_of(fold)))
            learners[-1].fit_one_cycle(1)
        return learners

    stock = folds(lambda fold: [])
    with pytest.raises(MemoryBudgetError, match=r"add `Checkpoints\('models/memory_guard'\)`"):
        folds(lambda fold: [MemoryGuard(limit_with_room(10)), Leak(8)] if fold == 1 else [MemoryGuard()])
    cured = folds(lambda fold: [MemoryGuard(), Checkpoints("models/memory_guard")])
    for learn, expected in zip(cured, stock, strict=True):
        assert all(map(torch.equal, learn.model.parameters(), expected.model.parameters()))
    assert [first_batch(learn) > 0 for learn in cured] == [False, True, False]


def test_a_limit_below_what_the_process_already_holds_is_called_that(tmp_path):
    with pytest.raises(MemoryBudgetError, match="no room from the start: allow more memory"):
        make_learner(tmp_path, cbs=[MemoryGuard("10MB")]).fit(1)


def test_a_checkpoint_that_cannot_be_saved_is_not_claimed(tmp_path):
    (tmp_path / "models").write_text("a file is in the way")
    with pytest.raises(MemoryBudgetError, match="could not be saved") as caught:
        make_learner(tmp_path, cbs=[MemoryGuard("10MB")]).fit(1)
    assert caught.value.checkpoint is None


def test_a_stopped_lr_find_saves_the_weights_from_before_it(tmp_path):
    learn = make_learner(tmp_path, Numbers(800), cbs=[MemoryGuard(limit_with_room(50)), Leak(10)])
    with pytest.raises(MemoryBudgetError):
        learn.lr_find(show_plot=False, stop_div=False)
    assert learn.seen.batches
    saved, fresh = make_learner(tmp_path).load("memory_guard"), make_learner(tmp_path)
    assert all(map(torch.equal, saved.model.parameters(), fresh.model.parameters()))


def use_machine(monkeypatch, root, files):
    monkeypatch.setattr("fastai_memsafe.memory.fit_state.Machine", partial(Machine, write_tree(root, files)))


def test_an_inferred_limit_sheds_saves_and_warns_but_never_stops(tmp_path, monkeypatch):
    use_machine(monkeypatch, tmp_path, {"proc/meminfo": "MemTotal: 8000000 kB\nMemAvailable: 1000 kB\n"})
    with pytest.warns(UserWarning, match="The fit goes on") as caught:
        learn = fit_both(tmp_path, None, 2, MemoryGuard())
    assert sum("The fit goes on" in str(warning.message) for warning in caught) == 1
    assert learn.dls.train.fake_l.num_workers == 0
    assert (tmp_path / "models/memory_guard.pth").exists()


def test_the_containers_limit_stops_the_fit(tmp_path, monkeypatch):
    files = {"proc/self/cgroup": "0::/\n", "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw\n"}
    use_machine(monkeypatch, tmp_path, files | {"cg/memory.max": f"{4 * GB}", "cg/memory.current": f"{4 * GB - MB}"})
    with pytest.raises(MemoryBudgetError, match="the container's"):
        make_learner(tmp_path, cbs=[MemoryGuard()]).fit(1)


def test_without_adapting_it_only_observes(tmp_path, capsys):
    learn = fit_both(tmp_path, None, 3, MemoryGuard("10MB", max_workers=1, adapt=False))
    assert learn.dls.train.fake_l.num_workers == 3
    assert capsys.readouterr().out.count("With adapt=False nothing is done") == 1
    assert not (tmp_path / "models").exists()


def test_a_peak_inside_an_epoch_is_recorded(tmp_path):
    class Spike(Callback):
        def after_step(self):
            if self.iter == 5:
                spike, deadline = ballast(200), time.monotonic() + 30
                while self.memory_guard.history.mem.max() < start + 0.9 * len(spike) and time.monotonic() < deadline:
                    time.sleep(0.02)

    limit_with_room(0)
    start = sum(make_probe().read()[:2])
    learn = make_learner(tmp_path, cbs=[MemoryGuard(), Spike()])
    learn.fit(1)
    history = learn.memory_guard.history
    assert history.mem.max() > history.mem.iloc[-1] + 150 * MB


def test_training_and_validation_loaders_are_tuned_apart(tmp_path):
    valid = TfmdDL(Numbers(40, lambda i: time.sleep(0.02)), bs=4, num_workers=1)
    step = Callback(after_step=lambda self: time.sleep(0.05))
    learn = make_learner(tmp_path, workers=4, valid=valid, cbs=[MemoryGuard(max_workers=4), step])
    learn.fit(2)
    assert learn.dls.train.fake_l.num_workers == 1
    assert learn.dls.valid.fake_l.num_workers > 1
    fewer, more = notes(learn, "tuned")
    assert "training workers 4 -> 1: " in fewer and "validation workers 1 -> " in more and "waited for data" in more


def test_a_loader_without_workers_gets_them_only_on_request(tmp_path, capsys):
    slow = Numbers(48, lambda i: time.sleep(0.025))
    learn = make_learner(tmp_path, slow, cbs=[MemoryGuard()])
    learn.fit(2)
    assert learn.dls.train.fake_l.num_workers == 0
    assert capsys.readouterr().out.count("pass `max_workers=") == 1
    learn = make_learner(tmp_path, slow, cbs=[MemoryGuard(max_workers=2)])
    learn.fit(2)
    assert learn.dls.train.fake_l.num_workers == 2


@pytest.mark.parametrize("make_loader", [partial(TfmdDL, bs=2), partial(TorchLoader, batch_size=2, shuffle=True)])
def test_added_workers_do_not_repeat_each_others_draws(tmp_path, make_loader):
    generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)  # as albumentations keeps
    draws = [*(generator.random for generator in generators), partial(torch.rand, (), generator=torch.Generator())]

    class Noise(list):
        def __getitem__(self, i):
            return torch.tensor([1e6 * draws[i % 4]()]), torch.zeros(1)

    learn = make_learner(tmp_path, cbs=[MemoryGuard(min_workers=3)])
    learn.dls.train = make_loader(Noise(range(24)), num_workers=0)
    learn.fit(2)
    assert len(set(sum(learn.seen.batches, []))) == 48


class OwnIteration(TfmdDL):
    def __iter__(self):
        yield from super().__iter__()


class Shards(IterableDataset):
    "The `items`, shared out among the workers."

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        info = get_worker_info()
        return map(self.items.__getitem__, range(info.id, len(self), info.num_workers) if info else range(len(self)))


LOADERS = {
    "fastai": lambda items, workers: TfmdDL(items, bs=1, shuffle=True, num_workers=workers),
    "own iteration": lambda items, workers: OwnIteration(items, bs=1, shuffle=True, num_workers=workers),
    "shuffled PyTorch": lambda items, workers: TorchLoader(items, shuffle=True, num_workers=workers),
    "persistent": lambda items, workers: TorchLoader(items, num_workers=workers, persistent_workers=workers > 0),
    "stream": lambda items, workers: TorchLoader(Shards(items), num_workers=workers),
}


def fit_on(path, train, valid=None, epochs=1, cbs=()):
    learn = learner_on(DataLoaders(train, valid or TfmdDL(Numbers(8), bs=4, num_workers=0)), path, cbs)
    learn.fit(epochs)
    learn.dls = None  # which ends persistent workers
    return learn


@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@example(kind="fastai", workers=2, item_mb=120, share=0.96)
@example(kind="own iteration", workers=1, item_mb=120, share=0.95)
@example(kind="shuffled PyTorch", workers=1, item_mb=100, share=0.95)
@example(kind="persistent", workers=3, item_mb=80, share=0.92)
@example(kind="stream", workers=2, item_mb=80, share=0.92)
@given(
    kind=st.sampled_from(list(LOADERS)),
    workers=st.integers(1, 4),
    item_mb=st.integers(40, 120),
    share=st.floats(0.85, 0.96),
)
def test_a_fit_that_fits_without_workers_finishes_from_any_number(tmp_path_factory, kind, workers, item_mb, share):
    "Each item needs `item_mb` for a moment, so that a fit without workers peaks at `share` of the limit."

    def decode(i):
        _pixels = ballast(item_mb)
        time.sleep(0.08)

    path = tmp_path_factory.mktemp("fit")
    set_seed(0)
    stock = fit_on(path, LOADERS[kind](Numbers(4), 0), epochs=2)
    guard = MemoryGuard(int((limit_with_room(0) * SHED_AT + item_mb * MB) / share))
    set_seed(0)
    learn = fit_on(path, LOADERS[kind](Numbers(4, decode), workers), epochs=2, cbs=[guard])
    assert learn.seen.batches == stock.seen.batches
    if kind != "persistent":  # which draws a seed for each new set of workers, and so changes dropout
        assert_same_fit(learn, stock)


class LateBallast(WorkerBallast):
    "Each worker takes `mb` at its fourth read, so a trial of two batches does not see it."

    reads = 0

    def __call__(self, i):
        self.reads += 1
        if self.reads > 3:
            super().__call__(i)


@pytest.mark.parametrize("kind", ["own iteration", "shuffled PyTorch", "persistent", "stream"])
def test_a_loader_that_runs_its_own_workers_sheds_them_inside_an_epoch(tmp_path, kind):
    set_seed(0)
    stock = fit_on(tmp_path, LOADERS[kind](Numbers(24), 0))
    cbs = [MemoryGuard(limit_with_room(200)), Slow()]
    set_seed(0)
    learn = fit_on(tmp_path, LOADERS[kind](Numbers(24, LateBallast(130)), 2), cbs=cbs)
    assert_same_fit(learn, stock)
    assert "read again" in notes(learn, "shed")[0] and "other batches" not in "".join(notes(learn, "advice"))


def test_a_validation_that_cannot_be_read_again_begins_again(tmp_path):
    def fit(valid, *cbs):
        set_seed(0)
        return fit_on(tmp_path, TfmdDL(Numbers(8), bs=4, num_workers=0), valid, cbs=cbs)

    stock = fit(TorchLoader(Numbers(48), 2))
    valid = TorchLoader(Shards(Numbers(48, LateBallast(130))), 2, num_workers=2)
    learn = fit(valid, MemoryGuard(limit_with_room(200)), Slow())
    assert "validation begins again" in notes(learn, "advice")[-1]
    assert_same_fit(learn, stock)


def test_the_training_loaders_persistent_workers_make_room_for_validation(tmp_path):
    def decode(i):
        _pixels = ballast(130)
        time.sleep(0.1)

    train, valid = LOADERS["persistent"](Numbers(2, WorkerBallast(130)), 1), LOADERS["fastai"](Numbers(4, decode), 0)
    learn = fit_on(tmp_path, train, valid, cbs=[MemoryGuard(limit_with_room(200))])
    assert "persistent workers were ended" in notes(learn, "freed")[0]
