"""The transformer loaders: speed beside Hugging Face datasets and nanoGPT's loop, and memory at 20M documents."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
from harness import Meter, publish, run_fresh, run_sections
from text_data import DATA, VOCAB, random_store, warm

from fastai_memsafe.text.store.token_store import TokenStore
from fastai_memsafe.text.transformer.loaders import LazyTransformerDataLoaders

BS, MAX_LEN = 32, 512
FAST, LARGE = (1_000_000, 250), (20_000_000, 80)  # Documents, and their mean length
SECONDS, ROUNDS = 1.5, 3
PEER_ROWS = 100_000  # The windows that are packed for Hugging Face datasets


def tokenizer(task: str) -> Any:
    "A tokenizer of the stores' made-up words, like GPT-2's for a causal model and like BERT's otherwise."
    from tokenizers import Tokenizer, models, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCAB)}, "w0"))
    if task == "causal":
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0")
    backend.post_processor = processors.TemplateProcessing("w1 $A w2", special_tokens=[("w1", 1), ("w2", 2)])
    names = {"pad_token": "w0", "cls_token": "w1", "sep_token": "w2", "mask_token": "w3"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def loaders(store: Any, tok: Any, task: str) -> LazyTransformerDataLoaders:
    split = {} if task == "embed" else {"valid_pct": 0.01, "seed": 0}
    return LazyTransformerDataLoaders.from_store(store, tok, task=task, max_len=MAX_LEN, bs=BS, **split)


def ours(store: TokenStore, task: str) -> Iterable:
    return loaders(store, tokenizer(task), task).train


def nano_gpt(store: TokenStore, task: str) -> Iterator:
    "As nanoGPT does it: the file is mapped anew for each batch, and the rows begin at random places."
    file = store.path / "tokens.npy"
    header = np.load(file, mmap_mode="r").offset
    while True:
        tokens = np.memmap(file, np.uint16, "r", header)
        starts = torch.randint(len(tokens) - MAX_LEN, (BS,))
        yield [
            torch.stack([torch.from_numpy(tokens[i : i + MAX_LEN].astype(np.int64)) for i in firsts])
            for firsts in (starts, starts + 1)
        ]


def hugging_face(store: TokenStore, task: str) -> Iterable:
    "Rows that were packed beforehand, through a shuffling `DataLoader`, as in the library's own examples."
    import datasets
    import pyarrow
    from transformers import DataCollatorForLanguageModeling

    datasets.disable_progress_bars()
    if not (folder := DATA / f"packed-{store.id}-{PEER_ROWS}x{MAX_LEN}").exists():
        ids = store.tokens.read(0, PEER_ROWS * MAX_LEN).astype(np.int32)
        rows = pyarrow.FixedSizeListArray.from_arrays(ids, MAX_LEN)
        datasets.Dataset(pyarrow.table({"input_ids": rows})).save_to_disk(folder)
    collate = DataCollatorForLanguageModeling(tokenizer(task)) if task == "masked" else None
    dataset = datasets.load_from_disk(folder)
    dataset = dataset if collate else dataset.with_format("torch")
    return torch.utils.data.DataLoader(dataset, BS, shuffle=True, collate_fn=collate)


def tokens_a_second(loader: Iterable) -> float:
    "The rate after the first batch, so that no loader pays for its set-up."
    next(batches := iter(loader))
    n_batches, start = 0, time.perf_counter()
    for _ in batches:
        n_batches += 1
        if (elapsed := time.perf_counter() - start) > SECONDS:
            break
    return n_batches * BS * MAX_LEN / elapsed


PEERS: list[tuple[str, Callable, str]] = [
    ("causal", hugging_face, "Hugging Face datasets, packed rows"),
    ("causal", nano_gpt, "nanoGPT's memmap loop"),
    ("masked", hugging_face, "datasets with `DataCollatorForLanguageModeling`"),
]


def rates() -> dict[tuple[str, str], float]:
    "Million tokens a second for each loader and task: the median of rounds in which they take turns."
    store = warm(random_store(*FAST))
    entrants = [(task, ours) for task in ("causal", "masked")] + [(task, make) for task, make, _ in PEERS]
    rounds = [[tokens_a_second(make(store, task)) for task, make in entrants] for _ in range(ROUNDS)]
    found = zip(entrants, zip(*rounds, strict=True), strict=True)
    return {(task, make.__name__): median(values) / 1e6 for (task, make), values in found}


def speed() -> None:
    found, rows = run_fresh(rates).value, []
    for task, make, name in PEERS:
        own, peer = found[task, "ours"], found[task, make.__name__]
        rows.append([task, name, f"{peer:.1f}", f"{own:.1f}", f"{own / peer:.1f}×"])
    header = ["Task", "Peer", "Its million tokens/s", "Ours", "Ours is"]
    publish("transformer-speed", header, rows)


def large_pass(task: str) -> tuple[float, float, float]:
    "The RSS added up to batch 2,000, the seconds to the first batch, and those to resume at 90% of an epoch."
    path, tok = warm(random_store(*LARGE)).path, tokenizer(task)
    with Meter() as meter:
        start = time.perf_counter()
        dl = loaders(path, tok, task).train
        next(batches := iter(dl))
        first = time.perf_counter() - start
        sum(1 for _ in islice(batches, 2000))
    state = dl.state_dict() | {"done": len(dl) * 9 // 10}
    start = time.perf_counter()
    dl = loaders(path, tok, task).train
    dl.load_state_dict(state)
    next(iter(dl))
    return meter.added_mb, first, time.perf_counter() - start


def memory() -> None:
    rows = []
    for task in ("causal", "masked", "embed"):
        loaders(random_store(*LARGE), tokenizer(task), task)  # makes the one pass over a new store
        added, first, resumed = run_fresh(large_pass, task).value
        rows.append([task, f"{added:.0f} MB", f"{first:.2f} s", f"{resumed:.2f} s"])
    header = ["20 million documents", "Memory added", "First batch", "Resuming at 90%"]
    publish("transformer-memory", header, rows)


if __name__ == "__main__":
    run_sections(__doc__, speed, memory)
