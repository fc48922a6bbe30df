"""What users do with a learner works on cached loaders."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    ClassificationInterpretation,
    ImageDataLoaders,
    Learner,
    RandomResizedCrop,
    Resize,
    TfmdDL,
    WeightedDL,
    accuracy,
    aug_transforms,
    set_seed,
)
from image_samples import assert_same_batches, loaders, sorted_files, tiny_model

from fastai_memsafe.all import Checkpoints, MemoryGuard, cache_items, pack_items
from fastai_memsafe.loading import caching


def learner(photos, store, cbs=None, **options):
    set_seed(0)
    dls = loaders(photos, RandomResizedCrop(32), batch_tfms=aug_transforms(), **options)
    dls = cache_items(dls, store, n_workers=0) if store else dls
    learn = Learner(dls, tiny_model(), metrics=accuracy, cbs=cbs, path=photos.parent)
    learn.remove_cb(learn.progress)
    return learn


def weights(learn):
    return torch.cat([parameter.detach().flatten() for parameter in learn.model.parameters()])


def test_fastais_tools_give_what_they_give_on_stock_loaders(photos, store):
    learn, stock = learner(photos, store), learner(photos, None)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fit(1)
    stock.model = learn.model
    learn.dls.show_batch(max_n=2)
    learn.dls.show_batch(max_n=2, unique=True)
    learn.show_results(max_n=2)
    assert_same_batches([learn.get_preds()], [stock.get_preds()])
    assert_same_batches([learn.get_preds_streamed()], [stock.get_preds()])
    files = sorted_files(photos)[:5]
    assert_same_batches(
        [learn.get_preds(dl=learn.dls.test_dl(files))[0]], [stock.get_preds(dl=stock.dls.test_dl(files))[0]]
    )
    assert learn.predict(files[0])[0] == stock.predict(files[0])[0]
    ours, theirs = (ClassificationInterpretation.from_learner(one) for one in (learn, stock))
    ours.plot_top_losses(2)
    assert np.array_equal(ours.confusion_matrix(), theirs.confusion_matrix())
    for tta in (learn.tta, learn.tta_streamed):
        assert 0 < (tta(n=8)[0] - stock.tta(n=8)[0]).abs().mean() < 0.05
    assert_same_batches(learn.dls.valid, stock.dls.valid)


LOAD = """
import sys
sys.modules["fastai_memsafe"] = None
from fastai.vision.all import load_learner
learn = load_learner(sys.argv[1])
print(learn.dls.valid.fake_l.num_workers, learn.predict(sys.argv[2])[2].tolist())
"""


def test_an_export_needs_neither_the_store_nor_the_package(photos, store):
    stock = ImageDataLoaders.from_folder(photos, valid_pct=0.25, item_tfms=Resize(32), bs=4, num_workers=3)
    learn, file = Learner(cache_items(stock, store, n_workers=0), tiny_model()), sorted_files(photos)[0]
    learn.export()
    assert str(store).encode() not in (photos / "export.pkl").read_bytes()
    run = subprocess.run([sys.executable, "-c", LOAD, photos / "export.pkl", file], capture_output=True, text=True)
    assert run.stdout.strip().endswith(f"{stock.fake_l.num_workers} {learn.predict(file)[2].tolist()}"), run.stderr


def test_a_fit_resumes_exactly_under_the_guard(photos, store, tmp_path, monkeypatch):
    steps, backward = [], torch.autograd.backward

    def fit(folder, stop_at=None):
        def counted(*args, **kwargs):
            steps.append(backward(*args, **kwargs))
            if len(steps) == stop_at:
                raise RuntimeError("killed")

        steps.clear()
        monkeypatch.setattr(torch.autograd, "backward", counted)
        learn = learner(photos, store, [Checkpoints(tmp_path / folder, every=1), MemoryGuard()])
        learn.fit_one_cycle(3)
        assert learn.dls.train.fake_l.num_workers == 0
        return weights(learn)

    whole = fit("whole")
    with pytest.raises(RuntimeError, match="killed"):
        fit("parts", stop_at=7)
    assert torch.equal(fit("parts"), whole) and len(steps) == 6


def test_the_guard_changes_no_number(photos, store):
    plain = learner(photos, store)
    plain.fit(2)
    guarded = learner(photos, store, MemoryGuard())
    guarded.fit(2)
    assert torch.equal(weights(plain), weights(guarded))


def test_find_bottleneck_takes_stock_and_cached_loaders(photos, store):
    stock = learner(photos, None)
    with caching.try_cached(stock.dls.train, [3, 9, 1, 2]) as dl:
        assert next(dl.create_batches([3, 9, 1, 2]))[1].tolist() == [stock.dls.train_ds[p][1] for p in (3, 9, 1, 2)]
    assert "forward" in list(learner(photos, store).find_bottleneck(2).steps.step)


def test_a_weighted_loader_keeps_its_class_and_its_weights(photos, store):
    stock = loaders(photos)
    weighted = stock.train.new(cls=WeightedDL, wgts=[int(label) for _, label in stock.train_ds])
    dl = cache_items(weighted, store, n_workers=0)
    assert isinstance(dl, WeightedDL) and dl.has_threads and all(y.min() == 1 for _, y in dl)


@pytest.mark.parametrize("is_packed_first", [False, True])
def test_packed_items(photos, store, is_packed_first):
    stock, dls = loaders(photos), loaders(photos)
    dls = cache_items(pack_items(dls), store) if is_packed_first else pack_items(cache_items(dls, store))
    assert_same_batches(dls.valid, stock.valid)
    assert dls.valid.has_threads


def test_copies(photos, store):
    stock = loaders(photos, workers=2)
    dl = cache_items(stock.valid, store, n_workers=0)
    expected = list(stock.valid.new(num_workers=0))
    for same in (dl, copy.copy(dl), copy.deepcopy(dl), dl.new(bs=4)):
        assert_same_batches(same, expected)
        assert same.has_threads
    unpickled = pickle.loads(pickle.dumps(cache_items(stock.valid.new(), store)))
    assert type(unpickled) is TfmdDL and unpickled.fake_l.num_workers == stock.fake_l.num_workers
    assert unpickled.fake_l.d is unpickled


@pytest.mark.linux
def test_workers_that_are_not_forked_read_the_store(photos, store):
    stock = loaders(photos)
    dl, expected = cache_items(stock.valid, store, n_workers=0), list(stock.valid)
    for file in sorted_files(photos):
        file.unlink()
    multiprocessing.set_start_method("spawn", force=True)
    dl.fake_l.num_workers = 1
    assert_same_batches(dl, expected)


RANKS = """
import sys
from pathlib import Path
from fastai.distributed import *
from fastai.vision.all import *
from fastai_memsafe.all import *
from image_samples import loaders, tiny_model
DistributedDL._broadcast = lambda self, values, rank: values  # fastai's needs CUDA, and the ranks have one seed
folder = Path(sys.argv[1])
set_seed(0)
stock = loaders(folder / "photos", bs=2)
learn = Learner(cache_items(stock, folder / "store"), tiny_model(), cbs=[MemoryGuard()], path=folder)
with learn.distrib_ctx(sync_bn=False):
    learn.fit(2)
    ours = learn.get_preds_streamed()
if rank_distrib() == 0:
    with torch.no_grad():
        expected = torch.cat([learn.model(x).softmax(1) for x, _ in stock.valid])
    assert torch.allclose(ours[0], expected.as_subclass(Tensor), atol=1e-6)
(folder / f"weights{rank_distrib()}").write_text(str([p.sum().item() for p in learn.model.parameters()]))
"""


@pytest.mark.linux
def test_two_ranks_build_one_store_and_train(photos, tmp_path):
    (tmp_path / "job.py").write_text(RANKS)
    env = {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true", "PYTHONPATH": str(Path(__file__).parent)}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", tmp_path / "job.py", tmp_path]
    run = subprocess.run(launch, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-3000:]
    assert (tmp_path / "weights0").read_text() == (tmp_path / "weights1").read_text()
    assert len(list((tmp_path / "store").glob("*.tail"))) == 8
