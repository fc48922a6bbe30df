"""Files as people save them, through the factories and the command."""

import csv
import gzip
import io
import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pandas as pd
import pytest
from fastai.text.all import BaseTokenizer
from text_samples import frame, words, write_folder

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.cli import main

TEXTS = ["NA", "null", 'café, "au" lait; s\til', "two\nlines", "007", "日本語 😀 and others", "True", "plain words"]
LABELS = ["a", "b"] * 4
AS_IS = {"tok_tfm": BaseTokenizer("|"), "rules": [], "min_freq": 1, "bs": 1, "valid_pct": 0}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def content(dls):
    return [doc[0].replace("▁", " ") for doc in words(dls.store)], list(map(dls.store.label, range(len(dls.store))))


def as_csv(delimiter):
    file = io.StringIO()
    rows = [("text", "label"), (), *zip(TEXTS, LABELS, strict=True), ("", ""), ()]
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()


def as_jsonl(texts=TEXTS, labels=LABELS):
    rows = [{"label": label, "text": text} for text, label in zip(texts, labels, strict=True)]
    return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_format_however_it_is_saved(tmp_path, saving):
    def saved(name, text):
        path = tmp_path / (name + ".gz" * (saving == "gzip"))
        path.write_bytes(SAVINGS[saving](text))
        return path

    for name, text in {
        "a.csv": as_csv(","),
        "b.CSV": as_csv(";"),
        "c.tsv": as_csv("\t"),
        "d.jsonl": as_jsonl(),
    }.items():
        assert content(LazyTextDataLoaders.from_files(saved(name, text), **AS_IS)) == (TEXTS, LABELS)
    lines = [text for text in TEXTS if "\n" not in text]
    dls = LazyTextDataLoaders.from_files(saved("e.TXT", "\n\n".join(lines)), is_lm=True, **AS_IS)
    assert content(dls)[0] == lines
    (tmp_path / "folder").mkdir()
    for i, text in enumerate(TEXTS):
        (tmp_path / "folder" / f"{i}.{['txt', 'TXT'][i % 2]}").write_bytes(SAVINGS[saving](text))
    assert content(LazyTextDataLoaders.from_folder(tmp_path / "folder", is_lm=True, **AS_IS))[0] == TEXTS


def test_parquet_lists_and_patterns(tmp_path):
    pd.DataFrame({"text": TEXTS[:5], "label": LABELS[:5]}).to_parquet(tmp_path / "part-0.parquet", row_group_size=2)
    (tmp_path / "part-1.jsonl").write_text(as_jsonl(TEXTS[5:], LABELS[5:]), encoding="utf-8")
    for files in (str(tmp_path / "part-*"), [tmp_path / "part-1.jsonl", str(tmp_path / "*.parquet")]):
        dls = LazyTextDataLoaders.from_files(files, **AS_IS)
        assert content(dls) == (TEXTS, LABELS) and str(dls.store.origin(6)) == "part-1.jsonl, line 3"


