"""A power cut keeps only what was synced. So what a manifest or a progress file vouches for must be synced."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastai.basics import DataLoader, DataLoaders, Learner, MSELossFlat
from fastai.text.all import BaseTokenizer

from fastai_memsafe.all import Checkpoints, Fold, ToDisk, ToFiles, TokenStore, ToTable
from fastai_memsafe.base.files import write_json


@pytest.fixture
def survives(monkeypatch, tmp_path):
    "Tells whether a file still has the content that it had at its last `fsync`."
    synced, fsync = {}, os.fsync

    def note(file):
        inode = os.fstat(file if isinstance(file, int) else file.fileno()).st_ino
        for path in tmp_path.rglob("*"):
            if path.is_file() and path.stat().st_ino == inode:
                synced[inode] = path.read_bytes()
        fsync(file)

    monkeypatch.setattr(os, "fsync", note)
    return lambda path: synced.get(path.stat().st_ino) == path.read_bytes()


def published(folder):
    return [path for path in Path(folder).iterdir() if not path.name.startswith(".")]


def learner():
    rows = DataLoader([(torch.tensor([float(i)]), torch.zeros(1)) for i in range(12)], bs=4)
    return Learner(DataLoaders(rows, rows), torch.nn.Linear(1, 1), loss_func=MSELossFlat())


def test_a_finished_store_is_on_the_disk(tmp_path, survives):
    store = TokenStore.from_texts(["a b c"] * 9, tmp_path / "store", BaseTokenizer(), n_workers=0)
    assert len(published(store.path)) > 3 and [path for path in published(store.path) if not survives(path)] == []


def test_a_stores_tokenizer_is_on_the_disk(tmp_path, survives):
    tokenizers = pytest.importorskip("tokenizers")
    tok = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    assert survives(TokenStore.from_texts(["b"] * 9, tmp_path / "store", tok, n_workers=0).path / "tokenizer.json")


def test_a_finished_result_is_on_the_disk(tmp_path, survives):
    saved = learner().get_preds_streamed(reducer=ToDisk(tmp_path / "out"))
    assert len(published(saved.path)) > 3 and [path for path in published(saved.path) if not survives(path)] == []


def test_an_interrupted_result_has_its_rows_and_its_journal_on_the_disk(tmp_path, survives):
    with pytest.raises(ZeroDivisionError):
        failing = Fold(lambda _, batch: 1 / (1 - batch.number), 0)
        learner().get_preds_streamed(reducer=[ToDisk(tmp_path / "out"), failing])
    files = [path for path in (tmp_path / "out").rglob("*") if path.suffix == ".rows" or "journal" in path.name]
    assert len(files) >= 3 and [path for path in files if not survives(path)] == []


@pytest.mark.posix
def test_a_file_is_synced_before_it_gets_its_name_and_its_folder_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, (tmp_path / "a.json").exists())))
    write_json(tmp_path / "a.json", 1)
    assert synced == [((tmp_path / "a.json").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("url", ["memory://secret@bucket/x", Path("memory://bucket/x"), "simplecache::memory://x"])
def test_a_url_is_refused_as_a_place(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    learn = learner()
    learn.path = tmp_path
    for job in [
        lambda: TokenStore.from_texts(["a b c"] * 9, url, BaseTokenizer(), n_workers=0),
        lambda: learn.fit(1, cbs=Checkpoints(url)),
        lambda: ToDisk(url),
        lambda: ToTable(f"{url}.csv"),
        lambda: ToFiles(url, list),
    ]:
        with pytest.raises(ValueError, match="is a URL") as error:
            job()
        assert "secret" not in str(error.value) and os.listdir() == []


def test_a_file_system_that_reports_no_size_is_not_full(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=0, used=0, free=0))
    assert len(learner().get_preds_streamed(reducer=ToDisk(tmp_path / "out"))) == 12


@pytest.mark.posix
@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch, code):
    def flock(fd, operation):
        raise OSError(getattr(errno, code), "no locks")

    jobs = [
        lambda: TokenStore.from_texts(["a b c"] * 9, tmp_path / "store", BaseTokenizer(), n_workers=0),
        lambda: learner().get_preds_streamed(reducer=ToDisk(tmp_path / "out")),
        lambda: learner().fit(1, cbs=Checkpoints(tmp_path / "run")),
    ]
    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", flock)
        for job in jobs:
            with pytest.raises(OSError, match="has no file locks.*another disk"):
                job()
    for job in jobs:
        job()
