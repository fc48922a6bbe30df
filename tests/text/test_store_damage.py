"""Whatever is damaged, and whenever a build is killed, a store gives the right rows or names what is wrong."""

import multiprocessing
import os
import re
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
from fastai.text.all import BaseTokenizer

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.store import finished, segments
from fastai_memsafe.text.store import tokenizing

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = [f"text {i % 7} of {i % 5}" for i in range(40)]
DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[: (at := len(data) * 7 // 8)] + bytes([data[at] ^ 1]) + data[at + 1 :],
    "deleted": None,
}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def content(store):
    return [(store.ids(i).tolist(), store.label(i), store.origin(i)) for i in range(len(store))], store.vocab


def damaged_copies(folder):
    "For each file under `folder` and each kind of damage, a copy of the folder and the file's name."
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.stat().st_size]
    for number, (file, damage) in enumerate((file, damage) for file in files for damage in DAMAGES.values()):
        copy = shutil.copytree(folder, folder.with_name(f"copy {number}"))
        (copy / file).write_bytes(damage((copy / file).read_bytes())) if damage else (copy / file).unlink()
        yield copy, file.name


def load(folder, path, **options):
    options |= {"valid_col": "held", "tok_tfm": BaseTokenizer(), "min_freq": 1, "n_workers": 0, "bs": 2}
    return LazyTextDataLoaders.from_files(f"{folder}/*.csv", store=path, **options).store


def write(file, texts):
    file.write_text("text,label,held\n" + "".join(f"{text},{i % 2},{i % 4 == 0}\n" for i, text in enumerate(texts)))


@pytest.mark.parametrize("kind", ["appended", "store_v1", "store_v2"])
def test_each_damaged_file_of_a_store_is_refused_by_name(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(finished, "ALWAYS_CHECKED", 300)  # so that some files are known by their times
    if kind == "appended":
        for name in "ab":
            write(tmp_path / f"{name}.csv", TEXTS)
            load(tmp_path, tmp_path / "store", append=True)
    else:
        shutil.copytree(FIXTURES / kind, tmp_path / "store")
    expected, n_refused = content(TokenStore(tmp_path / "store")), 0
    for copy, name in damaged_copies(tmp_path / "store"):
        try:
            assert content(TokenStore(copy)) == expected, name
        except (ValueError, FileExistsError, FileNotFoundError) as error:
            is_manifest = name == "manifest.json"  # with a wrong size or name in it, that file gets the blame
            assert is_manifest or re.search(f"{name}|one of its files|holds no token store", str(error)), name
            n_refused += 1
    assert n_refused >= 50


def test_every_changed_character_of_a_manifest_is_noticed_or_harmless(tmp_path):
    store = TokenStore.from_ids([[0, 1], [1]], tmp_path, ["a", "b"], key="v1")
    data, expected = (tmp_path / "manifest.json").read_bytes(), (content(store), store.pad_id, store.n_tokens)
    for at in range(0, len(data), 2):
        (tmp_path / "manifest.json").write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            opened = TokenStore(tmp_path)
        except (ValueError, FileExistsError) as error:
            assert str(tmp_path) in str(error)
        else:
            assert (content(opened), opened.pad_id, opened.n_tokens) == expected


def test_a_large_file_is_read_again_only_when_it_was_written_to(tmp_path, monkeypatch):
    TokenStore.from_ids([[0, 1] * 200_000], tmp_path, ["a", "b"])
    read, sha256_of = [], finished.sha256_of
    monkeypatch.setattr(finished, "sha256_of", lambda path, *span: read.append(path.name) or sha256_of(path, *span))
    TokenStore(tmp_path)
    assert read and "tokens.npy" not in read
    before = (tmp_path / "tokens.npy").stat()
    with (tmp_path / "tokens.npy").open("r+b") as file:
        file.seek(9000)
        file.write(bytes(100))
    if sys.platform != "win32":  # which has no time that a program cannot set
        os.utime(tmp_path / "tokens.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match="damaged.*tokens.npy"):
        TokenStore(tmp_path)


def test_a_damaged_store_in_the_cache_is_built_again(tmp_path):
    write(tmp_path / "a.csv", TEXTS)
    store = load(tmp_path, None)
    expected = content(store)
    (store.path / "labels.npy").write_bytes(DAMAGES["one bit"]((store.path / "labels.npy").read_bytes()))
    assert content(load(tmp_path, None)) == expected


def test_each_damaged_file_of_unfinished_work_is_repaired(tmp_path, monkeypatch, capsys):
    def build(path, stop=None):
        def texts():
            yield from TEXTS[:stop]
            if stop:
                raise KeyboardInterrupt

        return TokenStore.from_texts(texts(), path, tok, key="v1", n_workers=0)

    tokenizers = pytest.importorskip("tokenizers")
    tok = tokenizers.Tokenizer(tokenizers.models.WordLevel({text: i for i, text in enumerate(TEXTS[:35])}, TEXTS[0]))
    monkeypatch.setattr(tokenizing, "CHUNK_SIZE", 700)
    monkeypatch.setattr(segments, "SEGMENT_SECONDS", 0)
    monkeypatch.setattr("fastai_memsafe.text.store.source_comparison.SAMPLE_SIZES", {"built in": 200})
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "store", stop=35)
    expected, names = build(tmp_path / "whole").id, set()
    for copy, name in damaged_copies(tmp_path / "store"):
        assert build(copy).id == expected, name
        names.add(Path(name).suffix if name.endswith(".segment") else name)
    assert names == {"notes.json", "tokenizer.json", ".segment"} and "going on after" in capsys.readouterr().out


def is_killed_at(step, job):
    "Run `job` in a process that is killed just before its file operation number `step`."
    changes = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.truncate")

    def run():
        steps = count()

        def before(event, args):
            is_write = event == "open" and isinstance(args[2], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_write or event in changes) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(before)
        job()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


@pytest.mark.posix
@pytest.mark.parametrize("how", ["overwrite", "append"])
def test_a_kill_at_any_file_operation_leaves_the_old_store_or_the_new(tmp_path, how):
    def job(path):
        return TokenStore.from_ids([[2, 2]], path, ["a", "b", "c"], key="3", **{how: True})

    for key in range(2):
        old = content(TokenStore.from_ids([[key]], tmp_path / "old", ["a", "b", "c"], key=str(key), append=True))
    new, outcomes = content(job(shutil.copytree(tmp_path / "old", tmp_path / "new"))), []
    for step in count():
        path = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if not is_killed_at(step, lambda path=path: job(path)):
            break
        outcomes.append([old, new].index(content(TokenStore(path))))
        assert content(job(path)) == new
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 10 < outcomes.count(1)
