"""Work that is kept for each file, appending, checksums, the cache and foreign files."""

import gc
import gzip
import json
import os
import shutil
import struct
import time
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from fastai.text.all import BaseTokenizer
from text_samples import paragraphs, words

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.cli import main
from fastai_memsafe.sources.documents import Document
from fastai_memsafe.store import cache, parts, segments
from fastai_memsafe.text.store import source_comparison, source_pass, tokenizing

TEXTS = [" ".join(text.split()) for text in paragraphs(300)]
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(tokenizing, "CHUNK_SIZE", 4000)
    monkeypatch.setattr(parts, "_SMALL_FILE", 2000)
    monkeypatch.setattr(parts, "MIN_PART_SIZE", 9000)
    monkeypatch.setitem(source_comparison.SAMPLE_SIZES, "custom", 0)  # so that `Counting` counts only new work


class Counting:
    "Splits at spaces, and calls `act` at text number `at`."

    fingerprint = "counting"

    def __init__(self, at=None, act=None):
        self.n_texts, self.at, self.act = 0, at, act

    def __call__(self, texts):
        for text in texts:
            self.n_texts += 1
            if self.n_texts == self.at:
                self.act()
            yield text.split()


def rows(texts):
    return "".join(json.dumps({"text": text, "y": len(text) % 3, "z": len(text) % 2}) + "\n" for text in texts).encode()


def load(files, store, tok=None, **options):
    options = {"is_lm": "label_col" not in options, "n_workers": 0, "min_freq": 1, **options}
    return LazyTextDataLoaders.from_files(
        files, store=store, tok_tfm=tok or Counting(), rules=[], bs=2, seq_len=4, **options
    ).store


def content(store):
    return [(store.ids(i).tolist(), store.label(i), store.origin(i)) for i in range(len(store))], store.vocab


def as_stored(texts, vocab):
    return [[word if word in vocab else "xxunk" for word in text.split()] for text in texts]


def test_ranges_and_groups_give_the_store_of_one_part(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_bytes(rows(TEXTS[:100]) + b"\n\n" + rows(TEXTS[100:200]))
    for i in range(200, 230):
        (tmp_path / f"b{i}.jsonl").write_bytes(rows(TEXTS[i : i + 1]))
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(rows(TEXTS[230:])))
    cut = load(f"{tmp_path}/*.json*", tmp_path / "cut", n_workers=2, label_col="y")
    monkeypatch.setattr(parts, "MIN_PART_SIZE", 10**7)
    whole = load(f"{tmp_path}/*.json*", tmp_path / "whole", label_col="y")
    assert cut.manifest == whole.manifest and cut.manifest["version"] == 1
    assert words(cut) == [text.split() for text in TEXTS] and cut.origin(199) == (199, "a.jsonl", 202)


def test_a_bad_row_in_a_range_is_named_by_its_true_line(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(rows(TEXTS[:250]) + b"{broken\n" + rows(TEXTS[250:]))
    with pytest.raises(ValueError, match="a.jsonl, line 251:"):
        load(file, tmp_path / "strict")
    with pytest.warns(UserWarning) as said:
        assert len(load(file, tmp_path / "skip", errors="skip")) == 300
    assert any("a.jsonl, line 251:" in str(warning.message) for warning in said)


@pytest.mark.parametrize("name", ["part.0.jsonl", "data/part.0.jsonl.gz"])
def test_a_folder_of_tables_is_refused_with_the_pattern_that_reads_them(tmp_path, name):
    (file := tmp_path / "corpus" / name).parent.mkdir(parents=True)
    file.write_bytes(gzip.compress(rows(TEXTS)) if name.endswith(".gz") else rows(TEXTS))
    with pytest.raises(FileNotFoundError, match="the pattern") as refusal:
        LazyTextDataLoaders.from_folder(tmp_path / "corpus", is_lm=True, valid_pct=0.1)
    assert len(load(str(refusal.value).split('"')[1], tmp_path / "store")) == 300


def test_an_open_store_is_overwritten_and_goes_on_serving(tmp_path):
    old, new = (TokenStore.from_ids([[i]], tmp_path, ["a", "b"], overwrite=True) for i in range(2))
    assert (old.ids(0).tolist(), new.ids(0).tolist()) == ([0], [1])
    del old
    assert TokenStore.from_ids([[0, 1]], tmp_path, ["a", "b"], overwrite=True).n_tokens == 2


def test_a_file_that_cannot_be_replaced_leaves_the_old_store_whole(tmp_path, monkeypatch):
    def rename_as_on_windows(path, target, rename=Path.rename):
        if path == tmp_path / "tokens.npy":
            raise PermissionError
        return rename(path, target)

    TokenStore.from_ids([[0]], tmp_path, ["a", "b"])
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="tokens.npy is open"):
        patch.setattr(Path, "rename", rename_as_on_windows)
        TokenStore.from_ids([[1]], tmp_path, ["a", "b"], overwrite=True)
    assert TokenStore(tmp_path).ids(0).tolist() == [0]
    assert TokenStore.from_ids([[1]], tmp_path, ["a", "b"], overwrite=True).ids(0).tolist() == [1]
    assert not list(tmp_path.glob(".memsafe-old-*"))


