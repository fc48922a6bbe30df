"""Streamed predictions beside stock fastai: `python benchmarks/preds.py [SECTION ...]`, by default all sections.

Results go to the temporary folder, which needs 5 GB free and must be on a disk. Set TMPDIR to choose it.
"""

import multiprocessing
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from fastai.vision.all import (
    Callback,
    CategoryBlock,
    ClassificationInterpretation,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    Datasets,
    ImageBlock,
    IndexSplitter,
    ItemGetter,
    Learner,
    TfmdDL,
    resnet18,
    set_seed,
    vision_learner,
)
from harness import MB, Meter, publish, run_fresh, run_sections, verdict
from torch import nn

from fastai_memsafe.all import ConfusionCounts, StreamedInterpretation, ToDisk

TARGET_MB, LIMIT_MB = 64, 6144
NOISE = 0.05  # Times closer than this count as equal
WIDTH, BS = 4096, 256  # A row of the generated result takes 16 KB
ROUTES = {
    "get_preds": "`get_preds()`",
    "save_preds": "`get_preds(save_preds=..., with_preds=False)`",
    "ToDisk": "`get_preds_streamed(reducer=ToDisk(...))`",
    "streamed": "`get_preds_streamed()`",
}


class Points:
    "`n` labelled points that repeat after a thousand, so that the data itself takes no memory to speak of."

    def __init__(self, n: int, n_classes: int) -> None:
        self.n, self.vocab = n, [str(i) for i in range(n_classes)]
        self.pool = list(zip(torch.randn(1000, 16), torch.randint(n_classes, (1000,)), strict=True))

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, i: int) -> tuple:
        return self.pool[i % 1000]


def quiet(learn: Learner) -> Learner:
    "`learn` with no progress bar, and with torch's kernels set up by a first batch."
    torch.set_num_threads(1)  # threads that wait for each other make times erratic on a shared machine
    learn.remove_cb(learn.progress)
    learn.get_preds(dl=[learn.dls.valid.one_batch()])
    return learn


def linear_learner(n_items: int, n_classes: int = WIDTH, bs: int = BS, workers: int = 0) -> Learner:
    "A model so small that what is measured is the handling of its output."
    set_seed(0)
    dl = TfmdDL(Points(n_items, n_classes), bs=bs, num_workers=workers)
    return quiet(Learner(DataLoaders(dl, dl, device="cpu"), nn.Linear(16, n_classes), CrossEntropyLossFlat()))


