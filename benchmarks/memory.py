"""MemoryGuard and pack_items beside stock fastai."""

import hashlib
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import psutil
import torch
from fastai.vision.all import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    Datasets,
    ImageDataLoaders,
    Learner,
    Resize,
    TfmdDL,
    TfmdLists,
    set_seed,
)
from harness import MB, Meter, Run, held_bytes, proc_bytes, publish, run_fresh, run_sections
from PIL import Image
from torch import nn

from fastai_memsafe.memory.epoch_end import MemoryBudgetError
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.memory.packing import pack_items

CLOSELY, RARELY = 0.1, 5  # The watchdog's seconds between looks. Where time is measured, it must not take a core.


def quiet_learner(
    dls: DataLoaders, model: nn.Module, loss_func: Callable, folder: str | None, cbs: Sequence[Callback]
) -> Learner:
    torch.set_num_threads(1)
    learn = Learner(dls, model, loss_func=loss_func, path=folder, cbs=cbs)
    learn.remove_cb(learn.progress).logger = lambda row: None
    return learn


def paths(n: int) -> list[Path]:
    root = Path("/data/images")
    return [root / f"class_{i % 1000:03}/{i:08}.jpg" for i in range(n)]


def number(path: Path) -> int:
    return int(path.stem)


# Fits that stock fastai does not survive


def image_learner(folder: str, cbs: Sequence[Callback]) -> Learner:
    dls = ImageDataLoaders.from_folder(
        folder, valid_pct=0.02, seed=0, item_tfms=Resize(512, "squish"), bs=32, num_workers=30
    )
    model = nn.Sequential(nn.AvgPool2d(16), nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))
    model(torch.zeros(1, 3, 512, 512))
    return quiet_learner(dls, model, CrossEntropyLossFlat(), folder, cbs)


def as_batch(numbers: list[int]) -> tuple:
    numbers = torch.tensor(numbers)
    return numbers % 1000, (numbers % 7).float()[:, None]


def path_learner(folder: str, cbs: Sequence[Callback]) -> Learner:
    items = paths(600_000)
    train, valid = (TfmdLists(part, number) for part in (items, items[:2000]))
    dls = DataLoaders(
        TfmdDL(train, bs=2000, shuffle=True, num_workers=8, create_batch=as_batch, retain=lambda batch, _: batch),
        TfmdDL(valid, bs=2000, num_workers=0, create_batch=as_batch, retain=lambda batch, _: batch),
    )
    return quiet_learner(dls, nn.Embedding(1000, 1), nn.MSELoss(), folder, cbs)


def fit_once(make_learner: Callable, folder: str, limit_mb: int | None) -> dict:
    "Fit for an epoch, under the guard if there is a limit."
    set_seed(0)
    learn = make_learner(folder, [MemoryGuard(limit_mb * MB)] if limit_mb else [])
    learn.fit_one_cycle(1)
    weights = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in learn.model.parameters())).digest()
    peak_mb = learn.memory_guard.history.mem.max() / MB if limit_mb else 0
    return {"weights": weights, "workers": learn.dls.train.fake_l.num_workers, "peak_mb": peak_mb}


def rescue(name: str, make_learner: Callable, folder: str, limit_mb: int) -> None:
    free = run_fresh(fit_once, make_learner, folder, None, interval=2)
    stock = run_fresh(fit_once, make_learner, folder, None, limit_mb=limit_mb, interval=CLOSELY)
    guarded = run_fresh(fit_once, make_learner, folder, limit_mb, limit_mb=limit_mb, interval=CLOSELY)

    def row(label: str, limit: str, run: Run) -> list:
        if run.ended:
            return [label, limit, "ended by the watchdog", "", "", ""]
        peak = max(run.peak_mb, run.value["peak_mb"])  # only the guard sees the batches that wait in /dev/shm
        same = "equal" if run.value["weights"] == free.value["weights"] else "different"
        return [label, limit, "finished", run.value["workers"], f"{peak:,.0f}", "" if run is free else same]

    rows = [row("stock fastai", "none", free), row("stock fastai", f"{limit_mb:,}", stock)]
    rows.append(row("`MemoryGuard`", f"{limit_mb:,}", guarded))
    publish(name, ["Fit", "Limit (MB)", "Outcome", "Workers at the end", "Peak (MB)", "Weights"], rows)


def augmentation() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rng = np.random.default_rng(0)
        for i in range(1000):
            file = Path(folder, "ab"[i % 2], f"{i}.jpg")
            file.parent.mkdir(exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((320, 240)).save(file)
        rescue("memory-augmentation", image_learner, folder, 1500)


def copying() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rescue("memory-copying", path_learner, folder, 1400)


# Speed


def compute(seconds: float) -> None:
    "A fixed amount of work for one core, which holds the interpreter's lock as Python code does."
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Timed:
    "A dataset for which making a batch of 8 calls `work(seconds)`."

    def __init__(self, batches: int, work: Callable, seconds: float) -> None:
        self.n, self.work, self.seconds = 8 * batches, work, seconds

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, i: int) -> tuple:
        if i % 8 == 0:
            self.work(self.seconds)
        return torch.ones(1), torch.ones(1)


