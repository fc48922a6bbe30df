"""Building, reusing and refusing stores."""

import json
import multiprocessing
import os
import pickle
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from fastai.text.all import (
    BaseTokenizer,
    SentencePieceTokenizer,
    SpacyTokenizer,
    TokenizeWithRules,
    defaults,
    make_vocab,
)
from text_samples import frame, paragraphs, store_bytes, words, write_folder

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.store import parts, segments
from fastai_memsafe.text.store import source_comparison, tokenizing
from fastai_memsafe.text.tokenizers import vocab

TEXTS = paragraphs(300)
SPACY = SpacyTokenizer()


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    "So that these few texts go through every path that a large corpus does."
    monkeypatch.setattr(tokenizing, "CHUNK_SIZE", 3000)
    monkeypatch.setattr(parts, "MIN_PART_SIZE", 3000)
    monkeypatch.setattr(vocab, "MAX_WORDS_IN_MEMORY", 300)
    monkeypatch.setattr(segments, "SEGMENT_SECONDS", 0)
    monkeypatch.setitem(source_comparison.SAMPLE_SIZES, "custom", 0)  # so that a tokenizer counts only new work


def quick(texts, path, **options):
    return TokenStore.from_texts(texts, path, **{"tok": BaseTokenizer(), "n_workers": 0, **options})


def in_child(fn):
    child = multiprocessing.get_context("fork").Process(target=fn)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def assert_stock_tokens(store, tok, rules=None, min_freq=3, max_vocab=60000):
    tokens = [list(doc) for doc in TokenizeWithRules(tok, rules)(TEXTS)]
    assert store.vocab == make_vocab(Counter(word for doc in tokens for word in doc), min_freq, max_vocab)
    known = set(store.vocab)
    assert words(store) == [[word if word in known else "xxunk" for word in doc] for doc in tokens]


def test_stock_tokens_and_the_same_bytes_for_any_workers(tmp_path):
    stores = [TokenStore.from_texts(iter(TEXTS), tmp_path / str(n), SPACY, n_workers=n) for n in (0, 1, 3)]
    assert_stock_tokens(stores[0], SPACY)
    assert store_bytes(stores[0]) == store_bytes(stores[1]) == store_bytes(stores[2])
    assert stores[0].lens.tolist() == list(map(len, stores[0])) and stores[0].n_tokens == stores[0].lens.sum()


def test_other_rules_and_a_small_vocabulary(tmp_path):
    store = quick(TEXTS, tmp_path, rules=[str.upper], min_freq=1, max_vocab=100)
    assert_stock_tokens(store, BaseTokenizer(), [str.upper], min_freq=1, max_vocab=100)


def test_sentencepiece(tmp_path):
    def untrained():
        return SentencePieceTokenizer(vocab_sz=400, cache_dir=tmp_path / "cache")

    tok = untrained()
    store = TokenStore.from_texts(TEXTS, tmp_path / "store", tok, n_workers=2, key="v1")
    assert_stock_tokens(store, tok)
    for again in (tok, untrained()):
        assert TokenStore.from_texts([], store.path, again, key="v1").id == store.id
    dls = pickle.loads(pickle.dumps(LazyTextDataLoaders.from_store(store.path, bs=2).new_empty()))
    assert dls.test_dl(TEXTS[:1]).items[0].tolist() == store[0].tolist()


