"""A user's script. `torchrun` runs it on several ranks, and the tests run `job` in one process to compare."""

import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import fastai.distributed  # noqa: F401
import numpy as np
import torch
from fastai.text.all import Callback, F1Score, Perplexity, RandomSplitter, accuracy, rank_distrib, set_seed
from text_samples import classifier, counting_docs, frame, lm_learner

from fastai_memsafe.all import LazyTextDataLoaders, ReduceMetrics, TokenStore

LENS = np.random.RandomState(0).randint(1, 30, 61)


class Keep(Callback):
    def before_fit(self):
        self.seen = []

    def before_train(self):
        self.seen.append([])

    def before_batch(self):
        if self.training:
            self.seen[-1].append(self.x.tolist())


def fit(make, dls, **options):
    "Validate the same weights on any number of ranks, and then train them."
    set_seed(1)
    learn, keep = make(dls, **options), Keep()
    streamed = learn.get_preds_streamed(reducer=ReduceMetrics(accuracy))
    with learn.distrib_ctx(sync_bn=False):
        before = list(learn.validate())
        preds = [part.tolist() for part in learn.get_preds()] if make is classifier else None
        learn.fit_one_cycle(2, cbs=keep)
    return {
        "before": before,
        "preds": preds,
        "streamed": streamed,
        "valid losses": [values[1:] for values in learn.recorder.values],
        "batches": keep.seen,
        "weights": torch.cat([p.flatten() for p in learn.model.parameters()]).tolist(),
        "after": (type(dls.train).__name__, dls.train.epoch, dls.train.seed),
        "valid items": [origin.number for origin in dls.valid_ds.items],
    }


def job(folder):
    def docs():
        (folder / f"read by {os.getpid()}").touch()
        yield from counting_docs(LENS + 2)

    store = TokenStore.from_ids(docs(), folder / "ids", list(map(str, range((LENS + 2).sum()))), key="v1")
    options = {"store": folder / "texts", "bs": 4, "num_workers": 0}
    set_seed(100 + rank_distrib())  # the ranks' own random numbers differ
    loaders = {
        "lm": LazyTextDataLoaders.from_store(store, seed=1, bs=2, val_bs=5, seq_len=7),
        "one row": LazyTextDataLoaders.from_store(store, bs=3, val_bs=1, seq_len=50, num_workers=1),
        "classifier": LazyTextDataLoaders.from_df(frame(), seed=1, valid_pct=0.3, **options),
        "one batch": LazyTextDataLoaders.from_df(frame(), splitter=RandomSplitter(0.05), **options),
        "short lm": LazyTextDataLoaders.from_store(store, seed=1, bs=2, seq_len=7, epoch_batches=3, valid_batches=2),
        "short": LazyTextDataLoaders.from_df(
            frame(), seed=1, valid_pct=0.3, epoch_batches=1, valid_batches=4, **options
        ),
    }
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    return {
        "lm": fit(lm_learner, loaders["lm"], metrics=[accuracy, Perplexity()]),
        "one row": fit(lm_learner, loaders["one row"]),
        "classifier": fit(classifier, loaders["classifier"], metrics=[accuracy, F1Score(average="macro")]),
        "one batch": fit(classifier, loaders["one batch"]),
        "short lm": fit(lm_learner, loaders["short lm"]),
        "short": fit(classifier, loaders["short"]),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    multiprocessing.set_start_method(sys.argv[2])
    multiprocessing.set_forkserver_preload(["fastai.text.all", "fastai.distributed", "fastai_memsafe.all"])
    (folder / f"{rank_distrib()}.pkl").write_bytes(pickle.dumps(job(folder)))
    torch.distributed.destroy_process_group()
