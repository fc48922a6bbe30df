"""Compressed files, archives, URLs and other tables; and that no row is lost in silence."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import tarfile
import tracemalloc
import warnings
import zipfile
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import pyarrow
import pytest
from fastai.text.all import BaseTokenizer, RandomSplitter
from pyarrow import feather
from text_samples import words

from fastai_memsafe.all import LazyTextDataLoaders
from fastai_memsafe.sources.decoding import DamagedFile, TextReader
from fastai_memsafe.sources.decompression import zstd
from fastai_memsafe.sources.delimited import CsvOptions
from fastai_memsafe.sources.file_sources import FileSource
from fastai_memsafe.text.text_columns import TextColumns

TEXTS = ["NA", 'café, "au" lait', "two\nlines", "007", "日本語 😀", "back\\slash \\ud83d"]
LABELS = ["a", "b"] * 3
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})
ROWS = FRAME.to_dict("records")
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CSV = FRAME.to_csv(index=False, lineterminator="\n").encode()
AS_IS = {"tok_tfm": BaseTokenizer("|"), "rules": [], "min_freq": 1, "bs": 1, "n_workers": 0}
PACKERS = {"gz": gzip.compress, "zst": zstd.compress, "xz": lzma.compress, "bz2": bz2.compress}


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files, compression=""):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def as_arrow(table, write):
    write(table, content := io.BytesIO())
    return content.getvalue()


def write_stream(table, file):
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=4)


def save(folder, name, data):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


def source_of(files, columns=("text", "label"), *, format=None, quoting=csv.QUOTE_MINIMAL, multiline=None, **options):
    reader = TextReader(
        **{name: options.pop(name) for name in ("errors", "encoding", "max_doc_size") if name in options}
    )
    return FileSource(
        files, TextColumns(*columns), reader, CsvOptions(quoting=quoting, multiline=multiline), format, **options
    )


def rows(files, *args, **options):
    return [(doc.text, *(doc.label or ())) for doc in source_of(files, *args, **options).documents(0)]


def texts(dataset):
    return [dataset.decode(item)[0].replace("▁", " ") for item in dataset]


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


EXPECTED = list(zip(TEXTS, LABELS, strict=True))
FILES = {
    **{f"a.jsonl.{ending}": pack(JSONL) for ending, pack in PACKERS.items()},
    "frames.jsonl.zst": zstd.compress(JSONL[:50]) + zstd.compress(JSONL[50:]),
    "unpacked_by_the_browser.csv.gz": CSV,
    "a.csv.zip": zipped({"a.csv": CSV, "README.txt": b"Hello", "__MACOSX/._a.csv": b"\0\5"}),
    "a.zip": zipped({"data/a.jsonl.gz": gzip.compress(JSONL), "LICENSE": b"Free"}),
    "a.tgz": tarred({"./a.csv": CSV}, "gz"),
    "a.tar.zst": zstd.compress(tarred({"a.parquet": FRAME.to_parquet()})),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "a.arrow": as_arrow(pyarrow.table(FRAME), write_stream),
    "a.feather": as_arrow(pyarrow.table(FRAME), feather.write_feather),
    "a.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_rows(tmp_path, name):
    with no_warnings():
        assert rows(save(tmp_path, name, FILES[name])) == EXPECTED


@pytest.mark.parametrize("errors", ["strict", "skip"])
@pytest.mark.parametrize("name", [name for name in FILES if "browser" not in name])
def test_a_truncated_file_is_never_taken_for_a_shorter_one(tmp_path, name, errors):
    for share in (0.55, 0.9):
        with pytest.raises(DamagedFile, match=name):
            rows(save(tmp_path, name, FILES[name][: int(share * len(FILES[name]))]), errors=errors)


def test_a_tar_archive_that_ends_between_two_files_is_damaged(tmp_path):
    with pytest.raises(DamagedFile):
        rows(save(tmp_path, "a.tar", tarred({"a.csv": CSV, "b.csv": CSV})[:1024]))


@pytest.mark.parametrize("options", [{}, {"encoding": "latin-1"}, {"errors": "replace"}, {"errors": "ignore"}])
@pytest.mark.parametrize("format", ["text", "blocks", "csv", "jsonl"])
def test_no_advice_turns_binary_data_into_text(tmp_path, format, options):
    noise = random.Random(0).randbytes(5000)
    for data in (zstd.compress(noise), FRAME.to_parquet(), zipped({"word/document.xml": noise}), bytes(999)):
        with pytest.raises(DamagedFile, match="zero bytes, as binary data"):
            rows(save(tmp_path, "corpus.dat", data), ["text"], format=format, **options)


def test_a_damaged_file_is_named_or_left_out(tmp_path):
    files = [save(tmp_path, "a.jsonl", JSONL), save(tmp_path, "b.jsonl.zst", FILES["a.jsonl.zst"][:-9])]
    with pytest.raises(ValueError, match="b.jsonl.zst is damaged.*errors='skip'"):
        LazyTextDataLoaders.from_files(files, **AS_IS)
    with pytest.warns(UserWarning, match="b.jsonl.zst"):
        assert len(LazyTextDataLoaders.from_files(files, errors="skip", valid_pct=0, **AS_IS).store) == 6


def test_odd_files_that_are_text(tmp_path):
    padded = save(tmp_path, "a.csv", b"Review Text,label\n" + b"some words\0\0\0,a\n" * 9)
    with pytest.raises(DamagedFile, match="encoding='utf-8' to keep the zeros"):
        rows(padded, ["review_text"])
    assert rows(padded, ["review_text"], encoding="utf-8") == [("some words\0\0\0",)] * 9
    with pytest.raises(DamagedFile, match="b.jsonl.gz is empty"):
        rows(save(tmp_path, "b.jsonl.gz", b""))
    assert rows(save(tmp_path, "b.jsonl.gz", gzip.compress(b""))) == []
    fenced = save(tmp_path, "c.json", '```json\n[\n{"text": "one"},\n{"text": "two"}\n]\n```')
    with pytest.warns(UserWarning, match="line 1"), pytest.raises(DamagedFile, match="JSON array from line 2"):
        rows(fenced, ["text"], errors="skip")


def test_utf16_without_a_mark_needs_its_encoding(tmp_path):
    file = save(tmp_path, "a.csv", CSV.decode().encode("utf-16-le"))
    with pytest.raises(DamagedFile, match="encoding='utf-16-le'"):
        rows(file)
    assert rows(file, encoding="utf-16-le") == EXPECTED


def test_rows_inside_a_json_object(tmp_path):
    file = save(tmp_path, "a.json", json.dumps({"version": 1, "data": ROWS}))
    with pytest.raises(ValueError, match="no column 'text'.*field='data'"):
        rows(file)
    assert rows(file, field="data") == EXPECTED
    with pytest.raises(ValueError, match="no list of rows at 'rows'"):
        rows(file, field="rows")


def test_bad_text_in_a_json_array_follows_errors(tmp_path):
    file = save(tmp_path, "a.json", b'["one", "caf\xe9", "half \\ud83d x", "\\ude00", "\\ud83d\\ude00"]')
    with pytest.raises(ValueError, match="line 2.*encoding="):
        rows(file, ["text"])
    assert [text for (text,) in rows(file, ["text"], errors="replace")] == ["one", "caf�", "half � x", "�", "😀"]
    with pytest.warns(UserWarning, match="Skipped"):
        assert rows(file, ["text"], errors="skip") == [("one",), ("😀",)]
    many = ["x" * (i % 7) + "😀" * 50 for i in range(1500)]  # escapes on both sides of each block's end
    assert [text for (text,) in rows(save(tmp_path, "b.json", json.dumps(many)), ["text"])] == many


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl.gz", "a.parquet"])
def test_long_rows_are_held_a_few_at_a_time(tmp_path, name):
    table = pd.DataFrame({"text": [f"{i}" + "word " * 60_000 for i in range(120)]})  # 36 MB
    writers = {"csv": table.to_csv, "json": partial(table.to_json, orient="records"), "parquet": table.to_parquet}
    writers["gz"] = partial(table.to_json, orient="records", lines=True)
    writers[name.split(".")[-1]](tmp_path / name)
    tracemalloc.start()
    try:
        assert sum(1 for _ in source_of(tmp_path / name, ["text"]).documents(0)) == 120
        assert tracemalloc.get_traced_memory()[1] < 15 * 2**20
    finally:
        tracemalloc.stop()


NESTED = [{"meta": {"body": text, "tags": [label, "x"]}, "a.b": text} for text, label in EXPECTED]


def test_nested_fields(tmp_path):
    pd.DataFrame(NESTED).to_parquet(tmp_path / "a.parquet")
    for file in (save(tmp_path, "a.json", json.dumps(NESTED)), tmp_path / "a.parquet"):
        assert rows(file, ["meta.body", "meta.tags.0"]) == rows(file, ["a.b", "meta.tags.-2"]) == EXPECTED
        with pytest.raises(ValueError, match="line 1: the row has no 'meta.text', but {'body'"):
            rows(file, ["meta.text"])
    dls = LazyTextDataLoaders.from_df(pd.DataFrame(NESTED), text_col="meta.body", label_col="meta.tags.0", **AS_IS)
    assert texts(dls.test_dl(pd.DataFrame(NESTED)).dataset) == TEXTS


def test_columns_of_ids(tmp_path):
    table = pd.DataFrame({"input_ids": [[2, 3, 4], [4], [3, 3]], "label": [0, 1, 0]})
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv")
    table.to_json(tmp_path / "a.json", orient="records")
    options = {"ids_col": "input_ids", "text_vocab": ["xxunk", "xxpad", *"abc"], "bs": 1, "valid_pct": 0}
    made = [LazyTextDataLoaders.from_files(tmp_path / f"a.{end}", **options) for end in ("parquet", "csv", "json")]
    for dls in [*made, LazyTextDataLoaders.from_df(table, **options)]:
        assert words(dls.store) == [list("abc"), ["c"], ["b", "b"]] and dls.vocab[1] == [0, 1]
    with pytest.raises(ValueError, match=r"line 2: '\[1 ... 9\]' is not a list of token ids"):
        LazyTextDataLoaders.from_files(save(tmp_path, "b.csv", "input_ids,label\n[1 ... 9],0\n"), **options)


def test_a_hugging_face_dataset(capsys):
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_list(ROWS)
    train, valid = whole.select([3, 0, 2]).with_format("torch"), whole.select([5, 4])
    dls = LazyTextDataLoaders.from_dataset(train, valid_ds=valid, **AS_IS)
    assert texts(dls.train_ds) == [TEXTS[3], TEXTS[0], TEXTS[2]]
    assert texts(dls.valid_ds) == texts(dls.test_dl(valid).dataset) == [TEXTS[5], TEXTS[4]]
    capsys.readouterr()
    LazyTextDataLoaders.from_dataset(train, valid_ds=valid, **AS_IS)
    assert not capsys.readouterr().out  # reused
    changed = train.map(lambda row: {"text": "new"})
    assert texts(LazyTextDataLoaders.from_dataset(changed, valid_ds=valid, **AS_IS).train_ds) == ["new"] * 3
    for other, message in [
        (datasets.DatasetDict(train=train), "Pass one of them"),
        (whole.to_iterable_dataset(), "from_texts"),
        (whole.with_transform(dict), "has a transform"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            LazyTextDataLoaders.from_dataset(other, **AS_IS)


def test_one_huge_text_keeps_its_line_breaks(tmp_path):
    text = "A line.\nAnother line.\n\n\n" * 3000 + "words without end " * 3000 + "字" * 40_000 + "\n"
    file = save(tmp_path / "texts", "all.txt", text.replace("\n", "\r\n"))
    options = {"is_lm": True, "max_doc_size": "20KB", "valid_pct": 0.2, **AS_IS}
    with pytest.raises(ValueError, match="format='blocks'"):
        LazyTextDataLoaders.from_folder(file.parent, **options)
    store = LazyTextDataLoaders.from_files(file, format="blocks", **options).store
    blocks = [doc[0].replace("▁", " ") for doc in words(store)]
    assert "".join(blocks) == text and blocks[0].endswith("\n\n")
    assert store.origin(2).line == 1 + (blocks[0] + blocks[1]).count("\n")


FOLDER = {
    f"{side}/{label}/{i}.txt": f"{side} {label} {i}".encode()
    for side in ("train", "valid")
    for label in "ab"
    for i in range(2)
}


@pytest.mark.parametrize("name, pack", [("texts.zip", zipped), ("texts.tar.xz", partial(tarred, compression="xz"))])
def test_an_archive_serves_as_its_folder(tmp_path, name, pack):
    file = save(tmp_path, name, pack({f"reviews/{name}": data for name, data in FOLDER.items()}))
    dls = LazyTextDataLoaders.from_folder(file, **AS_IS)
    for loaders in (dls, LazyTextDataLoaders.from_store(dls.store, bs=1)):
        assert texts(loaders.valid_ds) == ["valid a 0", "valid a 1", "valid b 0", "valid b 1"]
        assert [int(y) for _, y in loaders.train_ds] == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="named for different splits"):
        rows(file)
    assert rows(file, pool_splits=True) == [(data.decode(), name.split("/")[1]) for name, data in FOLDER.items()]


def test_the_files_to_read_in_an_archive(tmp_path):
    file = save(tmp_path, "a.zip", zipped({"README.txt": b"Hello", "rows.csv": CSV}))
    with pytest.raises(ValueError, match="both tables and texts.*extensions='.csv'"):
        rows(file, ["text"])
    assert rows(file, extensions=".csv") == rows(f"zip://rows.csv::{file}") == EXPECTED
    file = save(tmp_path, "text8.zip", zipped({"text8": b"one\ntwo"}))
    with pytest.raises(ValueError, match="no file to read.*extensions="):
        rows(file, ["text"])
    assert rows(file, ["text"], extensions="*", format="blocks") == [("one\ntwo",)]
    numbers = save(tmp_path, "b.zip", zipped({"b.csv": b"text,label\nx,10\ny,9\n"}))
    assert LazyTextDataLoaders.from_files(numbers, valid_pct=0, **AS_IS).vocab[1] == [9, 10]


def test_extensions_of_a_folder(tmp_path):
    for name in ("a.md", "b.PY", "c.txt", "d.cmd"):
        save(tmp_path / "code", name, name)
    options = {"splitter": RandomSplitter(0.5, seed=1), **AS_IS}
    with pytest.raises(FileNotFoundError, match=r"no \.rst files.*extensions="):
        LazyTextDataLoaders.from_folder(tmp_path / "code", extensions=".rst", **options)
    dls = LazyTextDataLoaders.from_folder(tmp_path / "code", extensions=["md", "*.py"], **options)
    assert sorted(texts(dls.train_ds) + texts(dls.valid_ds)) == ["a.md", "b.PY"]


@pytest.mark.skipif(os.name == "nt", reason="making a link needs a privilege on Windows")
def test_links_are_followed_but_not_in_circles(tmp_path):
    save(tmp_path, "texts/a/1.txt", "one")
    save(tmp_path, "elsewhere/2.txt", "two")
    for link, target in [
        ("texts/a/up", ".."),
        ("texts/a/top", "../.."),
        ("texts/b", "../elsewhere"),
        ("elsewhere/back", "../texts"),
    ]:
        (tmp_path / link).symlink_to(target)
    dls = LazyTextDataLoaders.from_folder(tmp_path / "texts", valid_pct=0, splitter=lambda files: ([0, 1], []), **AS_IS)
    assert list(dls.store.files) == ["a/1.txt", "b/2.txt"]


def test_files_named_for_their_splits(tmp_path):
    for name in ("train", "validation", "test"):
        FRAME.assign(text=name).to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    everything, train, valid = (str(tmp_path / f"{name}*.parquet") for name in ("", "train", "valid"))
    for options in ({}, {"valid_files": valid}):
        with pytest.raises(ValueError, match="test-0.*train-0.* different splits.*valid_files=.*pool_splits=True"):
            LazyTextDataLoaders.from_files(everything, **options, **AS_IS)
    assert len(LazyTextDataLoaders.from_files(everything, pool_splits=True, **AS_IS).store) == 18
    with no_warnings():
        dls = LazyTextDataLoaders.from_files(train, valid_files=valid, **AS_IS)
    for loaders in (dls, LazyTextDataLoaders.from_store(dls.store, bs=1)):
        assert (texts(loaders.train_ds), texts(loaders.valid_ds)) == (["train"] * 6, ["validation"] * 6)
    assert texts(LazyTextDataLoaders.from_files(valid, valid_files=train, **AS_IS).valid_ds) == ["train"] * 6
    for options, message in [({"valid_pct": 0.1}, "Leave out valid_pct="), ({"valid_col": "label"}, "not both")]:
        with pytest.raises(ValueError, match=message):
            LazyTextDataLoaders.from_files(train, valid_files=valid, **options, **AS_IS)


def table_with(changes, delimiter, n=200):
    lines = [changes.get(i, f"sentence {i}") + f"{delimiter}{i % 2}\n" for i in range(n)]
    return f"text{delimiter}label\n" + "".join(lines)


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(
    "changes",
    [{50: '"never closed'}, {50: '"never closed', 90: 'a 5" nail'}, {50: '"one', 90: '"two'}, {199: '"the last'}],
    ids=range(4),
)
def test_a_stray_quote_costs_only_its_own_row(tmp_path, changes, delimiter):
    file = save(tmp_path, "a.csv", table_with(changes, delimiter))
    for errors in ("strict", "replace", "ignore"):
        with pytest.raises(ValueError, match=f"line {min(changes) + 2}: .*QUOTE_NONE"):
            rows(file, errors=errors)
    source = source_of(file, errors="skip")
    with pytest.warns(UserWarning, match="Skipped"):
        kept = [(doc.line - 2, doc.text) for doc in source.documents(0)]
    good = [(i, text) for i in range(200) if not (text := changes.get(i, f"sentence {i}")).startswith('"')]
    assert kept == good and source.reader.n_skipped == 200 - len(good)
    assert len(rows(file, quoting=csv.QUOTE_NONE)) == 200


@pytest.mark.parametrize(
    "content",
    [table_with({50: '"opens', 90: 'closes"'}, d) for d in "\t,"]
    + [table_with({50: '"opens', 70: "good, not great", 90: 'closes"'}, "\t")]
    + ["text\n" + "row\n" * 50 + '"opens\n' + "row\n" * 39 + 'closes"\n'],
    ids=range(4),
)
def test_two_stray_quotes_that_pair_up_are_refused(tmp_path, content):
    file, n_rows = save(tmp_path, "a.csv", content), content.count("\n") - 1
    for errors in ("strict", "skip"):
        with pytest.raises(ValueError, match="lines 52 to 92: a pair of quotes.*QUOTE_NONE.*multiline=True"):
            rows(file, ["text"], errors=errors)
    assert len(rows(file, ["text"], quoting=csv.QUOTE_NONE)) == n_rows
    assert len(rows(file, ["text"], multiline=True)) == n_rows - 40


def test_real_texts_of_several_lines(tmp_path):
    with no_warnings():
        assert len(rows(save(tmp_path, "a.csv", table_with({5: '"Well, then.\nYes, quite.\nGood"'}, ",")))) == 200
    broken = save(tmp_path, "b.csv", table_with({5: '"A "bad" quote.\nYes, quite.\nGood"'}, ","))
    with pytest.warns(UserWarning, match="Skipped"):
        assert rows(broken, errors="skip") == [(f"sentence {i}", str(i % 2)) for i in range(200) if i != 5]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.parquet"])
def test_the_parts_of_a_file_give_its_documents(tmp_path, name):
    rng = random.Random(0)
    lines = ["é" * rng.randrange(1, 40) for _ in range(60)]
    if name == "a.parquet":
        pd.DataFrame({"text": lines}).to_parquet(tmp_path / name, row_group_size=7)
    else:  # the position is that in the first row, wherever later rows have the key
        objects = [{"text": line, "id": "x"} if i == 0 else {"id": "x", "text": line} for i, line in enumerate(lines)]
        written = lines if name == "a.txt" else map(json.dumps, objects)
        save(tmp_path, name, "\ufeff" + "".join(line + rng.choice(["\n", "\r\n", "\r", "\n\n"]) for line in written))
    source = source_of(tmp_path / name, [0])
    (file,), whole = source.list_files(), list(source.documents(0))
    assert [doc.text for doc in whole] == lines
    for size in (17, 100, 501):
        parts, before = [], 0
        for span in source.spans(file, size):
            reader = pickle.loads(pickle.dumps(source.file_reader()))
            parts += [doc._replace(line=before + doc.line) for doc in reader.documents(file, span)]
            before += reader.n_lines
        assert parts == whole


def test_an_error_in_a_part_names_the_line_in_the_file(tmp_path):
    source = source_of(save(tmp_path, "a.jsonl", JSONL * 10 + b"broken\n"))
    (file,) = source.list_files()
    with pytest.raises(ValueError, match="a.jsonl, line 61: this is not a JSON object"):
        for span in source.spans(file, 300)[1:]:
            list(source.file_reader().documents(file, span))
    for name in ("a.jsonl.gz", "array.json", "a.tgz"):
        source = source_of(save(tmp_path, name, FILES[name]))
        assert source.spans(next(source.list_files()), 10) == []


def test_a_table_as_a_test_set_is_read_by_its_rows(tmp_path):
    table = pd.DataFrame({"review": TEXTS, "stars": [10, 9] * 3})
    table.to_csv(tmp_path / "labels.csv", index=False)
    dls = LazyTextDataLoaders.from_csv(tmp_path, valid_pct=0, **AS_IS)
    table[["stars", "review"]].to_csv(tmp_path / "z.csv", encoding="utf-16")
    table[:1].rename(columns={"review": "text"}).to_parquet(tmp_path / "a.parquet")
    test = dls.test_dl([tmp_path / "z.csv", tmp_path / "a.parquet"], with_labels=True).dataset
    assert texts(test) == [*TEXTS, TEXTS[0]] and np.array_equal([y for _, y in test], [1, 0] * 3 + [1])
    assert str(test.items[1]) == "z.csv, line 3"
    name = str(tmp_path / "z.csv")
    assert len(dls.test_dl(name).dataset) == 6 and len(dls.test_dl([name]).dataset) == 1
    bare = save(tmp_path, "bare.tsv", b'1\t"caf\xe9\n2\t007\n')
    assert len(dls.test_dl(bare, text_col=1, header=None, encoding="cp1252", quoting=csv.QUOTE_NONE).dataset) == 2
