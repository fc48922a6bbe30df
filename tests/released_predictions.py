"""The jobs that made the prediction fixtures. Their code is part of what was fingerprinted, so leave it as it is."""

import os
from pathlib import Path

import pandas as pd
import torch
from fastai.basics import ColReader, Datasets, TfmdDL
from released_jobs import features, halve, learner, parity

WRITTEN = 10**18  # The time of change of the items' files, in nanoseconds


def columns(batch):
    return {"id": batch.items, "scores": batch.preds}


def files(batch):
    return [(f"{i}.npy", pred) for i, pred in zip(batch.idxs.tolist(), batch.preds, strict=True)]


def output(kind, folder, resume=False):
    import fastai_memsafe.all as memsafe

    if kind == "disk":
        return memsafe.ToDisk(folder / "out", resume=resume)
    if kind == "table":
        return memsafe.ToTable(folder / "out.csv", columns, resume=resume)
    return memsafe.ToFiles(folder / "out", files, resume=resume)


def read_number(path):
    return features(int(Path(path).read_text()))


def number_files():
    "Ten files in the working folder, of which the second is broken."
    paths = [Path(f"{i}.txt") for i in range(10)]
    for i, path in enumerate(paths):
        path.write_text("x" if i == 1 else str(i))
        os.utime(path, ns=(WRITTEN, WRITTEN))
    return paths


def job(name):
    "A learner and the arguments of `get_preds_streamed`, for five batches of two items."
    items, pipelines = list(range(10)), [[features], [parity]]
    if name == "paths":
        items, pipelines = number_files(), [[read_number]]
    if name == "strings":
        items, pipelines = list(map(str, number_files())), [[read_number]]
    if name == "frame":
        items, pipelines = pd.DataFrame({"file": list(map(str, number_files()))}), [[ColReader("file"), read_number]]
    dl = TfmdDL(Datasets(items, pipelines), bs=2, num_workers=0)
    options = {"act": halve} if name in ("rows", "stream") else {"on_error": "drop"}
    return learner(torch.nn.Linear(2, 2)), {"dl": iter(list(dl)) if name == "stream" else dl, **options}
