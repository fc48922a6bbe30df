"""A resumed fit gets its optimizer, gradients and callbacks' tensors back on the device."""

import signal

import pytest
import torch
from fastai.basics import Callback, DataLoader, DataLoaders, Learner, MSELossFlat, set_seed
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.training import GradientAccumulation

from fastai_memsafe.base.generators import CPU
from fastai_memsafe.checkpoints.callback import Checkpoints


class Total(Callback):
    total = 0

    def __init__(self, stop_at):
        self.stop_at = stop_at

    def after_loss(self):
        self.total = self.total + self.x.sum()
        if self.train_iter == self.stop_at:
            signal.raise_signal(signal.SIGINT)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def script(path, device, stop_at=None, bs=4, resume=True):
    set_seed(0)
    rows = DataLoader([(torch.rand(2), torch.rand(1)) for _ in range(12)], bs=bs, device=device)
    cbs = [Checkpoints(path, resume=resume), GradientAccumulation(8), total := Total(stop_at)]
    learn = Learner(DataLoaders(rows, rows, device=device), torch.nn.Linear(2, 1), MSELossFlat(), cbs=cbs)
    learn.fit(1)
    learn.fit(3)
    assert learn.model.weight.device.type == device.type
    return [*learn.model.weight[0].tolist(), total.total.item()]


def test_a_fit_resumes_and_is_skipped_on_the_device(device, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "cut", device, stop_at=5)
    assert script(tmp_path / "cut", device) == script(tmp_path / "whole", device)


@pytest.mark.parametrize("to_device", [True, False])
def test_a_fit_carries_on_on_another_kind_of_device(device, tmp_path, capsys, to_device):
    first, second = (CPU, device) if to_device else (device, CPU)
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "cut", first, stop_at=4)
    found = script(tmp_path / "cut", second)
    assert "fit-1.pt carries on from epoch 1, batch 2" in capsys.readouterr().out
    assert found == pytest.approx(script(tmp_path / "whole", CPU), abs=1e-4)


def test_a_fit_adapts_to_half_the_batch_size_on_the_device(device, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path / "cut", device, stop_at=4)
    found = script(tmp_path / "cut", device, bs=2, resume="adapt")
    assert found == pytest.approx(script(tmp_path / "whole", CPU), abs=1e-4)  # accumulation makes the steps the same


def test_a_fit_follows_a_skipped_one_on_the_ranks_own_device(device, tmp_path):
    class MovesTheModel(Callback):
        "As `DistributedTrainer` does on every rank but the first, whose device the loaders name."

        order = 11

        def before_fit(self):
            self.model.to(device)

    for n_fits in (1, 2):
        set_seed(0)
        rows = DataLoader([(torch.rand(2), torch.rand(1)) for _ in range(8)], bs=4)
        learn = Learner(DataLoaders(rows, rows, device=CPU), torch.nn.Linear(2, 1), MSELossFlat())
        for _ in range(n_fits):
            learn.fit(1, cbs=[Checkpoints(tmp_path), MovesTheModel()])
    state = learn.opt.state[learn.model.weight]
    assert state["step"] == 4 and state["grad_avg"].device.type == device.type and len(list(tmp_path.glob("*.pt"))) == 2


def test_autocast_is_left_after_an_error_on_cuda(device, tmp_path):
    if device.type != "cuda":
        pytest.skip("the stand-in has no autocast")
    rows = DataLoader([(torch.rand(2), torch.rand(1))] * 8, bs=4)
    learn = Learner(DataLoaders(rows, rows, device=device), torch.nn.Linear(2, 1), MSELossFlat(), cbs=MixedPrecision())
    learn.model.register_forward_hook(lambda *_: 1 / (not torch.is_autocast_enabled("cuda")) and None)
    with pytest.raises(ZeroDivisionError):
        learn.fit(1, cbs=Checkpoints(tmp_path))
    assert not torch.is_autocast_enabled("cuda")
