"""The guard with the model, or the data, on a device."""

import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, Learner, MSELossFlat

from fastai_memsafe.all import MemoryGuard
from fastai_memsafe.base.sizes import MB

pytestmark = pytest.mark.linux  # needs workers that are forked


def fit(train, valid, device, guard, epochs=1, width=4):
    learn = Learner(DataLoaders(train, valid, device=device), torch.nn.Linear(width, 1), MSELossFlat(), cbs=guard)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return learn


def test_data_on_the_device_goes_back_to_no_workers(device, capsys):
    rows, read = torch.randn(64, 4).to(device), []

    def load(i):
        time.sleep(0.004)
        read.append(i)
        return rows[i] * 2, rows[i, :1]

    train, valid = (DataLoader(range(n), bs=8, after_item=load) for n in (64, 8))
    fit(train, valid, device, MemoryGuard(max_workers=2), epochs=3)
    assert capsys.readouterr().out.count("cannot run in workers") == 1
    assert train.fake_l.num_workers == 0 and read == [*range(64), *range(8)] * 3


def test_the_trial_worker_stays_off_the_device(device, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=6 * MB, used=0, free=6 * MB))
    batches = [(torch.zeros(64, 4096), torch.zeros(64, 1))] * 4
    train, valid = (DataLoader(batches, bs=None, num_workers=n) for n in (4, 0))
    fit(train, valid, device, MemoryGuard(), width=4096)
    assert train.fake_l.num_workers == 1


@pytest.mark.parametrize("accelerator", [None, "mps"])
def test_batches_are_pinned_where_torch_pins_them(device, counters, monkeypatch, accelerator):
    if accelerator:
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(accelerator))
    items = [(torch.zeros(4), torch.zeros(1))] * 16
    fit(*(DataLoader(items, bs=8, num_workers=n, pin_memory=True) for n in (1, 0)), device, MemoryGuard())
    assert bool(counters.pinned_buffers.value) == (accelerator is None)