class Pace(Callback):
    "Makes each step call `work(seconds)`, and records each epoch's time and workers."

    order = 100

    def __init__(self, work: Callable, seconds: float) -> None:
        self.work, self.seconds, self.epochs = work, seconds, []

    def before_epoch(self) -> None:
        self.start = time.perf_counter()

    def after_step(self) -> None:
        self.work(self.seconds)

    def after_epoch(self) -> None:
        self.epochs.append((time.perf_counter() - self.start, self.dls.train.fake_l.num_workers))


def timed_fit(
    dataset: Timed, step: tuple, workers: int, epochs: int, cbs: Sequence[Callback] = (), valid_workers: int = 0
) -> list[tuple[float, int]]:
    valid = TfmdDL(Timed(2, compute, 0), bs=8, num_workers=valid_workers)
    dls = DataLoaders(TfmdDL(dataset, bs=8, num_workers=workers), valid)
    learn = quiet_learner(dls, nn.Linear(1, 1), nn.MSELoss(), None, [Pace(*step), *cbs])
    learn.fit(epochs)
    return learn.pace.epochs


def tune(dataset: Timed, step: tuple, counts: Sequence[int]) -> tuple[dict, dict]:
    timed_fit(Timed(4, compute, 0), step, 1, 1)  # the first fit of a process imports and compiles
    fixed = {n: timed_fit(dataset, step, n, 1)[0][0] for n in counts}
    return fixed, {n: timed_fit(dataset, step, n, 3, [MemoryGuard(max_workers=8)]) for n in (0, 8)}


def speed() -> None:
    loads = {
        "30 ms of computing": (Timed(60, compute, 0.03), (time.sleep, 0.01), (0, 1, 2, 4, 8)),
        "40 ms of waiting": (Timed(60, time.sleep, 0.04), (time.sleep, 0.01), (0, 2, 3, 4, 8)),
    }
    fixed_rows, rows = [], []
    for name, case in loads.items():
        fixed, guarded = run_fresh(tune, *case, interval=RARELY).value
        best = min(fixed.values())
        fewest = min(n for n, seconds in fixed.items() if seconds <= 1.1 * best)
        fixed_rows.append([name, ", ".join(f"{n}: {seconds:.2f}" for n, seconds in fixed.items()), fewest])
        for start, epochs in guarded.items():
            seconds, course = epochs[-1][0], ", ".join(str(n) for _, n in epochs)
            rows.append([name, start, course, f"{seconds:.2f}", f"{seconds / best - 1:+.0%}"])
    header = ["Loading a batch", "Workers: seconds an epoch", "Fewest within 10% of the best"]
    publish("memory-fixed-workers", header, fixed_rows)
    header = ["Loading a batch", "Workers asked for", "Workers by epoch", "Third epoch (s)", "Against the best"]
    publish("memory-speed", header, rows)


class Bursty(Timed):
    "Every fifteenth batch takes `seconds`."

    def __getitem__(self, i: int) -> tuple:
        if i % (8 * 15) == 8 * 14:
            self.work(self.seconds)
        return torch.ones(1), torch.ones(1)


def late_epochs(dataset: Timed, step: tuple, workers: int, share: float | None) -> tuple[float, float, str]:
    "The seconds of a stock and a guarded fit's late epochs. The fit's own peak is `share` of the limit, if given."
    watcher = MemoryGuard(adapt=False)
    timed_fit(dataset, step, workers, 1, [watcher])  # the first fit of a process also imports and compiles
    stock = timed_fit(dataset, step, workers, 2)
    guarded = timed_fit(dataset, step, workers, 4, [MemoryGuard(share and int(watcher.history.mem.max() / share))])
    course = ", ".join(str(n) for _, n in guarded)
    return mean(seconds for seconds, _ in stock), mean(seconds for seconds, _ in guarded[2:]), course


def never_slower() -> None:
    loads = {
        "Bursty: one batch in 15 waits 0.25 s": (Bursty(60, time.sleep, 0.25), (time.sleep, 0.02), 8, None),
        "Model-bound: 2 ms of computing": (Timed(60, compute, 0.002), (time.sleep, 0.02), 4, None),
        "40 ms of waiting, at 92% of the limit": (Timed(60, time.sleep, 0.04), (time.sleep, 0.02), 2, 0.92),
    }
    rows = []
    for name, case in loads.items():
        stock, guarded, course = run_fresh(late_epochs, *case, interval=RARELY).value
        cost = guarded / stock - 1
        rows.append([name, case[2], course, f"{stock:.2f}", f"{guarded:.2f}", f"{cost:+.1%}"])
    header = ["Loader", "Workers asked for", "Workers by epoch", "Stock fastai (s)", "`MemoryGuard` (s)", "Cost"]
    publish("memory-never-slower", header, rows)


