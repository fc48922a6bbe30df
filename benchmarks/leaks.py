"""Whether MemoryGuard names planted leaks and leaves healthy fits alone."""

import functools
import multiprocessing
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    TextDataLoaders,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    text_classifier_learner,
)
from fastai.vision.all import (
    Callback,
    DataLoaders,
    F1Score,
    GradientAccumulation,
    ImageDataLoaders,
    Learner,
    MixUp,
    SegmentationDataLoaders,
    TfmdDL,
    accuracy,
    aug_transforms,
    resnet18,
    set_seed,
    unet_learner,
    vision_learner,
)
from harness import MB, publish, run_sections
from PIL import Image
from torch import nn

from fastai_memsafe.all import LazyTextDataLoaders, MemoryGuard
from fastai_memsafe.memory.explain.history import Finding
from fastai_memsafe.memory.explain.report import find_causes

EPOCHS, BATCHES = 4, 15


def fit(make_learner: Callable[[Path], Learner], writer: Connection) -> None:
    torch.set_num_threads(1)
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        learn, guard = make_learner(Path(folder)), MemoryGuard()
        with learn.no_bar(), learn.no_logging():
            learn.fit(EPOCHS, cbs=guard)
    writer.send(find_causes(guard._history))


def findings_of(makers: Iterable[Callable[[Path], Learner]]) -> Iterator[list[Finding]]:
    "What the guard finds in each fit. Each has a process of its own, and two run at a time, since none is timed."
    running: deque[Connection] = deque()
    for make_learner in makers:
        if len(running) == 2:
            yield running.popleft().recv()
        reader, writer = multiprocessing.Pipe(duplex=False)
        multiprocessing.get_context("fork").Process(target=fit, args=[make_learner, writer]).start()
        writer.close()
        running.append(reader)
    yield from (reader.recv() for reader in running)


# Planted leaks, of about 4 MB a batch

ACTS: list = []
TABLES = {"train": pd.DataFrame()}


class Rows:
    def __init__(self, batches: int, caches: bool = False) -> None:
        self.n, self.caches, self.cache = 4 * batches, caches, {}

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, i: int) -> tuple:
        if self.caches:
            self.cache[i] = np.ones(MB, np.uint8)
            time.sleep(0.005)
        return torch.ones(4), torch.ones(1)


class Registry:
    images: list = []


class Keeper(Callback):
    "Calls `keep(self)` after each prediction, of training or else of validation."

    def __init__(self, keep: Callable, in_training: bool = True) -> None:
        self.keep, self.in_training, self.records, self.total = keep, in_training, {}, torch.ones(0)

    def after_pred(self) -> None:
        if self.training == self.in_training:
            self.keep(self)