BROKEN = {
    "bytes.csv": (b'text,label\none,a\n"two\ncaf\xe9",a\nthree,a\n', "line 4.*encoding="),
    "bytes.jsonl": (b'{"text": "one"}\n\n{"text": "caf\xe9"}\n{"text": "three"}', "line 3.*encoding="),
    "bytes.txt": (b"one\ncaf\xe9\nthree\n", "line 2.*encoding="),
    "short.csv": (b"text,label\none,a\ntwo\nthree,a\n", "line 3.*1 fields instead of 2"),
    "long.csv": (b"text,label\none,a\ntwo, or so,a\nthree,a\n", "line 3.*3 fields instead of 2"),
    "cut.jsonl": (b'{"text": "one"}\n{"text": "tw\n{"text": "three"}', "line 2.*not a JSON object"),
    "keyless.jsonl": (b'{"text": "one"}\n{"body": "two"}\n{"text": "three"}', "line 2.*no 'text'"),
    "huge.txt": (b"one\n" + b"x" * 3000 + b"\nthree\n", "line 2.*limit of 1.0 KB.*max_doc_size="),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_row_is_named_or_skipped(tmp_path, name):
    data, message = BROKEN[name]
    (tmp_path / name).write_bytes(data)
    options = {"is_lm": True, "max_doc_size": "1KB", **AS_IS}
    with pytest.raises(ValueError, match=f"{name}, {message}.*errors='skip'"):
        LazyTextDataLoaders.from_files(tmp_path / name, **options)
    with pytest.warns(UserWarning, match="Skipped"):
        assert content(LazyTextDataLoaders.from_files(tmp_path / name, errors="skip", **options))[0] == ["one", "three"]


@pytest.mark.parametrize("fix, text", [({"encoding": "cp1252"}, "café"), ({"errors": "replace"}, "caf\ufffd")])
def test_the_named_arguments_fix_bad_bytes(tmp_path, fix, text):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9")
    (tmp_path / "b.txt").write_bytes("thé".encode("utf-16"))
    with pytest.raises(ValueError, match="a.txt, line 1"):
        LazyTextDataLoaders.from_folder(tmp_path, is_lm=True, **AS_IS)
    assert content(LazyTextDataLoaders.from_folder(tmp_path, is_lm=True, **AS_IS, **fix))[0] == [text, "thé"]


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.csv", b"body,label\none,a\n", "no column 'text'.*'body'"),
        ("a.csv", b'text,label\n"one,a\ntwo,a\n', "line 2.*broken"),
        ("a.csv", b"text,label\n", "no documents"),
        ("a.jsonl.gz", gzip.compress(as_jsonl().encode())[:-20], "damaged or incomplete"),
        ("a.parquet", b"not parquet", "not a Parquet file"),
        ("a.docx", b"", "format="),
    ],
    ids=range(6),
)
def test_files_that_cannot_be_read(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        LazyTextDataLoaders.from_files(tmp_path / name, **AS_IS)


def test_a_huge_file_is_refused_without_reading_it(tmp_path):
    with (tmp_path / "dump.txt").open("wb") as file:
        file.write(b"words " * 2000)
        file.truncate(50 * 1024**3)  # sparse
    with pytest.raises(ValueError, match="dump.txt.*limit of 8.0 MB.*from_files"):
        LazyTextDataLoaders.from_folder(tmp_path, is_lm=True, **AS_IS)


@pytest.mark.skipif("WINEPREFIX" in os.environ, reason="the package is not installed there, so it has no command")
def test_the_command_makes_the_factories_store(tmp_path, capsys):
    folder, store = write_folder(tmp_path / "texts", frame()), str(tmp_path / "store")
    command = [Path(sysconfig.get_path("scripts"), "fastai-memsafe"), "tokenize", folder, store]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "documents       60" in output
    assert LazyTextDataLoaders.from_folder(folder, store=store, bs=4).store.id == TokenStore(store).id
    assert "Building" not in capsys.readouterr().out

    frame().to_csv(tmp_path / "rows.csv", index=False)
    table = ["tokenize", str(tmp_path / "rows.csv"), "--label-col", "label", "--valid-col", "2", "--vocab-from", store]
    assert main([*table[:2], store, *table[2:]]) == 1 and "Pass --overwrite" in capsys.readouterr().err
    assert main([*table[:2], store + "2", *table[2:]]) == 0 and "45 training, 15 validation" in capsys.readouterr().out
    assert sorted(words(TokenStore(store + "2"))) == sorted(words(TokenStore(store)))
    assert main([*table[:2], store + "3", *table[2:], "--max-vocab", "9"]) == 1
    assert "Leave out --max-vocab" in capsys.readouterr().err
    assert main(["info", str(folder)]) == 1 and "holds no token store" in capsys.readouterr().err