@pytest.fixture(scope="module")
def hugging_face():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(TEXTS, vocab_size=500, special_tokens=["a0", "a1", "<end>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>", model_max_length=8)


def test_hugging_face_brings_its_vocabulary_and_padding(tmp_path, hugging_face):
    dls = LazyTextDataLoaders.from_df(frame(), tok_tfm=hugging_face, bs=4, n_workers=2, store=tmp_path / "a")
    expected = hugging_face(list(frame().text))["input_ids"]
    assert [doc.tolist() for doc in dls.store] == expected and len(dls.vocab[0]) == len(hugging_face)
    x, y = dls.valid.one_batch()
    texts = [frame().text[dls.valid.items[int(i)].line] for i in dls.valid.get_idxs()[:4]]
    assert (x == 2).any() and [text for text, _ in dls.decode_batch((x, y))] == texts
    restored = pickle.loads(pickle.dumps(LazyTextDataLoaders.from_store(tmp_path / "a", is_lm=True, bs=2)))
    assert restored.test_dl([frame().text[0]]).items[0].tolist() == expected[0]
    assert TokenStore.from_texts(TEXTS[:2], tmp_path / "b", restored.tokenizer).pad_id == 2


@pytest.mark.parametrize("size, dtype", [(256, "u1"), (257, "<u2"), (65_536, "<u2"), (65_537, "<u4")])
def test_numpy_alone_reads_the_narrowest_type(tmp_path, size, dtype):
    TokenStore.from_ids([[0, size - 1], [], [1]], tmp_path, list(map(str, range(size))))
    tokens, offsets = (np.load(tmp_path / f"{name}.npy") for name in ("tokens", "offsets"))
    assert (tokens.dtype, tokens.tolist(), offsets.tolist()) == (np.dtype(dtype), [0, size - 1, 1], [0, 2, 2, 3])
    assert all(np.load(file, allow_pickle=False) is not None for file in tmp_path.glob("*.npy"))


@pytest.mark.parametrize("bad", [2, -1, 2**16])
def test_an_id_outside_the_vocabulary(tmp_path, bad):
    with pytest.raises(ValueError, match=f"item 1 has the id {bad}, but the vocabulary's ids run from 0 to 1"):
        TokenStore.from_ids([[0, 1], [1, bad]], tmp_path, ["a", "b"])
    with pytest.raises(FileNotFoundError, match="unfinished"):
        TokenStore(tmp_path)


def test_an_iterable_is_reused_only_with_its_key(tmp_path):
    first = quick(TEXTS, tmp_path, key="v1")
    assert quick(iter(()), tmp_path, key="v1").id == first.id
    for options, message in [
        ({}, "Pass its key="),
        ({"key": "v2"}, "different key"),
        ({"key": "v1", "rules": [str.lower]}, "different rules"),
        ({"key": "v1", "tok": BaseTokenizer("e")}, "different tokenizer"),
        ({"key": "v1", "min_freq": 1}, "different min_freq"),
        ({"key": "v1", "vocab": first.vocab[::-1]}, "different vocab"),
    ]:
        with pytest.raises(FileExistsError, match=f"{message}.*overwrite=True"):
            quick(TEXTS, tmp_path, **options)
    before, pickled = words(first), pickle.dumps(first)
    assert len(quick(TEXTS[:9], tmp_path, overwrite=True)) == 9
    assert words(first) == before and len(pickled) < 500
    with pytest.raises(RuntimeError, match="rebuilt"):
        pickle.loads(pickled)


def test_a_rule_with_the_same_name_and_another_body(tmp_path):
    quick(TEXTS, tmp_path, key="v1", rules=[lambda text: text.replace("a", "b")])
    quick(TEXTS, tmp_path, key="v1", rules=[lambda text: text.replace("a", "b")])
    with pytest.raises(FileExistsError, match="different rules"):
        quick(TEXTS, tmp_path, key="v1", rules=[lambda text: text.replace("a", "c")])


@pytest.mark.parametrize("change", ["edit", "add", "remove", "rename"])
def test_a_changed_folder_is_never_served_stale(tmp_path, capsys, change):
    folder = write_folder(tmp_path / "texts", frame())
    options = {"is_lm": True, "valid_pct": 0.1, "bs": 2, "tok_tfm": BaseTokenizer(), "min_freq": 1}
    first = LazyTextDataLoaders.from_folder(folder, **options).store
    LazyTextDataLoaders.from_folder(folder, store=tmp_path / "own", **options)
    assert first.path.name in capsys.readouterr().out and first.path.parent.name == "memsafe"
    assert LazyTextDataLoaders.from_folder(folder, **options).store.id == first.id and not capsys.readouterr().out

    file = next(folder.rglob("*.txt"))
    {
        "edit": lambda: file.write_text(file.read_text().replace("e", "o")),  # the same size
        "add": lambda: (folder / "new.txt").write_text("new"),
        "remove": file.unlink,
        "rename": lambda: file.rename(folder / "moved.txt"),
    }[change]()
    second = LazyTextDataLoaders.from_folder(folder, **options).store
    assert second.path == first.path and second.id != first.id
    with pytest.raises(FileExistsError, match="different source.*overwrite=True"):
        LazyTextDataLoaders.from_folder(folder, store=tmp_path / "own", **options)
    assert (
        LazyTextDataLoaders.from_folder(folder, store=tmp_path / "own", overwrite=True, **options).store.id == second.id
    )


@pytest.mark.parametrize("column, value", [("text", "changed"), ("label", "pos"), ("is_valid", False)])
def test_a_changed_dataframe_is_never_served_stale(column, value):
    df, options = frame(), {"valid_col": "is_valid", "bs": 2, "tok_tfm": BaseTokenizer()}
    first = LazyTextDataLoaders.from_df(df, **options).store
    df.loc[0, column] = value
    assert LazyTextDataLoaders.from_df(df, **options).store.id != first.id


@pytest.mark.parametrize("name", ["thesis.tex", "tokens.npy", "manifest.json"])
def test_a_folder_that_is_not_ours_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match="[Cc]hoose"):
        quick(TEXTS, tmp_path, overwrite=True)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def test_truncated_and_newer_stores_are_refused(tmp_path):
    store = quick(TEXTS, tmp_path)
    for name, content in store_bytes(store).items():
        (tmp_path / name).write_bytes(content[:-1])
        with pytest.raises((ValueError, FileExistsError), match=f"damaged.*{name}|{name} is damaged"):
            TokenStore(tmp_path)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "manifest.json").write_text(json.dumps({**store.manifest, "version": 4}))
    for attempt in (lambda: TokenStore(tmp_path), lambda: quick(TEXTS, tmp_path, overwrite=True)):
        with pytest.raises(ValueError, match="format version 4.*Upgrade"):
            attempt()