def fit_times(workers: int, n_batches: int, share: float | None) -> tuple[list[float], list[float]]:
    "The seconds of stock and of guarded fits, taken in turns. A fit's own peak is `share` of the limit, if given."
    step, times, watcher = (compute, 0.02), {False: [], True: []}, MemoryGuard(adapt=False)
    timed_fit(Timed(20, compute, 0), step, workers, 1, [watcher])
    limit = share and int(watcher.history.mem.max() / share)
    for guarded in (False, True, True, False):
        start = time.perf_counter()
        cbs = [MemoryGuard(limit, min_workers=workers)] if guarded else []  # it must not win by dropping a worker
        timed_fit(Timed(n_batches, compute, 0.002), step, workers, 1, cbs, valid_workers=workers)
        times[guarded].append(time.perf_counter() - start)
    return times[False], times[True]


def overhead() -> None:
    rows = []
    for name, (workers, n_batches, share) in {"Healthy": (2, 450, None), "At 94% of the limit": (0, 200, 0.94)}.items():
        stock, guarded = run_fresh(fit_times, workers, n_batches, share, interval=RARELY).value
        times = [", ".join(f"{seconds:.2f}" for seconds in fits) for fits in (stock, guarded)]
        rows.append([name, workers, n_batches, *times, f"{mean(guarded) / mean(stock) - 1:+.1%}"])
    publish("memory-overhead", ["Fit", "Workers", "Batches", "Stock fastai (s)", "`MemoryGuard` (s)", "Cost"], rows)


# Growth from epoch to epoch


class Creep(Callback):
    "Keeps 1 MB of every training batch, and leaves the epoch's number in a file."

    def before_fit(self) -> None:
        self.kept = []

    def before_epoch(self) -> None:
        (self.path / "epoch").write_text(str(self.epoch))

    def after_step(self) -> None:
        self.kept.append(torch.ones(MB // 4))
        time.sleep(0.01)


def creeping_fit(folder: str, limit_mb: int | None) -> str:
    dls = DataLoaders(*(TfmdDL(Timed(n, compute, 0), bs=8, num_workers=2) for n in (60, 2)))
    guard = [MemoryGuard(limit_mb * MB, log="log.csv")] if limit_mb else []
    try:
        quiet_learner(dls, nn.Linear(1, 1), nn.MSELoss(), folder, [Creep(), *guard]).fit(30)
    except MemoryBudgetError as error:
        return "`MemoryBudgetError`" + (" and a checkpoint" if error.checkpoint else "")
    return "finished"


def creep(limit_mb: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ends = []
        for limit in (None, limit_mb):
            run = run_fresh(creeping_fit, folder, limit, limit_mb=limit_mb, interval=CLOSELY)
            ends.append((run.value or "ended by the watchdog", int(Path(folder, "epoch").read_text())))
        log = pd.read_csv(Path(folder, "log.csv"), keep_default_na=False)
    forecasts = ((row.epoch, re.search(r"the limit in epoch (\d+)", row.note)) for row in log.itertuples())
    said, named = next(((epoch, found[1]) for epoch, found in forecasts if found), (None, None))
    warning = "none" if said is None else f"after epoch {said}, naming epoch {named}"
    rows = [["stock fastai", *ends[0], "none"], ["`MemoryGuard`", *ends[1], warning]]
    publish("memory-creep", ["Fit", "Outcome", "In epoch", "Forecast"], rows)


# Packed items


def added_by_workers() -> int:
    "What the family holds beyond what this process would hold alone."
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(held_bytes(process.pid) for process in family) - proc_bytes("/proc/self/status", "RssAnon", "RssShmem")


def walk_paths(packed: bool, workers: int = 2) -> tuple[float, float, float]:
    items = paths(1_000_000)  # it stays alive, as it does in most scripts
    dl = TfmdDL(Datasets(items, [[number]]), bs=2000, shuffle=True, num_workers=workers)
    with Meter() as packing:
        if packed:
            pack_items(dl)
    looks = range(len(dl) - 5 * workers, 0, -200)  # the last comes before any worker has ended
    with Meter() as epoch:
        added = max(added_by_workers() for i, _ in enumerate(dl) if i in looks)
    return added / workers / MB, packing.seconds, epoch.seconds


def packing() -> None:
    stock, packed = (run_fresh(walk_paths, packed, interval=RARELY).value for packed in (False, True))
    rows = [
        ["stock fastai", f"{stock[0]:.0f}", "", f"{stock[2]:.0f}"],
        ["`pack_items`", *(f"{figure:.0f}" for figure in packed)],
    ]
    publish("memory-packing", ["Items", "A worker adds (MB)", "Packing (s)", "Epoch (s)"], rows)


if __name__ == "__main__":
    run_sections(__doc__, augmentation, copying, speed, never_slower, creep, packing, overhead)
