"""A resumed fit gets its optimizer, gradients and callbacks' tensors back on the device."""

import signal

import pytest
import torch
from fastai.basics import Callback, DataLoader, DataLoaders, Learner, MSELossFlat, set_seed
from fastai.callback.training import GradientAccumulation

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


def test_a_fit_resumes_and_is_skipped_on_the_device(device, tmp_path):
    def script(name, stop_at=None):
        set_seed(0)
        rows = DataLoader([(torch.rand(2), torch.rand(1)) for _ in range(12)], bs=4, device=device)
        cbs = [Checkpoints(name), GradientAccumulation(8), total := Total(stop_at)]
        learn = Learner(DataLoaders(rows, rows, device=device), torch.nn.Linear(2, 1), MSELossFlat(), cbs=cbs)
        learn.path = tmp_path
        learn.fit(1)
        learn.fit(3)
        return learn.model.weight.device, learn.model.weight.tolist(), total.total.item()

    with pytest.raises(KeyboardInterrupt):
        script("cut", stop_at=5)
    assert script("cut") == script("whole")