@pytest.mark.parametrize("errors", ["strict", "skip"])
def test_repairing_a_file_tokenizes_only_that_file(tmp_path, errors, capsys):
    shards = {tmp_path / f"{i}.jsonl.gz": gzip.compress(rows(TEXTS[100 * i : 100 * i + 100])) for i in range(3)}
    for path, data in shards.items():
        path.write_bytes(data[: -500 if path.name == "2.jsonl.gz" else None])
    if errors == "strict":
        with pytest.raises(ValueError, match="2.jsonl.gz.*errors='skip'"):
            load(list(shards), tmp_path / "store")
    else:
        with pytest.warns(UserWarning, match="Left out a whole file.*2.jsonl.gz"):
            assert len(load(list(shards), tmp_path / "store", errors=errors)) == 200
    path.write_bytes(data)
    repaired = load(list(shards), tmp_path / "store", tok := Counting(), errors=errors)
    assert "going on after 200 documents" in capsys.readouterr().out
    assert tok.n_texts == 100 and repaired.id == load(list(shards), tmp_path / "fresh").id
    assert [path.name for path in repaired.path.glob(".*") if path.is_dir()] == []


@pytest.mark.parametrize("cached", [False, True])
def test_another_vocabulary_size_keeps_the_work(tmp_path, cached):
    def interrupt():
        raise KeyboardInterrupt

    (file := tmp_path / "a.jsonl").write_bytes(rows(TEXTS))
    store = None if cached else tmp_path / "store"
    with pytest.raises(KeyboardInterrupt):
        load(file, store, Counting(280, interrupt))
    resumed = load(file, store, tok := Counting(), max_vocab=500)
    assert tok.n_texts < 60 and resumed.id == load(file, tmp_path / "fresh", max_vocab=500).id