class Remember:
    "A batch transform."

    def __init__(self) -> None:
        self.seen: deque = deque()

    def __call__(self, batch: list) -> list:
        self.seen.append([[i + 0.5 for i in range(MB // 32)] for _ in batch])
        return batch


@functools.cache
def load(key: object) -> np.ndarray:
    return np.ones(4 * MB, np.uint8)


def block() -> torch.Tensor:
    return torch.ones(MB)


def toy(*cbs: Callback, rows: Rows | None = None, **options: object) -> Learner:
    train = TfmdDL(rows or Rows(BATCHES), bs=4, **{"num_workers": 0, **options})
    dls = DataLoaders(train, TfmdDL(Rows(BATCHES), bs=4, num_workers=0))
    return Learner(dls, nn.Sequential(nn.Linear(4, 1)), nn.MSELoss(), cbs=cbs)


def with_closure() -> Learner:
    learn, outputs = toy(), []
    learn.model[0].register_forward_hook(lambda *_: outputs.append(block()[:2]))
    return learn


def concatenate(cb: Keeper) -> None:
    cb.total = torch.cat([cb.total, block()])


def add_rows(cb: Keeper) -> None:
    TABLES["train"] = pd.concat([TABLES["train"], pd.DataFrame({"x": np.ones(MB // 2)})], ignore_index=True)


def draw(cb: Keeper) -> None:
    if cb.iter % 4 == 0:
        plt.figure().subplots().imshow(np.ones((1400, 1400)))


def keep_on_model(cb: Keeper) -> None:
    vars(cb.model[0]).setdefault("history", []).append(block())


LEAKS: dict[str, tuple[str, Callable[[], Learner]]] = {  # The name that is to be found, and the learner
    "Tensors in a global list, in validation": ("ACTS", lambda: toy(Keeper(lambda cb: ACTS.append(block()), False))),
    "Dicts in a callback's dict": (
        "keeper.records",
        lambda: toy(Keeper(lambda cb: cb.records.update({len(cb.records): {"acts": block()}}))),
    ),
    "Losses with their graphs": ("ACTS", lambda: toy(Keeper(lambda cb: ACTS.append((block() * cb.pred[0]).sum())))),
    "Slices in a hook's closure": ("outputs", with_closure),
    "An unbounded `functools.cache`": ("load", lambda: toy(Keeper(lambda cb: load(object())))),
    "Images on a class": (
        "Registry.images",
        lambda: toy(Keeper(lambda cb: Registry.images.append(Image.new("RGB", (1024, 1024), "red")))),
    ),
    "Figures that stay open": ("Gcf.figs", lambda: toy(Keeper(draw))),
    "A frame that is concatenated": ("TABLES['train']", lambda: toy(Keeper(add_rows))),
    "A tensor that is concatenated": ("keeper.total", lambda: toy(Keeper(concatenate))),
    "A list on a layer": ("model[0].history", lambda: toy(Keeper(keep_on_model))),
    "Plain numbers in a transform": (".seen", lambda: toy(before_batch=Remember())),
    "A dataset's cache, in a worker": ("dataset.cache", lambda: toy(rows=Rows(50, caches=True), num_workers=1)),
}


def planted() -> None:
    rows, makers = [], [lambda folder, make=make: make() for _, make in LEAKS.values()]
    for (name, (owner, _)), findings in zip(LEAKS.items(), findings_of(makers), strict=True):
        owners = [finding.owner for finding in findings if finding.owner]
        named = any(found.endswith(owner) for found in owners)
        rows.append([name, ", ".join(f"`{found}`" for found in owners) or "nothing", "yes" if named else "no"])
    publish("memory-leaks", ["Leak", "The guard names", "Right"], rows)


# Healthy fits


def images(folder: Path, masks: bool = False) -> list[Path]:
    rng, files = np.random.default_rng(0), [folder / f"{'ab'[i % 2]}{i}.jpg" for i in range(40 if masks else 80)]
    for file in files:
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(file)
        Image.fromarray(rng.integers(0, 2, (32, 32), np.uint8)).save(file.with_suffix(".png"))
    return files


def classifier(folder: Path, batch_tfms: list | None = None, **options: object) -> Learner:
    loading = {"bs": 8, "num_workers": 2, "batch_tfms": batch_tfms}
    dls = ImageDataLoaders.from_name_func(folder, images(folder), lambda name: name[0], **loading)
    return vision_learner(dls, resnet18, pretrained=False, **options)


def segmenter(folder: Path) -> Learner:
    files = images(folder, masks=True)
    dls = SegmentationDataLoaders.from_label_func(
        folder, files, lambda f: f.with_suffix(".png"), codes=["a", "b"], bs=8
    )
    return unet_learner(dls, resnet18, pretrained=False)


def table(target: str, **options: object) -> Learner:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": rng.choice(list("abcd"), 8000), "x": rng.random(8000), "price": rng.random(8000)})
    frame["label"] = rng.choice(["no", "yes"], 8000)
    dls = TabularDataLoaders.from_df(frame, ".", [Categorify, Normalize], ["kind"], ["x"], target)
    return tabular_learner(dls, **options)


def ratings(folder: Path) -> Learner:
    frame = pd.DataFrame(
        np.random.default_rng(0).integers(1, [500, 500, 6], (8000, 3)), columns=["user", "item", "stars"]
    )
    return collab_learner(CollabDataLoaders.from_df(frame))


def text_learner(folder: Path, factory: type, is_lm: bool) -> Learner:
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(0, 300, rng.integers(10, 120))) for _ in range(300)]
    frame = pd.DataFrame({"text": texts, "label": rng.choice(["no", "yes"], 300)})
    options = {"store": folder / "store"} if factory is LazyTextDataLoaders else {}
    columns = {"text_col": "text"} if is_lm else {"text_col": "text", "label_col": "label"}
    dls = factory.from_df(frame, folder, is_lm=is_lm, tok_tfm=BaseTokenizer(), bs=16, **columns, **options)
    config = dict(awd_lstm_lm_config if is_lm else awd_lstm_clas_config, emb_sz=64, n_hid=64, n_layers=2)
    return (language_model_learner if is_lm else text_classifier_learner)(
        dls, AWD_LSTM, config=config, pretrained=False
    )


HEALTHY: dict[str, Callable[[Path], Learner]] = {
    "ResNet-18 with augmentation": lambda folder: classifier(folder, aug_transforms(), metrics=accuracy),
    "ResNet-18 with MixUp": lambda folder: classifier(folder, cbs=MixUp()),
    "ResNet-18 with gradient accumulation": lambda folder: classifier(folder, cbs=GradientAccumulation(32)),
    "U-Net": segmenter,
    "Tabular classes with `F1Score`": lambda folder: table("label", metrics=F1Score()),
    "Tabular regression": lambda folder: table("price"),
    "Collaborative filtering": ratings,
    "Language model": lambda folder: text_learner(folder, TextDataLoaders, True),
    "Text classifier": lambda folder: text_learner(folder, TextDataLoaders, False),
    "Language model on a token store": lambda folder: text_learner(folder, LazyTextDataLoaders, True),
}


def healthy() -> None:
    found = zip(HEALTHY, findings_of(HEALTHY.values()), strict=True)
    rows = [[name, ", ".join(finding.kind for finding in findings) or "none"] for name, findings in found]
    publish("memory-healthy", ["Fit", "Findings"], rows)


if __name__ == "__main__":
    plt.switch_backend("agg")
    run_sections(__doc__, planted, healthy)
