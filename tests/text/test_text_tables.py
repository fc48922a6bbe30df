"""Tables mean what they seem to: headers, units, totals, rows without a label, and test sets."""

import csv
import gzip
import json
import random
import tracemalloc

import pandas as pd
import pyarrow
import pytest
from test_text_sources import AS_IS, FILES, as_arrow, rows, save, source_of, texts, write_stream
from text_samples import paragraphs
from transformer_samples import bert_tokenizer

from fastai_memsafe.all import LazyTextDataLoaders, LazyTransformerDataLoaders
from fastai_memsafe.cli import main
from fastai_memsafe.sources.decoding import DamagedFile

PAIR = [("fine", "1"), ("dull", "0")]


def test_stray_quotes_around_a_row_with_a_comma(tmp_path):
    lines = [f"{i % 2},review {i}" for i in range(100)]
    lines[10], lines[30], lines[60] = '0,"best film ever', "0,good, not great", '0,the screen is 12"'
    file = save(tmp_path, "a.csv", "label,text\n" + "\n".join(lines))
    with pytest.raises(ValueError, match="lines 12 to 62: a pair of quotes"):
        rows(file)
    with pytest.warns(UserWarning, match="Skipped"):
        kept = {document.line - 2 for document in source_of(file, multiline=False, errors="skip").documents(0)}
    assert set(range(100)) - kept == {10, 30}  # the second has a field too many


@pytest.mark.parametrize("between", [[], ["good, not great"], ["", "fine", ""]])
@pytest.mark.parametrize("first", [0, 3, 50])
def test_stray_quotes_in_a_file_of_one_column(tmp_path, first, between):
    lines = [f"review {i}" for i in range(60)]
    lines[first:first] = ['"best film ever', *between, 'the screen is 12"']
    file = save(tmp_path, "a.csv", "text\n" + "\n".join(lines))
    with pytest.raises(ValueError, match=f"lines {first + 2} to {first + len(between) + 3}: a pair of quotes"):
        rows(file, ["text"])
    assert rows(file, ["text"], quoting=csv.QUOTE_NONE) == [(line,) for line in lines if line]
    assert len(rows(file, ["text"], multiline=True)) == 61


@pytest.mark.parametrize("proof", [['12" wide'], ["good, not great"], ["a\nb", "c\nd"]])
def test_a_program_may_write_texts_of_several_lines_in_one_column(tmp_path, proof):
    table = pd.DataFrame({"text": ["two\nlines", "fine", *proof]})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert rows(tmp_path / "a.csv", ["text"]) == [(text,) for text in table.text]


@pytest.mark.parametrize("columns", [["text"], ["text", "label"], ["label", "text"], ["id", "text", "topic"]])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_real_prose_is_never_taken_for_rows(tmp_path, columns, delimiter):
    prose = paragraphs(600)
    for start in range(0, 600, 20):
        table = pd.DataFrame({"id": range(20), "text": prose[start : start + 20], "label": 1, "topic": "a"})
        table[columns].to_csv(tmp_path / "a.csv", sep=delimiter, index=False)
        assert rows(tmp_path / "a.csv", ["text"]) == [(text,) for text in table.text]


def test_files_joined_with_cat(tmp_path):
    parts = ["text,label\nfine,1\ndull,0\n", '\ufeff"text",label\nfine,1\ndull,0\n', "label,text\n1,fine\n0,dull\n"]
    assert rows(save(tmp_path, "a.csv", "".join(parts * 2))) == PAIR * 6


@pytest.mark.parametrize(
    "content, message",
    [
        ("text,label\n,(stars)\nfine,1\ndull,0\n", "line 2: this looks like a row of units"),
        ("text,label\nfine,1\ndull,0\n\nTotal,1\n", "line 5: this looks like a row of totals"),
        ("text,label\nfine,1\nTotal,1\ntext,label\ndull,0\n", "line 3: this looks like a row of totals"),
    ],
    ids=["units", "totals", "joined"],
)
def test_a_row_of_units_or_totals(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"{message}.*errors='skip'"):
        rows(save(tmp_path, "a.csv", content))
    with pytest.warns(UserWarning, match=message):
        assert rows(tmp_path / "a.csv", errors="skip") == PAIR


def test_such_rows_are_data_between_others(tmp_path):
    file = save(tmp_path, "a.csv", "text,label\nfine,1\n[deleted],-\ntotal,1\nsum,0\ndull,0\n")
    assert [text for text, _ in rows(file)] == ["fine", "[deleted]", "total", "sum", "dull"]


