"""Streamed predictions with the model on a device: the CPU's numbers, and few bytes copied."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Datasets, Learner, accuracy, set_seed
from torchmetrics.classification import MulticlassAccuracy

from fastai_memsafe.all import (
    ConfusionCounts,
    ReduceMetrics,
    StreamedInterpretation,
    ToDisk,
    TopK,
    TopLosses,
    TorchMetric,
)
from fastai_memsafe.base.nests import leaves
from fastai_memsafe.base.ranks import Share
from fastai_memsafe.preds.outputs.to_table import ToTable

N_ITEMS, N_CLASSES = 48, 20


class TwoInputs(torch.nn.Linear):
    def forward(self, a, b):
        return super().forward(a + b)


def learner(device):
    set_seed(0)
    x = torch.randn(N_ITEMS, 4)
    dsets = Datasets(range(N_ITEMS), [[lambda i: x[i]], [lambda i: x[i] * 2], [lambda i: i % N_CLASSES]], n_inp=2)
    dl = dsets.dataloaders(bs=16, shuffle=False, drop_last=False, num_workers=0, device=device).train
    learn = Learner(DataLoaders(dl, dl, device=device), TwoInputs(4, N_CLASSES).to(device), CrossEntropyLossFlat())
    return learn.remove_cb(learn.progress)


def everything(learn, folder):
    weights = torch.arange(N_CLASSES)  # on the CPU, where stock fastai calls `act`
    scores = ReduceMetrics(accuracy, MulticlassAccuracy(N_CLASSES))
    reducers = [None, TopK(2), TopLosses(3), ConfusionCounts(), scores, lambda b: (b.inputs, b.decoded, b.losses)]
    for _ in range(2):
        saved, table = learn.get_preds_streamed(
            reducer=[ToDisk(folder, resume=True), ToTable(folder / "t.csv", resume=True)]
        )
    return [
        learn.get_preds_streamed(reducer=reducers),
        learn.get_preds_streamed(act=lambda out: out * weights),
        learn.tta_streamed(n=1, reducer=reducers),
        StreamedInterpretation.from_learner(learn)[2:5],
        saved.preds,
        len(table),
    ]


def test_every_call_gives_the_numbers_of_the_cpu(device, tmp_path):
    ours, expected = everything(learner(device), tmp_path / "a"), everything(learner("cpu"), tmp_path / "b")
    for found, wanted in zip(leaves(ours), leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=1e-4)


@pytest.mark.parametrize(
    "reducer", [TopK(2), TopLosses(3), ConfusionCounts(), ReduceMetrics(accuracy), lambda b: b.decoded]
)
def test_a_reducer_copies_at_most_twice_what_it_keeps(reducer, device, counters):
    learn = learner(device)
    counters.bytes_to_host.value = 0
    kept = sum(np.asarray(part).nbytes for part in leaves(learn.get_preds_streamed(reducer=reducer)))
    assert 0 < counters.bytes_to_host.value <= 2 * kept


def test_what_ranks_and_exports_pickle_names_no_device(device):
    learn = learner(device)
    reducers = [TopLosses(3), ConfusionCounts(), ReduceMetrics(accuracy, MulticlassAccuracy(N_CLASSES))]
    learn.get_preds_streamed(reducer=reducers)
    learn.metrics = TorchMetric(MulticlassAccuracy(N_CLASSES))
    learn.validate()
    assert device.type.encode() not in pickle.dumps([reducers, learn.metrics])


def test_a_rank_predicts_on_its_own_device(device, monkeypatch):
    "The loaders name a device of the right kind, but not the one that accelerate gave this rank."
    learn, used = learner(device), set()
    learn.dls._device = learn.dls.valid._device = torch.device(device.type, 7)
    state = SimpleNamespace(is_initialized=lambda: True, PartialState=lambda: SimpleNamespace(device=device))
    monkeypatch.setitem(sys.modules, "accelerate.state", state)
    monkeypatch.setattr("fastai_memsafe.preds.loop.current_share", lambda: Share(1, 2))
    learn.get_preds_streamed(reducer=lambda batch: used.add(batch.device_preds.device) or batch.idxs)
    monkeypatch.undo()
    assert used == {device} and learn.dls.device == device


@pytest.mark.parametrize("by_callback", [False, True])
def test_data_parallel_is_used_and_its_layers_are_found(by_callback, device, monkeypatch):
    learn, calls = learner(device), []
    expected, logits = learn.get_preds_streamed()[0], learn.get_preds_streamed(layer=learn.model)[0]
    layer, forward = learn.model, torch.nn.DataParallel.forward
    monkeypatch.setattr(torch.nn.DataParallel, "forward", lambda *args: calls.append(1) or forward(*args))
    device_ids = [0] if device.type == "cuda" else None
    parallel = sys.modules["torch.nn.parallel.data_parallel"]  # which cannot scatter on the stand-in
    monkeypatch.setattr(parallel, "_get_available_device_type", lambda: device_ids and "cuda")
    if by_callback:
        learn.add_cb(pytest.importorskip("fastai.distributed").ParallelTrainer(device_ids))
    else:
        learn.model = torch.nn.DataParallel(learn.model, device_ids)
    assert torch.allclose(learn.get_preds_streamed()[0], expected) and len(calls) == 3
    assert torch.allclose(learn.get_preds_streamed(layer=layer)[0], logits)


def test_a_confident_model_resumes_although_its_outputs_round_as_in_tf32(device, tmp_path):
    x = torch.eye(2).repeat(4, 1) * 4
    dl = [(rows.to(device), rows.to(device), rows.argmax(1).to(device)) for rows in x.split(2)]
    learn = learner(device)
    learn.model = TwoInputs(2, 2, bias=False)
    learn.model.weight.data = torch.eye(2)
    with pytest.raises(ZeroDivisionError):
        learn.get_preds_streamed(dl=dl, reducer=[ToDisk(tmp_path), lambda batch: batch.idxs * (1 / (batch.number - 2))])
    learn.model.register_forward_hook(lambda _, __, out: out * 1.001)  # which changes the loss by 0.8%
    assert len(learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path, resume=True))) == 8
