"""The transformer loaders: speed beside Hugging Face datasets, nanoGPT's loop and TRL, and memory on large stores."""

import json
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
from harness import Meter, publish, run_fresh, run_sections
from text_data import DATA, VOCAB, batches_a_second, random_store, warm

from fastai_memsafe.all import LazyTransformerDataLoaders, TokenStore

BS, MAX_LEN = 32, 512
FAST, LARGE = (1_000_000, 250), (20_000_000, 80)  # Documents, and their mean length
SECONDS, ROUNDS = 1, 3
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
    return batches_a_second(batches, SECONDS) * BS * MAX_LEN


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
    for task in ("causal", "embed"):
        loaders(random_store(*LARGE), tokenizer(task), task)  # makes the one pass over a new store
        added, first, resumed = run_fresh(large_pass, task).value
        rows.append([task, f"{added:.0f} MB", f"{first:.2f} s", f"{resumed:.2f} s"])
    header = ["20 million documents", "Memory added", "First batch", "Resuming at 90%"]
    publish("transformer-memory", header, rows)


CHATS, MANY_CHATS = (10_000, 80), (1_000_000, 4)  # Chats, and the mean length of a message
CHAT_ML = (
    "{% for m in messages %}w1 {{ m.role }} {{ m.content }} w2 {% endfor %}{{ 'w1 assistant' * add_generation_prompt }}"
)


def chat_loaders(n_chats: int, mean_len: int) -> LazyTransformerDataLoaders:
    "Chats of two or four messages of random words, from a file that is written once."
    from tokenizers import AddedToken, pre_tokenizers

    if not (file := DATA / f"chats-{n_chats}x{mean_len}.jsonl").exists():
        draw, draft = random.Random(0), file.with_suffix(".draft")
        DATA.mkdir(exist_ok=True)
        with draft.open("w") as lines:
            for _ in range(n_chats):
                roles = ["user", "assistant"] * draw.randint(1, 2)
                texts = (" ".join(draw.choices(VOCAB, k=draw.randint(1, 2 * mean_len))) for _ in roles)
                messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
                lines.write(re.sub(r"\bw[12]\b", "w3", json.dumps({"messages": messages})) + "\n")
        draft.replace(file)
    tok = tokenizer("causal")
    tok.backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tok.backend_tokenizer.add_special_tokens([AddedToken(word, single_word=True) for word in ("w1", "w2")])
    tok.chat_template = CHAT_ML
    options = {"max_len": MAX_LEN, "bs": BS, "valid_pct": 0.01, "seed": 0, "store": file.with_suffix("")}
    with redirect_stdout(None):
        return LazyTransformerDataLoaders.from_files(file, tok, task="chat", **options)


def chat_rates() -> tuple[float, float]:
    "Batches a second: ours, and those of a `Dataset` of the same rows with TRL's collator."
    import datasets
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    dls = chat_loaders(*CHATS)
    if not (folder := DATA / f"chat-rows-{dls.store.id}").exists():
        rows = (dls.collator([item]) for item in dls.train_ds)
        lists = [{name: row[name][0].tolist() for name in ("input_ids", "labels")} for row in rows]
        datasets.Dataset.from_list(lists).save_to_disk(folder)
    collate = DataCollatorForLanguageModeling(pad_token_id=0)
    peer = torch.utils.data.DataLoader(datasets.load_from_disk(folder), BS, shuffle=True, collate_fn=collate)
    rounds = [[tokens_a_second(loader) / (BS * MAX_LEN) for loader in (dls.train, peer)] for _ in range(ROUNDS)]
    own, theirs = map(median, zip(*rounds, strict=True))
    return own, theirs


def chat_pass(store: Any) -> tuple[float, float]:
    "The RSS added up to batch 2,000, and the seconds to the first batch."
    tokenizer("causal")  # so that the imports of transformers do not count
    with Meter() as meter:
        start = time.perf_counter()
        next(batches := iter(loaders(store, None, "chat").train))
        first = time.perf_counter() - start
        sum(1 for _ in islice(batches, 2000))
    return meter.added_mb, first


def chats() -> None:
    own, theirs = run_fresh(chat_rates).value
    header = ["Batches a second", "datasets with TRL's collator", "Ours", "Ours is"]
    publish("chat-speed", header, [["Chats", f"{theirs:,.0f}", f"{own:,.0f}", f"{own / theirs:.1f}×"]])


def many_chats() -> None:
    rows = []
    for n_chats in (MANY_CHATS[0] // 10, MANY_CHATS[0]):
        added, first = run_fresh(chat_pass, warm(chat_loaders(n_chats, MANY_CHATS[1]).store).path).value
        rows.append([f"{n_chats:,}", f"{added:.0f} MB", f"{first:.2f} s"])
    publish("chat-memory", ["Chats", "Memory added", "First batch"], rows)


if __name__ == "__main__":
    run_sections(__doc__, chats, many_chats, speed, memory)
