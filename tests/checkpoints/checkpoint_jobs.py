"""Small scripts that use much of fastai, and the means to stop them. The benchmark kills them too."""

import multiprocessing
import os
import random
import signal
import socket
import time
import traceback
from contextlib import suppress
from pathlib import Path

import fastai.distributed  # noqa: F401
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular import all as tab
from fastai.text import all as text
from fastai.vision import all as fa
from torch import nn

from fastai_memsafe.checkpoints.callback import Checkpoints
from fastai_memsafe.checkpoints.finding import process_history
from fastai_memsafe.text.rnn.factories import LazyTextDataLoaders
from fastai_memsafe.text.store.token_store import TokenStore

UNSEEDED = 2**60  # A seed as large as the system draws, and yet repeatable
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


class At(fa.Callback):
    "Calls `action` in the middle of the `step`th batch that this process trains, or validates. Counts both."

    def __init__(self, step=None, action=None, training=True):
        self.plan = (training, step, action)
        self.counts = {True: 0, False: 0}

    def after_loss(self):
        self.counts[self.training] += 1
        if self.plan[:2] == (self.training, self.counts[self.training]):
            self.plan[2]()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def send(name):
    return lambda: signal.raise_signal(getattr(signal, name))


def ctrl_c(step, training=True):
    return At(step, send("SIGINT"), training)


new_process = process_history._history.cache_clear  # Forgets what this process has done


def interrupted(script, *args, **kwargs):
    with pytest.raises(KeyboardInterrupt):
        script(*args, **kwargs)


def names(folder):
    return sorted(file.name for file in folder.glob("*.pt"))


def halves(model):
    return [fa.params(model[:2]), fa.params(model[2:])]


def noise(item):
    x, y = item
    return x + random.random() + np.random.rand() + torch.rand(1), y


# From a file, since the last bits of `torch.randn` differ between systems, and a fixture holds their digest.
INPUTS = Path(__file__).parents[1] / "fixtures" / "checkpoints_v1_inputs.npy"


def toy(path, *cbs, seed=0, workers=0, bs=8, after_item=None, width=8, loader=fa.DataLoader, **options):
    "A learner with 6 training batches, dropout and batch norm."
    x = torch.from_numpy(np.load(INPUTS))
    rows = list(zip(x, x.argmax(1), strict=True))
    fa.set_seed(seed)
    settings = {"batch_size": bs, "num_workers": workers} | ({"after_item": after_item} if after_item else {})
    dls = fa.DataLoaders(loader(rows[:48], shuffle=True, **settings), loader(rows[48:], **settings), device="cpu")
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 4))
    learn = fa.Learner(
        dls, model, loss_func=fa.CrossEntropyLossFlat(), splitter=halves, path=path, cbs=list(cbs), **options
    )
    learn.logger = fa.noop
    return learn.remove_cb(fa.ProgressCallback)


def outcome(learn):
    "All that must be the same after a resumed run."
    recorder, log = learn.recorder, learn.path / "history.csv"
    rows = [line.split(",") for line in log.read_text().splitlines()] if log.exists() else [[]]
    columns = [i for i, name in enumerate(rows[0]) if name in recorder.metric_names and name != "time"]
    return {
        "weights": as_lists(learn.model.state_dict()),
        "recorder": [
            list(map(list, recorder.values)),
            list(map(float, recorder.losses + recorder.lrs)),
            recorder.iters,
        ],
        "log": [[row[i] for i in columns] for row in rows],
        "files": {file.name: as_lists(torch.load(file)) for file in (learn.path / "models").glob("*.pth")},
        "next numbers": [random.random(), np.random.rand(), torch.rand(1).item()],
    }


def as_lists(weights):
    return {name: tensor.tolist() for name, tensor in weights.items()}


def vision(path, cbs, workers=0):
    "`lr_find` and `fine_tune`, with random item and batch transforms, MixUp, accumulation, trackers and a log."
    pixels = np.random.RandomState(0).randint(0, 255, (30, 12, 12, 3), np.uint8)
    fa.set_seed(0)
    block = fa.DataBlock(
        (fa.ImageBlock, fa.CategoryBlock),
        get_x=pixels.__getitem__,
        get_y=lambda i: i % 3,
        splitter=fa.RandomSplitter(seed=1),
        item_tfms=fa.RandomResizedCrop(8),
        batch_tfms=[fa.Flip(), fa.Brightness()],
    )
    dls = block.dataloaders(list(range(30)), bs=6, num_workers=workers, device="cpu")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(0.3), nn.Linear(144, 3))
    learn = fa.Learner(dls, model, splitter=halves, metrics=fa.accuracy, path=path, cbs=cbs)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    lr = float(learn.recorder.losses[-1]) / 100
    extras = [fa.MixUp(), fa.GradientAccumulation(18), fa.SaveModelCallback(), fa.CSVLogger(append=True)]
    learn.fine_tune(2, lr, cbs=extras)
    return learn


