"""Building on a real Dask scheduler, whose workers are processes on loopback."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastai.text.all import BaseTokenizer
from text_samples import paragraphs

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.cli import main
from fastai_memsafe.store import parts
from fastai_memsafe.text.store import source_comparison
from fastai_memsafe.text.tokenizers.encoders import Encoder, RouteDiffers

distributed = pytest.importorskip("distributed")
TEXTS = [f"text{i} {text}" for i, text in enumerate(paragraphs(300))]


@pytest.fixture(scope="module")
def client():
    import dask

    # Forked, since a new process takes long to import fastai.
    settings = {"distributed.worker.multiprocessing-method": "spawn" if sys.platform == "win32" else "fork"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "memory_limit": 0}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=2, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MIN_PART_SIZE", 9000)
    monkeypatch.setitem(source_comparison.SAMPLE_SIZES, "custom", 0)  # so that a rule sees only new work
    monkeypatch.setattr(parts, "_SMALL_FILE", 0)
    for name, texts in (("a", TEXTS[:200]), ("b", TEXTS[200:])):
        rows = [json.dumps({"text": text, "y": len(text) % 3}) for text in texts]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    return f"{tmp_path}/*.jsonl"


def logging_rule(folder, fault=None):
    "A rule that notes who saw each text, and that fails once in the way of `fault`."

    def rule(text):
        with Path(folder, "seen").open("a") as log:
            log.write(f"{os.getpid()}\n")
        if fault and text.startswith("text250 ") and not Path(folder, "failed").exists():
            Path(folder, "failed").touch()
            if fault == "kill":
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            raise ZeroDivisionError
        return text

    rule.fingerprint = "same"
    return rule


def seen(folder):
    return list(map(int, (folder / "seen").read_text().split()))


def load(files, store, rule=str, **options):
    options |= {"label_col": "y", "tok_tfm": BaseTokenizer(), "rules": [rule], "bs": 2, "n_workers": 0}
    return LazyTextDataLoaders.from_files(files, store=store, **options).store


def content(store):
    return [(store.ids(i).tolist(), store.label(i), store.origin(i)) for i in range(len(store))], store.vocab


def test_a_killed_worker_changes_nothing_and_the_caller_reads_no_text(tmp_path, files, client):
    store = load(files, tmp_path / "store", logging_rule(tmp_path, "kill"), executor=client)
    store.verify()
    assert content(store) == content(load(files, tmp_path / "local")) and len(store.manifest["shards"]) > 2
    assert (tmp_path / "failed").exists() and os.getpid() not in seen(tmp_path)


def test_a_restarted_caller_redoes_only_unfinished_parts(tmp_path, files, client):
    rule = logging_rule(tmp_path, "raise")
    with pytest.raises(ZeroDivisionError):
        load(files, tmp_path / "store", rule, executor=client)
    assert content(load(files, tmp_path / "store", rule, executor=client)) == content(load(files, tmp_path / "local"))
    assert len(seen(tmp_path)) < 400


def test_the_command_takes_a_scheduler_and_warnings_come_back(tmp_path, files, client):
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write("\nbroken\n")
    with pytest.warns(UserWarning, match="Skipped") as caught:
        assert (
            main(["tokenize", files, f"{tmp_path}/s", "--errors", "skip", "--scheduler", client.scheduler.address]) == 0
        )
    assert "a.jsonl, line" in str([str(warning.message) for warning in caught])
    assert (len(TokenStore(tmp_path / "s")), TokenStore(tmp_path / "s").manifest["version"]) == (300, 2)


def test_every_task_runs_twice_at_once(tmp_path, files):
    class Twice(ThreadPoolExecutor):
        def submit(self, *args):
            super().submit(*args)
            return super().submit(*args)

    with Twice(4) as pool:
        store = load(files, tmp_path / "store", executor=pool)
        texts = TokenStore.from_texts(TEXTS, tmp_path / "texts", BaseTokenizer(), rules=[], executor=pool)
    store.verify()
    assert content(store) == content(load(files, tmp_path / "local"))
    assert [doc.tolist() for doc in texts] == [doc.tolist() for doc in store]


def test_a_route_that_differs_restarts_the_whole_build(tmp_path, files, monkeypatch):
    expected, encode, is_plain = content(load(files, tmp_path / "local")), Encoder.__call__, []

    def wrong_until_plain(self, texts):
        if not is_plain and any(text.startswith("text250 ") for text in texts):
            raise RouteDiffers("The fast route differs.")
        return encode(self, texts if is_plain else ["wrong"] * len(texts))

    monkeypatch.setattr(Encoder, "__call__", wrong_until_plain)
    monkeypatch.setattr(Encoder, "use_plain_route", lambda _: is_plain.append(True))
    with pytest.warns(UserWarning, match="starts again"):
        assert content(load(files, tmp_path / "store")) == expected
