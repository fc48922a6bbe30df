"""What the first release left on disk, by `torch.save` or by being interrupted, must open and carry on."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import released_jobs
import torch
from fastai.callback.core import Callback

from fastai_memsafe.all import MemoryBudgetError, ToDisk, TokenStore, load_preds

FIXTURES = Path(__file__).parent / "fixtures"
same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the fixtures fingerprint 3.11's bytecode")


@pytest.fixture
def in_fixtures(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # the pickles name their stores by relative paths


def test_saved_results_are_whole(in_fixtures):
    results, on_disk = torch.load("saved_v1/results.pt", weights_only=False), load_preds("preds_v1")
    assert list(results["frame"]["file"]) == [Path("a.png"), Path("b.png")]
    assert np.array_equal(results["saved"].targs, on_disk.targs)
    assert [row.tolist() for row in results["ragged"]] == [row.tolist() for row in on_disk.inputs]
    assert results["origin"] == TokenStore("store_v1").origin(1)
    assert isinstance(results["error"], MemoryBudgetError) and results["error"].checkpoint.name == "memory_guard.pth"
    assert results["tuple"].idxs.tolist() == results["dict"].idxs.tolist() == list(range(20))
    assert results["reducers"]["counts"].result().tolist() == [[4, 6], [4, 6]]
    assert results["reducers"]["losses"].result()[1].tolist() == [0, 2]


@same_python
@pytest.mark.parametrize("name", ["fastai", "pytorch", "text"])
def test_unfinished_predictions_carry_on(name, tmp_path):
    class Numbers(Callback):
        def before_batch(self):
            numbers.append(self.iter)

    folder, numbers = shutil.copytree(FIXTURES / "unfinished_v1" / name, tmp_path / name), []
    learn, arguments = released_jobs.prediction_jobs(TokenStore(FIXTURES / "store_v1"))[name]
    whole = learn.get_preds_streamed(reducer=ToDisk(tmp_path / "whole"), **arguments)
    resumed = learn.get_preds_streamed(reducer=ToDisk(folder, resume=True), cbs=Numbers(), **arguments)
    assert np.allclose(resumed.preds, whole.preds) and np.array_equal(resumed.targs, whole.targs)
    assert name == "text" or numbers == [3, 4]  # a language model goes through all batches for its hidden state


@same_python
def test_a_store_with_a_custom_rule_is_reused(tmp_path):
    folder = shutil.copytree(FIXTURES / "custom_store_v1", tmp_path / "store")
    assert len(TokenStore.from_texts([], folder, **released_jobs.TOKENIZING)) == len(released_jobs.TEXTS)


@same_python
def test_an_unfinished_store_without_checksums_is_built_again(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "unfinished_v1" / "store", tmp_path / "store")
    store = TokenStore.from_texts(released_jobs.TEXTS, folder, **released_jobs.TOKENIZING)
    assert "going on" not in capsys.readouterr().out
    for name in TokenStore(FIXTURES / "custom_store_v1").manifest["files"]:
        assert (store.path / name).read_bytes() == (FIXTURES / "custom_store_v1" / name).read_bytes()
