"""Building a token store: speed beside stock fastai and Hugging Face datasets, and memory.

Set CORPORA to the folder that nbs/reference/benchmarks/tokenizing.md describes. Without it, the sections on real text
are left out.
"""

import gc
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import psutil
from fastai.text.all import SpacyTokenizer, TextDataLoaders, defaults
from harness import MB, Meter, proc_bytes, publish, run_sections
from text_data import DATA, corpora_folder, generated_texts, real_texts, text_folder, write_shards
from transformers import AutoTokenizer

WORKERS = 2
MODELS = {
    "GPT-2": "distilbert/distilgpt2",
    "BERT": "distilbert/distilbert-base-uncased",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
DEFAULT = "fastai's default"
SHARD_SIZE, N_SHARDS = 64 * MB, 32  # The large store


class Result(NamedTuple):
    value: Any
    largest_mb: float  # The most private memory of any one process
    total_mb: float  # The most of all together


def _answer(pipe: Connection, fn: Callable[[], Any]) -> None:
    gc.freeze()  # or a collection would copy the pages of the imports, which would count as this build's memory
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        pipe.send(fn())


def forked(fn: Callable[[], Any], watch: bool = False) -> Result:
    "Call `fn` in a child. This process never imports the package, so caches are cold."
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(writer, fn))
    child.start()
    writer.close()
    largest = total = 0.0
    while not reader.poll(0.25 if watch else None):
        with suppress(OSError, psutil.Error):  # a process has just ended
            family = [child.pid, *(process.pid for process in psutil.Process(child.pid).children(recursive=True))]
            sizes = [proc_bytes(f"/proc/{pid}/smaps_rollup", "Private_Dirty") / MB for pid in family]
            largest = max(largest, *sizes)
            total = max(total, sum(sizes))
    value = reader.recv()
    child.join()
    return Result(value, largest, total)


@contextmanager
def scratch() -> Iterator[Path]:
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        yield Path(folder)


def tokenizer(name: str) -> Any:
    return None if name == DEFAULT else AutoTokenizer.from_pretrained(MODELS[name])


def ours(source: Path | list[Path], name: str) -> float:
    "The seconds from a folder or from files to loaders."
    from fastai_memsafe.all import LazyTextDataLoaders

    factory = LazyTextDataLoaders.from_folder if isinstance(source, Path) else LazyTextDataLoaders.from_files
    tok = tokenizer(name)
    with scratch() as store, Meter() as meter:
        factory(source, is_lm=True, valid_pct=0.1, tok_tfm=tok, store=store, n_workers=WORKERS)
    return meter.seconds


def stock(folder: Path) -> float:
    defaults.cpus = WORKERS
    with Meter() as meter:
        TextDataLoaders.from_folder(folder, is_lm=True, valid_pct=0.1)
    shutil.rmtree(f"{folder}_tok")
    return meter.seconds


def datasets_map(files: list[Path], name: str) -> float:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the processes already fill the cores
    tok = tokenizer(name)
    with scratch() as cache, Meter() as meter:
        rows = datasets.Dataset.from_json(list(map(str, files)), cache_dir=str(cache))
        encode = partial(tok, return_attention_mask=False, return_token_type_ids=False, verbose=False)
        rows.map(encode, input_columns="text", batched=True, num_proc=WORKERS, remove_columns="text")
    return meter.seconds


def megabytes(files: list[Path]) -> float:
    return sum(file.stat().st_size for file in files) / MB


def needs_corpora(section: Callable[[], None]) -> Callable[[], None]:
    def checked() -> None:
        section() if corpora_folder() else print(f"{section.__name__} is left out, because CORPORA is not set.")

    checked.__name__ = section.__name__
    return checked


@needs_corpora
def default_tokenizer() -> None:
    texts = real_texts("movie_reviews")
    with scratch() as folder:
        (folder / "texts").mkdir()
        for number, text in enumerate(texts):
            (folder / "texts" / f"{number}.txt").write_text(text, encoding="utf-8")
        size = megabytes(list(folder.rglob("*.txt")))
        peer = forked(partial(stock, folder / "texts")).value
        seconds = forked(partial(ours, folder / "texts", DEFAULT)).value
    rows = [
        ["`TextDataLoaders.from_folder`", f"{peer:.1f}", f"{size / peer:.1f}", ""],
        ["`LazyTextDataLoaders.from_folder`", f"{seconds:.1f}", f"{size / seconds:.1f}", f"{peer / seconds:.1f}×"],
    ]
    publish("tokenizing-default", [f"movie_reviews, {size:.1f} MB", "Seconds", "MB/s", "As fast"], rows)


def long_texts(folder: Path) -> list[Path]:
    texts = real_texts("linux-doc") + real_texts("gcide")
    return write_shards(folder / "texts", (texts[start::8] for start in range(8)))


@needs_corpora
def hugging_face() -> None:
    rows = []
    with scratch() as folder:
        files = long_texts(folder)
        size = megabytes(files)
        for name in MODELS:
            peer, seconds = (forked(partial(build, files, name)).value for build in (datasets_map, ours))
            rows.append([name, f"{peer:.1f} s", f"{seconds:.1f} s", f"{size / seconds:.0f}", f"{peer / seconds:.1f}×"])
    publish("tokenizing-hugging-face", [f"{size:.0f} MB", "`datasets.map`", "`from_files`", "MB/s", "As fast"], rows)


def memory() -> None:
    rows = []
    for name in (DEFAULT, *MODELS):
        runs = [forked(partial(ours, text_folder(copies), name), watch=True) for copies in (1, 10)]
        rows.append([name, *(f"{run.total_mb:.0f} MB" for run in runs), f"{max(r.largest_mb for r in runs):.0f} MB"])
    sizes = [f"{megabytes(list(text_folder(copies).rglob('*.txt'))):.0f} MB of text" for copies in (1, 10)]
    publish("tokenizing-memory", ["Tokenizer", *sizes, "Largest process"], rows)


def build_and_read(files: list[Path], store: Path) -> tuple[float, int, float]:
    "The seconds to build, the tokens, and the seconds for the first thousand batches."
    from fastai_memsafe.all import LazyTextDataLoaders

    options = {"is_lm": True, "valid_pct": 0.01, "tok_tfm": tokenizer("GPT-2"), "store": store, "n_workers": WORKERS}
    start = time.perf_counter()
    dls = LazyTextDataLoaders.from_files(files, **options)
    built = time.perf_counter()
    assert sum(1 for _ in islice(dls.train, 1000)) == 1000
    return built - start, dls.store.n_tokens, time.perf_counter() - built


def large_store() -> None:
    with scratch() as folder:
        files = write_shards(folder / "texts", [generated_texts(SHARD_SIZE)])
        for number in range(1, N_SHARDS):
            files.append(files[0].with_stem(f"{number:04}"))
            files[-1].hardlink_to(files[0])
        size = megabytes(files) / 1024
        run = forked(partial(build_and_read, files, folder / "store"), watch=True)
    seconds, n_tokens, batch_seconds = run.value
    row = [f"{size:.1f} GB", f"{n_tokens:,}", f"{seconds:.0f}", f"{run.largest_mb:.0f} MB", f"{batch_seconds:.1f} s"]
    publish("tokenizing-large", ["Text", "Tokens", "Seconds to build", "Largest process", "First 1,000 batches"], [row])


if __name__ == "__main__":
    SpacyTokenizer()  # so that no child pays for importing spaCy
    run_sections(__doc__, hugging_face, default_tokenizer, memory, large_store)
