"""`get_preds_streamed` beside `get_preds`, for every kind of model and loader."""

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.data import WeightedDL
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.learner import load_learner
from fastai.metrics import Perplexity, accuracy
from hypothesis import given, settings
from hypothesis import strategies as st
from preds_learners import (
    KINDS,
    Batches,
    Points,
    assert_same,
    language_model,
    points,
    points_dl,
    tabular,
    text_classifier,
    throw,
    vision,
)
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset

import fastai_memsafe.preds.get_preds  # noqa: F401
from fastai_memsafe.preds.metrics import ReduceMetrics
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_tensors import TopK
from fastai_memsafe.preds.reducers import ConfusionCounts, Fold, TopLosses


def everything(batch):
    return batch.preds, batch.targs, batch.decoded, batch.losses


def idxs(batch):
    return batch.idxs


class Stream(IterableDataset):
    def __init__(self, n=23):
        self.points = Points(n)

    def __iter__(self):
        return (self.points[i] for i in range(len(self.points)))


class Backwards(TfmdDL):
    "A loader with its own `sample`, which cannot be planned."

    def sample(self):
        return (self.n - 1 - i for i in super().sample())


@pytest.mark.parametrize("ds_idx", [0, 1])
@pytest.mark.parametrize("make", KINDS)
def test_every_kind_of_learner(make, ds_idx, tmp_path):
    learn = make()
    expected = learn.get_preds(ds_idx, with_decoded=True, with_loss=True)
    to_disk = ToDisk(tmp_path, fields=("preds", "targs", "decoded", "losses"))
    default, rows, saved = learn.get_preds_streamed(ds_idx, reducer=[None, everything, to_disk])
    assert_same(default, expected[:2])
    assert_same(rows, expected)
    assert_same(everything(saved), expected)
    assert saved.idxs.tolist() == list(range(len(learn.dls[ds_idx].dataset)))


@pytest.mark.parametrize("make", [vision, tabular, text_classifier])
def test_inputs_and_the_shuffled_training_loader(make):
    learn = make()
    assert learn.dls.train.shuffle and learn.dls.train.drop_last
    inputs, preds, _ = learn.get_preds(dl=learn.dls.train, with_input=True)
    ours = learn.get_preds_streamed(dl=learn.dls.train, reducer=lambda batch: (batch.inputs, batch.preds))
    assert_same((list(ours[0]), ours[1]), (list(inputs), preds))


def test_a_weighted_loader_gives_each_item_once():
    learn, dl = points(), WeightedDL(Points(), bs=4, wgts=np.arange(23.0), shuffle=True, num_workers=0)
    assert_same(learn.get_preds_streamed(dl=dl), learn.get_preds())


def test_a_loader_that_picks_some_items():
    learn, dl = points(), points_dl(get_idxs=lambda: [9, 2, 17, 5, 3])
    assert_same(learn.get_preds_streamed(dl=dl), learn.get_preds(dl=dl))


def test_an_exported_learner_on_unlabelled_items(tmp_path):
    learn = vision()
    learn.export(tmp_path / "export.pkl")
    loaded = load_learner(tmp_path / "export.pkl")
    dl = loaded.dls.test_dl([image for image, _ in learn.dls.valid.items], rm_type_tfms=1)
    default, saved = loaded.get_preds_streamed(dl=dl, reducer=[None, ToDisk(tmp_path / "preds")])
    assert_same(default, loaded.get_preds(dl=dl))
    assert default[1] is None and saved.targs is None
    for reducer in TopLosses(1), ConfusionCounts(), ReduceMetrics(accuracy):
        with pytest.raises(ValueError, match="with_labels=True"):
            loaded.get_preds_streamed(dl=dl, reducer=reducer)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"drop_last": True}])
def test_pytorch_loaders(options):
    learn, dl = points(), TorchLoader(Points(), batch_size=4, **options)
    expected = learn.get_preds(dl=dl)
    learn.dls = DataLoaders(dl, dl, device="cpu")
    assert_same(learn.get_preds_streamed(), expected)


@pytest.mark.parametrize("reducer", [None, idxs, TopK(1), TopLosses(1), "disk"])
def test_unknown_positions_are_refused_before_the_pass(reducer, tmp_path):
    seen, dl = Batches(), TorchLoader(Points(), batch_size=4, shuffle=True)
    with pytest.raises(ValueError, match="shuffle=False"):
        points().get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path) if reducer == "disk" else reducer, cbs=seen)
    assert seen.numbers == []


def test_a_shuffled_pytorch_loader_serves_reducers_without_positions():
    learn, dl = points(), TorchLoader(Points(), batch_size=4, shuffle=True)
    assert_same(*(learn.get_preds_streamed(dl=loader, reducer=ConfusionCounts()) for loader in (dl, None)))
    with pytest.raises(ValueError, match="shuffle=False"):
        learn.get_preds_streamed(dl=dl, reducer=Fold(lambda _, batch: batch.idxs, 0))


