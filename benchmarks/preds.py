"""Streamed predictions beside stock fastai: `python benchmarks/preds.py [SECTION ...]`, by default all sections.

Results go to the temporary folder, which needs 5 GB free and must be on a disk. Set TMPDIR to choose it.
"""

import ctypes
import multiprocessing
import random
import runpy
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch
from fastai.tabular.all import TabularDataLoaders, tabular_learner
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
    accuracy,
    resnet18,
    set_seed,
    vision_learner,
)
from harness import MB, Meter, publish, run_fresh, run_sections
from torch import nn

from fastai_memsafe.all import (
    ConfusionCounts,
    PredBatch,
    ReduceMetrics,
    StreamedInterpretation,
    ToDisk,
    ToFiles,
    TopK,
    TopLosses,
    ToTable,
)
from fastai_memsafe.base.nests import leaves

LIMIT_MB = 6144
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


def memory() -> None:
    sizes, doomed = (410, 4096), ("get_preds", 4096)  # which runs alone, as the watchdog ends all that ran with it
    cases = [case for case in product(ROUTES, sizes) if case != doomed]
    found = dict(zip([*cases, doomed], measure(added_mb, *cases) + measure(added_mb, doomed), strict=True))
    rows = []
    for route, call in ROUTES.items():
        added = [found[route, size] for size in sizes]
        rows.append([call, *map(megabytes, added)])
    publish("preds-memory", ["Peak RSS added", "410 MB result", "4 GB result"], rows)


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
        rows.append([call, *cells])
    publish("preds-speed", ["Time (relative to `get_preds`)", "ResNet-18", "410 MB result"], rows)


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
        [ROUTES[route], early, late]
        for route, (early, late) in run_fresh(descriptors_added, limit_mb=LIMIT_MB).value.items()
    ]
    publish("preds-descriptors", ["Open descriptors added", "40 batches", "400 batches"], rows)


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
        ["`ClassificationInterpretation`", "100", "20,000", megabytes(stock)],
        ["`StreamedInterpretation`", "1,000", "50,000", megabytes(interp)],
        ["`ConfusionCounts`", "1,000", "50,000", megabytes(counts)],
    ]
    publish("preds-confusion", ["Confusion matrix", "Classes", "Items", "Peak RSS added"], rows)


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


TABLE_ROWS, N_KILLS = 2_000_000, 25


def table_cost(route: str, suffix: str, n_rows: int) -> tuple[float, float]:
    "The seconds and the MB that it takes to predict `n_rows` named rows and write them."
    set_seed(0)
    train = pd.DataFrame({"x": np.random.randn(64), "y": ["no", "yes"] * 32})
    dls = TabularDataLoaders.from_df(train, cont_names=["x"], y_names="y", bs=16, device="cpu")
    learn = quiet(tabular_learner(dls, layers=[]))
    names = "row_" + pd.RangeIndex(n_rows).astype("string")
    dl = dls.test_dl(pd.DataFrame({"x": np.random.randn(n_rows).astype("float32")}, index=names), bs=4096)
    with tempfile.TemporaryDirectory() as folder, Meter() as meter:
        path = Path(folder, f"table{suffix}")
        if route == "ToTable":
            learn.get_preds_streamed(dl=dl, reducer=ToTable(path))
        else:
            preds = learn.get_preds(dl=dl)[0].numpy()
            labels = pd.array(list(dls.vocab)).take(preds.argmax(1))
            frame = pd.DataFrame({"item": names, "label": labels, "no": preds[:, 0], "yes": preds[:, 1]})
            (frame.to_csv if suffix == ".csv" else frame.to_parquet)(path, index=False)
    return meter.seconds, meter.added_mb


def tables() -> None:
    cases = [(route, suffix, TABLE_ROWS) for suffix in (".parquet", ".csv") for route in ("pandas", "ToTable")]
    found, rows = iter(measure(table_cost, *cases)), []
    for kind in "Parquet", "CSV":
        (stock_seconds, stock_mb), (seconds, added) = next(found), next(found)
        rows.append([f"{kind}: `get_preds`, then pandas", f"{stock_seconds:.1f} s", megabytes(stock_mb)])
        rows.append([f"{kind}: `ToTable`", f"{seconds:.1f} s", megabytes(added)])
    publish("preds-tables", [f"{TABLE_ROWS:,} rows", "Time", "Peak RSS added"], rows)


