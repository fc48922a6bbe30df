"""Several stores as one, splits of stores that grow, and loaders that resume."""

import json
import pickle
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from fastai.text.data import Pad_Chunk
from transformer_samples import END, WORDS, gpt_tokenizer, loaders, reviews

from fastai_memsafe.all import LazyLMDataLoader, LazyTextDataLoaders, LazyTransformerDataLoaders, TokenStore
from fastai_memsafe.base.nests import leaves
from fastai_memsafe.text import corpus
from fastai_memsafe.text.rnn.classifier import LazySortedDL
from fastai_memsafe.text.store_splits import mix, random_split
from fastai_memsafe.text.store_tokenizer import StoreTokenizer, encoder_for
from fastai_memsafe.text.stored_dataset import StoredDataset, Task
from fastai_memsafe.text.transformer.loaders import TASKS

KINDS = ["rnn", "rnn classifier", "causal", "embed"]


def plain(batches):
    return [[part.tolist() for part in leaves(batch)] for batch in batches]


def documents(selection):
    return selection.take(np.arange(len(selection))).tolist()


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    "A large store of the ids 10 to 29, and a small one of 30 to 49, with longer documents."
    folder, random = tmp_path_factory.mktemp("stores"), np.random.default_rng(0)
    large = [random.integers(10, 30, random.integers(1, 20)) for _ in range(600)]
    small = [random.integers(30, 50, random.integers(10, 30)) for _ in range(40)]
    return [TokenStore.from_ids(docs, folder / str(len(docs)), WORDS, pad_id=0) for docs in (large, small)]


def train_loader(kind, stores, weights):
    store, (train, _) = mix(stores, [random_split(store, 0.1, 1) for store in stores], weights)
    options = {"bs": 4, "shuffle": True, "seed": 3, "num_workers": 0}
    if kind.startswith("rnn"):
        dataset = StoredDataset(store, Task(StoreTokenizer(store)), train, split_idx=0)
        if kind == "rnn":
            return LazyLMDataLoader(dataset, seq_len=16, **options)
        return LazySortedDL(dataset, before_batch=Pad_Chunk(pad_idx=0), **options)
    task = TASKS[kind](coder=StoreTokenizer(store, encoder_for(store, gpt_tokenizer(), None)), max_len=32)
    return task.loader(StoredDataset(store, task, train, split_idx=0), **options)


def test_joined_stores_keep_their_documents_and_their_splits(stores):
    splits = [random_split(store, 0.1, 1) for store in stores]
    joined, (_, valid) = mix(stores, splits)
    joined = pickle.loads(pickle.dumps(joined))
    assert [doc.tolist() for doc in joined] == [doc.tolist() for store in stores for doc in store]
    assert joined.lens.tolist() == [*stores[0].lens, *stores[1].lens]
    assert documents(valid) == documents(splits[0][1]) + [600 + doc for doc in documents(splits[1][1])]
    assert (joined.origin(601).number, joined.origin(601).line) == (601, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_shares_of_the_tokens(kind, stores):
    dl = train_loader(kind, stores, [1, 3])
    epochs = [plain(dl) for _ in range(3)]
    for batches in epochs:
        ids = np.concatenate([np.ravel(batch[0]) for batch in batches])
        assert (ids >= 30).sum() / (ids >= 10).sum() == pytest.approx(0.75, abs=0.025) and len(batches) == len(dl)
    dl.set_epoch(1)
    assert plain(dl.new(num_workers=2)) == epochs[1] != epochs[0]


def test_a_store_with_a_small_share_is_read_whole_over_the_epochs(stores):
    dl = train_loader("embed", stores, [1, 3])
    drawn = []
    for epoch in range(5):
        dl.set_epoch(epoch)
        drawn += dl.get_idxs().tolist()
    counts = Counter(drawn)
    assert {counts[item] for item in range(540)} == {1, 2}


@pytest.mark.parametrize("kept_docs", [0, 2**20])
def test_without_weights_every_token_comes_once(stores, kept_docs, monkeypatch):
    monkeypatch.setattr(corpus, "_KEPT_DOCS", kept_docs)
    dl = train_loader("causal", stores, None)
    targets = Counter(i for _, y in dl for i in y[y != -100].tolist())
    dataset = dl.dataset.documents
    expected = Counter(i for (ids,) in dataset for i in [*ids.tolist(), END])
    assert not targets - expected and (expected - targets).total() == 1


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1], [1, float("nan")], 2])
def test_bad_weights_are_refused(weights, stores):
    with pytest.raises(ValueError, match="a number above 0 for each of the 2 stores"):
        train_loader("rnn", stores, weights)


