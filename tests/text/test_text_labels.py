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


def test_codes_with_leading_zeros_stay_apart(tmp_path):
    codes = ["038", "250.1", "250.10", "38"]
    with pytest.warns(UserWarning, match="'038' and '38' spell the same number, and count as two classes"):
        assert classes(from_cells(tmp_path, codes)) == codes
    assert classes(from_cells(tmp_path, codes, y_block=CategoryBlock(vocab=[38, 250.1]))) == [38, 250.1, 250.1, 38]


def test_other_spellings_of_a_number_merge_as_in_pandas_with_a_warning(tmp_path):
    cells = ["250.1", "250.10", "9"]
    with pytest.warns(UserWarning, match="'250.1' and '250.10' spell the same number, and count as one class"):
        assert classes(from_cells(tmp_path, cells)) == pd.read_csv(tmp_path / "labels.csv").label.tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        dls = from_cells(tmp_path, cells, y_block=CategoryBlock(vocab=cells))
        assert (
            classes(dls) == cells == [dls.vocab[1][y] for _, y in sorted(dls.train_ds, key=lambda item: int(item[1]))]
        )
        assert classes(from_cells(tmp_path, ["07", "10", " 10"])) == [7, 10, 10]
        assert from_cells(tmp_path, ["038", "38"], label_delim=";").vocab[1] == ["038", "38"]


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