def test_minus_one_is_no_class_of_a_class_label(tmp_path):
    datasets = pytest.importorskip("datasets")
    numbers = datasets.Dataset.from_dict({"text": ["a"] * 3, "label": [0, -1, 1]})
    assert LazyTextDataLoaders.from_dataset(numbers, valid_pct=0, **AS_IS).vocab[1] == [-1, 0, 1]
    classes = numbers.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    classes.to_parquet(tmp_path / "a.parquet")
    classes.save_to_disk(tmp_path / "saved")
    sources = [(LazyTextDataLoaders.from_files, str(tmp_path / name)) for name in ("a.parquet", "saved/*.arrow")]
    for factory, source in [(LazyTextDataLoaders.from_dataset, classes), *sources]:
        with pytest.raises(ValueError, match="the label is -1.*errors='skip'"):
            factory(source, **AS_IS)
        with pytest.warns(UserWarning, match="Skipped"):
            assert factory(source, errors="skip", valid_pct=0, **AS_IS).vocab[1] == [0, 1]


def test_the_command_refuses_and_its_flags_settle_it(tmp_path, capsys):
    save(tmp_path, "train.csv", 'label,text\n0,"one\n1,two\n0,three"\n')
    save(tmp_path, "test.csv", "label,text\n0,four\n")
    command = ["tokenize", str(tmp_path / "*.csv"), str(tmp_path / "store"), "--n-workers", "0"]
    for flag in ("--pool-splits", "--multiline"):
        assert main(command) == 1 and flag in capsys.readouterr().err
        command.append(flag)
    assert main(command) == 0 and "documents       2" in capsys.readouterr().out


def test_the_transformer_factories_refuse_alike(tmp_path):
    save(tmp_path, "train.csv", 'label,text\n0,"one\n1,two\n0,three"\nNA,four\n')
    save(tmp_path, "test.csv", "label,text\n1,five\n")
    files, options = str(tmp_path / "*.csv"), {"tok": bert_tokenizer(), "bs": 1, "n_workers": 0, "valid_pct": 0}
    for name, value in {"pool_splits": True, "multiline": True, "vocab": ["0", "1", "NA"]}.items():
        with pytest.raises(ValueError, match=f"{name}="):
            LazyTransformerDataLoaders.from_files(files, task="classify", **options)
        options[name] = value
    dls = LazyTransformerDataLoaders.from_files(files, task="classify", **options)
    assert (dls.train.n, dls.c) == (3, 3) and dls.test_dl(tmp_path / "train.csv").n == 2
    assert dls.test_dl(save(tmp_path, "new.csv", 'text\none\n""\ntwo\n')).n == 3


HUGE = {
    "lines.csv.gz": (b"text,label\n", b'"a\n",'),
    "quote.csv.gz": (b'text,label\n"', b"a\n"),
    "deep.json.gz": (b'[{"text":', b"["),
    "wide.json.gz": (b'[{"text":[', b"[],"),
    "long.json.gz": (b'[{"text":"', b"a"),
}


@pytest.mark.parametrize("name", HUGE)
def test_an_endless_row_is_refused_in_little_memory(tmp_path, name):
    start, repeated = HUGE[name]
    file = save(tmp_path, name, gzip.compress(start) + gzip.compress(repeated * 2**18) * 400)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="max_doc_size|recursion"):
            rows(file, max_doc_size=50_000)
        assert tracemalloc.get_traced_memory()[1] < 15 * 2**20
    finally:
        tracemalloc.stop()


def test_a_long_row_of_many_lines_is_skipped_whole(tmp_path):
    file = save(tmp_path, "a.csv", 'text,label\nfine,1\n"' + 'a ""b"",c\n' * 500 + '",1\ndull,0\n')
    with pytest.warns(UserWarning, match="line 3: the document is over the limit"):
        found = list(source_of(file, errors="skip", max_doc_size=1000).documents(0))
    assert [(document.text, document.line) for document in found] == [("fine", 2), ("dull", 504)]