def tabular(path, cbs, workers=0):
    "A flat rate that is lowered on plateaus, early stopping, Lookahead and training metrics."
    numbers = np.random.RandomState(0)
    frame = pd.DataFrame({"a": numbers.randn(50), "b": numbers.choice(list("xyz"), 50), "y": numbers.choice(2, 50)})
    fa.set_seed(0)
    columns = {"cat_names": ["b"], "cont_names": ["a"], "y_names": "y", "y_block": tab.CategoryBlock()}
    table = tab.TabularPandas(frame, [tab.Categorify, tab.Normalize], splits=tab.EndSplitter()(frame), **columns)
    dls = table.dataloaders(bs=10, num_workers=workers, device="cpu")
    learn = tab.tabular_learner(dls, [8], config={"ps": 0.2}, metrics=fa.accuracy, opt_func=fa.ranger, path=path)
    learn.recorder.train_metrics = True
    trackers = [fa.ReduceLROnPlateau(min_delta=9, patience=2), fa.EarlyStoppingCallback(min_delta=9, patience=3)]
    learn.fit(9, 0.05, cbs=[*cbs, *trackers, fa.CSVLogger()])
    return learn


def _documents():
    numbers = np.random.RandomState(0)
    return [numbers.randint(2, 20, numbers.randint(5, 15)) for _ in range(16)]


def _lm_learner(dls, path, cbs):
    config = text.awd_lstm_lm_config | TINY
    model = text.get_language_model(text.AWD_LSTM, 20, config)
    loss = fa.CrossEntropyLossFlat()
    return text.LMLearner(dls, model, loss_func=loss, splitter=text.awd_lstm_lm_split, path=path, cbs=cbs)


def _lazy_dls(path, workers):
    store = TokenStore.from_ids(_documents(), path / "store", [f"w{i}" for i in range(20)], key="v1")
    return LazyTextDataLoaders.from_store(store, seed=1, bs=2, seq_len=12, num_workers=workers, device="cpu")


def language_model(path, cbs, workers=0):
    "An AWD-LSTM on our loader, in two fits with a save between them."
    fa.set_seed(0)
    learn = _lm_learner(_lazy_dls(path, workers), path, cbs)
    learn.freeze()
    learn.fit_one_cycle(1, 0.01)
    learn.save("frozen", with_opt=False)
    learn.unfreeze()
    learn.fit_one_cycle(2, 0.01)
    return learn


def stock_language_model(path, cbs, workers=0):
    "An AWD-LSTM on fastai's loader, whose every shuffle builds on the last."
    fa.set_seed(0)
    documents = list(map(torch.from_numpy, _documents()))
    options = {"bs": 2, "seq_len": 12, "num_workers": workers}
    train = text.LMDataLoader(documents[:12], shuffle=True, **options)
    learn = _lm_learner(fa.DataLoaders(train, text.LMDataLoader(documents[12:], **options), device="cpu"), path, cbs)
    learn.fit_one_cycle(3, 0.01)
    return learn


def on_ranks(path, cbs, workers=0):
    "An AWD-LSTM under `distrib_ctx`, with other random numbers on each rank."
    fa.set_seed(fa.rank_distrib())
    learn = _lm_learner(_lazy_dls(path, workers), path, cbs)
    with learn.distrib_ctx(sync_bn=False):
        learn.fit_one_cycle(1, 0.01)
        learn.fit_one_cycle(3, 0.01, cbs=fa.GradientAccumulation(4))
    return learn


def _serve(pipe, function, environment):
    os.setpgid(0, 0)
    os.environ.update(environment)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if environment:
        torch.distributed.init_process_group("gloo")
    try:
        pipe.send(function())
    except (KeyboardInterrupt, ValueError) as error:
        pipe.send(error)
    except Exception:
        if not environment:  # a rank fails whenever another is killed
            pipe.send(traceback.format_exc())
        raise


def _rank_environments(world):
    if world is None:
        return [{}]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world), "ACCELERATE_USE_CPU": "true"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]


def forked(function, world=None, kill_after=None):
    """What `function` returns in a new process, or on rank 0 of `world`; its exit code if it returns nothing.

    Like a launcher, this ends all ranks when one dies. After `kill_after` seconds it kills them itself.
    """
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    for environment in _rank_environments(world):
        reader, writer = context.Pipe(duplex=False)
        processes.append(context.Process(target=_serve, args=(writer, function, environment)))
        processes[-1].start()
        writer.close()
        pipes.append(reader)
    deadline = time.monotonic() + (300 if kill_after is None else kill_after)
    try:
        while not pipes[0].poll(0.005) and time.monotonic() < deadline and not any(p.exitcode for p in processes):
            pass
        with suppress(EOFError):
            if pipes[0].poll():
                return pipes[0].recv()
        if time.monotonic() < deadline:
            processes[0].join(5)
        return processes[0].exitcode or -signal.SIGKILL
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def run(job, path, *cbs, every=2, workers=0, kill_after=None):
    "The `outcome` of `job` with checkpoints, in a new process."
    path.mkdir(exist_ok=True)
    world = 2 if job is on_ranks else None
    return forked(lambda: outcome(job(path, [Checkpoints(every=every), *cbs], workers)), world, kill_after)
