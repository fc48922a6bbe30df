"""The forecasts of `find_bottleneck`, beside what a fit then takes."""

import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.text.core import BaseTokenizer
from fastai.vision.all import ImageDataLoaders, Resize
from harness import MB, publish, run_fresh, run_sections
from image_data import image_set
from torch import nn

from fastai_memsafe.all import LazyTextDataLoaders, cache_items
from fastai_memsafe.loading.adapters import adapt
from fastai_memsafe.memory.measure.processes import make_probe

WARM_UP, TIMED = 4, 12  # The batches of each measured fit
STEP = 0.02  # The seconds for which the model sleeps, as if it waited for a GPU


def images(folder: str, name: str, bs: int) -> tuple[DataLoaders, nn.Module]:
    dls = ImageDataLoaders.from_folder(
        image_set(name), valid_pct=0.1, seed=0, item_tfms=Resize(224), bs=bs, num_workers=0
    )
    return dls, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, dls.c))


def text(folder: str) -> tuple[DataLoaders, nn.Module]:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"text": [" ".join(f"w{word}" for word in rng.integers(0, 50, 200)) for _ in range(1000)]})
    dls = LazyTextDataLoaders.from_df(
        frame, folder, is_lm=True, tok_tfm=BaseTokenizer(), store=Path(folder, "store"), bs=64, num_workers=0
    )
    return dls, nn.Embedding(len(dls.vocab), len(dls.vocab))


class Pace(Callback):
    "Slows each step down, and notes when it ends."

    def before_train(self) -> None:
        self.ends: list[float] = []

    def after_step(self) -> None:
        time.sleep(STEP)
        self.ends.append(time.perf_counter())
        if len(self.ends) == WARM_UP + TIMED:
            raise CancelFitException


def ms_a_batch(learn: Learner, workers: int) -> float:
    adapt(learn.dls.train).set_workers(workers)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    return (learn.pace.ends[-1] - learn.pace.ends[WARM_UP - 1]) / TIMED * 1e3


def mb_in_workers(learn: Learner, workers: int) -> float:
    "Their peak in a fit of its own, since looking often enough to see it slows the fit down."
    probe, done, sizes = make_probe(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(probe.read().workers)

    before = probe.read().workers
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    ms_a_batch(learn, workers)
    done.set()
    watcher.join()
    return (max(sizes) - before) / MB


def forecast_and_fit(make: Callable, *args: object) -> dict[str, tuple[float, float]]:
    "The forecast and the measured value of each figure."
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        dls, model = make(folder, *args)
        learn = Learner(dls, model, CrossEntropyLossFlat(), path=folder, cbs=Pace())
        forecast = learn.find_bottleneck().workers
        workers = max(forecast.advised, 1)
        figures = {
            f"ms a batch with `num_workers={n}`": (forecast.seconds(n) * 1e3, ms_a_batch(learn, n))
            for n in (0, workers)
        }
        figures["MB in those workers"] = forecast.memory(workers) / MB, mb_in_workers(learn, workers)
        if forecast.cached_seconds:
            learn.dls = cache_items(dls, Path(folder, "cache"))
            figures["ms a batch after `cache_items`"] = forecast.cached_seconds * 1e3, ms_a_batch(learn, 0)
    return figures


def forecasts() -> None:
    loaders = {
        "Small images, `bs=32`": (images, "small", 32),
        "Medium images, `bs=16`": (images, "medium", 16),
        "Large images, `bs=4`": (images, "large", 4),
        "A language model's tokens, 64 x 72": (text,),
    }
    rows = [
        [name, figure, f"{forecast:.0f}", f"{measured:.0f}", f"{forecast / measured - 1:+.0%}"]
        for name, case in loaders.items()
        for figure, (forecast, measured) in run_fresh(forecast_and_fit, *case, interval=5).value.items()
    ]
    publish("memory-bottleneck", ["Loader", "Figure", "Forecast", "Measured", "Error"], rows)


if __name__ == "__main__":
    run_sections(__doc__, forecasts)
