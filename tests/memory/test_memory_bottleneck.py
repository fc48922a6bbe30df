"""`find_bottleneck` names each step, finds the slow one, and leaves the learner as it was."""

import multiprocessing
import re
import time
from contextlib import contextmanager
from functools import partial

import pandas as pd
import pytest
import torch
from fastai.callback.all import CSVLogger, GradientAccumulation, MixUp, SaveModelCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, language_model_learner
from fastai.torch_core import set_seed
from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms
from memory_learners import Numbers, assert_same_fit, ballast, learner_on, limit_with_room, make_learner
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset, get_worker_info

from fastai_memsafe.all import Checkpoints, LazyTextDataLoaders, MemoryGuard
from fastai_memsafe.base.limits import Budget, Limit
from fastai_memsafe.base.sizes import GB, MB
from fastai_memsafe.loading import caching
from fastai_memsafe.memory.explain.bottleneck import Workers
from fastai_memsafe.memory.policy import Cost

pytestmark = pytest.mark.posix  # closures go to the worker
MODEL = ["forward", "loss", "backward", "optimizer"]


def slowly(x):
    time.sleep(0.05)
    return x


def test_each_step_of_an_image_loader_has_its_own_name(tmp_path):
    for i in range(12):
        (folder := tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (64, 48)).save(folder / f"{i}.png")
    dls = ImageDataLoaders.from_folder(
        tmp_path, valid_pct=0.2, item_tfms=Resize(32), batch_tfms=aug_transforms(), bs=4, num_workers=0
    )
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(3600, 2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    found = Learner(dls, model, cbs=MixUp()).find_bottleneck(2)
    steps = found.steps.set_index("step")
    loading = ["dataset", "PILBase.create", "parent_label", "Categorize", "Resize", "ToTensor", "collate"]
    assert list(steps.index) == [*loading, "to device", "IntToFloatTensor", "Flip", "Brightness", *MODEL]
    sizes = steps.mb[["PILBase.create", "Resize", "backward"]] * MB
    assert sizes.tolist() == [4 * 64 * 48 * 3, 4 * (32 * 32 * 3 + 8), sum(p.nbytes for p in model.parameters())]
    assert steps.mb["forward"] * MB > 4 * 3600 * 4 and (steps.ms[1:] > 0).all()
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert [label.get_text() for label in found.plot().axes[0].get_yticklabels()] == list(steps.index)
    assert "PILBase.create" in repr(found) and "<table" in found._repr_html_() and "<img" in found._repr_html_()


class Stream(IterableDataset):
    def __len__(self):
        return 8

    def __iter__(self):
        return map(slowly, Numbers(8))


class OwnIteration(TfmdDL):
    def __iter__(self):
        yield from super().__iter__()


def only_in_main(i):
    assert not get_worker_info(), "as for data on a GPU"
    slowly(i)


@pytest.mark.parametrize(
    "make_loader, step, words",
    [
        (lambda: TfmdDL(Numbers(8), bs=1, after_item=slowly, num_workers=2), "slowly", "loading is `slowly`"),
        (lambda: DataLoader(Numbers(8), bs=1, after_batch=slowly), "slowly", "Workers do not run batch transforms"),
        (lambda: OwnIteration(Numbers(8), bs=1, after_batch=slowly, num_workers=1), "slowly", "above all in `slowly`"),
        (lambda: TorchLoader(Numbers(8, slowly), 1, shuffle=True), "dataset", "` to the call that makes the loaders"),
        (lambda: TorchLoader(Stream(), 1), "dataset", "keep its 0, because its dataset is iterable"),
        (lambda: TfmdDL(Numbers(8, only_in_main), bs=1, num_workers=0), "dataset", "cannot run in a worker"),
    ],
)
def test_the_slow_step_is_found_in_any_loader(tmp_path, make_loader, step, words):
    children = set(multiprocessing.active_children())
    found = learner_on(DataLoaders(make_loader(), TfmdDL(Numbers(2))), tmp_path).find_bottleneck(2)
    steps = found.steps.set_index("step")
    assert steps.ms.idxmax() == step and {"collate", "to device", *MODEL} < set(steps.index)
    assert words in " ".join(found.verdict.split())
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize("opt_func", [None, partial(OptimWrapper, opt=torch.optim.Adam)])
def test_the_learner_is_left_as_it_was(tmp_path, opt_func):
    def fit_twice(between):
        cbs = [CSVLogger(), SaveModelCallback(), GradientAccumulation(20), MemoryGuard()]
        learn = make_learner(tmp_path, Numbers(48, noise=1), cbs=cbs)
        learn.opt_func = opt_func or learn.opt_func
        for _ in range(2):
            with learn.removed_cbs([learn.seen]):
                between(learn)
            learn.fit(1)
        return learn

    def find(learn):
        files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
        with learn.added_cbs([Checkpoints()]):
            learn.find_bottleneck(6)
        assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    assert_same_fit(fit_twice(find), fit_twice(lambda learn: None))


def test_lazy_layers_stay_unbuilt(tmp_path):
    def fit(find):
        learn = make_learner(tmp_path)
        learn.model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        if find:
            with learn.removed_cbs([learn.seen]):
                learn.find_bottleneck(1)
        learn.fit(2)
        return learn

    assert_same_fit(fit(find=True), fit(find=False))


def test_a_language_model_on_a_store_keeps_its_order(tmp_path):
    set_seed(0)
    texts = [f"a {['fine', 'dull'][i % 2]} film , number {i}" for i in range(60)]
    dls = LazyTextDataLoaders.from_df(pd.DataFrame({"text": texts}), tmp_path, is_lm=True, bs=2, seq_len=8)
    config = dict(awd_lstm_lm_config, emb_sz=8, n_hid=8, n_layers=1)
    learn = language_model_learner(dls, AWD_LSTM, config=config, pretrained=False)
    order = dls.train.seed, dls.train.epoch
    assert learn.find_bottleneck(1).steps.step.tolist()[-4:] == MODEL
    assert (dls.train.seed, dls.train.epoch) == order


@pytest.mark.linux
def test_workers_that_would_not_fit_are_not_advised(tmp_path):
    def decode(i):
        slowly(ballast(100))

    learn = make_learner(tmp_path, Numbers(8, decode), 4, bs=1)
    learn.find_bottleneck(1)  # a process's first steps grow it, too
    found = learn.find_bottleneck(1, limit=limit_with_room(200))
    assert 100 * MB < found.workers.cost.mem < 160 * MB and found.workers.advised <= found.workers.fitting == 1
    assert re.search("does not fit.*`num_workers=[01]`.*4 workers would not fit", " ".join(found.verdict.split()))


@pytest.mark.parametrize("cores, gb, advised", [(16, 64, 6), (3, 64, 3), (16, 5, 2), (16, 1, 0)])
def test_the_advice_is_the_fewest_workers_that_fit_and_help(cores, gb, advised):
    workers = Workers(0, 0.06, 0.06, 0.01, 0.01, 0, cores, Cost(GB), GB, Budget(Limit(gb * GB, "given")))
    assert (workers.needed, workers.advised) == (6, advised)


def test_a_job_that_does_not_fit_without_workers_is_told_so(tmp_path):
    verdict = " ".join(make_learner(tmp_path).find_bottleneck(1, limit="50MB").verdict.split())
    assert "The job does not fit in the limit of 50.0 MB, even without workers" in verdict
    assert "num_workers" not in verdict


def test_the_gain_of_a_cache_is_tried_out(tmp_path, monkeypatch):
    @contextmanager
    def try_cached(dl, idxs):
        if not isinstance(dl.dataset, Numbers):
            raise TypeError("these items cannot be stored")
        yield TfmdDL({i: dl.do_item(i) for i in idxs}, bs=dl.bs, after_item=left_to_do)

    def verdict(items):
        dls = DataLoaders(TfmdDL(items, bs=1, after_item=slowly, num_workers=0), TfmdDL(Numbers(2)))
        return " ".join(learner_on(dls, tmp_path).find_bottleneck(2).verdict.split())

    monkeypatch.setattr(caching, "try_cached", try_cached)
    left_to_do = None
    assert "With `dls = cache_items(dls)` loading takes" in verdict(Numbers(8))
    assert "cache_items" not in verdict(list(Numbers(8)))
    left_to_do = [slowly] * 3
    assert "`cache_items` would gain nothing" in verdict(Numbers(8))


def test_a_loader_without_batches_is_refused(tmp_path):
    with pytest.raises(ValueError, match="too few batches"):
        make_learner(tmp_path, Numbers(3), drop_last=True).find_bottleneck()
