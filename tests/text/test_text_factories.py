"""`LazyTextDataLoaders` beside `TextDataLoaders`, and the whole ULMFiT recipe."""

import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from fastai.text.all import (
    BaseTokenizer,
    CategoryBlock,
    ClassificationInterpretation,
    DataBlock,
    DataLoaders,
    GrandparentSplitter,
    MultiCategoryBlock,
    RandomSplitter,
    RegressionBlock,
    TextBlock,
    TextDataLoaders,
    accuracy,
    defaults,
    get_text_files,
    load_learner,
    set_seed,
)
from text_samples import assert_same_batches, classifier, frame, lm_learner, paragraphs, write_folder

from fastai_memsafe.all import LazyLMDataLoader, LazyTextDataLoaders, TokenStore, compute_lens

PLAIN = {"bs": 4, "seq_len": 16, "shuffle": False, "num_workers": 0}


@pytest.fixture(autouse=True)
def one_stock_worker(monkeypatch):
    monkeypatch.setattr(defaults, "cpus", 1)  # or else ties in stock fastai's vocabulary fall by chance


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "texts", frame())


def assert_same_loaders(ours, stock):
    assert ours.vocab == stock.vocab and type(ours.vocab) is type(stock.vocab)
    for our_dl, stock_dl in zip(ours, stock, strict=True):
        assert_same_batches(our_dl, stock_dl)
    assert ours.decode_batch(ours.one_batch()) == stock.decode_batch(stock.one_batch())


def stock_vocab(stock):
    return stock.vocab if isinstance(stock.vocab, list) else stock.vocab[0]


@pytest.mark.parametrize("options", [{"is_lm": True}, {"is_lm": True, "backwards": True}, {}, {"backwards": True}])
def test_from_folder_with_a_stock_splitter(folder, options):
    options = {"splitter": RandomSplitter(0.25, seed=3), **PLAIN, **options}
    stock = TextDataLoaders.from_folder(folder, **options)
    assert_same_loaders(LazyTextDataLoaders.from_folder(folder, text_vocab=stock_vocab(stock), **options), stock)


def test_from_folder_splits_by_folder(folder):
    for stray in ("train/urls.txt", "unsup/all/1.txt", "train/pos/.hidden.txt"):
        (folder / stray).parent.mkdir(parents=True, exist_ok=True)
        (folder / stray).write_text("stray words " * 3)
    ours, stock = (kind.from_folder(folder, **PLAIN) for kind in (LazyTextDataLoaders, TextDataLoaders))
    assert sorted(ours.vocab[0]) == sorted(stock.vocab[0]) and ours.vocab[1] == stock.vocab[1]
    for our_dl, stock_dl in zip(ours, stock, strict=True):
        assert [folder / origin.file for origin in our_dl.items] == sorted(stock_dl.items)
    assert sorted(path.name for path in folder.parent.iterdir()) == ["texts", "texts_tok"]  # the second is stock's


def labelled_frame():
    df = frame()
    df["title"], df["stars"] = paragraphs(60)[::-1], [[9, 10, 2][i % 3] for i in range(60)]
    df["tags"], df["score"] = [["a;b", "b", "c;a"][i % 3] for i in range(60)], np.arange(60) / 7
    df["a"], df["b"] = df.index % 2, df.index % 3 // 2
    return df


@pytest.mark.parametrize("kind", ["df", "csv"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_lm": True},
        {"text_col": ["title", "text"], "label_col": "stars"},
        {"label_col": "tags", "label_delim": ";", "y_block": MultiCategoryBlock},
        {"label_col": "score", "y_block": RegressionBlock()},
        {"label_col": ["a", "b"], "y_block": MultiCategoryBlock(encoded=True, vocab=["a", "b"])},
        {"label_col": "label", "y_block": CategoryBlock(vocab=["pos", "neg", "mixed"], sort=False), "val_bs": 7},
    ],
    ids=["default", "lm", "two columns", "tags", "regression", "one-hot", "own vocab"],
)
def test_tables_equal_stock(tmp_path, kind, options):
    df, options = labelled_frame(), {"valid_col": "is_valid", **PLAIN, **options}
    df.to_csv(tmp_path / "labels.csv", index=False)
    source = df if kind == "df" else tmp_path
    ours = getattr(LazyTextDataLoaders, f"from_{kind}")(source, **options)
    stock = getattr(TextDataLoaders, f"from_{kind}")(source, **options)
    assert_same_loaders(ours, stock)
    assert type(ours.loss_func) is type(getattr(stock.train_ds, "loss_func", None))


