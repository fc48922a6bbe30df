"""What only a new interpreter shows: a heap that is not yet grown, and other addresses and string hashes."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from fastai.data.core import Datasets, TfmdDL
from fastai.vision.all import Normalize, Resize, aug_transforms, imagenet_stats
from preds_learners import KINDS, Batches, assert_same, language_model, points, points_dl, throw, vision
from torch import nn

import fastai_memsafe.preds.tta  # noqa: F401
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_tensors import TopK
from fastai_memsafe.preds.reducers import ConfusionCounts, TopLosses

CEILING_MB = 64


@pytest.fixture(scope="module")
def fresh():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda fn, *args: pool.submit(fn, *args).result()


def added_mb(work):
    def status_mb(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mb("VmRSS")
    work()
    return status_mb("VmHWM") - before


def peaks(folder):
    "The memory that each kind of pass adds. Stock fastai goes last, since it leaves the heap grown."
    wide, dl = points(nn.Linear(4, 16384)), points_dl(2048, bs=16)  # 128 MB of predictions
    dsets = Datasets(range(2048), [lambda i: torch.ones(4), lambda i: 0]).dataloaders(bs=16, num_workers=0)
    thousand, many = points(nn.Linear(4, 1000)), points_dl(50_000, bs=256)
    long_dl, stop = TfmdDL(range(3_000_000), num_workers=0), Batches({0: throw(KeyboardInterrupt())})

    def start_long_pass():
        with pytest.raises(KeyboardInterrupt):
            wide.get_preds_streamed(dl=long_dl.new(after_item=lambda i: (torch.ones(4), 0)), cbs=stop)

    passes = {
        "disk": lambda: wide.get_preds_streamed(dl=dl, reducer=ToDisk(folder)),
        "default": lambda: wide.get_preds_streamed(dl=dl),
        "top": lambda: wide.get_preds_streamed(dl=dl, reducer=[TopK(5), TopLosses(5)]),
        "tta": lambda: wide.tta_streamed(dl=dsets.train, n=2),
        "confusion": lambda: thousand.get_preds_streamed(dl=many, reducer=ConfusionCounts()),
        "many items": start_long_pass,
        "stock": lambda: wide.get_preds(dl=dl),
    }
    return {name: added_mb(work) for name, work in passes.items()}


@pytest.mark.linux
def test_memory_stays_under_the_ceiling(fresh, tmp_path):
    ours = fresh(peaks, tmp_path)
    assert ours.pop("stock") > 3 * CEILING_MB
    assert max(ours.values()) <= CEILING_MB, ours


def augmented():
    return vision(item_tfms=Resize(8), batch_tfms=[*aug_transforms(), Normalize.from_stats(*imagenet_stats)])


def resumed(make, folder):
    seen = Batches()
    saved = make().get_preds_streamed(reducer=ToDisk(folder, resume=True), act=lambda x: x * 2, cbs=seen)
    return saved, seen.numbers[0]


@pytest.mark.parametrize("make", [*KINDS, augmented, language_model])
def test_a_new_process_resumes_the_job(make, fresh, tmp_path):
    learn, stop = make(), Batches({1: throw(KeyboardInterrupt())})
    with pytest.raises(KeyboardInterrupt):
        learn.get_preds_streamed(reducer=ToDisk(tmp_path), act=lambda x: x * 2, cbs=stop)
    saved, first = fresh(resumed, make, tmp_path)
    assert first == (0 if make is language_model else 1)
    assert_same(saved.preds, learn.get_preds_streamed(act=lambda x: x * 2)[0])
