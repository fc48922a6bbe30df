"""The language model's and the classifier's loaders: speed beside the alternatives, and memory at 20M documents."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from statistics import median

import numpy as np
import psutil
import torch
from fastai.text.data import LMDataLoader
from harness import MB, Meter, proc_bytes, publish, run_fresh, run_sections
from text_data import DATA, batches_a_second, random_store, warm

from fastai_memsafe.all import LazyLMDataLoader, LazyTextDataLoaders, TokenStore

BS, SEQ_LEN = 64, 72
FAST, LARGE = (1_000_000, 250), (20_000_000, 80)  # Documents, and their mean length
SECONDS, ROUNDS = 1, 3
LARGE_SECONDS = 8


def lazy(store: TokenStore) -> Iterable:
    return LazyLMDataLoader(store, bs=BS, seq_len=SEQ_LEN, shuffle=True)


def stock(store: TokenStore) -> Iterable:
    lens = store.lens.tolist()
    docs = list(torch.from_numpy(np.load(store.path / "tokens.npy").astype(np.int64)).split(lens))
    return LMDataLoader(docs, lens=lens, bs=BS, seq_len=SEQ_LEN, shuffle=True)


def memmap_loop(store: TokenStore) -> Iterator:
    "The tokens are a plain view, which is several times faster to index than a memmap."
    tokens, random = np.asarray(np.load(store.path / "tokens.npy", mmap_mode="r")), np.random.default_rng(0)
    tokens.sum()  # maps every page before the clock starts
    while True:
        starts = random.integers(len(tokens) - SEQ_LEN, size=BS).tolist()
        rows = torch.from_numpy(np.array([tokens[i : i + SEQ_LEN + 1] for i in starts], np.int64))
        yield rows[:, :-1], rows[:, 1:]


def hugging_face(store: TokenStore) -> Iterator:
    "Windows that were cut beforehand, as the library's own language-model examples do."
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    if not (folder := DATA / f"hugging-face-{store.id}").exists():
        tokens = np.load(store.path / "tokens.npy")
        windows = pyarrow.FixedSizeListArray.from_arrays(tokens[: -(len(tokens) % (SEQ_LEN + 1)) or None], SEQ_LEN + 1)
        datasets.Dataset(pyarrow.table({"ids": windows})).save_to_disk(folder)
    for batch in datasets.load_from_disk(folder).with_format("numpy").shuffle(0, keep_in_memory=True).iter(BS):
        rows = torch.from_numpy(batch["ids"].astype(np.int64, copy=False))
        yield rows[:, :-1], rows[:, 1:]


def lit_data(store: TokenStore) -> Iterator:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming.cache import Cache

    if not (folder := DATA / f"litdata-{store.id}").joinpath("index.json").exists():
        folder.mkdir(exist_ok=True)
        cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
        for i, part in enumerate(np.array_split(np.load(store.path / "tokens.npy"), 1000)):
            cache[i] = part
        cache.done()
        cache.merge()
    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(SEQ_LEN + 1), shuffle=True)
    for rows in StreamingDataLoader(dataset, batch_size=BS):
        rows = rows.long()
        yield rows[:, :-1], rows[:, 1:]


def tokens_a_second(make_loader: Callable) -> float:
    "The median rate after the first batch, so that no loader pays for its set-up."
    batches = iter(make_loader(warm(random_store(*FAST))))
    assert next(batches)[0].shape == (BS, SEQ_LEN)
    return median(batches_a_second(batches, SECONDS) for _ in range(ROUNDS)) * BS * SEQ_LEN


def million_tokens_a_second(makers: list[Callable]) -> list[float]:
    return [tokens_a_second(make) / 1e6 for make in makers]


def speed() -> None:
    names = {
        lazy: "`LazyLMDataLoader`",
        hugging_face: "Hugging Face datasets",
        lit_data: "litdata",
        memmap_loop: "A loop over a memory map",
        stock: "`LMDataLoader`, tensors in RAM",  # last, so that no other loader's garbage collection meets its tensors
    }
    rates = dict(zip(names, run_fresh(million_tokens_a_second, list(names)).value, strict=True))
    ours = rates.pop(lazy)
    rows = [[names[lazy], f"{ours:.1f}", ""]]
    rows += [[names[make], f"{rate:.1f}", f"{ours / rate:.1f}×"] for make, rate in rates.items()]
    publish("text-speed", ["Shuffled batches", "Million tokens/s", "Ours is"], rows)


def large_pass(cold: bool) -> tuple[float, float, float]:
    "The RSS that a shuffled epoch adds as it begins, the seconds to its first batch, and its tokens a second."
    store = warm(random_store(*LARGE))
    for name in store.manifest["files"] if cold else ():
        with (store.path / name).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with Meter() as meter:
        start = time.perf_counter()
        dls = LazyTextDataLoaders.from_store(store.path, valid_pct=0.01, bs=BS, seq_len=SEQ_LEN)
        next(batches := iter(dls.train))
        first = time.perf_counter() - start
        rate = batches_a_second(batches, LARGE_SECONDS) * BS * SEQ_LEN
    return meter.added_mb, first, rate


def worker_mb() -> float:
    "The memory that only the worker holds, at its highest over 5,000 batches."
    dls = LazyTextDataLoaders.from_store(random_store(*LARGE), valid_pct=0.01, bs=BS, seq_len=SEQ_LEN, num_workers=1)
    peak = 0
    for number, _ in enumerate(islice(dls.train, 5000)):
        if number % 100 == 0:
            (worker,) = psutil.Process().children()
            peak = max(peak, proc_bytes(f"/proc/{worker.pid}/smaps_rollup", "Private_Dirty"))
    return peak / MB


def classifier_bytes() -> float:
    "The RSS added for each document, up to the first batch of a shuffled and of a sorted epoch."
    store = random_store(*LARGE)
    labels = (np.arange(len(store)) % 5).astype(np.uint8)
    with Meter() as meter:
        dls = LazyTextDataLoaders.from_store(store, labels, valid_pct=0.01, num_workers=0)
        dls.train.one_batch()
        dls.train.new(shuffle=False).one_batch()
    return meter.added_mb * MB / len(store)


def memory() -> None:
    rows = []
    for name, cold in [("warm", False), ("cold", True)]:
        added, first, rate = run_fresh(large_pass, cold, interval=2).value
        figures = f"first batch after {first:.1f} s, then {rate / 1e6:.1f} million tokens/s"
        rows.append([f"Language model, {name} page cache", f"{added:.0f} MB", figures])
    rows.append(["One worker", f"{run_fresh(worker_mb).value:.0f} MB", ""])
    rows.append(["Classifier", f"{run_fresh(classifier_bytes).value:.1f} bytes a document", ""])
    publish("text-memory", ["20 million documents, 3 GB", "Memory added", "Speed"], rows)


def added_mb(route: str, n_docs: int) -> float:
    "The RSS that a shuffled loader adds up to its tenth batch. Both read the same store and are given its lengths."
    store = random_store(n_docs, LARGE[1])
    lens = store.lens.tolist() if route == "stock" else None
    with Meter() as meter:
        dl = lazy(store) if lens is None else LMDataLoader(store, lens=lens, bs=BS, seq_len=SEQ_LEN, shuffle=True)
        list(islice(dl, 10))
    return meter.added_mb


if __name__ == "__main__":
    run_sections(__doc__, speed, memory)