def test_a_collate_function_that_drops_items_shifts_nothing():
    dl = TorchLoader(Points(), batch_size=4, collate_fn=lambda items: torch.utils.data.default_collate(items[1:]))
    with pytest.raises(ValueError, match="which item"):
        points().get_preds_streamed(dl=dl)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TorchLoader(Stream(), batch_size=4),
        lambda: DataLoader(Stream(), bs=4),
        lambda: DataLoader(Stream(), bs=4, num_workers=1),
        lambda: (batch for batch in points_dl()),
        lambda: list(points_dl()),
        lambda: DataLoader(list(points_dl())),
        lambda: Backwards(Points(), bs=4, num_workers=2),
    ],
)
@pytest.mark.posix
def test_loaders_that_can_only_be_iterated(make, tmp_path):
    learn = points()
    default, saved = learn.get_preds_streamed(dl=make(), reducer=[None, ToDisk(tmp_path)])
    assert_same(default, learn.get_preds())
    assert_same((saved.preds, saved.targs), default)


def test_a_loader_that_regroups_items_is_refused():
    class Regrouping(TfmdDL):
        def chunkify(self, items):
            return super().chunkify(sorted(items, key=lambda item: item[1]))

    with pytest.raises(ValueError, match="which item"):
        points().get_preds_streamed(dl=Regrouping(Points(), bs=4, num_workers=0))


@pytest.mark.parametrize(
    "options, message",
    [
        (lambda learn: {"ds_idx": learn.dls.valid}, "dl="),
        (lambda learn: {"dl": learn.dls}, "dls.valid"),
        (lambda learn: {"dl": learn.dls.valid_ds}, "test_dl"),
        (lambda learn: {"dl": ["cat.jpg"]}, "test_dl"),
        (lambda learn: {"dl": TorchLoader(torch.zeros(5, 3, 8, 8), batch_size=2)}, "bare tensors"),
    ],
)
def test_what_is_not_a_loader_is_named(options, message):
    learn = vision()
    with pytest.raises(TypeError, match=message):
        learn.get_preds_streamed(**options(learn))


def test_no_items(tmp_path):
    reducers = [None, idxs, TopK(2), TopLosses(2), ReduceMetrics(accuracy), ToDisk(tmp_path)]
    default, rows, top, worst, scores, saved = points().get_preds_streamed(dl=points_dl(0), reducer=reducers)
    assert default == (None, None) and scores == {"accuracy": None}
    assert len(rows) == len(top[0]) == len(worst[0]) == len(saved) == 0


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(n=st.integers(1, 20), bs=st.integers(1, 6), skip=st.sets(st.integers(0, 19)), kind=st.sampled_from([0, 1]))
def test_skipped_items_never_shift_a_row(n, bs, skip, kind, tmp_path_factory):
    learn, kept = points(), [i for i in range(n) if i not in skip]
    dl = (TfmdDL, Backwards)[kind](Points(n, skip), bs=bs, num_workers=0)
    if len(kept) < n:
        with pytest.raises(ValueError, match=r'Item \d+ raised `SkipItemException`.*on_skip="drop"'):
            learn.get_preds_streamed(dl=dl)
    reducers = [None, ToDisk(tmp_path_factory.mktemp("drop"))]
    default, saved = learn.get_preds_streamed(dl=dl, reducer=reducers, on_skip="drop")
    assert saved.idxs.tolist() == kept
    if kept:
        expected = [rows[kept] for rows in learn.get_preds(dl=points_dl(n))]
        assert default.idxs.tolist() == kept
        assert_same((default, saved.preds, saved.targs), (expected, expected))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.posix)])
def test_items_skipped_from_an_iterable(workers):
    learn, unwanted = points(), Points().x[[5, 22]]

    def skip(item):
        if (item[0] == unwanted).all(1).any():
            raise SkipItemException
        return item

    dl = DataLoader(Stream(), bs=7, after_item=skip, num_workers=workers)
    with pytest.raises(ValueError, match="on_skip"):
        learn.get_preds_streamed(dl=dl)
    preds = learn.get_preds_streamed(dl=dl, reducer=lambda batch: batch.preds, on_skip="drop")
    assert sorted({*range(23)} - {*preds.idxs.tolist()}) == [5, 22]
    assert_same(preds, learn.get_preds()[0][preds.idxs])
    assert "do_item" not in vars(dl) and dl.fake_l.num_workers == workers


def test_items_skipped_in_workers():
    learn, dl = points(), points_dl(skip=[2, 4, 5, 6, 7], workers=2)
    result = learn.get_preds_streamed(dl=dl, on_skip="drop")
    assert result.idxs.tolist() == [0, 1, 3, *range(8, 23)]
    assert_same(result[0], learn.get_preds()[0][result.idxs])