def test_valid_pct_gives_stock_sizes_and_seed_fixes_the_members():
    def members(seed, **options):
        dls = LazyTextDataLoaders.from_df(frame(), valid_pct=0.33, seed=seed, bs=4, is_lm=True, **options)
        return [[origin.line for origin in dl.dataset.items] for dl in dls]

    train, valid = members(1)
    assert (len(train), len(valid)) == tuple(map(len, RandomSplitter(0.33)(range(60))))
    assert sorted(train + valid) == list(range(60)) and members(1, seq_len=5) == [train, valid] != members(2)
    drawn = [(set_seed(seed), members(None))[1] for seed in (7, 7, 8)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_classifier_batches(tmp_path, workers):
    lens = np.random.RandomState(0).randint(1, 60, 1003)
    store = TokenStore.from_ids(([2 + i] * n for i, n in enumerate(lens)), tmp_path, list(map(str, range(1005))))
    options = {"valid_pct": 0, "bs": 8, "drop_last": False, "num_workers": workers}
    dl = LazyTextDataLoaders.from_store(store, np.arange(1003) % 5, **options).train
    epochs = [list(dl), list(dl)]
    orders = [torch.cat([x.max(dim=1).values - 2 for x, _ in batches]).tolist() for batches in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(1003)) and orders[0] != orders[1]
    assert torch.cat([y for _, y in epochs[0]]).tolist() == [i % 5 for i in orders[0]]
    widths = [x.shape[1] for x, _ in epochs[0]]
    assert widths[0] == lens.max() and widths[:50] != sorted(widths[:50], reverse=True)
    assert sum(x.numel() for x, _ in epochs[0]) < 1.05 * lens.sum()  # little padding


def test_training_gives_stock_weights():
    def trained(kind, make, **options):
        dls = kind.from_df(frame(), label_col="label", valid_col="is_valid", **PLAIN, drop_last=True, **options)
        set_seed(1)
        learn = make(dls, metrics=accuracy)
        learn.fit_one_cycle(1)
        return learn

    for make, options in [(lm_learner, {"is_lm": True}), (classifier, {})]:
        ours, stock = (trained(kind, make, **options) for kind in (LazyTextDataLoaders, TextDataLoaders))
        assert ours.recorder.values == stock.recorder.values
        assert all(map(torch.equal, ours.model.parameters(), stock.model.parameters()))
    texts = ["A class is an object.", "", "Unknownword  \n x"]
    for call in (lambda learn: learn.get_preds(), lambda learn: learn.get_preds(dl=learn.dls.test_dl(texts))[:1]):
        assert [part.tolist() for part in call(ours)] == [part.tolist() for part in call(stock)]
    assert str(ours.predict(texts[0], with_input=True)) == str(stock.predict(texts[0], with_input=True))


def test_ulmfit_exports_hold_no_corpus(folder, tmp_path):
    (folder / "train" / "pos" / "secret.txt").write_text("The zebra ate a quince.")
    lm_dls = LazyTextDataLoaders.from_folder(folder, is_lm=True, valid_pct=0.2, bs=4, store=tmp_path / "store")
    lm_dls.show_batch()
    lm = lm_learner(lm_dls)
    lm.lr_find(num_it=20, suggest_funcs=())
    lm.fit_one_cycle(1)
    lm.show_results()
    lm.save_encoder("encoder")
    lm.export("lm.pkl")
    dls = LazyTextDataLoaders.from_folder(folder, text_vocab=lm_dls.vocab, bs=4, store=tmp_path / "store")
    dls.show_batch()
    learn = classifier(dls).load_encoder("encoder")
    learn.fit_one_cycle(1)
    learn.export("classifier.pkl")
    expected = learn.predict("A fine class.")
    set_seed(0)
    sentence = lm.predict("The class", 5)

    shutil.rmtree(tmp_path / "store")
    for name in ("lm.pkl", "classifier.pkl"):
        content = (folder / name).read_bytes()
        assert [word for word in (b"secret.txt", b"zebra", b"text.store", b"text.corpora") if word in content] == []
    loaded_lm, loaded = load_learner(folder / "lm.pkl"), load_learner(folder / "classifier.pkl")
    set_seed(0)
    assert loaded_lm.predict("The class", 5) == sentence and sentence.startswith("The class ")
    assert str(loaded.predict("A fine class.")) == str(expected)


def test_own_datablock_with_dl_type(folder, tmp_path):
    def block(**options):
        text = TextBlock.from_folder(folder, is_lm=True)
        return DataBlock(text, get_items=get_text_files, splitter=RandomSplitter(seed=1), **options)

    stock = block().dataloaders(folder, **PLAIN)
    compute_lens(block().datasets(folder), tmp_path / "lens.npy")
    for lens in (None, tmp_path / "lens.npy"):
        dls = block(dl_type=LazyLMDataLoader).dataloaders(folder, path=tmp_path, lens=lens, **PLAIN)
        assert_same_loaders(dls, stock)
    lm_learner(dls).export()
    assert load_learner(tmp_path / "export.pkl").predict("The class", 2).startswith("The class")


def test_plain_dataloaders_of_a_store_predict(tmp_path):
    store = TokenStore.from_texts(paragraphs(30), tmp_path / "store")
    lm_learner(DataLoaders(LazyLMDataLoader(store, bs=2), LazyLMDataLoader(store, bs=2), path=tmp_path)).export()
    assert load_learner(tmp_path / "export.pkl").predict("The of", 2).startswith("The of")


def test_every_kind_of_test_set_gives_the_validation_batches(folder, tmp_path):
    df = frame()
    dls = LazyTextDataLoaders.from_df(df, valid_col="is_valid", **PLAIN)
    valid = df[df.is_valid]
    files = sorted((folder / "valid").rglob("*.txt"), key=lambda file: file.name)
    for items in (valid[["label", "is_valid", "text"]], files, dls.valid.items):
        assert_same_batches(dls.test_dl(items, with_labels=True), dls.valid)
    store = TokenStore.from_texts(valid.text, tmp_path / "test", vocab=dls.vocab[0])
    assert_same_batches(dls.test_dl(store), [(x,) for x, _ in dls.valid])
    with pytest.raises(ValueError, match="another vocabulary"):
        dls.test_dl(TokenStore.from_texts(valid.text, tmp_path / "other"))
    with pytest.raises(ValueError, match=r"needs the columns \['text'\]"):
        dls.test_dl(pd.DataFrame({"id": [1], "body": ["words"]}))


def test_interpretation_pairs_each_loss_with_its_text():
    dls = LazyTextDataLoaders.from_df(frame(), valid_col="is_valid", **PLAIN)
    interp = ClassificationInterpretation.from_learner(classifier(dls))
    inputs, *_ = interp[[5, 0, 9]]
    assert [row[row != 1].tolist() for row in inputs] == [dls.valid_ds[i][0].tolist() for i in (5, 0, 9)]
    _, positions, origins = interp.top_losses(3, items=True)
    assert [origin.line for origin in origins] == (positions * 4).tolist()
    interp.plot_top_losses(3)


def test_a_custom_tokenizer_is_needed_only_for_raw_text(tmp_path):
    def tok(texts):
        return (text.split("e") for text in texts)

    store = TokenStore.from_texts(paragraphs(30), tmp_path, tok, rules=[str.lower], min_freq=1)
    without = LazyTextDataLoaders.from_store(tmp_path, bs=2)
    without.show_batch()
    with pytest.raises(ValueError, match="Pass them again"):
        without.test_dl(["text"])
    with pytest.raises(ValueError, match="custom rules="):
        LazyTextDataLoaders.from_store(store, tok=tok)
    with pytest.raises(ValueError, match="different tokenizer"):
        LazyTextDataLoaders.from_store(store, tok=BaseTokenizer(), rules=[str.lower])
    dls = LazyTextDataLoaders.from_store(store, tok=tok, rules=[str.lower], bs=2)
    assert dls.test_dl(pd.DataFrame({"text": paragraphs(30)[:1]})).items[0].tolist() == store[0].tolist()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"item_tfms": []}, TypeError, "does not support item_tfms="),
        ({"n": 5}, TypeError, "does not support n="),
        ({"tok_text_col": "tokens"}, TypeError, "does not support tok_text_col="),
        ({"text_col": "body"}, ValueError, "no column 'body'.*'text', 'label'"),
        ({"task": "masked"}, TypeError, "LazyTransformerDataLoaders"),
        ({"max_len": 0}, ValueError, "max_len is a number"),
        ({"max_len": 9, "is_lm": True}, ValueError, "seq_len="),
        ({"valid_pct": 20}, ValueError, "valid_pct is a share"),
        ({"y_block": [CategoryBlock, CategoryBlock]}, ValueError, "single block"),
    ],
)
def test_bad_arguments_are_refused_before_tokenizing(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        LazyTextDataLoaders.from_df(frame(), store=tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "row, label, message",
    [(5, None, "item 5 has an empty label"), (4, "odd", "item 4 has the label 'odd'"), (5, 3, "mix text and numbers")],
)
def test_bad_labels_are_found_at_once(row, label, message):
    df = frame().astype({"label": object})
    df.loc[row, "label"] = label
    with pytest.raises(ValueError, match=message):
        LazyTextDataLoaders.from_df(df, valid_col="is_valid", bs=4)


@pytest.mark.parametrize("label", ["POS", "pos.", "ｐｏｓ"])
def test_labels_that_look_alike_are_pointed_out(label):
    df = frame()
    df.loc[1, "label"] = label
    with pytest.warns(UserWarning, match="look alike"):
        assert LazyTextDataLoaders.from_df(df, valid_col="is_valid", bs=4, tok_tfm=BaseTokenizer()).c == 4


def test_an_empty_text_column_is_pointed_out():
    with pytest.warns(UserWarning, match="60 of 60 documents are empty"):
        LazyTextDataLoaders.from_df(frame().assign(text=None), bs=4)


@pytest.mark.parametrize(
    "labels, options, classes, first",
    [
        ([{"b", "a"}, {"c"}], {}, ["a", "b", "c"], [1, 1, 0]),
        (["ab", ["ab", "c"]], {}, ["ab", "c"], [1, 0]),
        ([["a b"], ["c"]], {"label_delim": " "}, ["a b", "c"], [1, 0]),
        (list(torch.tensor([10, 2])), {}, [2, 10], 1),
        (pyarrow.array([10, 2]), {}, [2, 10], 1),
        (pd.DataFrame({"label": ["b", "a"]}, index=[1, 0]), {}, ["a", "b"], 1),
        ([None, "a"], {"y_block": CategoryBlock(add_na=True)}, ["#na#", "a"], 0),
        ([Decimal("1.5"), Decimal(2)], {"y_block": RegressionBlock}, None, 1.5),
    ],
    ids=range(8),
)
def test_labels_of_every_kind(tmp_path, labels, options, classes, first):
    store = TokenStore.from_ids([[0], [0]], tmp_path, ["xxunk", "xxpad"])
    dataset = LazyTextDataLoaders.from_store(store, labels, splitter=lambda _: ([0, 1], []), bs=1, **options).train_ds
    assert dataset[0][1].tolist() == first and (classes is None or list(dataset.vocab[1]) == classes)


@pytest.mark.parametrize("row", [5, 8])
def test_a_missing_number_is_found_at_once(tmp_path, row):
    df = labelled_frame()
    df.loc[row, "score"] = np.nan
    df.to_csv(tmp_path / "labels.csv", index=False)
    options = {"label_col": "score", "y_block": RegressionBlock, "valid_col": "is_valid", "bs": 4}
    for make, source in [(LazyTextDataLoaders.from_df, df), (LazyTextDataLoaders.from_csv, tmp_path)]:
        with pytest.raises(ValueError, match="has an empty label"):
            make(source, **options)


def test_from_store_keeps_a_folders_split(folder):
    dls = LazyTextDataLoaders.from_folder(folder, **PLAIN)
    for options in ({}, {"splitter": GrandparentSplitter()}):
        assert_same_loaders(LazyTextDataLoaders.from_store(dls.store.path, **options, **PLAIN), dls)
    with pytest.raises(ValueError, match="no texts in the folder 'test'"):
        LazyTextDataLoaders.from_store(dls.store, valid="test")


@pytest.mark.parametrize("text_col", [["title", "text"], 3])
def test_a_test_frame_is_read_by_the_training_columns_names(tmp_path, text_col):
    df = labelled_frame()
    df.to_csv(tmp_path / "labels.csv", index=False)
    made = LazyTextDataLoaders.from_csv(tmp_path, text_col=text_col, valid_col="is_valid", **PLAIN)
    for dls in (made, LazyTextDataLoaders.from_store(made.store.path, **PLAIN)):
        assert_same_batches(dls.test_dl(df[df.is_valid][df.columns[::-1]], with_labels=True), made.valid)


def test_tta_of_a_classifier_is_its_predictions():
    learn = classifier(LazyTextDataLoaders.from_df(frame(), valid_col="is_valid", **PLAIN))
    for preds, _ in (learn.tta(n=2), learn.tta_streamed(n=2)):
        np.testing.assert_allclose(preds, learn.get_preds()[0], rtol=1e-5)


def test_a_vocabulary_of_another_tokenizer_is_pointed_out():
    with pytest.raises(ValueError, match="no 'xxunk', so they would all become '!'"):
        LazyTextDataLoaders.from_df(frame(), text_vocab=["!", "the"], is_lm=True, bs=4)


def test_too_little_text(tmp_path, folder):
    (tmp_path / "empty").mkdir()
    for path, options, error, message in [
        (tmp_path / "empty", {"valid_pct": 0.1}, FileNotFoundError, "holds no .txt files"),
        (folder, {"valid": "test"}, FileNotFoundError, "has no folder 'test'"),
        (folder, {"bs": 64}, ValueError, "45 documents, fewer than one batch of bs=64"),
        (folder, {"bs": 9999, "is_lm": True}, ValueError, "one batch of bs=9999"),
    ]:
        with pytest.raises(error, match=message):
            LazyTextDataLoaders.from_folder(path, **options)


def test_max_len_cuts_a_classifiers_documents():
    options = {"valid_col": "is_valid", "tok_tfm": BaseTokenizer(), **PLAIN}
    whole, cut = (LazyTextDataLoaders.from_df(frame(), max_len=max_len, **options) for max_len in (None, 7))
    assert [x.tolist() for x, _ in cut.valid_ds] == [x[:7].tolist() for x, _ in whole.valid_ds]
    assert cut.one_batch()[0].shape == (4, 7)


def test_several_stores_keep_their_splits_and_labels(tmp_path):
    options = {"tok_tfm": BaseTokenizer(), "valid_col": "is_valid", "bs": 4}
    first = LazyTextDataLoaders.from_df(frame()[:40], **options)
    second = LazyTextDataLoaders.from_df(frame()[40:], text_vocab=first.vocab[0], **options)
    for weights in (None, [1, 3]):
        both = LazyTextDataLoaders.from_store([first.store, second.store.path], weights=weights, bs=4)
        assert list(map(str, both.valid_ds)) == list(map(str, [*first.valid_ds, *second.valid_ds]))
    with pytest.raises(ValueError, match="for each of the 2 stores"):
        LazyTextDataLoaders.from_store([first.store, second.store], weights=[1])


def test_a_splitter_refuses_a_grown_store_whose_files_were_renamed(tmp_path):
    folder = write_folder(tmp_path / "texts", frame(12))
    options = {"store": tmp_path / "store", "n_workers": 0, "bs": 2}
    LazyTextDataLoaders.from_folder(folder, valid_pct=0.25, **options)
    file = min(folder.rglob("*.txt"))
    file.rename(file.with_stem("renamed"))
    with pytest.raises(ValueError, match=f"renamed or deleted since, such as .*{file.name}"):
        LazyTextDataLoaders.from_folder(folder, splitter=RandomSplitter(seed=1), append=True, **options)
    dls = LazyTextDataLoaders.from_folder(folder, valid_pct=0.25, seed=1, append=True, **options)
    assert len(dls.train_ds) + len(dls.valid_ds) == 12
