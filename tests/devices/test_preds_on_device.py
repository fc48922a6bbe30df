"""Streamed predictions with the model on a device: the CPU's numbers, and few bytes copied."""

import pickle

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
