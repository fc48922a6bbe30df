"""`epoch_batches=` and `valid_batches=`, for every kind of text loader. The oracle is the same loader without them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.text.all import set_seed
from text_samples import Steps, lm_learner, steps_taken
from transformer_samples import bert_tokenizer, reviews

from fastai_memsafe.all import (
    Checkpoints,
    LazyLMDataLoader,
    LazyTextDataLoaders,
    LazyTransformerDataLoaders,
    TokenStore,
    TopLosses,
)

KINDS = {
    "rnn language model": (LazyTextDataLoaders, {"is_lm": True, "seq_len": 16}),
    "rnn classifier": (LazyTextDataLoaders, {}),
    "masked": (LazyTransformerDataLoaders, {"task": "masked", "max_len": 16}),
    "classify": (LazyTransformerDataLoaders, {"task": "classify", "max_len": 16}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    options = {"tok_tfm": bert_tokenizer(), "store": tmp_path_factory.mktemp("store"), "n_workers": 0, "bs": 4}
    store = LazyTextDataLoaders.from_df(reviews(), **options).store

    def make(kind, **options):
        set_seed(1)
        factory, own = KINDS[kind]
        return factory.from_store(store, **{"valid_pct": 0.3, "seed": 1, "bs": 4, "num_workers": 0} | own | options)

    return make


def epochs(dl, n):
    return [[[(x["input_ids"] if isinstance(x, dict) else x).tolist(), y.tolist()] for x, y in dl] for _ in range(n)]


@every_kind
@pytest.mark.parametrize("length, options", [(7, {}), (40, {"drop_last": False}), (7, {"num_workers": 2})])
def test_short_epochs_go_on_through_the_passes(make, kind, length, options):
    expected = sum(epochs(make(kind, **options | {"num_workers": 0}).train, 12 if length > 7 else 3), [])
    dls = make(kind, epoch_batches=length, **options)
    assert len(dls.train) == length and len(dls.valid) == len(make(kind).valid)
    assert epochs(dls.train, 3) == [expected[start : start + length] for start in range(0, 3 * length, length)]


@every_kind
def test_validation_is_one_sample_and_predictions_have_everything(make, kind):
    [everything] = epochs(make(kind).valid, 1)
    dls = make(kind, valid_batches=3)
    first, second = epochs(dls.valid, 2)
    places = list(map(everything.index, first))
    assert first == second and len(set(places)) == len(dls.valid) == 3 < len(everything)
    assert (places == [0, 1, 2]) == (kind == "rnn language model")
    assert epochs(dls.valid.new(shuffle=False, drop_last=False), 1) == [everything]
    assert epochs(make(kind, valid_batches=999).valid, 1) == [everything]
    assert len(dls.train) == len(make(kind).train) and len(dls.test_dl(dls.store)) > 3


@every_kind
def test_a_state_and_a_pickle_carry_on_in_a_short_epoch(make, kind):
    dl, again = (make(kind, epoch_batches=7).train for _ in range(2))
    expected = epochs(make(kind, epoch_batches=7).train, 4)
    epochs(dl, 2)
    assert epochs(pickle.loads(pickle.dumps(dl)), 2) == expected[2:]
    next(iter(dl))
    again.load_state_dict(dl.state_dict())
    assert epochs(again, 2) == [expected[2][1:], expected[3]]
    with pytest.raises(ValueError, match="other batches"):
        make(kind, epoch_batches=6).train.load_state_dict(dl.state_dict())


def test_a_fit_of_short_epochs_resumes_exactly(make, tmp_path, monkeypatch, capsys):
    def fit(folder):
        learn = lm_learner(make("rnn language model", epoch_batches=6, valid_batches=2), path=tmp_path)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(4, cbs=[Checkpoints(folder, every=2), Steps()])
        return learn

    whole = fit("whole")
    monkeypatch.setenv("STOP_AT", "2.3")
    with pytest.raises(KeyboardInterrupt):
        fit("stopped")
    monkeypatch.delenv("STOP_AT")
    capsys.readouterr()
    resumed, taken = fit("stopped"), steps_taken(capsys)
    assert taken[0] in ["2.2", "2.3"] and taken[-1] == "3.5"
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))
    n_windows = len(resumed.get_preds_streamed(reducer=TopLosses(999))[1])
    assert n_windows == resumed.dls.valid.n > 2 * 4


@pytest.mark.parametrize("name", ["epoch_batches", "valid_batches"])
def test_a_loader_on_its_own_takes_either_and_a_factory_checks_it_first(name, tmp_path):
    assert len(list(LazyLMDataLoader([np.arange(99)], bs=2, seq_len=3, **{name: 2}))) == 2
    for bad in (0, 0.5):
        with pytest.raises(ValueError, match=f"{name} is a number of batches"):
            LazyTextDataLoaders.from_df(reviews(), store=tmp_path / "store", **{name: bad})
    assert not (tmp_path / "store").exists()


def test_states_of_the_second_release_are_taken_up():
    fixtures = Path(__file__).parents[1] / "fixtures"
    stores = [TokenStore(fixtures / "saved_v2" / name) for name in ("first", "grown")]
    for case in json.loads((fixtures / "loader_states_v1.json").read_text()):
        factory = LazyTransformerDataLoaders if "task" in case["options"] else LazyTextDataLoaders
        dl = factory.from_store(stores[case["first store"] :], **case["options"]).train
        dl.load_state_dict(case["state"])
        assert epochs(dl, 1)[0][0] == case["next batch"]