def test_a_huge_parquet_row_is_refused_before_it_is_read(tmp_path):
    pd.DataFrame({"text": ["a" * 2**21]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(DamagedFile, match="rows of 2.0 MB.*max_doc_size"):
        rows(tmp_path / "a.parquet", ["text"], max_doc_size=1000)


def test_an_arrow_stream_that_is_cut_between_batches(tmp_path):
    first = as_arrow(pyarrow.table({"text": ["a"] * 4}), write_stream)[:-8]
    assert len(pyarrow.ipc.open_stream(first).read_all()) == 4
    with pytest.raises(DamagedFile, match="incomplete"):
        rows(save(tmp_path, "a.arrow", first), ["text"])
    assert len(rows(save(tmp_path, "a.arrow.gz", gzip.compress(FILES["a.arrow"])))) == 6


def test_a_json_array_gives_what_the_json_module_does(tmp_path):
    rng = random.Random(0)
    data = [{"text": 'é"' * rng.randrange(9), "label": rng.random() * 1e-9, "x": float("nan")} for _ in range(20_000)]
    file = save(tmp_path, "a.json", json.dumps({"other": [1.5, {"data": []}, {}], "data": data, "n": 2}))
    assert rows(file, field="data") == [(row["text"], row["label"]) for row in data]


@pytest.fixture
def dls():
    return LazyTextDataLoaders.from_df(pd.DataFrame({"text": ["a", "b"], "label": [0, 1]}), valid_pct=0, **AS_IS)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("columns", [["text"], ["text", "note"]])
def test_a_test_table_keeps_its_empty_rows(tmp_path, dls, quoting, columns):
    table = pd.DataFrame({"text": ["", "a", "", " ", "b", ""], "note": ""})[columns]
    table.to_csv(tmp_path / "test.csv", index=False, quoting=quoting)
    assert texts(dls.test_dl(tmp_path / "test.csv").dataset) == texts(dls.test_dl(table).dataset)


def test_empty_lines_in_a_test_set(tmp_path, dls):
    assert dls.test_dl(save(tmp_path, "a.csv", "text,id\na,1\n\nb,2\n")).n == 2
    assert dls.test_dl(save(tmp_path, "a.csv", "text\na\nb\n\n\n")).n == 2
    assert dls.test_dl(save(tmp_path, "a.txt", "a\n\nb\n"), format="text").n == 3
    with pytest.raises(ValueError, match="line 3: the line is empty"):
        dls.test_dl(save(tmp_path, "a.csv", "text\na\n\nb\n"))


def test_a_test_set_is_read_as_the_training_set_was(tmp_path):
    content = '0:"café\n1:thé"\n'.encode("cp1252")
    reading = {"format": "csv", "header": None, "delimiter": ":", "quoting": csv.QUOTE_NONE, "encoding": "cp1252"}
    train, test = save(tmp_path, "train.txt", content), save(tmp_path, "test.txt", content)
    dls = LazyTextDataLoaders.from_files(train, 1, 0, valid_pct=0, errors="skip", **reading, **AS_IS)
    for loaders in (dls, LazyTextDataLoaders.from_store(dls.store, tok=AS_IS["tok_tfm"], rules=[], bs=1, valid_pct=0)):
        assert texts(loaders.test_dl(test, with_labels=True).dataset) == ['"café', 'thé"']
        assert texts(loaders.test_dl(test, text_col=1).dataset) == ['"café', 'thé"']
    other = save(tmp_path, "test.csv", 'text\nthé"\n')
    assert texts(dls.test_dl(other, text_col="text", encoding="utf-8").dataset) == ['thé"']
    with pytest.raises(ValueError, match="line 2: the row has 1 fields"):
        dls.test_dl(save(tmp_path, "test.txt", "0:a\nb\n"), text_col=1)


@pytest.mark.parametrize("options", [{"text_col": "text"}, {"delimiter": "\t"}])
def test_a_test_table_may_be_saved_as_txt(tmp_path, options):
    df = pd.DataFrame({"text": [f"film {i}" for i in range(9)], "label": [0, 1, 1] * 3})
    dls = LazyTextDataLoaders.from_df(df, valid_pct=0, bs=2, min_freq=1, n_workers=0)
    df.to_csv(file := tmp_path / "test.txt", sep="\t", index=False)
    assert [x.tolist() for (x,) in dls.test_dl(file, **options).dataset] == [
        x.tolist() for (x,) in dls.test_dl(df).dataset
    ]


SAVED = pd.DataFrame({"text": ['He said "hi", then', "fine", "dull", "long"], "label": ["pos", "neg"] * 2})
PLAIN = {"valid_pct": 0, "bs": 2, "min_freq": 1, "n_workers": 0}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"index": False, "doublequote": False, "escapechar": "\\"}, r"backslash.*escapechar='\\\\'"),
        ({"index_label": False}, "begin the header with a name"),
        ({}, "the index that pandas writes.*text_col="),
    ],
)
def test_a_csv_file_from_pandas_is_refused_with_its_cause(tmp_path, options, message):
    SAVED.to_csv(tmp_path / "a.csv", **options)
    with pytest.raises(ValueError, match=message):
        LazyTextDataLoaders.from_csv(tmp_path, "a.csv", **PLAIN)


def test_the_remedies_for_a_column_of_row_numbers_work(tmp_path):
    for content in (SAVED.to_csv(), "number," + SAVED.to_csv(index_label=False)):
        assert rows(save(tmp_path, "a.csv", content)) == list(SAVED.itertuples(index=False, name=None))


def test_json_in_columns_is_refused_with_its_cause(tmp_path):
    SAVED.to_json(tmp_path / "a.json")
    with pytest.raises(ValueError, match="whole columns.*orient='records'"):
        LazyTextDataLoaders.from_files(tmp_path / "a.json", **PLAIN)


def test_skipping_every_row_is_named():
    with pytest.warns(UserWarning, match="Skipped"), pytest.raises(ValueError, match="every row was skipped"):
        LazyTextDataLoaders.from_df(SAVED, valid_col="label", errors="skip", **PLAIN)
