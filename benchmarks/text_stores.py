"""Appending to a store. Everything that is made is deleted again."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pandas as pd
from fastai.text.core import BaseTokenizer, SpacyTokenizer
from harness import MB, Meter, publish, run_fresh, run_sections
from text_data import DATA, VOCAB

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore

APPEND_FILE_MB = 4
N_APPENDS = 20  # and ten times as many
COMPARED_ROWS = (100_000, 1_000_000)


@contextmanager
def scratch() -> Iterator[Path]:
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder, redirect_stdout(None):
        yield Path(folder)


def write_corpus(folder: Path, numbers: range, file_mb: float) -> str:
    "Write a file for each of `numbers`, and return the pattern that finds them."
    paragraphs = [" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")]
    random = np.random.default_rng(numbers.start)
    texts = ["\n\n".join(paragraphs[i] for i in row) for row in random.integers(len(paragraphs), size=(5000, 24))]
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts]
    n_lines = int(file_mb * MB / np.mean(list(map(len, lines)))) + 1
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"{number:04}.jsonl").write_bytes(b"".join(lines[i] for i in random.integers(5000, size=n_lines)))
    return f"{folder}/*.jsonl"


def build(files: str, store: Path, tok: Any, **options: Any) -> float:
    start = time.perf_counter()
    LazyTextDataLoaders.from_files(files, is_lm=True, valid_pct=0.01, tok_tfm=tok, store=store, **options)
    return time.perf_counter() - start


def append() -> None:
    with scratch() as folder:
        tok = SpacyTokenizer()
        TokenStore.from_texts(["A first text."], folder / "first", tok)
        files = write_corpus(folder / "texts", range(100), APPEND_FILE_MB)
        full = build(files, folder / "store", tok)
        write_corpus(folder / "texts", range(100, 101), APPEND_FILE_MB)
        added = build(files, folder / "store", tok, append=True)
    row = [f"{100 * APPEND_FILE_MB:,} MB", f"{full:.1f} s", f"{added:.2f} s", f"{added / full:.1%}"]
    header = ["Text", "Full build", "Appending 1%", "Share"]
    publish("store-append", header, [row])


def _append_one(kind: str, folder: Path, docs: np.ndarray, number: int) -> float:
    options: dict[str, Any] = {"store": folder / kind, "append": True, "text_vocab": VOCAB[:1000], "n_workers": 0}
    options |= {"ids_col": "ids", "tok_tfm": BaseTokenizer(), "is_lm": True, "valid_pct": 0.1, "seed": 0}
    df = pd.DataFrame({"ids": list(docs)})
    df.to_json(file := folder / f"{number}.jsonl", orient="records", lines=True)
    start = time.process_time()
    if kind == "An iterable":
        TokenStore.from_ids(docs, folder / kind, VOCAB[:1000], append=True)
    elif kind == "A file":
        LazyTextDataLoaders.from_files(file, **options)
    else:
        LazyTextDataLoaders.from_df(df, **options | {"append": "new"})
    return time.process_time() - start


def appends() -> None:
    random, rows = np.random.default_rng(0), []
    for kind in ("An iterable", "A file", "A DataFrame"):
        with scratch() as folder:
            times = [
                _append_one(kind, folder, random.integers(1000, size=(1000, 50)), n) for n in range(10 * N_APPENDS + 1)
            ]
        few, many = sum(times[1 : N_APPENDS + 1]), sum(times[1:])
        rows.append([kind, f"{few:.1f} s", f"{many:.1f} s", f"{many / few:.1f}"])
    publish("store-appends", ["Each append is", f"{N_APPENDS} appends", f"{10 * N_APPENDS} appends", "Ratio"], rows)


def _append_rows(file: Path, numbers: range) -> tuple[int, float, float]:
    with file.open("w") as lines:
        lines.writelines(f"row {number}\n" for number in numbers)
    options = {"tok_tfm": BaseTokenizer(), "rules": [], "text_vocab": ["xxunk", "xxpad", "row"], "n_workers": 0}
    with redirect_stdout(None), Meter() as meter:
        dls = LazyTextDataLoaders.from_files(file, is_lm=True, store=file.parent / "store", append=True, **options)
    return len(dls.store), meter.seconds, meter.added_mb


def compare() -> None:
    rows = []
    for n_rows in COMPARED_ROWS:
        with scratch() as folder:
            _append_rows(folder / "old.txt", range(n_rows))
            n_docs, seconds, mb = run_fresh(_append_rows, folder / "new.txt", range(n_rows + 999, -1, -1)).value
        rows.append([f"{n_rows:,}", f"{n_docs - n_rows:,}", f"{seconds:.1f} s", f"{mb:.0f} MB"])
    publish("store-compare", ["Stored rows", "Found to be new", "Time", "Memory"], rows)


if __name__ == "__main__":
    run_sections(__doc__, appends, compare, append)
