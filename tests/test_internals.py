"""One test for each private name of fastai and torch that we use, so that a release which moves one fails by name."""

import os
import random
import signal
import sys
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.test_utils import synth_learner
from fastai.torch_core import TensorBase

from fastai_memsafe.base import internals, ranks


@pytest.mark.posix
def test_worker_settings_take_effect():
    dl = DataLoader(range(4), bs=2, after_item=lambda _: torch.utils.data.get_worker_info().num_workers)
    settings = internals.worker_settings(dl)
    assert (settings.prefetch_factor, settings.pin_memory, settings.timeout) == (2, False, 0)
    settings.num_workers = 2
    assert torch.cat(list(dl)).tolist() == [2] * 4


@pytest.mark.posix
def test_drop_kept_iterator_ends_persistent_workers():
    dl = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True, collate_fn=lambda _: os.getpid())
    [worker] = set(dl)
    assert set(dl) == {worker} and internals.drop_kept_iterator(dl)
    assert not psutil.pid_exists(worker) and not internals.drop_kept_iterator(dl)


def test_declare_worker_shows_in_get_worker_info(monkeypatch):
    monkeypatch.setattr(internals.worker, "_worker_info", None)  # and puts it back afterwards
    dl = DataLoader(range(4), bs=2)
    internals.declare_worker(internals.worker_settings(dl), number=1, n_workers=3, seed=7)
    info = torch.utils.data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset.d) == (1, 3, 7, dl)


@pytest.mark.posix
def test_seed_torch_worker_seeds_as_torch_does():
    def draws(_):
        return torch.utils.data.get_worker_info().seed, [random.random(), np.random.rand(), torch.rand(1).item()]

    seed, expected = list(torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=draws))[1]
    internals.seed_torch_worker(seed - 1, 1)
    assert [random.random(), np.random.rand(), torch.rand(1).item()] == expected


def test_pinned_reaches_every_tensor(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: -tensor)  # the real one needs a GPU
    first, second = internals.pinned((torch.ones(1), {"a": torch.ones(1)}))
    assert (first.item(), second["a"].item()) == (-1, -1)


def test_plain_tensors_bypasses_subclasses():
    with internals.plain_tensors():
        assert type(TensorBase([1]) + 1) is torch.Tensor


def test_wrap_stages_sees_each_stage_and_can_leave_one_out(monkeypatch):
    monkeypatch.setattr(Learner, "_with_events", Learner._with_events)  # puts it back afterwards
    names = []

    def run(learn, name, stage, body):
        names.append(name)
        if name != "epoch" or learn.epoch == 1:
            stage(body)

    internals.wrap_stages(run)
    learn = synth_learner(n_trn=1, n_val=1)
    with learn.no_bar():
        learn.fit(2)
    stages = [name for name in names if name not in ("backward", "step")]
    assert stages == ["fit", "epoch", "epoch", "train", "batch", "validate", "batch"]
    assert len(learn.recorder.values) == 1


def test_validate_runs_a_pass_without_the_events_of_a_fit():
    learn = synth_learner(n_val=3)
    with learn.no_bar(), learn:
        learn.recorder.values = ["kept"]
        internals.validate(learn)
        assert (learn.recorder.loss.count, learn.recorder.values) == (48, ["kept"])


def test_wrap_distributed_loaders_comes_before_the_stock_wrapper(monkeypatch):
    from fastai.distributed import DistributedDL, DistributedTrainer

    monkeypatch.setattr(DistributedTrainer, "_wrap_dl", DistributedTrainer._wrap_dl)  # puts it back afterwards
    ours, stock = DataLoader(range(4), bs=2), DataLoader(range(6), bs=2)
    internals.wrap_distributed_loaders(lambda learn, dl: "shard" if dl is ours else None)
    trainer = DistributedTrainer.__new__(DistributedTrainer)
    trainer.learn = SimpleNamespace(model=SimpleNamespace(device="cpu"), dl=ours)
    trainer.before_train()
    assert trainer.learn.dl == "shard"
    trainer.learn.dl = stock
    trainer.before_validate()
    assert type(trainer.learn.dl) is DistributedDL


def test_has_hooks_sees_forward_and_backward_hooks():
    layer = torch.nn.Linear(1, 1)
    for register in (layer.register_forward_hook, layer.register_full_backward_hook):
        with register(print):
            assert internals.has_hooks(layer)
    assert not internals.has_hooks(layer)


def test_a_batch_takes_the_private_steps_that_the_transformer_learner_replaces():
    events = ("after_pred", "after_loss")
    assert [name for name in Learner._do_one_batch.__code__.co_consts if isinstance(name, str)] == [*events]
    assert "_do_grad_opt" in Learner._do_one_batch.__code__.co_names
    assert "_step" in Learner._do_grad_opt.__code__.co_names


@pytest.mark.posix
def test_torchs_worker_handler_can_be_installed_early():
    internals.install_torchs_worker_handler()
    assert callable(signal.getsignal(signal.SIGCHLD))


@pytest.mark.posix
def test_a_group_tells_its_timeout(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(hours=7))
    try:
        assert internals.group_timeout(ranks._gloo_beside(dist.group.WORLD)).seconds == 7 * 3600
    finally:
        dist.destroy_process_group()
