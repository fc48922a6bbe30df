"""The device must be as strict as a GPU, or the tests beside this one would prove nothing."""

import multiprocessing

import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, Learner, MSELossFlat, set_seed


def test_it_refuses_mixed_devices_numpy_and_a_fork(device):
    ones = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(TypeError):
        ones.numpy()
    child = multiprocessing.get_context("fork").Process(target=lambda: ones + 1)
    child.start()
    child.join()
    assert child.exitcode == 1


def test_only_copies_to_the_host_are_counted(device, counters):
    assert (torch.ones(1000, device=device) * 2)[:3].tolist() == [2, 2, 2]
    assert counters.bytes_to_host.value == 12


def test_a_stock_fit_gives_the_weights_of_the_cpu(device):
    def weights(where):
        set_seed(0)
        rows = DataLoader([(torch.rand(2), torch.rand(1)) for _ in range(8)], bs=4)
        learn = Learner(DataLoaders(rows, rows, device=where), torch.nn.Linear(2, 1), loss_func=MSELossFlat())
        learn.fit(2)
        assert learn.model.weight.device.type == where.type
        return learn.model.weight.cpu()

    assert torch.allclose(weights(device), weights(torch.device("cpu")), atol=1e-6)
