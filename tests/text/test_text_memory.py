"""Generous ceilings on memory, each in a fresh process. `benchmarks/` has the real figures."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastai_memsafe.all import TokenStore
from fastai_memsafe.store.shards import sha256_of

N_DOCS, DOC_LEN = 3_000_000, 40

SCRIPT = """
import json, re, sys
from itertools import islice
from pathlib import Path
import numpy as np
from fastai.text.core import BaseTokenizer
from fastai_memsafe.all import LazyTextDataLoaders, TokenStore

def kb(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def added_mb(job):
    Path("/proc/self/clear_refs").write_text("5")
    before = kb("VmRSS")
    job()
    return (kb("VmHWM") - before) / 1024

def epoch():
    assert sum(1 for _ in LazyTextDataLoaders.from_store(store, valid_pct=0.01, seq_len=512).train) > 3000

def classifier():
    list(islice(LazyTextDataLoaders.from_store(store, labels, valid_pct=0.01, num_workers=0).train, 3))

def tokenize():
    texts = (" ".join(f"word{i}-{j}" for j in range(100)) for i in range(20_000))  # 2 million distinct words
    TokenStore.from_texts(texts, store + "-words", BaseTokenizer(), rules=[], n_workers=0)

store = sys.argv[1]
labels = np.arange(len(TokenStore(store))) % 3
Path(store + ".json").write_text(json.dumps({job.__name__: added_mb(job) for job in (epoch, classifier, tokenize)}))
"""

pytestmark = pytest.mark.linux  # reads /proc


@pytest.fixture(scope="module")
def added_mb(tmp_path_factory):
    "A store of 240 MB, written directly in the documented format, since that is quicker."
    path = TokenStore.from_ids([[0]], tmp_path_factory.mktemp("large") / "store", list(map(str, range(999)))).path
    np.save(path / "tokens.npy", np.full(N_DOCS * DOC_LEN, 7, np.uint16))
    np.save(path / "offsets.npy", np.arange(N_DOCS + 1) * DOC_LEN)
    np.save(path / "origins.npy", np.zeros((N_DOCS, 2), np.uint32))
    manifest = json.loads((path / "manifest.json").read_text())
    files = {name: (path / name).stat().st_size for name in manifest["files"]}
    checksums = {name: sha256_of(path / name) for name in files}
    manifest |= {"n_docs": N_DOCS, "n_tokens": N_DOCS * DOC_LEN, "files": files, "checksums": checksums}
    del manifest["checksum"]
    (path / "manifest.json").write_text(json.dumps(manifest))
    subprocess.run([sys.executable, "-c", SCRIPT, path], check=True)
    return json.loads(Path(f"{path}.json").read_text())


@pytest.mark.parametrize("job, ceiling", [("epoch", 64), ("classifier", 80), ("tokenize", 120)])
def test_memory_does_not_follow_the_corpus(added_mb, job, ceiling):
    assert added_mb[job] < ceiling