def test_a_source_that_changes_during_the_build_is_refused(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(rows(TEXTS))
    with pytest.raises(RuntimeError, match="changed while it was being read"):
        load(file, tmp_path / "store", Counting(250, lambda: file.write_bytes(rows(TEXTS).replace(b"the", b"THE"))))
    assert "the" not in load(file, tmp_path / "store").vocab


def test_another_label_column_tokenizes_nothing(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(rows(TEXTS))
    first = load(file, None, label_col="y")
    second = load(file, None, tok := Counting(), label_col="z")
    second.verify()
    assert tok.n_texts == 0 and second.id == load(file, tmp_path / "fresh", label_col="z").id != first.id


def test_appending_tokenizes_only_what_is_new(tmp_path):
    pattern, path = f"{tmp_path}/*.jsonl", tmp_path / "store"
    (tmp_path / "b.jsonl").write_bytes(rows(TEXTS[:200]))
    old = load(pattern, path, label_col="y", append=True)
    before = (path / "tokens.npy").stat()
    (tmp_path / "a.jsonl").write_bytes(rows(TEXTS[200:250]))
    assert len(load(pattern, path, tok := Counting(), label_col="y", append=True)) == 250 and tok.n_texts == 50
    (tmp_path / "a.jsonl").write_bytes(rows(TEXTS[200:]))  # it has grown
    os.utime(tmp_path / "b.jsonl")
    store = load(pattern, path, label_col="y", append=True)
    store.verify()
    assert store.generations == (200, 250, 300) and words(store) == as_stored(TEXTS, set(old.vocab))
    assert [store.label(i) for i in range(300)] == [len(text) % 3 for text in TEXTS]
    assert store.origin(299) == (299, "a.jsonl", 100) and len(words(old)) == 200
    assert (path / "tokens.npy").stat().st_mtime_ns == before.st_mtime_ns
    for append in (True, False):
        assert load(pattern, path, tok := Counting(), label_col="y", append=append).id == store.id and not tok.n_texts


def test_appending_knows_moved_files_and_tells_apart_files_of_one_name(tmp_path):
    for year, texts in (("2024", TEXTS[:50]), ("2025", TEXTS[50:100])):
        (tmp_path / year).mkdir()
        (tmp_path / year / "data.jsonl").write_bytes(rows(texts))
        store = load(tmp_path / year / "data.jsonl", tmp_path / "store", append=True)
    shutil.copytree(tmp_path / "2025", tmp_path / "copy", copy_function=shutil.copyfile)
    assert len(store) == 100 and load(f"{tmp_path}/20*/*.jsonl", store.path, append=True).id == store.id
    assert load(tmp_path / "copy" / "data.jsonl", store.path, append=True).id == store.id


def test_what_cannot_be_appended_is_refused(tmp_path):
    (old := tmp_path / "a.jsonl").write_bytes(rows(TEXTS[:100]))
    (new := tmp_path / "b.jsonl").write_bytes(rows(TEXTS[100:]))
    store = load(old, tmp_path / "store", label_col="y")
    with pytest.raises(ValueError, match="same label_col="):
        load(new, store.path, append=True)
    with pytest.raises(ValueError, match="different tokenizer"):
        load(new, store.path, BaseTokenizer(), label_col="y", append=True)
    old.write_bytes(rows(TEXTS[:40] + TEXTS[41:120]))
    with pytest.raises(ValueError, match="1 of those .* removed: a.jsonl, line 41\\."):
        load(old, store.path, label_col="y", append=True)
    assert TokenStore(store.path).id == store.id


def test_a_dataframe_may_have_the_old_rows_or_not(tmp_path):
    options = {"is_lm": True, "tok_tfm": Counting(), "rules": [], "bs": 2, "store": tmp_path, "append": True}
    for texts in (TEXTS[:100], TEXTS[:200], TEXTS[200:], TEXTS[200:]):
        options["append"] = texts[0] == TEXTS[0] or "new"
        store = LazyTextDataLoaders.from_df(pd.DataFrame({"text": texts}), **options).store
    assert store.generations == (100, 200, 300) and words(store) == as_stored(TEXTS, set(store.vocab))
    assert [store.origin(i).line for i in range(300)] == list(range(300))


def test_many_shards_read_as_one(tmp_path):
    random, vocab = np.random.default_rng(0), list(map(str, range(300)))
    batches = [[random.integers(300, size=random.integers(9)) for _ in range(3)] for _ in range(12)]
    for key, docs in enumerate([*batches, batches[-1]]):
        TokenStore.from_ids(docs, tmp_path, vocab, key=str(min(key, 11)), append=True)
    store, flat = TokenStore(tmp_path), np.concatenate(list(chain(*batches)))
    assert len(store) == 36 and len(list(tmp_path.glob("tokens*"))) == 2
    for _ in range(50):
        starts, stops = np.sort(random.integers(len(flat) + 1, size=(2, 5)), axis=0)
        expected = np.concatenate([flat[start:stop] for start, stop in zip(starts, stops, strict=True)])
        assert store.tokens.gather(starts, stops - starts).tolist() == expected.tolist()


def test_a_released_store_is_appended_to_with_its_tokenizer(tmp_path, capsys):
    path = shutil.copytree(FIXTURES / "store_v1", tmp_path / "store")
    (tmp_path / "more.csv").write_text('text,stars,held\n"A dull film, and a long one.",3,1\n')
    arguments = [f"{tmp_path}/more.csv", str(path), "--label-col", "stars", "--valid-col", "held", "--append"]
    assert main(["tokenize", *arguments]) == main(["verify", str(path)]) == 0
    store, old = TokenStore(path), TokenStore(FIXTURES / "store_v1")
    assert content(store)[0][:8] == content(old)[0] and (words(store)[8], store.label(8)) == (words(old)[1], 3)
    assert store.split[1].read(0, 3)[-1] == 8 and "appends         1" in capsys.readouterr().out
    assert content(TokenStore(FIXTURES / "store_v2")) == content(store)


@pytest.mark.parametrize("fixture", ["store_v1", "store_v2"])
def test_verify_finds_one_changed_byte_in_any_file(tmp_path, fixture):
    store = TokenStore(shutil.copytree(FIXTURES / fixture, tmp_path / "store"))
    store.verify()
    for name in store.manifest["files"]:
        data = (store.path / name).read_bytes()
        (store.path / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(ValueError, match=f"damaged.*({name}|one of its files)"):
            store.verify()
        (store.path / name).write_bytes(data)


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="unlike Windows, Wine renames a folder with open files")
def test_pruning_spares_what_is_fresh_in_use_or_not_ours(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache, "fastai_path", lambda _: tmp_path)
    monkeypatch.setattr(cache, "WORTH_MENTIONING", 1)
    paths = []
    for week in range(4):
        (tmp_path / f"{week}.jsonl").write_bytes(rows(TEXTS[20 * week : 20 * week + 20]))
        paths.append(load(sorted(tmp_path.glob("*.jsonl")), None).path)
        os.utime(paths[-1], (time.time() - 100 + week,) * 2)
    assert capsys.readouterr().out.count("of stale stores") == 3
    outside = load(tmp_path / "0.jsonl", tmp_path / "own").path
    (tmp_path / "memsafe" / "notes").mkdir()
    gc.collect()
    in_use = TokenStore(paths[1])
    assert main(["cache", "list"]) == 0 and capsys.readouterr().out.count("(stale: its files are in") == 3
    assert main(["cache", "prune"]) == 0 and [path.exists() for path in paths] == [False, True, False, True]
    assert main(["cache", "prune", "--all"]) == 0 and len(words(in_use)) == 40 and outside.exists()
    assert {path.name for path in (tmp_path / "memsafe").iterdir()} == {paths[1].name, "notes"}


def test_mostly_unknown_words_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="% of the words are not in the vocabulary"):
        TokenStore.from_texts([f"w{i}" for i in range(1200)], tmp_path, BaseTokenizer(), n_workers=0)


def test_a_training_sample_spans_the_source(monkeypatch):
    monkeypatch.setattr(source_pass, "TRAINING_SIZE", 20_000)
    sample = list(map(int, source_pass._drawn(Document(str(i), "", i) for i in range(10_000))))
    assert 200 < len(sample) < 320 and sample == sorted(sample) and 4000 < np.median(sample) < 6000


@pytest.mark.linux  # gives pages back with madvise
def test_one_huge_document_is_stored_in_flat_memory(tmp_path, monkeypatch):
    np.resize(np.arange(999, dtype=np.uint16), 30_000_000).tofile(tmp_path / "train.bin")
    ids, sizes, put = np.memmap(tmp_path / "train.bin", np.uint16, "r"), [], segments.SegmentWriter._put
    monkeypatch.setattr(
        segments.SegmentWriter, "_put", lambda *args: sizes.append(psutil.Process().memory_info().rss) or put(*args)
    )
    before = psutil.Process().memory_info().rss
    store = TokenStore.from_ids([[1], ids, [2]], tmp_path / "store", list(map(str, range(999))))
    assert max(sizes) - before < 30 * 2**20 and np.array_equal(store.ids(1), ids) and store.origin(2).line == 2


VOCAB = ["<end>", *"abcdefg"]


def write_megatron(path, docs, code=4, dtype="<i4"):
    sequences = list(chain(*docs))
    lens = np.array(list(map(len, sequences)), "<i4")
    np.array(list(chain(*sequences)), dtype).tofile(path)
    starts = (np.cumsum(lens, dtype="<i8") - lens) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, docs)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lens), len(bounds))
    path.with_suffix(".idx").write_bytes(header + lens.tobytes() + starts.tobytes() + bounds.tobytes())