def wide_learner(result_mb: int) -> Learner:
    return linear_learner(result_mb * MB // (4 * WIDTH))


def resnet_learner(n_images: int) -> Learner:
    set_seed(0)
    images = np.random.randint(0, 256, (n_images + 64, 64, 64, 3), dtype=np.uint8)
    splitter = IndexSplitter(range(64, len(images)))
    block = DataBlock((ImageBlock, CategoryBlock), get_x=ItemGetter(0), get_y=ItemGetter(1), splitter=splitter)
    dls = block.dataloaders([(image, i % 10) for i, image in enumerate(images)], num_workers=0, device="cpu")
    return quiet(vision_learner(dls, resnet18, pretrained=False))


def predict(learn: Learner, route: str, cbs: Any = None) -> Meter:
    "Measure one pass by way of `route`."
    with tempfile.TemporaryDirectory() as folder, Meter() as meter:
        if route == "get_preds":
            _result = learn.get_preds(cbs=cbs)
        elif route == "save_preds":
            _result = learn.get_preds(save_preds=Path(folder), with_preds=False, cbs=cbs)
        else:
            _result = learn.get_preds_streamed(reducer={"ToDisk": ToDisk(folder), "streamed": None}[route], cbs=cbs)
    return meter


def added_mb(route: str, result_mb: int) -> float:
    "The peak RSS that `route`, a key of `ROUTES`, adds for a result of `result_mb`."
    return predict(wide_learner(result_mb), route).added_mb


def _in_forks(fn: Callable, cases: tuple) -> list:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(fn, cases, chunksize=1)


def measure(fn: Callable, *cases: tuple) -> list:
    "`fn(*case)` for each case, or `None`s if the watchdog steps in. Forking one new interpreter spares the imports."
    return run_fresh(_in_forks, fn, cases, limit_mb=LIMIT_MB).value or [None] * len(cases)


def megabytes(added: float | None) -> str:
    return f"ended at {LIMIT_MB // 1024} GB" if added is None else f"{added:,.0f} MB"


def within_target(*added: float | None) -> str:
    return f"at most {TARGET_MB} MB: {verdict(all(mb is not None and mb <= TARGET_MB for mb in added))}"


def memory() -> None:
    sizes, doomed = (410, 4096), ("get_preds", 4096)  # which runs alone, as the watchdog ends all that ran with it
    cases = [case for case in product(ROUTES, sizes) if case != doomed]
    found = dict(zip([*cases, doomed], measure(added_mb, *cases) + measure(added_mb, doomed), strict=True))
    rows = []
    for route, call in ROUTES.items():
        added = [found[route, size] for size in sizes]
        rows.append([call, *map(megabytes, added), within_target(*added) if route == "ToDisk" else ""])
    publish("preds-memory", ["Peak RSS added", "410 MB result", "4 GB result", "Target"], rows)


def best_seconds(model: str, repeats: int) -> dict[str, float]:
    "Each route's best time, as a busy machine only ever adds to it. The routes take turns."
    learn = resnet_learner(512) if model == "resnet" else wide_learner(410)
    rounds = [{route: predict(learn, route).seconds for route in ROUTES} for _ in range(repeats)]
    return {route: min(times[route] for times in rounds) for route in ROUTES}


def speed() -> None:
    real, large = measure(best_seconds, ("resnet", 3), ("wide", 2))
    rows = []
    for route, call in ROUTES.items():
        ratios = [times[route] / times["get_preds"] for times in (real, large)]
        cells = [f"{times[route]:.2f} s ({ratio:.2f})" for times, ratio in zip((real, large), ratios, strict=True)]
        target = f"no slower: {verdict(ratios[0] <= 1 + NOISE)}; faster: {verdict(ratios[1] < 1)}"
        rows.append([call, *cells, target if route in ("ToDisk", "streamed") else ""])
    publish("preds-speed", ["Time (relative to `get_preds`)", "ResNet-18", "410 MB result", "Target"], rows)


def descriptors_added() -> dict[str, list[int]]:
    "For each route, the most descriptors open during the first tenth of a pass with two workers, and during all of it."
    learn, process, found = linear_learner(3200, n_classes=10, bs=8, workers=2), psutil.Process(), {}
    for route in ROUTES:
        before, counts = process.num_fds(), []
        predict(learn, route, Callback(after_batch=lambda _, counts=counts: counts.append(process.num_fds())))
        found[route] = [max(counts[:40]) - before, max(counts) - before]
    return found


def descriptors() -> None:
    rows = [
        [ROUTES[route], early, late, f"flat: {verdict(late <= early + 4)}" if route == "ToDisk" else ""]
        for route, (early, late) in run_fresh(descriptors_added, limit_mb=LIMIT_MB).value.items()
    ]
    publish("preds-descriptors", ["Open descriptors added", "40 batches", "400 batches", "Target"], rows)


def confusion_mb(route: str, n_classes: int, n_items: int) -> float:
    learn = linear_learner(n_items, n_classes)
    with Meter() as meter:
        if route == "counts":
            learn.get_preds_streamed(reducer=ConfusionCounts())
        elif route == "streamed":
            StreamedInterpretation.from_learner(learn).confusion_matrix()
        else:
            interp = ClassificationInterpretation.from_learner(learn)
            interp.vocab = learn.dls.valid.vocab  # fastai takes a plain list for a list of vocabularies
            interp.confusion_matrix()
    return meter.added_mb


def confusion() -> None:
    # Stock fastai would ask for 47 GB at once in the larger case, which no watchdog is quick enough for.
    cases = ("stock", 100, 20_000), ("streamed", 1000, 50_000), ("counts", 1000, 50_000)
    stock, interp, counts = measure(confusion_mb, *cases)
    rows = [
        ["`ClassificationInterpretation`", "100", "20,000", megabytes(stock), ""],
        ["`StreamedInterpretation`", "1,000", "50,000", megabytes(interp), ""],
        ["`ConfusionCounts`", "1,000", "50,000", megabytes(counts), within_target(counts)],
    ]
    publish("preds-confusion", ["Confusion matrix", "Classes", "Items", "Peak RSS added", "Target"], rows)


def tta_mb(method: str, n_items: int, width: int) -> float:
    points = Points(n_items, width)
    dsets = Datasets(range(n_items), [lambda i: points[i][0], lambda i: points[i][1]], splits=[[0], range(n_items)])
    dls = dsets.dataloaders(bs=16, drop_last=False, num_workers=0, device="cpu")
    learn = quiet(Learner(dls, nn.Linear(16, width), CrossEntropyLossFlat()))
    with Meter() as meter:
        _result = getattr(learn, method)()
    return meter.added_mb


def tta() -> None:
    stock, ours = measure(tta_mb, ("tta", 1024, 65536), ("tta_streamed", 1024, 65536))
    rows = [["`tta()`", megabytes(stock)], ["`tta_streamed()`", megabytes(ours)]]
    publish("preds-tta", ["Test-time augmentation, 256 MB result", "Peak RSS added"], rows)


if __name__ == "__main__":
    run_sections(__doc__, memory, speed, descriptors, confusion, tta)
