"""Corpora for the text benchmarks. They are made once and kept in `benchmarks/data/`, which takes about 6 GB."""

import re
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from fastai_memsafe.all import TokenStore

DATA = Path(__file__).parent / "data"
VOCAB = [f"w{i}" for i in range(60_000)]


def _random_docs(n_docs: int, mean_len: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for start in range(0, n_docs, 10_000):
        stops = random.integers(mean_len // 5, 2 * mean_len - mean_len // 5 + 1, min(10_000, n_docs - start)).cumsum()
        tokens = random.integers(len(VOCAB), size=stops[-1])
        yield from map(tokens.__getitem__, map(slice, [0, *stops[:-1].tolist()], stops.tolist()))


def random_store(n_docs: int, mean_len: int) -> TokenStore:
    "A store of random tokens, whose documents' lengths are spread evenly around `mean_len`."
    with redirect_stdout(None):
        return TokenStore.from_ids(_random_docs(n_docs, mean_len), DATA / f"ids-{n_docs}x{mean_len}", VOCAB, key="v1")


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
