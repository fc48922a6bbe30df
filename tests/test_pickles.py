"""Pickles of earlier releases must load whole, and today's must name no module that could move."""

import io
import json
import lzma
import pickle
import pickletools
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import cloudpickle
import numpy as np
import plum
import pytest
import torch
from fastai.learner import load_learner

from fastai_memsafe import pickled
from fastai_memsafe.all import LazyTextDataLoaders, MemoryBudgetError, TokenStore, load_preds
from fastai_memsafe.migrations.import_paths import OLD_PATHS

FIXTURES = Path(__file__).parent / "fixtures"
PICKLES = sorted(str(p.relative_to(FIXTURES)) for name in ("*/*.pkl", "saved_*/*.pt*") for p in FIXTURES.glob(name))
pytestmark = [
    pytest.mark.posix,
    pytest.mark.skipif(not plum.COMPILED, reason="a Transform pickled with plum's compiled build needs that build"),
]


@pytest.fixture(autouse=True)
def in_fixtures(monkeypatch):
    monkeypatch.chdir(FIXTURES)  # the pickles name their stores by relative paths


def load(name):
    data = Path(name).read_bytes()
    return torch.load(io.BytesIO(lzma.decompress(data) if name.endswith(".xz") else data), weights_only=False)


def batches(dl):
    def as_lists(part):
        if isinstance(part, dict):
            return {key: value.tolist() for key, value in part.items()}
        return np.asarray(part).tolist()

    return [list(map(as_lists, batch)) for batch in dl]


def our_modules(value):
    opcodes = pickletools.genops(cloudpickle.dumps(value, protocol=2))
    modules = {argument.split()[0] for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {module for module in modules if module.startswith("fastai_memsafe")} - {"fastai_memsafe.all"}


def test_loaders_of_the_first_release_give_the_same_batches():
    got = {name: batches(dl) for name, dl in load("saved_v1/loaders.pt").items()}
    assert got == json.loads(Path("saved_v1/batches.json").read_text())


@pytest.mark.parametrize("saved_again", [False, True])
def test_loaders_of_the_second_release_give_the_same_batches(saved_again):
    loaders = load("saved_v2/loaders.pt.xz")
    loaders = pickle.loads(pickle.dumps(loaders)) if saved_again else loaders
    for name, expected in json.loads(Path("saved_v2/batches.json").read_text()).items():
        assert list(map(batches, loaders[name].loaders)) == expected, name


def test_results_of_the_second_release_are_whole():
    results = load("saved_v2/results.pt")
    assert results["reducers"]["counts"].result().tolist() == [[0, 3], [0, 5]]
    assert results["reducers"]["losses"].result()[1].tolist() == [6, 2]
    assert results["interpretation"].confusion_matrix().tolist() == [[0, 3], [0, 5]]
    assert (len(results["table"]), Path(results["table"]).name) == (8, "table.csv")
    assert np.array_equal(results["saved"].idxs, load_preds("preds_v2").idxs)
    assert results["ragged"][1].tolist() == results["entries"][1]["boxes"].tolist() == [1, 2]
    assert results["origin"] == TokenStore("saved_v2/bert").origin(1)
    assert list(results["frame"]["file"]) == [Path("a.png"), Path("b.png")]
    assert isinstance(results["error"], MemoryBudgetError)


def test_exports_of_the_second_release_predict_as_they_did():
    label, _, probabilities = load_learner("exports_v2/classifier.pkl").predict("w1 w2 w3 w4 w5 w6 w7 w8")
    assert label == "pos" and probabilities.tolist() == pytest.approx([0.4943, 0.5057], abs=1e-4)
    learn = load_learner("exports_v2/language_model.pkl")
    learn.model.eval().reset()
    logits = learn.model(torch.tensor([[1, 2, 3]]))[0][0, -1, :3]
    assert logits.tolist() == pytest.approx([-0.0059, 0.0025, -0.0018], abs=1e-4)
    assert learn.memory_guard.options.limit == 64 * 1024**3 and learn.checkpoints.every == "5min"


@pytest.mark.parametrize("name", PICKLES)
def test_a_new_pickle_names_only_the_stable_module(name):
    assert our_modules(load(name)) == {"fastai_memsafe.pickled"}


def test_an_error_has_a_stable_name_whoever_pickles_it():
    assert pickle.dumps(MemoryBudgetError, protocol=0).startswith(b"cfastai_memsafe.all\nMemoryBudgetError")


def test_every_old_name_is_found():
    for module, names in OLD_PATHS.items():
        for name in names.split():
            assert getattr(import_module(f"fastai_memsafe.{module}"), name) is pickled.NAMES[name]


def test_an_export_loads_in_a_program_that_never_imports_the_package():
    code = "from fastai.learner import load_learner; print(load_learner('exports_v1/classifier.pkl').predict('A')[0])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()[-1] == "pos"


def test_todays_loaders_name_only_the_stable_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "text")
    from transformer_samples import bert_tokenizer, learner, loaders, reviews

    df = reviews(20).assign(other="w1 w2", id=range(20))
    rnn = {"tok_tfm": bert_tokenizer(), "n_workers": 0, "bs": 2, "epoch_batches": 3, "valid_batches": 1}
    made = [LazyTextDataLoaders.from_df(df, is_lm=is_lm, name_col="id", **rnn) for is_lm in (True, False)]
    made += [loaders(task, df=df) for task in ("causal", "masked", "embed")]
    made.append(loaders("classify", df=df, text_col=["text", "other"], name_col="id"))
    for dls in made:
        list(dls.train)
    assert our_modules([made, list(map(learner, made[2:]))]) == {"fastai_memsafe.pickled"}
