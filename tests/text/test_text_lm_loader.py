"""`LazyLMDataLoader` beside `LMDataLoader`."""

import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from fastai.text.all import (
    Datasets,
    LMDataLoader,
    RandomSplitter,
    TensorText,
    TfmdLists,
    Transform,
    set_seed,
    tensor,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from text_samples import assert_same_batches, counting_docs, counting_store

from fastai_memsafe.all import LazyLMDataLoader, compute_lens
from fastai_memsafe.base import arrays
from fastai_memsafe.loading.adapters import plan_for
from fastai_memsafe.loading.epoch import Cursor, Epoch
from fastai_memsafe.sampling import token_stream
from fastai_memsafe.sampling.shuffle import Permutation
from fastai_memsafe.text import corpus

LENS = np.random.RandomState(0).randint(1, 40, 200)
some_lens = st.lists(st.integers(0, 30), min_size=1, max_size=25)


class Counted:
    def __init__(self, docs):
        self.docs, self.reads = docs, Counter()

    def __len__(self):
        return len(self.docs)

    def __getitem__(self, i):
        self.reads[i] += 1
        return self.docs[i]


def rows_of(dl):
    batches = list(dl)
    return [torch.cat(part, dim=1).numpy() for part in zip(*batches, strict=True)]


@settings(max_examples=80)
@given(
    lens=some_lens,
    bs=st.integers(1, 6),
    seq_len=st.integers(1, 9),
    workers=st.sampled_from([0] * 6 + [1, 2, 3]),
    kind=st.sampled_from(["store", "tensors", "texts", "int32"]),
    groups=st.sampled_from([1, 3, 100]),
    read_tokens=st.sampled_from([1, 40, 10_000]),
)
def test_unshuffled_batches_equal_stock(tmp_path_factory, lens, bs, seq_len, workers, kind, groups, read_tokens):
    assume(sum(lens) > bs)
    convert = {"tensors": lambda doc: doc, "int32": torch.Tensor.int}.get(kind, TensorText)
    docs = [convert(doc) for doc in counting_docs(lens)]
    dataset = counting_store(tmp_path_factory.mktemp("store"), lens) if kind == "store" else docs
    with pytest.MonkeyPatch.context() as patch:  # so that small data meets what large data does
        patch.setattr(token_stream, "MAX_GROUPS", groups)
        patch.setattr(corpus, "_READ_TOKENS", read_tokens)
        ours = LazyLMDataLoader(dataset, lens, bs, seq_len, num_workers=workers)
        stock = LMDataLoader(docs, bs=bs, seq_len=seq_len)
        assert (len(ours), ours.n, ours.bl, ours.last_len) == (len(stock), stock.n, stock.bl, stock.last_len)
        assert_same_batches(ours, stock)


@settings(max_examples=60)
@given(lens=some_lens, bs=st.integers(1, 5), seq_len=st.integers(1, 9), groups=st.sampled_from([1, 4, 100]))
def test_shuffled_batches_are_stock_batches_of_permuted_documents(lens, bs, seq_len, groups):
    assume(sum(lens) > bs)
    docs = counting_docs(lens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_stream, "MAX_GROUPS", groups)
        dl = LazyLMDataLoader(docs, lens, bs, seq_len, shuffle=True, seed=5)
        for epoch in range(2):
            order = Permutation(len(docs), 5, epoch)(np.arange(len(docs)))
            assert_same_batches(dl, LMDataLoader([docs[i] for i in order], bs=bs, seq_len=seq_len))


@pytest.mark.parametrize("n", [1, 2, *(2**power + step for power in (16, 17, 18) for step in (-1, 0, 1)), 257**2])
def test_permutations_are_permutations(n):
    shuffle = Permutation(n, 3, 0)
    order = shuffle(np.arange(n))
    assert np.array_equal(np.sort(order), np.arange(n)) and np.array_equal(shuffle.inverse(order), np.arange(n))
    if n > 2:
        other = Permutation(n, 3, 1)(np.arange(n))
        for a, b in [(order, np.arange(n)), (order, other), (order[1:], order[:-1])]:
            assert abs(np.corrcoef(a, b)[0, 1]) < 0.03


def test_a_large_store_is_shuffled_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_KEPT_UP_TO", 0)
    monkeypatch.setattr(arrays, "_SLOW_READ", 0)  # as on a cold disk
    monkeypatch.setattr(corpus, "_READ_TOKENS", 1000)
    lens = np.random.RandomState(1).randint(1, 4, 70_000)  # past the size at which a shuffle is stored
    x, y = rows_of(LazyLMDataLoader(counting_store(tmp_path, lens), bs=7, seq_len=100, shuffle=True))
    flat = np.append(x.ravel(), y[-1, -1])
    assert np.array_equal(flat[1:], y.ravel()) and len(set(flat)) == len(flat) > lens.sum() - 7
    jumps = flat[1:][np.diff(flat) != 1]
    assert len(jumps) > 69_900 and np.isin(jumps, np.cumsum(lens) - lens).all()


def test_epochs_depend_only_on_seed_and_number(tmp_path):
    store = counting_store(tmp_path, LENS)
    dl = LazyLMDataLoader(store, bs=4, seq_len=16, shuffle=True, seed=1)
    peeked = dl.one_batch()
    dl.show_batch(show=False)
    first, second = list(dl), list(dl)
    assert_same_batches([peeked], first[:1])
    assert first[0][0].tolist() != second[0][0].tolist()
    again = LazyLMDataLoader(store, bs=4, seq_len=16, shuffle=True, seed=1, num_workers=2)
    again.set_epoch(1)
    assert_same_batches(pickle.loads(pickle.dumps(again)), second)
    for start in (0, 1, len(dl) // 2, len(dl) - 1):
        again.set_epoch(1)
        assert_same_batches((batch.data for batch in Epoch(plan_for(again), Cursor(start))), second[start:])


def test_set_seed_fixes_the_order():
    def first_batch(seed):
        set_seed(seed)
        return LazyLMDataLoader(counting_docs(LENS), bs=4, shuffle=True).one_batch()[0].tolist()

    assert first_batch(1) == first_batch(1) != first_batch(2)


@pytest.mark.parametrize("lens", [LENS, LENS * 20, [5000] * 3], ids=["short", "long", "longer than rows"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_documents_are_read_once_and_not_up_front(lens, shuffle):
    dataset = Counted(counting_docs(lens))
    dl = LazyLMDataLoader(dataset, lens, bs=16, seq_len=10, shuffle=shuffle)
    assert not dataset.reads
    list(dl)
    assert len(dataset.reads) == len(lens) and dataset.reads.total() <= len(lens) + 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("item, length", [(0, 50), (77, 41), (77, 0), (199, 0), (199, 41)])
def test_a_wrong_length_names_its_item(item, length, workers):
    lens = LENS.copy()
    lens[item] = length
    with pytest.raises(ValueError, match=f"Item {item} of the dataset has {LENS[item]} tokens.*is {length}"):
        list(LazyLMDataLoader(counting_docs(LENS), lens, bs=64, seq_len=5, num_workers=workers))


def test_bad_arguments(tmp_path):
    docs, store = counting_docs([3, 4]), counting_store(tmp_path / "store", [3, 4])
    np.save(tmp_path / "objects.npy", np.array([3, None]))
    (tmp_path / "notes.npy").write_text("my notes")
    for arguments, error, message in [
        ({"lens": [3]}, ValueError, "1 lengths for 2 items"),
        ({"lens": [3.5, 4]}, TypeError, "whole number"),
        ({"lens": [3, -4]}, ValueError, "Item 1 has the length -4"),
        ({"lens": tmp_path / "objects.npy"}, ValueError, "not lengths"),
        ({"lens": tmp_path / "notes.npy"}, ValueError, "not a .npy file"),
        ({"bs": 7}, ValueError, "7 tokens, but one batch of bs=7 needs at least 8"),
        ({"bs": 0}, ValueError, "bs must be"),
        ({"cache": 2}, TypeError, "does not support cache="),
        ({"dataset": store, "lens": [3, 5]}, ValueError, "Item 1 of the dataset has 4 tokens"),
        ({"dataset": ["raw text"]}, TypeError, "Item 0 is 'raw text'"),
        ({"dataset": iter(docs)}, TypeError, "cannot be indexed"),
    ]:
        with pytest.raises(error, match=message):
            LazyLMDataLoader(**{"dataset": docs, "bs": 2, **arguments})
    with pytest.raises(ValueError, match="not a .npy file"):
        compute_lens(docs, tmp_path / "notes.npy")
    assert (tmp_path / "notes.npy").read_text() == "my notes"


@pytest.mark.parametrize("valid_pct", [0.3, 0])
@pytest.mark.parametrize("container", [Datasets, TfmdLists])
def test_one_lengths_file_serves_both_splits(tmp_path, container, valid_pct):
    items = [doc.tolist() for doc in counting_docs(LENS)]
    dsets = container(items, [tensor], splits=RandomSplitter(valid_pct, seed=1)(items))
    assert compute_lens(dsets, tmp_path / "lens.npy", n_workers=2).tolist() == LENS.tolist()
    options = {"bs": 4, "val_bs": 3, "seq_len": 30, "shuffle": False}
    ours = dsets.dataloaders(dl_type=LazyLMDataLoader, lens=tmp_path / "lens.npy", **options)
    assert_same_batches(ours.train, LMDataLoader(dsets.train, bs=4, seq_len=30))
    assert_same_batches(ours.valid, LMDataLoader(dsets.valid, bs=3, seq_len=30) if valid_pct else [])


def test_saved_lengths_are_never_reused(tmp_path):
    compute_lens([[1], [2]], tmp_path / "lens.npy")
    compute_lens([[1, 1], [2]], tmp_path / "lens.npy")
    assert np.load(tmp_path / "lens.npy").tolist() == [2, 1]


@pytest.mark.parametrize("event", ["after_item", "before_batch", "after_batch"])
def test_transforms_apply_as_in_stock(event):
    tfm = Transform(lambda items: items[::-1] if isinstance(items, list) else items + 1)
    docs, options = counting_docs(LENS[:20]), {"bs": 3, "seq_len": 7, event: tfm}
    assert_same_batches(LazyLMDataLoader(docs, **options), LMDataLoader(docs, **options))


def test_locate_finds_each_windows_first_token():
    docs = counting_docs([0, *LENS, 0, 0, 9])
    dl = LazyLMDataLoader(docs, bs=5, seq_len=8)
    found = [int(docs[item][offset]) for item, offset in zip(*dl.locate(range(dl.n)), strict=True)]
    assert found == torch.cat([x[:, 0] for x, _ in dl]).tolist()


def test_a_store_that_is_cut_while_open_raises(tmp_path):
    dl = LazyLMDataLoader(counting_store(tmp_path, LENS), bs=4, shuffle=True)
    os.truncate(tmp_path / "tokens.npy", 4000)
    with pytest.raises(OSError, match="tokens.npy is truncated"):
        list(dl)


def test_a_changed_seq_len_takes_effect_whole():
    docs = counting_docs(LENS)
    dl = LazyLMDataLoader(docs, bs=4, seq_len=50)
    dl.seq_len = 10
    stock = LMDataLoader(docs, bs=4, seq_len=10)
    assert len(dl) == len(stock)
    assert_same_batches(dl, stock)
