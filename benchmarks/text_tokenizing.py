"""Tokenizing a folder: speed and memory beside `TextDataLoaders.from_folder`."""

import os
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from fastai.text.all import SpacyTokenizer, TextDataLoaders, defaults
from harness import MB, Meter, held_bytes, publish, run_fresh, run_sections, verdict
from text_data import text_folder

from fastai_memsafe.all import LazyTextDataLoaders

WORKERS = 2


def tokenize(route: str, folder: Path) -> tuple[float, float]:
    "The seconds from a folder to its loaders, and the megabytes held before that."
    SpacyTokenizer()  # so that neither pays for importing spaCy
    before, defaults.cpus = held_bytes(os.getpid()) / MB, WORKERS
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, redirect_stdout(None), Meter() as meter:
        if route == "stock":
            TextDataLoaders.from_folder(folder, is_lm=True, valid_pct=0.1)
        else:
            LazyTextDataLoaders.from_folder(folder, is_lm=True, valid_pct=0.1, store=scratch, n_workers=WORKERS)
    return meter.seconds, before


def measure(route: str, copies: int) -> tuple[float, float, float]:
    "The corpus in megabytes, the seconds, and the peak megabytes added by all processes."
    folder = text_folder(copies)
    shutil.rmtree(f"{folder}_tok", ignore_errors=True)  # stock fastai would reuse it
    run = run_fresh(tokenize, route, folder, interval=0.25)
    seconds, before = run.value
    return sum(file.stat().st_size for file in folder.rglob("*.txt")) / MB, seconds, run.peak_mb - before


def tokenizing() -> None:
    stock, ours, tenfold = measure("stock", 1), measure("ours", 1), measure("ours", 10)
    ratio, growth = stock[1] / ours[1], tenfold[2] - ours[2]
    rows = [
        [f"`{name}.from_folder`", f"{size:.0f} MB", f"{seconds:.1f}", f"{added:.0f} MB", target]
        for name, (size, seconds, added), target in [
            ("TextDataLoaders", stock, ""),
            ("LazyTextDataLoaders", ours, f"{ratio:.1f}× as fast; 2×: {verdict(ratio >= 2)}"),
            ("LazyTextDataLoaders", tenfold, f"{growth:+.0f} MB; under 100 MB: {verdict(growth < 100)}"),
        ]
    ]
    publish("text-tokenizing", [f"{WORKERS} workers", "Text", "Seconds", "Memory added", "Target"], rows)


if __name__ == "__main__":
    run_sections(__doc__, tokenizing)
