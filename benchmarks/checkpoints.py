"""Checkpoints and the runner: kills, edits, finding a fit, the cost of saving, and a script that leaks."""

import io
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from fastai.basics import Callback, CancelFitException, CrossEntropyLossFlat, DataLoader, DataLoaders, Learner
from fastai.vision.data import ImageDataLoaders
from harness import MB, Meter, held_bytes, publish, run_fresh, run_sections
from PIL import Image
from text_data import DATA
from torch import nn
from torchvision.models import resnet18

from fastai_memsafe.all import Checkpoints
from fastai_memsafe.memory.measure.monitor import free_memory

sys.path.append(str(Path(__file__).parents[1] / "tests" / "checkpoints"))
import checkpoint_jobs as jobs
import test_checkpoints_search as search

SCRIPTS = {
    "Vision: `lr_find` and `fine_tune`": jobs.vision,
    "Tabular": jobs.tabular,
    "Language model": jobs.language_model,
    "Language model on two ranks": jobs.on_ranks,
}
KILLS = 5  # For each script
EDITS = 26  # Each kind of edit, for two kinds of learner
FILES = 1_000_000
ROUNDS, BATCHES = 11, 200
ROOM_MB = 200


def _prepare() -> None:
    sys.stdout = io.StringIO()
    torch.set_num_threads(1)  # as in the runs that are killed, or the last bits would differ


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(2, multiprocessing.get_context("fork"), _prepare)


def _unstopped(job: Callable) -> tuple[dict, float]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        expected = jobs.run(job, Path(folder))
        assert isinstance(expected, dict), expected
        return expected, time.perf_counter() - began


def _killed_once(job: Callable, seconds: float, seed: int) -> tuple[Any, bool]:
    "The outcome of `job` after a kill within its first `seconds`, and whether the kill found a checkpoint."
    draws = random.Random(seed)
    while True:
        with tempfile.TemporaryDirectory() as folder:
            options = {"every": draws.randint(1, 3), "kill_after": draws.uniform(0, seconds)}
            if jobs.run(job, Path(folder), **options) == -signal.SIGKILL:  # or else it finished first
                had_checkpoint = any(Path(folder).glob("checkpoints/fit-*.pt"))
                return jobs.run(job, Path(folder), workers=draws.choice([0, 0, 1, 2])), had_checkpoint


def kills() -> None:
    rows = []
    with _pool() as pool:
        for name, job in SCRIPTS.items():
            (expected, seconds), (again, _) = pool.map(_unstopped, [job] * 2)
            assert again == expected
            found = list(pool.map(_killed_once, [job] * KILLS, [seconds] * KILLS, range(KILLS)))
            n_same = sum(outcome == expected for outcome, _ in found)
            rows.append([name, KILLS, sum(had for _, had in found), n_same])
    publish("checkpoint-kills", ["Script", "Kills", "After a checkpoint", "Identical results"], rows)


def edits() -> None:
    "The tests' property, on more seeds. A wrong result, or training that is repeated, raises."
    with _pool() as pool:
        list(pool.map(_edited_once, range(EDITS)))
    changes = sum(bool(search.drawn(seed)[2].keys() & search.CHANGES.keys()) for seed in range(EDITS))
    rows = [["Changes the result", changes, changes], ["Is harmless, or there is none", *[EDITS - changes] * 2]]
    publish("checkpoint-edits", ["The edit", "Scripts", "Equal to a fresh run"], rows)


def _edited_once(seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            search.check_second_run(seed, Path(folder))
        except AssertionError as error:
            error.add_note(f"Seed {seed}: {search.drawn(seed)}")
            raise


def _learner(dls: DataLoaders, model: nn.Module, folder: str, *cbs: Callback) -> Learner:
    learn = Learner(dls, model, loss_func=CrossEntropyLossFlat(), path=folder, cbs=list(cbs))
    learn.logger = lambda row: None
    return learn.remove_cb(learn.progress)


def _labelled_files(n_files: int) -> Path:
    "Links to a few small images, in a folder for each of 100 classes."
    root = DATA / f"labelled-{n_files}"
    if not (root / "made").exists():
        for number in range(n_files):
            folder = root / f"class-{number % 100}"
            if number < 100:
                folder.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / "first.png")
            else:
                with suppress(FileExistsError):  # of a run that was cut off
                    os.link(f"{folder}/first.png", f"{folder}/{number}.png")
        (root / "made").touch()
    return root


class _Recognised(Callback):
    "Ends the measurement, and the fit, as the fit begins."

    def before_fit(self) -> None:
        self.meter.__exit__()
        raise CancelFitException


def _recognise(root: Path) -> tuple[Meter, Meter]:
    with Meter() as stock:
        dls = ImageDataLoaders.from_folder(root, valid_pct=0.2, seed=1, num_workers=0, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        learn = _learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(192, 100)), folder, Checkpoints(), _Recognised())
        learn.create_opt()
        free_memory()  # or the peak would hide in what making the loaders left free
        learn.meter = Meter().__enter__()
        learn.fit(1)
    return stock, learn.meter


def _sweep_seconds(n_fits: int) -> float:
    dls = _random_dls(2, 2, 4)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        _learner(dls, nn.Linear(4, 2), folder, Checkpoints("warm-up")).fit(1)
        with Meter() as meter:
            for number in range(n_fits):
                _learner(dls, nn.Linear(4, 2), folder, Checkpoints()).fit(1, 1 / (number + 1))
    return meter.seconds


