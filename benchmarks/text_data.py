"""Corpora for the text benchmarks. They are made once and kept in `benchmarks/data/`, which takes about 6 GB."""

import gzip
import json
import os
import re
import sysconfig
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fastai_memsafe.all import TokenStore

DATA = Path(__file__).parent / "data"
VOCAB = [f"w{i}" for i in range(60_000)]


def _random_docs(n_docs: int, mean_len: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for start in range(0, n_docs, 10_000):
        stops = random.integers(mean_len // 5, 2 * mean_len - mean_len // 5 + 1, min(10_000, n_docs - start)).cumsum()
        tokens = random.integers(len(VOCAB), size=stops[-1])
        yield from map(tokens.__getitem__, map(slice, [0, *stops[:-1].tolist()], stops.tolist()))


def random_store(n_docs: int, mean_len: int) -> "TokenStore":
    "A store of random tokens, whose documents' lengths are spread evenly around `mean_len`."
    from fastai_memsafe.all import TokenStore  # late, so that the tokenizing benchmark forks with cold caches

    with redirect_stdout(None):
        return TokenStore.from_ids(_random_docs(n_docs, mean_len), DATA / f"ids-{n_docs}x{mean_len}", VOCAB, key="v1")


def warm(store: "TokenStore") -> "TokenStore":
    for path in store.path.glob("*.npy"):
        with path.open("rb") as file:
            while file.read(2**20):
                pass
    return store


def batches_a_second(batches: Iterator, seconds: float) -> float:
    "The rate at which `batches` come, over the next `seconds`."
    n_batches, start = 0, time.perf_counter()
    for _ in batches:
        n_batches += 1
        if time.perf_counter() - start > seconds:
            break
    return n_batches / (time.perf_counter() - start)


def text_folder(copies: int) -> Path:
    """Python's own library as a folder of texts, `copies` times over.

    Each further copy respells a different half of the longer words, so that distinct words grow with the corpus.
    """
    folder, library = DATA / f"texts-{copies}", Path(sysconfig.get_path("stdlib"))
    if not folder.exists():
        left_out = {"site-packages", "test", "tests", "idle_test", "pydoc_data"}
        files = [file for file in sorted(library.rglob("*.py")) if not left_out & set(file.relative_to(library).parts)]
        draft = folder.with_suffix(".draft")
        for copy in range(copies):

            def respell(word: re.Match, suffix: str = "q" + chr(ord("a") + copy)) -> str:
                return word[0] + suffix * (zlib.crc32(f"{word[0]}{suffix}".encode()) >> 9 & 1)

            (draft / str(copy)).mkdir(parents=True, exist_ok=True)
            for number, file in enumerate(files):
                text = file.read_text(encoding="utf-8", errors="ignore")
                text = re.sub(r"[a-z]{5,}", respell, text) if copy else text
                (draft / str(copy) / f"{number}.txt").write_text(text, encoding="utf-8")
        draft.rename(folder)
    return folder


def corpora_folder() -> Path | None:
    "The folder of the real corpora, which the page on tokenizing describes."
    return Path(os.environ["CORPORA"]) if os.environ.get("CORPORA") else None


def real_texts(name: str) -> list[str]:
    "The documents of movie_reviews, linux-doc or gcide. Those of gcide are 50 of its paragraphs each."
    root = Path(os.environ["CORPORA"])
    if name == "gcide":
        text = gzip.decompress((root / "deb/usr/share/dictd/gcide.dict.dz").read_bytes()).decode(errors="replace")
        paragraphs = text.split("\n\n")
        return ["\n\n".join(paragraphs[start : start + 50]) for start in range(0, len(paragraphs), 50)]
    folder = root / {"movie_reviews": name, "linux-doc": "deb/usr/share/doc/linux-doc-6.1/html/_sources"}[name]
    return [file.read_text(encoding="utf-8") for file in sorted(folder.rglob("*.txt"))]


def write_shards(folder: Path, shards: Iterable[Iterable[str]]) -> list[Path]:
    "A JSON Lines file in `folder` for each of `shards`."
    folder.mkdir(parents=True)
    for number, texts in enumerate(shards):
        with (folder / f"{number:04}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return sorted(folder.iterdir())


def generated_texts(size: int) -> Iterator[str]:
    "About `size` bytes of texts whose words are those of Python's library, drawn as often as they occur there."
    library = " ".join(file.read_text(encoding="utf-8") for file in sorted(text_folder(1).rglob("*.txt")))
    words = np.array(re.findall(r"[A-Za-z]+[.,]?", library), object)
    random = np.random.default_rng(0)
    while size > 0:
        text = " ".join(words[random.integers(len(words), size=1000)])
        size -= len(text)
        yield text