def bytes_copied() -> dict[str, tuple[int, int]]:
    "For each route, the bytes that it keeps and those that it copies to the host."
    fixtures = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "devices" / "conftest.py"))
    counter = ctypes.c_int64.in_dll(fixtures["stand_in"].__wrapped__(), "bytes_to_host")
    learn = linear_learner(2048, n_classes=1000)
    learn.dls.to(torch.device("second", 0))
    learn.model.to(learn.dls.device)
    reducers = {
        "`TopK(5)`": TopK(5),
        "`TopLosses(9)`": TopLosses(9),
        "`ConfusionCounts()`": ConfusionCounts(),
        "`ReduceMetrics(accuracy)`": ReduceMetrics(accuracy),
        "`lambda batch: batch.decoded`": lambda batch: batch.decoded,
        "`lambda batch: batch.losses`": lambda batch: batch.losses,
    }
    routes = {"`get_preds()[0].topk(5)`": lambda: learn.get_preds()[0].topk(5)}
    routes |= {name: partial(learn.get_preds_streamed, reducer=reducer) for name, reducer in reducers.items()}
    found = {}
    for name, route in routes.items():
        counter.value = 0
        found[name] = sum(np.asarray(part).nbytes for part in leaves(route())), counter.value
    return found


def device() -> None:
    rows = [[name, f"{kept:,}", f"{copied:,}"] for name, (kept, copied) in run_fresh(bytes_copied).value.items()]
    publish("preds-device", ["Route", "Bytes kept", "Bytes copied"], rows)


def as_files(batch: PredBatch) -> list:
    return [(f"{item}.npy", pred) for item, pred in zip(batch.items, batch.preds, strict=True)]


def content(path: Path) -> Any:
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


def kill_trials(name: str, n_kills: int) -> tuple[int, int]:
    "Of `n_kills` jobs that write `name`, how many resume to the right content, and how many show a partial one."
    learn, fork, draw = linear_learner(200, n_classes=4, bs=8), multiprocessing.get_context("fork"), random.Random(0)

    def job(path: Path) -> None:
        learn.get_preds_streamed(
            reducer=ToTable(path, resume=True) if path.suffix else ToFiles(path, as_files, resume=True)
        )

    def forked(path: Path, seconds: float | None) -> bool:
        "Run the job, and return whether it was still there to be killed after `seconds`."
        child = fork.Process(target=job, args=[path])
        child.start()
        child.join(seconds)
        child.kill()
        child.join()
        return child.exitcode == -signal.SIGKILL

    with tempfile.TemporaryDirectory() as folder:
        job(Path(folder, name))
        expected, began = content(Path(folder, name)), time.perf_counter()
        forked(Path(folder, "timed", name), None)
        whole_run, outcomes = time.perf_counter() - began, []
        paths = (Path(folder, str(number), name) for number in count())
        while len(outcomes) < n_kills:
            if forked(path := next(paths), draw.uniform(0, whole_run)):
                is_partial = path.exists() and content(path) != expected
                job(path)
                outcomes.append((content(path) == expected, is_partial))
    return sum(same for same, _ in outcomes), sum(is_partial for _, is_partial in outcomes)


def all_kill_trials(n_kills: int) -> list[tuple[int, int]]:
    return [kill_trials(name, n_kills) for name in ("table.csv", "files")]


def kills() -> None:
    rows = [
        [name, N_KILLS, same, partial_results]
        for name, (same, partial_results) in zip(
            ("`ToTable`", "`ToFiles`"), run_fresh(all_kill_trials, N_KILLS).value, strict=True
        )
    ]
    publish("preds-kills", ["Reducer", "Kills", "Resumed to the same content", "Left a partial result"], rows)


if __name__ == "__main__":
    run_sections(__doc__, memory, speed, descriptors, confusion, tta, tables, device, kills)
