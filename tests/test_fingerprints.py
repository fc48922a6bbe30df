"""What a resumed prediction pass must notice in its activation and transforms, and what it must not mind."""

import threading

import pytest
import torch
from fastai.vision.all import (
    DataLoader,
    DataLoaders,
    IntToFloatTensor,
    Learner,
    MSELossFlat,
    Normalize,
    TensorImage,
    TfmdDL,
    Transform,
    aug_transforms,
)

from fastai_memsafe.all import ToDisk
from fastai_memsafe.identity.fingerprint import fingerprint
from fastai_memsafe.migrations.loader_hashes import transforms_fingerprint

SETTINGS = {"temperature": 1.0}


def tempered(logits):
    return logits / SETTINGS["temperature"]


def test_a_global_that_the_activation_reads_counts(tmp_path, monkeypatch):
    rows = DataLoader([(torch.tensor([float(i)]), torch.zeros(1)) for i in range(12)], bs=4)
    learn = Learner(DataLoaders(rows, rows), torch.nn.Linear(1, 1), loss_func=MSELossFlat())
    for _ in range(2):
        assert len(learn.get_preds_streamed(act=tempered, reducer=ToDisk(tmp_path / "out", resume=True))) == 12
    monkeypatch.setitem(SETTINGS, "temperature", 2.0)
    with pytest.raises(ValueError, match="activation"):
        learn.get_preds_streamed(act=tempered, reducer=ToDisk(tmp_path / "out", resume=True))


def test_what_cannot_be_walked_raises_only_when_strict():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="Cannot fingerprint"):
        fingerprint(lambda: lock)
    assert fingerprint(lambda: (lock, 1), strict=False) != fingerprint(lambda: (lock, 2), strict=False)


class Scale(Transform):
    def __init__(self, by):
        self.by = by

    def encodes(self, x):
        return x * self.by


def images(*tfms):
    return TfmdDL([(TensorImage(torch.ones(3, 8, 8)),)] * 4, bs=2, after_batch=list(tfms), num_workers=0)


@pytest.mark.parametrize(
    "make",
    [Scale, lambda n: Transform(lambda x: x * n), lambda n: Normalize.from_stats([n] * 3, [1.0] * 3), IntToFloatTensor],
)
def test_a_transforms_settings_count(make):
    first, again, other = (transforms_fingerprint(images(make(n))) for n in (1.0, 1.0, 2.0))
    assert first == again != other


def test_using_random_transforms_does_not_change_their_fingerprint():
    dl = images(IntToFloatTensor(), *aug_transforms())
    before = transforms_fingerprint(dl)
    dl.after_batch.split_idx = 0
    list(dl)
    assert transforms_fingerprint(dl) == before
