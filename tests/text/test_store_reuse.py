"""A store is reused exactly when building it again would give the same."""

import json
import os
import random
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastai.text.all import BaseTokenizer
from text_samples import words

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.store import segments
from fastai_memsafe.text.store import source_comparison, tokenizing

FIXTURES = Path(__file__).parents[1] / "fixtures"
OPTIONS = {"tok_tfm": BaseTokenizer(), "rules": [], "min_freq": 1, "n_workers": 0, "bs": 2}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def censor(text):
    return text.replace(Path("banned.txt").read_text(), "***")


def write(name, last_row="row 9999,1"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("text,label\n" + "".join(f"row {i},{i % 2}\n" for i in range(400)) + last_row)
    os.utime(name, (1e9, 1e9))


def load(files, **options):
    return LazyTextDataLoaders.from_files(files, **OPTIONS | options).store


def test_a_file_that_a_rule_reads_is_noticed():
    write("a.csv")
    Path("banned.txt").write_text("7")
    first = load("a.csv", rules=[censor])
    assert load("a.csv", rules=[censor]).id == first.id == load("a.csv", rules=[censor], store="own").id
    Path("banned.txt").write_text("398")
    assert words(load("a.csv", rules=[censor]))[398] == ["row", "***"]
    with pytest.raises(FileExistsError, match="other tokens.*overwrite=True"):
        load("a.csv", rules=[censor], store="own")
    write("a.csv", "row 9999,1\nnew,0")
    with pytest.raises(ValueError, match="other tokens.*overwrite=True"):
        load("a.csv", rules=[censor], store="own", append=True)


@pytest.mark.parametrize(
    "code",
    [
        "def rule(t):\n from own.helper import h\n return h(t)",
        "def rule(t):\n from . import helper\n return helper.h(t)",
        "def rule(t):\n import own.helper\n return own.helper.h(t)",
        "from own import helper\nNAME = 'h'\ndef rule(t): return getattr(helper, NAME)(t)",
    ],
)
def test_a_helper_that_is_imported_late_or_picked_by_name_is_noticed(monkeypatch, tmp_path, code):
    monkeypatch.setitem(source_comparison.SAMPLE_SIZES, "custom", 0)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("a.csv")
    Path("own/rules.py").mk_write(code)
    monkeypatch.syspath_prepend(tmp_path)
    for word in ("old", "new"):
        Path("own/helper.py").write_text(f"def h(t): return t.replace('9999', {word!r})")
        options = {"rules": [import_module("own.rules").rule], "store": None}
        store = load("a.csv", **options)
        assert load("a.csv", **options).path == store.path
        for name in ("own", "own.rules", "own.helper"):
            del sys.modules[name]
        assert words(store)[-1] == ["row", word]


def test_a_change_in_a_rules_package_is_noticed_beyond_the_sample(monkeypatch):
    monkeypatch.setitem(source_comparison.SAMPLE_SIZES, "custom", 100)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write("a.csv")
    for banned in ("7", "9999"):
        Path("site-packages/cleaning.py").mk_write(f"BANNED = {banned!r}\ndef clean(t): return t.replace(BANNED, '*')")
        monkeypatch.syspath_prepend(Path("site-packages").absolute())
        monkeypatch.delitem(sys.modules, "cleaning", raising=False)
        store = load("a.csv", rules=[import_module("cleaning").clean])
    assert words(store)[-1] == ["row", "*"]


@pytest.mark.parametrize("source", ["iterator", "file"])
def test_unfinished_work_is_not_mixed_with_that_of_a_changed_rule(monkeypatch, source):
    def rule(text):
        if text == "row 300" and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt
        return censor(text)

    def build():
        if source == "file":
            return load("a.csv", rules=[rule], store="store")
        texts = (f"row {i}" for i in range(400))
        return TokenStore.from_texts(texts, "store", BaseTokenizer(), [rule], min_freq=1, n_workers=0, key="v1")

    monkeypatch.setattr(tokenizing, "CHUNK_SIZE", 5000)
    monkeypatch.setattr(segments, "SEGMENT_SECONDS", 0)
    write("a.csv")
    Path("banned.txt").write_text("x")
    with pytest.raises(KeyboardInterrupt):
        build()
    Path("banned.txt").write_text("150")
    assert words(build())[:400] == [["row", "***" if i == 150 else str(i)] for i in range(400)]


def test_a_rule_that_draws_at_random_keeps_its_store():
    write("a.csv")
    rules = [lambda text: text if random.random() < 0.5 else text.upper()]
    assert load("a.csv", rules=rules, store="own").id == load("a.csv", rules=rules, store="own").id


@pytest.mark.posix
@pytest.mark.parametrize("last_row, label", [("row 9998,1", 1), ("row 9999,0", 0)])
def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(last_row, label):
    write("a.csv")
    load("a.csv")
    write("a.csv", last_row)
    store = load("a.csv")
    assert (words(store)[-1], store.label(-1)) == (last_row[:8].split(), label)


def test_a_copy_of_the_source_is_compared_once_and_reused(monkeypatch):
    write("here/a.csv")
    first = load("here/a.csv", store="own")
    shutil.copytree("here", "there", copy_function=shutil.copyfile)
    assert load("there/a.csv", store="own").id == first.id
    monkeypatch.setattr(source_comparison, "scan", None)
    assert load("there/a.csv", store="own").id == first.id


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_dataset_with_other_rows_under_one_fingerprint_is_noticed(on_disk):
    datasets = pytest.importorskip("datasets")
    for last in ("old", "new"):
        dataset = datasets.Dataset.from_dict({"text": ["some text"] * 400 + [last]})
        if on_disk:
            dataset.save_to_disk(last)
            dataset = datasets.load_from_disk(last)
        dataset._fingerprint = "same"
        store = LazyTextDataLoaders.from_dataset(dataset, is_lm=True, **OPTIONS).store
    assert words(store)[-1] == ["new"]


def test_a_refusal_says_what_a_setting_was():
    write("a.csv")
    load("a.csv", store="own")
    with pytest.raises(FileExistsError, match=r"different min_freq \(it was 1, and is now 2\)"):
        load("a.csv", store="own", min_freq=2)


def test_a_store_that_tokie_made_opens_but_is_not_reused():
    manifest = json.loads((shutil.copytree(FIXTURES / "store_v2", Path("own")) / "manifest.json").read_text())
    Path("own/manifest.json").write_text(json.dumps(manifest | {"route": "tokie"}))
    assert len(TokenStore("own")) == 9
    for append in (False, True):
        with pytest.raises((FileExistsError, ValueError), match="tokie.*overwrite=True"):
            TokenStore.from_texts(["a"], "own", key="v1", append=append)


def test_unknown_words_never_become_a_word_of_the_texts():
    def build(vocab):
        return TokenStore.from_texts(["the cat", "the dog"], vocab[0][1:-1], BaseTokenizer(), [], vocab)

    with pytest.raises(ValueError, match="1 words are not in the vocabulary.*would all become 'the'"):
        build(["the", "cat"])
    assert words(build(["<unk>", "the", "cat"])) == [["the", "cat"], ["the", "<unk>"]]


@pytest.mark.parametrize("magic, version, dtype", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_a_shard_of_llm_c_is_read_after_its_header(magic, version, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, 6
    data = header.tobytes() + np.array([3, 1, 2, 3, 2, 2], dtype).tobytes()
    Path("shard.bin").write_bytes(data)
    store = TokenStore.from_bin("shard.bin", "index", vocab=list("abcd"), eos_id=3)
    store.verify()
    assert [doc.tolist() for doc in store] == [[3, 1, 2, 3], [2, 2]]
    Path("shard.bin").write_bytes(data[:-4])
    with pytest.raises(ValueError, match="llm.c's header for 6 ids"):
        TokenStore.from_bin("shard.bin", "index", vocab=list("abcd"), eos_id=3)


def test_the_zeros_that_a_killed_writer_left_are_refused():
    np.array([1, 2, 3] + [0] * 300, "<u2").tofile("train.bin")
    with pytest.raises(ValueError, match="ends in 300 zeros.*truncate -s 6`"):
        TokenStore.from_bin("train.bin", "index", vocab=list("abcd"))
    os.truncate("train.bin", 6)
    assert TokenStore.from_bin("train.bin", "index", vocab=list("abcd")).n_tokens == 3


def test_another_label_column_never_takes_stale_tokens():
    df = pd.DataFrame({"text": ["a b", "b c"] * 5, "y": [0, 1] * 5, "z": [1, 0] * 5})
    for banned, label_col in (("a", "y"), ("c", "z")):
        Path("banned.txt").write_text(banned)
        store = LazyTextDataLoaders.from_df(df, label_col=label_col, **OPTIONS | {"rules": [censor]}).store
    assert words(store)[:2] == [["a", "b"], ["b", "***"]]
