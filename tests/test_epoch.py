"""The engine under fits, predictions and our loaders: any start, any workers, and workers that are lost."""

import multiprocessing
import os
import time
from pathlib import Path

import psutil
import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, Learner, MSELossFlat, SkipItemException, TfmdDL, set_seed

from fastai_memsafe.all import LazyLMDataLoader, MemoryGuard, pack_items
from fastai_memsafe.base.workers import WorkerLost
from fastai_memsafe.loading import epoch as epochs
from fastai_memsafe.loading.adapters import plan_for
from fastai_memsafe.loading.epoch import Cursor, Epoch
from fastai_memsafe.loading.lost_workers import UnloadableBatch, WorkerWatch
from fastai_memsafe.loading.position import Position


def get_killed():
    psutil.Process().kill()


def crash():
    os._exit(3)


def wait_for_ever():
    time.sleep(1000)


class Faulty:
    "Loading item 21 calls `fault` the first `times` times, and fails the test if it happens outside a worker."

    items = [Path(f"{i}.jpg") for i in range(48)]

    def __init__(self, fault, times):
        self.fault, self.left = fault, multiprocessing.RawValue("i", times)

    def __len__(self):
        return 48

    def __getitem__(self, i):
        if i == 21 and self.left.value:
            assert torch.utils.data.get_worker_info()
            self.left.value -= 1
            self.fault()
        return torch.tensor([float(i)]), torch.tensor([0.0])


def learner(dl, path, **options):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return Learner(DataLoaders(dl, DataLoader([], bs=1)), model, loss_func=MSELossFlat(), path=path, **options)


def skip_thirds(i):
    if i % 3 == 0:
        raise SkipItemException
    return i


LOADERS = {
    "fastai": lambda: DataLoader(list(range(23)), bs=2, shuffle=True, num_workers=2),
    "skipping": lambda: DataLoader(list(range(33)), bs=2, shuffle=True, num_workers=2, after_item=skip_thirds),
    "pytorch": lambda: torch.utils.data.DataLoader(range(23), 2, num_workers=2),
    "iterable": lambda: [torch.tensor([i]) for i in range(12)],
    "ours": lambda: LazyLMDataLoader([list(range(i, i + 9)) for i in range(9)], bs=2, seq_len=3, shuffle=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_carries_on_from_its_state_at_the_start_middle_and_end(name):
    def begin(cursor=None):
        set_seed(0)
        return Epoch(plan_for(LOADERS[name]()), cursor, refill=True)

    set_seed(0)
    expected = [str(data) for data in LOADERS[name]()]
    for stop in (0, 5, len(expected)):
        first = begin()
        batches = iter(first)
        taken = [str(next(batches).data) for _ in range(stop)]
        batches.close()
        assert taken + [str(batch.data) for batch in begin(Cursor(**first.state_dict()))] == expected


@pytest.mark.posix
def test_restarted_workers_do_not_repeat_their_random_numbers():
    epoch, noise = Epoch(plan_for(DataLoader(range(8), bs=1, after_item=lambda _: torch.rand(1)))), set()
    for _ in range(4):
        epoch.start(2)
        noise |= {epoch.take().data.item(), epoch.take().data.item()}
        epoch.stop()
    assert len(noise) == 8


def test_spawned_workers_give_the_same_batches():
    dl, method = pack_items(TfmdDL(list(range(10)), bs=3, num_workers=1)), multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert torch.cat([batch.data for batch in Epoch(plan_for(dl))]).tolist() == list(range(10))
    finally:
        multiprocessing.set_start_method(method, force=True)


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("fault", [get_killed, crash, wait_for_ever])
def test_predictions_survive_a_lost_worker(tmp_path, monkeypatch, kind, fault):
    monkeypatch.setattr(epochs, "STALL_SECONDS", 1)
    dl = kind(Faulty(fault, times=1), batch_size=4, num_workers=2)
    with pytest.warns(UserWarning, match=r"item 21 \(21.jpg\) of batch 5") as said:
        preds, _ = learner(dl, tmp_path).get_preds_streamed(dl=dl)
    assert preds[:, 0].tolist() == list(range(48)) and not multiprocessing.active_children()
    assert fault is not wait_for_ever or "in wait_for_ever" in "".join(str(warning.message) for warning in said)


def test_our_own_loader_survives_a_killed_worker():
    dl = LazyLMDataLoader([list(range(i, i + 50)) for i in range(9)], bs=2, seq_len=3, num_workers=2)
    expected, batches = [x.tolist() for x, _ in dl], []
    with pytest.warns(UserWarning, match="a worker was killed"):
        for x, _ in dl:
            batches.append(x.tolist())
            if len(batches) == 3:
                multiprocessing.active_children()[0].kill()
    assert batches == expected


@pytest.mark.parametrize("fault", [get_killed, crash])
def test_a_fit_whose_batch_keeps_ending_workers_is_saved_and_names_the_item(tmp_path, fault):
    learn = learner(DataLoader(Faulty(fault, times=99), bs=4, num_workers=2), tmp_path, cbs=MemoryGuard())
    with pytest.raises(RuntimeError, match=r"item 21 \(21.jpg\)"):
        learn.fit(1)
    assert (tmp_path / "models" / "memory_guard.pth").exists() and not multiprocessing.active_children()


def test_a_worker_that_hangs_again_ends_the_pass_with_its_stack():
    plan = plan_for(DataLoader(Faulty(wait_for_ever, times=99), bs=4, num_workers=1))
    with pytest.warns(UserWarning), pytest.raises(UnloadableBatch, match=r"(?s)item 21.*in wait_for_ever"):
        list(Epoch(plan, stall_after=0.3))


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("bs, work, seconds", [(30, time.sleep, 0.06), (1, compute, 1.2)])
@pytest.mark.posix
def test_a_slow_worker_that_gets_on_or_computes_is_left_alone(bs, work, seconds):
    dl = DataLoader(list(range(bs)), bs=bs, num_workers=1, after_item=lambda i: work(seconds) or i)
    assert [batch.data.tolist() for batch in Epoch(plan_for(dl), stall_after=0.8)] == [list(range(bs))]


@pytest.mark.parametrize(
    "cause, counts", [("killed", [8, 7, 3, 1]), ("shm", [8, 7, 3, 1, 0]), ("crashed", [8, 8]), ("hung", [8, 8])]
)
def test_losses_on_one_batch_lower_the_workers_and_then_raise(cause, counts):
    losses, found = WorkerWatch(plan_for(DataLoader(range(8), bs=2)), 60, 0), [8]
    losses.positions = [Position(0)]
    with pytest.raises(UnloadableBatch):
        while True:
            found.append(losses.workers_after(WorkerLost("lost", cause), found[-1], fewest=0, done=0))
    assert found == counts
