"""The forecasts of `find_bottleneck`, beside what a fit with that many workers then takes."""

import tempfile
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
from fastai.vision.all import ImageDataLoaders, Resize
from harness import MB, publish, run_fresh, run_sections
from PIL import Image
from torch import nn

from fastai_memsafe.all import LazyTextDataLoaders, MemoryGuard
from fastai_memsafe.loading.adapters import adapt

WARM_UP, TIMED = 6, 30  # The batches of the measured fit
STEP = 0.02  # The seconds for which the model sleeps, as if it waited for a GPU


def images(folder: str, width: int, height: int, bs: int) -> tuple[DataLoaders, nn.Module]:
    "Eight JPEG files with about the detail of photographs, each listed many times."
    rng = np.random.default_rng(0)
    for i in range(8):
        coarse = Image.fromarray(rng.integers(0, 256, (height // 12, width // 12, 3), np.uint8))
        coarse.resize((width, height), Image.Resampling.BICUBIC).save(Path(folder, f"{i}.jpg"), quality=90)
    frame = pd.DataFrame([(f"{i % 8}.jpg", "ab"[i % 2]) for i in range(bs * 2 * (WARM_UP + TIMED))])
    dls = ImageDataLoaders.from_df(frame, folder, seed=0, item_tfms=Resize(224), bs=bs, num_workers=0)
    return dls, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


def text(folder: str) -> tuple[DataLoaders, nn.Module]:
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(0, 50, 200)) for _ in range(2000)]
    frame = pd.DataFrame({"text": texts})
    dls = LazyTextDataLoaders.from_df(frame, folder, is_lm=True, bs=64, seq_len=72, num_workers=0)
    return dls, nn.Embedding(len(dls.vocab), len(dls.vocab))


class Pace(Callback):
    "Slows each step down, and notes when it ends."

    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_step(self) -> None:
        time.sleep(STEP)
        self.ends.append(time.perf_counter())
        if len(self.ends) > WARM_UP + TIMED:
            raise CancelFitException


def forecast_and_fit(make: Callable, *args: int) -> tuple[int, float, float, float, float]:
    "The advised workers; the forecast and measured ms a batch; and the same for the workers' MB."
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        dls, model = make(folder, *args)
        learn = Learner(dls, model, CrossEntropyLossFlat(), path=folder, cbs=Pace())
        forecast = learn.find_bottleneck().workers
        workers = max(forecast.advised, 1)
        adapt(dls.train).set_workers(workers)
        learn.pace.ends.clear()
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, cbs=MemoryGuard(adapt=False))
    seconds = (learn.pace.ends[-1] - learn.pace.ends[WARM_UP]) / TIMED
    held = learn.memory_guard.history.worker_mem.max() - learn.memory_guard.history.worker_mem.iloc[0]
    return workers, forecast.seconds(workers) * 1e3, seconds * 1e3, forecast.memory(workers) / MB, held / MB


def forecasts() -> None:
    loaders = {
        "Images of 500 x 375, `bs=32`": (images, 500, 375, 32),
        "Images of 1200 x 800, `bs=16`": (images, 1200, 800, 16),
        "Images of 4000 x 3000, `bs=2`": (images, 4000, 3000, 2),
        "A language model's tokens, 64 x 72": (text,),
    }
    rows = []
    for name, case in loaders.items():
        workers, *figures = run_fresh(forecast_and_fit, *case, interval=5).value
        rows.append([name, workers, *(f"{figure:.0f}" for figure in figures)])
    header = ["Loader", "Workers", "A batch: forecast (ms)", "Measured (ms)", "Workers: forecast (MB)", "Measured (MB)"]
    publish("memory-bottleneck", header, rows)


if __name__ == "__main__":
    run_sections(__doc__, forecasts)