def test_a_cancelled_batch_counts_as_skipped():
    learn, cancel = points(), {1: throw(CancelBatchException())}
    with pytest.raises(ValueError, match="Item 4 .* cancelled"):
        learn.get_preds_streamed(cbs=Batches(cancel))
    kept = learn.get_preds_streamed(reducer=idxs, cbs=Batches(cancel), on_skip="drop")
    assert kept.tolist() == [0, 1, 2, 3, *range(8, 23)]


class TwoHeads(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        return out, {"../sum": out.sum(1), "first": out[:, :1]}


def test_several_outputs_and_targets(tmp_path):
    learn = points(TwoHeads(4, 3), loss_func=lambda out, *targs: out[0].sum())
    learn.dls.n_inp = 1
    dl = TfmdDL([(x, y, 2.0 * y) for x, y in list(zip(Points().x, Points().y, strict=True))], bs=4, num_workers=0)
    expected = learn.get_preds(dl=dl, reorder=False)
    default, saved = learn.get_preds_streamed(dl=dl, reducer=[None, ToDisk(tmp_path / "out")])
    assert_same(default, expected)
    assert_same((saved.preds, saved.targs), expected)
    assert list(saved.preds[1]) == list(default[0][1]) == ["../sum", "first"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(widths=st.lists(st.integers(0, 3), min_size=6, max_size=6), skip=st.sets(st.integers(0, 21), max_size=5))
def test_rows_whose_shape_differs_between_batches(widths, skip, tmp_path_factory):
    class Cut(Callback):
        def after_loss(self):
            self.learn.pred = self.pred[:, None, : widths[self.iter]].expand(-1, 2, -1)

    learn, folder = points(), tmp_path_factory.mktemp("ragged")
    raw = learn.get_preds(act=lambda x: x)[0]
    options = {"dl": points_dl(skip=skip), "act": lambda x: x, "cbs": Cut(), "on_skip": "drop"}
    default, saved = learn.get_preds_streamed(reducer=[None, ToDisk(folder)], **options)
    expected = [raw[i, : widths[i // 4]].expand(2, -1) for i in range(23) if i not in skip]
    assert_same(list(default[0]), expected)
    assert_same(list(saved.preds), expected)
    if len({row.shape for row in expected}) > 1:
        values, offsets = (np.load(folder / f"preds.{part}.npy") for part in ("values", "offsets"))
        assert_same(values[offsets[-2] : offsets[-1]], expected[-1].flatten())


def test_a_language_model_is_laid_out_as_in_fastai(tmp_path):
    learn = language_model()
    preds, targs, decoded, losses = expected = learn.get_preds(reorder=False, with_decoded=True, with_loss=True)
    assert preds.shape[1] % learn.dls.valid.seq_len, "the last batch should be short"
    reducers = {
        "rows": everything,
        "disk": ToDisk(tmp_path, fields=("preds", "targs", "decoded", "losses")),
        "tokens": lambda batch: batch.token_losses,
        "scores": ReduceMetrics(accuracy, Perplexity()),
        "top": TopK(2),
    }
    results = learn.get_preds_streamed(reducer=reducers)
    assert_same(results["rows"], expected)
    assert_same(everything(results["disk"]), expected)
    assert_same(results["tokens"], -preds.gather(2, targs[..., None])[..., 0].log())
    assert_same(results["top"], tuple(preds.topk(2)))
    learn.metrics = [accuracy, Perplexity()]
    assert list(results["scores"].values()) == pytest.approx(learn.validate()[1:])


def test_a_layer_by_name_or_module_is_taken_before_later_layers_change_it():
    learn = points()
    expected = learn.model[0](Points().x).detach()
    assert (expected < 0).any()
    for layer in "0", learn.model[0]:
        embeddings, decoded = learn.get_preds_streamed(layer=layer, reducer=lambda batch: (batch.preds, batch.decoded))
        assert_same((embeddings, decoded), (expected, learn.get_preds(with_decoded=True)[2]))
    assert_same(learn.get_preds_streamed(layer="0", act=torch.tanh)[0], expected.tanh())


def test_layers_without_a_single_output_are_refused():
    for layer in "nope", nn.ReLU():
        with pytest.raises(ValueError, match="no layer"):
            points().get_preds_streamed(layer=layer)
    with pytest.raises(ValueError, match=r"ran \d+ times"):
        text_classifier().get_preds_streamed(layer="0.module")


def test_a_callback_that_changes_the_loss_changes_the_losses():
    class Penalty(Callback):
        def after_loss(self):
            self.learn.loss = self.loss * 2 + 1

    learn = points(cbs=Penalty())
    assert_same(learn.get_preds_streamed(reducer=lambda batch: batch.losses), learn.get_preds(with_loss=True)[2])


def test_callbacks_get_the_events_of_get_preds():
    class Events(Callback):
        def __call__(self, event):
            events.append(event)

    learn = points()
    theirs = events = []
    learn.get_preds(cbs=Events())
    events = []
    learn.get_preds_streamed(cbs=Events())
    assert events == theirs