class CountingTokenizer(BaseTokenizer):
    fingerprint, n_texts = "counting", 0

    def __call__(self, texts):
        docs = list(super().__call__(texts))
        self.n_texts += len(docs)
        return docs


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.posix
def test_a_killed_build_carries_on(tmp_path, workers):
    def dying():
        yield from TEXTS[:250]
        os.kill(os.getpid(), signal.SIGKILL)

    path, tok = tmp_path / "store", CountingTokenizer()
    assert in_child(lambda: quick(dying(), path, tok=tok, key="v1", n_workers=workers)) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="unfinished"):
        TokenStore(path)
    with pytest.raises(FileExistsError, match="unfinished.*key='v1'"):
        quick(TEXTS, path, tok=tok, key="v2")
    resumed = quick(TEXTS, path, tok=tok, key="v1")
    assert 50 <= tok.n_texts < 200
    assert store_bytes(resumed) == store_bytes(quick(TEXTS, tmp_path / "whole", tok=tok, key="v1"))


@pytest.mark.posix
def test_a_full_disk_loses_nothing(tmp_path):
    import resource

    def cramped():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        with pytest.raises(OSError, match="is full.*carry on"):
            quick(texts, tmp_path / "store", tok=tok, key="v1")

    texts = [*TEXTS[:200], "a b " * 20_000, *TEXTS[200:]]
    tok = CountingTokenizer()
    assert in_child(cramped) == 0
    with pytest.raises(FileNotFoundError, match="unfinished"):
        TokenStore(tmp_path / "store")
    resumed = quick(texts, tmp_path / "store", tok=tok, key="v1")
    assert 100 < tok.n_texts < 150 and resumed.id == quick(texts, tmp_path / "whole", tok=tok).id


@pytest.mark.posix
def test_processes_that_want_the_same_store_build_it_once(tmp_path):
    def slow():
        (tmp_path / f"read by {os.getpid()}").touch()
        time.sleep(0.5)
        yield from TEXTS

    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=lambda: quick(slow(), tmp_path / "store", key="v1")) for _ in range(3)]
    for step in (fork.Process.start, fork.Process.join):
        list(map(step, children))
    assert [child.exitcode for child in children] == [0] * 3 and len(list(tmp_path.glob("read by *"))) == 1
    assert TokenStore(tmp_path / "store").id == quick(TEXTS, tmp_path / "alone").id


def test_a_store_of_format_version_1_opens():
    store = TokenStore(Path(__file__).parents[1] / "fixtures" / "store_v1")
    assert (len(store), store.manifest["version"], store.pad_id) == (8, 1, 1)
    assert words(store)[1] == ["xxbos", "a", "dull", "film", ",", "and", "a", "long", "one", "."]
    assert (store.origin(1), store.label(1)) == ((1, "reviews.csv", 3), 1)
    dls = LazyTextDataLoaders.from_store(store, bs=2)
    assert (dls.train.n, dls.valid.n, list(dls.vocab[1])) == (6, 2, [1, 5])
    assert dls.test_dl(["A dull film, and a long one."]).dataset[0][0].tolist() == store[1].tolist()
    assert defaults.text_proc_rules == dls.tokenizer.rules