@pytest.mark.parametrize("layout", ["nanogpt", "megatron"])
def test_a_foreign_file_is_read_in_place(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("fastai_memsafe.text.store.foreign._BLOCK", 7)
    random, file = np.random.default_rng(0), tmp_path / "train.bin"
    docs = [[*random.integers(1, 8, size=(random.integers(3), 3)).tolist(), [0]] for _ in range(40)]
    flat = [list(chain(*doc)) for doc in docs]
    write_megatron(file, docs) if layout == "megatron" else np.array(list(chain(*flat)), "<u2").tofile(file)
    store = TokenStore.from_bin(file, tmp_path / "index", vocab=VOCAB, eos_id=0)
    store.verify()
    assert [doc.tolist() for doc in store] == flat and store.eos_id == 0 and not list(store.path.glob("tokens*"))
    copied = TokenStore.from_ids(flat, tmp_path / "copy", VOCAB)
    batches = [list(LazyTextDataLoaders.from_store(s, seed=1, bs=2, seq_len=5).valid) for s in (store, copied)]
    assert [x.tolist() for x, _ in batches[0]] == [x.tolist() for x, _ in batches[1]] != []
    os.utime(file, (1, 1))
    with pytest.raises(ValueError, match="changed since it was indexed"):
        TokenStore(store.path)
    assert TokenStore.from_bin(file, store.path, vocab=VOCAB, eos_id=0).id == store.id


def test_foreign_files_that_do_not_fit_are_refused(tmp_path):
    file = tmp_path / "train.bin"
    for ids, message in [(np.array([1, 9], "<u2"), "Token 1 .* is 9"), (np.full(50, 3, "<u4"), "wider dtype")]:
        ids.tofile(file)
        with pytest.raises(ValueError, match=message):
            TokenStore.from_bin(file, tmp_path / "index", vocab=VOCAB)
    write_megatron(file, [[[1, 2]], [[3]]])
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match="lists 3 tokens, not 2"):
        TokenStore.from_bin(file, tmp_path / "index", vocab=VOCAB)