def finding() -> None:
    meters = run_fresh(_recognise, _labelled_files(FILES)).value
    names = ["`ImageDataLoaders.from_folder`", "Recognising the fit"]
    rows = [[name, f"{one.seconds:.1f} s", f"{one.added_mb:.0f} MB"] for name, one in zip(names, meters, strict=True)]
    publish("checkpoint-recognising", [f"{FILES:,} labelled files", "Time", "Added memory"], rows)
    rows = [[n_fits, f"{run_fresh(_sweep_seconds, n_fits).value:.1f} s"] for n_fits in (10, 100)]
    publish("checkpoint-many-fits", ["Fits in one folder", "Time"], rows)


def _random_dls(n_batches: int, bs: int, *shape: int) -> DataLoaders:
    rows = [(x, 0) for x in torch.randn(n_batches * bs, *shape)]
    return DataLoaders(DataLoader(rows, bs=bs, shuffle=True), DataLoader(rows[:bs], bs=bs), device="cpu")


class _Stopwatch(Callback):
    "Notes when each training batch begins. With `saves`, the fit is saved after the second, and that is measured."

    def __init__(self, saves: bool = False) -> None:
        self.saves = saves

    def before_fit(self) -> None:
        self.learn.starts = []

    def before_batch(self) -> None:
        if self.training:
            self.starts.append(time.perf_counter())
        if self.training and self.saves and self.iter == 2:
            self.meter.__exit__()

    def after_batch(self) -> None:
        if self.training and self.saves and self.iter == 1:
            signal.raise_signal(signal.SIGUSR1)
            self.learn.meter = Meter().__enter__()


def _batch_seconds(learn: Learner) -> float:
    return median(later - earlier for earlier, later in zip(learn.starts, learn.starts[1:], strict=False))


def _added_to_a_batch() -> float:
    "Measured on a model so small that the difference shows."
    dls, added = _random_dls(BATCHES, 2, 4), []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            pair = [_learner(dls, nn.Linear(4, 2), folder, _Stopwatch(), *cbs) for cbs in ([], [Checkpoints()])]
            for learn in pair:
                learn.fit(1)
        added.append(_batch_seconds(pair[1]) - _batch_seconds(pair[0]))
    return median(added)


def _resnet_save() -> tuple[float, float, float]:
    "The seconds of a batch and of a save, and the MB that the save adds."
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        learn = _learner(_random_dls(8, 16, 3, 64, 64), resnet18(), folder, _Stopwatch(saves=True), Checkpoints())
        learn.fit(1)
    return _batch_seconds(learn), learn.meter.seconds, learn.meter.added_mb


def cost() -> None:
    added = run_fresh(_added_to_a_batch).value
    batch, save, save_mb = run_fresh(_resnet_save).value
    rows = [
        ["Added to each batch", f"{added * 1000:.2f} ms"],
        ["One save of a ResNet-18 with Adam", f"{save:.2f} s"],
        ["Memory that the save adds", f"{save_mb:.1f} MB"],
        ["A batch of that model, for comparison", f"{batch * 1000:.0f} ms"],
    ]
    publish("checkpoint-cost", ["", "Cost"], rows)


_LEAKS = """
import sys, time
from fastai.basics import *

KEPT = []

class Leaks(Learner):
    def _step(self):
        super()._step()
        KEPT.append(b"x" * int(sys.argv[1]))
        print("items", self.epoch, *self.x.int().flatten().tolist(), flush=True)
        time.sleep(0.02)

rows = [(tensor([float(i)]), tensor([0.0])) for i in range(250)]
train, valid = ([rows[i] for i in split] for split in RandomSplitter()(rows))
dls = DataLoaders(DataLoader(train, bs=2, shuffle=True), DataLoader(valid, bs=2))
learn = Leaks(dls, nn.Linear(1, 1), MSELossFlat())
learn.fit(3)
print("weights", [p.tolist() for p in learn.model.parameters()])
"""
_LEAKY_BATCHES = 300


def _run_script(leak: int, *options: str) -> tuple[int, float, list[str]]:
    "The exit status, the peak in MB and the lines of output, for a script that keeps `leak` bytes of each batch."
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w+") as output:
        Path(folder, "train.py").write_text(_LEAKS)
        command = [
            sys.executable,
            "-c",
            "import sys; from fastai_memsafe.cli import main; sys.exit(main())",
            "run",
        ]
        runner = psutil.Popen([*command, *options, "train.py", str(leak)], cwd=folder, stdout=output, stderr=output)
        peak = 0
        while runner.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(held_bytes(child.pid) for child in runner.children(recursive=True)))
            time.sleep(0.05)
        output.seek(0)
        return runner.returncode, peak / MB, output.read().splitlines()


def leaking_script() -> None:
    _, healthy_mb, healthy = _run_script(0)
    limit_mb = round(healthy_mb) + ROOM_MB
    status, peak_mb, lines = _run_script(3 * ROOM_MB * MB // _LEAKY_BATCHES, "--limit", f"{limit_mb}MB")
    ours, expected = ([line for line in run if line.startswith(("items", "weights"))] for run in (lines, healthy))
    seen = [(words[1], item) for words in map(str.split, ours) if words[0] == "items" for item in words[2:]]
    once = len(seen) == len(set(seen)) == 2 * _LEAKY_BATCHES
    rows = [
        ["Exit status", status],
        ["Restarts", sum("starting it again" in line for line in lines)],
        ["Peak memory", f"{peak_mb:.0f} MB"],
        ["Each item once an epoch", "yes" if once else "no"],
        ["The batches and weights of a run without the leak", "yes" if ours == expected else "no"],
    ]
    publish("runner-leak", [f"{3 * ROOM_MB} MB leak, with {ROOM_MB} MB of room", "Result"], rows)


if __name__ == "__main__":
    run_sections(__doc__, finding, cost, kills, edits, leaking_script)