def test_stores_of_different_vocabularies_are_refused(stores, tmp_path):
    with pytest.raises(ValueError, match="different vocabularies"):
        train_loader("rnn", [stores[0], TokenStore.from_ids([[1]] * 9, tmp_path, WORDS[::-1])], None)


def test_a_classifier_of_stores_whose_labels_are_stored_differently(tmp_path):
    df, tok = reviews(20).assign(label=[1, 2] * 10), gpt_tokenizer()
    df.assign(label=[2, 3] * 10).to_csv(tmp_path / "labels.csv", index=False)
    other = LazyTransformerDataLoaders.from_csv(tmp_path, tok, task="classify", bs=2, valid_pct=0, n_workers=0)
    both = [loaders("classify", tok, df).store, other.store]
    dls = LazyTransformerDataLoaders.from_store(both, task="classify", weights=[1, 4], valid_pct=0, bs=2)
    assert dls.vocab[1] == [1, 2, 3] and Counter(i for _, y in dls.train for i in y.tolist())[0] < 8
    assert [int(y) for _, y in dls.train.dataset] == [
        [0, 1, 1, 2][item.number // 20 * 2 + item.number % 2] for item in dls.items
    ]
    with pytest.raises(ValueError, match="shuffled"):
        LazyTransformerDataLoaders.from_store(both, task="causal", weights=[1, 4], shuffle=False, bs=2)


class Sized(SimpleNamespace):
    def __len__(self):
        return self.generations[-1]


def test_documents_keep_their_side_when_a_store_grows():
    before = [set(), set()]
    for generations in [(1000,), (1000, 1010), (1000, 1010, 150_000)]:
        split = random_split(Sized(generations=generations), 0.1, 1)
        train, valid = sides = [set(documents(side)) for side in split]
        assert (
            before[0] <= train and before[1] <= valid and len(train | valid) == sum(map(len, split)) == generations[-1]
        )
        before = sides
    assert len(valid) == pytest.approx(15_000, rel=0.02)
    assert {doc for _, docs in split[1].scan() for doc in docs.tolist()} == valid


@pytest.mark.parametrize("kind", [*KINDS, "masked"])
def test_a_new_loader_carries_on_from_a_state(kind, stores):
    def make():
        dl = loaders(kind).train if kind == "masked" else train_loader(kind, stores[1:], [1])
        dl.seed = np.random.randint(2**31)
        return dl

    first = make()
    start = first.state_dict()
    epochs = [plain(first), plain(first)]
    for done in (0, 3, len(first)):
        first.load_state_dict(start)
        list(islice(first, done))
        second = make()
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        second.one_batch()
        second.set_epoch(0)
        assert [plain(second), plain(second)] == [epochs[0][done:], epochs[1]]
        assert (second.state_dict()["epoch"], second.state_dict()["done"]) == (2, 0)


def test_the_state_of_another_split_is_refused():
    first, second = (
        LazyTextDataLoaders.from_df(reviews(), tok_tfm=gpt_tokenizer(), is_lm=True, bs=2, seed=seed, n_workers=0)
        for seed in (1, 2)
    )
    with pytest.raises(ValueError, match="other batches"):
        second.train.load_state_dict(first.train.state_dict())


def test_a_weighted_selection_without_some_items_keeps_its_shares(stores):
    _, (train, _) = mix(stores, [random_split(store, 0.1, 1) for store in stores], [1, 3])
    left_out = np.array([0, 1, 7, len(train) - 1])
    fewer = train.without(left_out)
    assert fewer.take(np.arange(len(fewer))).tolist() == np.delete(train.take(np.arange(len(train))), left_out).tolist()
    assert fewer.counts().tolist() == train.counts().tolist() and fewer.identity() != train.identity()
