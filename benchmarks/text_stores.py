"""Appending, shards, foreign files and Dask. Everything that is made is deleted again."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pandas as pd
import psutil
from fastai.text.core import BaseTokenizer, SpacyTokenizer
from harness import MB, Meter, publish, run_fresh, run_sections
from text_data import DATA, VOCAB

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore

APPEND_FILE_MB = 8
N_APPENDS = 30  # and ten times as many
COMPARED_ROWS = (250_000, 2_500_000)
N_SHARDS = 1000
BIN_MB = 4096
DASK_MB = 400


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


def _serve(path: Path) -> tuple[float, int, float]:
    before = psutil.Process().num_fds()
    speeds = []
    with Meter() as meter:
        loader = LazyTextDataLoaders.from_store(path, valid_pct=0.01, seed=0, bs=64).train
        for _ in range(5):
            start = time.perf_counter()
            speeds.append(sum(1 for _ in loader) / (time.perf_counter() - start))
    return max(speeds), psutil.Process().num_fds() - before, meter.added_mb


def shards() -> None:
    random = np.random.default_rng(0)
    docs = [random.integers(1000, size=size) for size in random.integers(50, 450, 20 * N_SHARDS)]
    with scratch() as folder:
        TokenStore.from_ids(docs, folder / "one", VOCAB[:1000])
        for start in range(0, len(docs), 20):
            TokenStore.from_ids(docs[start : start + 20], folder / "many", VOCAB[:1000], append=True)
        one, many = (run_fresh(_serve, folder / name).value for name in ("one", "many"))
    rows = [
        [f"{n_appends:,}", f"{speed:,.0f}", f"{speed / one[0]:.0%}", n_fds, f"{mb:.0f} MB"]
        for n_appends, (speed, n_fds, mb) in ((1, one), (N_SHARDS, many))
    ]
    publish("store-shards", ["Appends", "Batches a second", "Speed", "Descriptors", "Memory"], rows)


def _index(folder: Path) -> tuple[int, float, float]:
    with Meter() as meter:
        store = TokenStore.from_bin(folder / "train.bin", folder / "index", vocab=VOCAB, eos_id=0)
    return len(store), meter.seconds, meter.added_mb


def foreign() -> None:
    random = np.random.default_rng(0)
    block = random.integers(1, len(VOCAB), 8 * MB, np.uint16) * (random.random(8 * MB) > 1 / 500)
    with scratch() as folder:
        with (folder / "train.bin").open("wb") as file:
            for _ in range(BIN_MB // 16):
                file.write(block.data)
        n_docs, seconds, mb = run_fresh(_index, folder).value
    row = [f"{BIN_MB:,} MB", f"{n_docs:,}", f"{seconds:.0f} s", f"{mb:.0f} MB"]
    publish("store-bin", ["File", "Documents", "Time", "Memory"], [row])


def _hold_cluster(pipe: Any, n_workers: int) -> None:
    import dask
    from distributed import LocalCluster

    dask.config.set({"distributed.worker.multiprocessing-method": "fork"})
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=n_workers, **options) as cluster:
        pipe.send(cluster.scheduler_address)
        pipe.recv()


def _on_cluster(folder: Path, n_workers: int) -> tuple[float, float]:
    from distributed import Client

    near, far = multiprocessing.Pipe()
    cluster = multiprocessing.get_context("fork").Process(target=_hold_cluster, args=(far, n_workers))
    cluster.start()
    try:
        with Client(near.recv()) as client, redirect_stdout(None):
            tok = SpacyTokenizer()
            build(f"{folder}/first/*.jsonl", folder / f"first-{n_workers}", tok, executor=client)
            before = time.process_time()
            seconds = build(f"{folder}/texts/*.jsonl", folder / f"store-{n_workers}", tok, executor=client)
            return seconds, (time.process_time() - before) / seconds
    finally:
        near.send(None)
        cluster.join()


def _without_cluster(folder: Path, n_workers: int) -> float:
    with redirect_stdout(None):
        return build(f"{folder}/texts/*.jsonl", folder / f"local-{n_workers}", SpacyTokenizer(), n_workers=n_workers)


def dask() -> None:
    with scratch() as folder:
        write_corpus(folder / "first", range(4), 0.5)
        write_corpus(folder / "texts", range(8), DASK_MB / 8)
        one, two = (run_fresh(_on_cluster, folder, n_workers).value for n_workers in (1, 2))
        local = [run_fresh(_without_cluster, folder, n_workers).value for n_workers in (1, 2)]
    rows = [
        [f"{n_workers} of Dask's", f"{seconds:.1f} s", f"{one[0] / seconds:.2f}", f"{share:.1%}"]
        for n_workers, (seconds, share) in ((1, one), (2, two))
    ]
    rows += [[f"{n} local", f"{seconds:.1f} s", f"{local[0] / seconds:.2f}", ""] for n, seconds in enumerate(local, 1)]
    publish("store-dask", ["Workers", f"{DASK_MB} MB", "Speed-up", "Caller's share of a core"], rows)


if __name__ == "__main__":
    run_sections(__doc__, append, appends, compare, shards, foreign, dask)
