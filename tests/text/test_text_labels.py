"""Labels that look like numbers, faulty labels, many labels a row, and validation sets without a batch."""

import random
import tracemalloc
import warnings

import pandas as pd
import pytest
from fastai.text.all import BaseTokenizer, CategoryBlock, MultiCategoryBlock, RegressionBlock

from fastai_memsafe.all import LazyTextDataLoaders

PLAIN = {"tok_tfm": BaseTokenizer(), "rules": [], "min_freq": 1, "bs": 1, "n_workers": 0, "valid_pct": 0}


def from_cells(folder, cells, header="label", **options):
    (folder / "labels.csv").write_text(f"text,{header}\n" + "".join(f"some words,{cell}\n" for cell in cells))
    return LazyTextDataLoaders.from_csv(folder, **PLAIN | options)


def classes(dls):
    "Each row's class, in the file's order."
    return [dls.vocab[1][y] for _, y in dls.test_dl(dls.store, with_labels=True).dataset]


@pytest.mark.parametrize("cells, numbers", [(["038", "38", "9"], [38, 38, 9]), (["250.1", "250.10"], [250.1, 250.1])])
def test_codes_that_spell_one_number_need_a_vocab(tmp_path, cells, numbers):
    with pytest.raises(ValueError, match="spell the same number.*vocab="):
        from_cells(tmp_path, cells)
    assert classes(from_cells(tmp_path, cells, y_block=CategoryBlock(vocab=cells))) == cells
    assert classes(from_cells(tmp_path, cells, y_block=CategoryBlock(vocab=set(numbers)))) == numbers


def test_plain_spellings_of_a_number_merge_as_in_pandas(tmp_path):
    assert classes(from_cells(tmp_path, ["07", "10", " 10", "10.0"])) == [7, 10, 10, 10]
    assert from_cells(tmp_path, ["038", "38"], label_delim=";").vocab[1] == ["038", "38"]


@pytest.mark.parametrize(
    "cells, doubt",
    [
        (["0", "1", "NA"], "missing value"),
        (["EU", "AS", "NA"], "missing value"),
        (["1", "2", "stars"], "no number"),
        (["1", "2", "#DIV/0!"], "no number"),
        (["1", "2", "about 5"], "no number"),
        (["1", "2", "label"], "repeated header"),
    ],
)
def test_a_cell_that_may_be_no_class_needs_a_vocab(tmp_path, cells, doubt):
    with pytest.raises(ValueError, match=f"labels.csv, line 4 has the label '{cells[2]}', .*{doubt}.*vocab="):
        from_cells(tmp_path, cells)
    assert classes(from_cells(tmp_path, cells, y_block=CategoryBlock(vocab=cells))) == cells


def test_odd_classes_that_are_meant(tmp_path):
    for cells in (["1", "2", "3+"], ["true", "false", "mixed"], ["label", "other"], ["none", "some"]):
        assert classes(from_cells(tmp_path, cells)) == cells
    assert classes(from_cells(tmp_path, ["10", "NA", "9"], y_block=CategoryBlock(add_na=True))) == [10, "#na#", 9]
    df = pd.DataFrame({"text": "some words", "label": ["EU", "NA"]})  # which has its own way to say "missing"
    assert classes(LazyTextDataLoaders.from_df(df, **PLAIN)) == ["EU", "NA"]


def test_classes_that_look_alike(tmp_path):
    with pytest.raises(ValueError, match="'pos' and 'pos ' look the same"):
        from_cells(tmp_path, ["pos", "neg", "pos "])
    with pytest.warns(UserWarning, match="'POS' and 'pos' look alike"):
        assert classes(from_cells(tmp_path, ["pos", "POS"])) == ["pos", "POS"]


@pytest.mark.parametrize("cell", ["NA", "-", '"1,5"'])
@pytest.mark.parametrize(
    "row, options",
    [
        ("{}", {"y_block": RegressionBlock}),
        ("{}", {"y_block": CategoryBlock(vocab=[0, 1])}),
        (
            "0,{}",
            {"header": "a,b", "label_col": ["a", "b"], "y_block": MultiCategoryBlock(encoded=True, vocab=["a", "b"])},
        ),
    ],
    ids=["regression", "classes", "one-hot"],
)
def test_the_faulty_label_is_the_one_that_is_named(tmp_path, row, options, cell):
    with pytest.raises(ValueError, match="labels.csv, line 72 has the label"):
        from_cells(tmp_path, [row.format(cell if i == 70 else i % 2) for i in range(100)], **options)


@pytest.mark.parametrize("score", [float("inf"), float("-inf"), "4,5"])
def test_a_regression_target_must_be_a_finite_number(score):
    df = pd.DataFrame({"text": ["some words"] * 3, "score": [1.5, score, 2.0]})
    with pytest.raises(ValueError, match="item 1 has the label .* not a finite number"):
        LazyTextDataLoaders.from_df(df, y_block=RegressionBlock, **PLAIN)


@pytest.mark.parametrize("label, y_block", [({"topic": "a"}, None), (["a", "b"], CategoryBlock)])
def test_a_label_of_the_wrong_shape_is_named(label, y_block):
    df = pd.DataFrame({"text": "some words", "label": ["a", "b", label, "a"]})
    with pytest.raises(ValueError, match="item 2 has the label"):
        LazyTextDataLoaders.from_df(df, y_block=y_block, **PLAIN)


def test_every_tag_becomes_a_class():
    df = pd.DataFrame({"text": "some words", "tags": [None, "", "a;b", "b;a", "None", "a;"]})
    dls = LazyTextDataLoaders.from_df(df, label_delim=";", splitter=lambda _: (list(range(6)), []), **PLAIN)
    assert dls.vocab[1] == ["", "None", "a", "b"] and [int(y.sum()) for _, y in dls.train_ds] == [0, 0, 2, 2, 1, 2]


def test_combinations_of_tags_are_not_kept(tmp_path):
    rng = random.Random(0)
    cells = [" ".join(f"t{tag}" for tag in rng.sample(range(50), 4)) for _ in range(12_000)]
    store = from_cells(tmp_path, cells, label_delim=" ").store
    tracemalloc.start()
    try:
        assert LazyTextDataLoaders.from_store(store, label_delim=" ").c == 50
        assert tracemalloc.get_traced_memory()[1] < 2 * 2**20  # a list for each row took over 4 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{"valid_pct": 0.01}, {"valid_pct": 0.01, "is_lm": True}])
def test_a_validation_set_without_a_batch_is_pointed_out(tmp_path, options):
    with pytest.warns(UserWarning, match="of the 20 documents, which makes no batch"):
        from_cells(tmp_path, "ab" * 10, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        from_cells(tmp_path, "ab" * 10, **options | {"valid_pct": 0})
