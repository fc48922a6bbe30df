"""The reducers, beside `get_preds`, `validate` and scikit-learn."""

import tempfile
import warnings

import numpy as np
import pytest
import torch
import torchmetrics as tm
from fastai.learner import load_learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat
from fastai.metrics import DiceMulti, F1Score, F1ScoreMulti, R2Score, accuracy, accuracy_multi, foreground_acc
from preds_learners import assert_same, language_model, multi_label, points, points_dl, regression, segmentation, vision
from sklearn.metrics import confusion_matrix, roc_auc_score
from torch import nn
from torchmetrics.classification import (
    BinaryAUROC,
    BinaryF1Score,
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassF1Score,
    MultilabelF1Score,
)

import fastai_memsafe.preds.get_preds  # noqa: F401
from fastai_memsafe.preds.metrics import ReduceMetrics, TorchMetric
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_tensors import TopK
from fastai_memsafe.preds.reducers import ConfusionCounts, Fold, TopLosses


class Count:
    "A reducer that inherits nothing."

    def reset(self):
        self.n = 0

    def update(self, batch):
        self.n += len(batch)

    def result(self):
        return self.n


def test_every_reducer_can_be_used_twice_and_leaves_its_first_result_alone(tmp_path):
    learn = points()
    reducers = {
        "count": Count(),
        "fold": Fold(lambda seen, batch: seen.extend(batch.idxs.tolist()) or seen, []),
        "others": [TopK(2), TopLosses(3), ConfusionCounts(), ReduceMetrics(accuracy, MulticlassF1Score(3))],
    }
    first = learn.get_preds_streamed(reducer=reducers)
    assert first["count"] == 23 and first["fold"] == list(range(23))
    other = learn.get_preds_streamed(0, reducer=reducers)
    assert other["others"][3] != first["others"][3]
    assert_same(learn.get_preds_streamed(reducer=reducers), first)
    to_disk = ToDisk(tmp_path)
    saved = [learn.get_preds_streamed(ds_idx, reducer=to_disk) for ds_idx in (0, 1)]
    assert_same([result.preds for result in saved], [learn.get_preds(ds_idx)[0] for ds_idx in (0, 1)])


@pytest.mark.parametrize("rows", [lambda b: b.targs.numpy(), lambda b: b.targs.tolist()])
def test_a_function_may_return_arrays_or_lists(rows):
    learn = points()
    assert torch.equal(learn.get_preds_streamed(reducer=rows), learn.get_preds()[1])


@pytest.mark.parametrize(
    "reducer, message",
    [
        (lambda batch: batch.preds.mean(), "one row for each"),
        (lambda batch: batch.preds[:2], "one row for each"),
        (lambda batch: [object()] * len(batch), "must all be strings, numbers"),
        (lambda batch: None, "returned `None`"),
        (lambda batch: batch.targs if batch.number else batch.losses, "same type"),
        (lambda batch: (batch.targs,) * (batch.number + 1), "same parts"),
        (Fold(lambda state, batch: state.append(1), []), "next state"),
        (TopK(4), "Lower `k`"),
        (F1Score(), "ReduceMetrics"),
        (accuracy, "ReduceMetrics"),
        ("some/folder", "ToDisk"),
        ([], "at least one"),
        ([Count()] * 2, "only once"),
    ],
)
def test_mistakes_are_named(reducer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        points().get_preds_streamed(reducer=reducer)


def test_bad_arguments():
    for make in (
        lambda: TopK(0),
        lambda: TopLosses(-1),
        ReduceMetrics,
        lambda: points().get_preds_streamed(on_skip=""),
    ):
        with pytest.raises(ValueError):
            make()
    for make in (lambda: TopK(1.5), lambda: ReduceMetrics("accuracy"), lambda: TorchMetric(accuracy)):
        with pytest.raises(TypeError):
            make()


@pytest.mark.linux
def test_a_large_result_is_a_writable_mapped_file_that_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    learn = points()
    wide = learn.get_preds_streamed(reducer=lambda batch: batch.losses[:, None].expand(-1, 200_000))
    assert str(tmp_path) in open("/proc/self/maps").read()  # noqa: SIM115
    assert list(tmp_path.iterdir()) == []
    assert_same(wide.neg_()[:, -1], -learn.get_preds(with_loss=True)[2])


@pytest.mark.parametrize("make", [vision, segmentation])
def test_top_k_and_top_losses(make):
    learn = make()
    preds, _, losses = learn.get_preds(with_loss=True)
    results = learn.get_preds_streamed(reducer=[TopK(2), TopLosses(5), TopLosses(99, largest=False)])
    assert_same(results, [tuple(preds.topk(2, 1)), tuple(losses.topk(5)), tuple(losses.sort())])


@pytest.mark.parametrize(
    "make", [vision, segmentation, language_model, lambda: points(loss_func=nn.CrossEntropyLoss())]
)
def test_confusion_counts(make):
    learn = make()
    preds, targs = learn.get_preds(reorder=False)
    axis = getattr(learn.loss_func, "axis", 1)
    expected = confusion_matrix(targs.flatten(), preds.argmax(axis).flatten(), labels=range(preds.shape[axis]))
    assert np.array_equal(learn.get_preds_streamed(reducer=ConfusionCounts), expected)


def test_confusion_counts_of_one_logit_and_of_ignored_targets():
    learn = points(nn.Linear(4, 1), BCEWithLogitsLossFlat())
    dl = [(x, y.clamp(max=1)) for x, y in learn.dls.valid]
    _, targs, decoded = learn.get_preds(dl=dl, with_decoded=True)
    assert np.array_equal(learn.get_preds_streamed(dl=dl, reducer=ConfusionCounts()), confusion_matrix(targs, decoded))
    counts = points(loss_func=CrossEntropyLossFlat(ignore_index=2)).get_preds_streamed(reducer=ConfusionCounts())
    assert (
        np.array_equal(counts[:2], points().get_preds_streamed(reducer=ConfusionCounts())[:2]) and not counts[2].any()
    )


@pytest.mark.parametrize("make", [multi_label, regression])
def test_confusion_counts_refuse_what_has_no_classes(make):
    with pytest.raises(ValueError, match="one predicted class"):
        make().get_preds_streamed(reducer=ConfusionCounts())


@pytest.mark.parametrize(
    "make, stock, counting",
    [
        (vision, F1Score(average="macro"), MulticlassF1Score(3)),
        (multi_label, F1ScoreMulti(), MultilabelF1Score(3)),
        (regression, R2Score(), tm.R2Score()),
        (segmentation, DiceMulti(), MulticlassF1Score(3)),
        (language_model, F1Score(average="micro"), None),
    ],
)
def test_torchmetrics_give_fastais_numbers(make, stock, counting):
    learn = make()
    counting = MulticlassAccuracy(len(learn.dls.vocab), average="micro") if counting is None else counting
    learn.metrics = [stock, TorchMetric(counting)]
    _, expected, in_learner = learn.validate()
    [streamed] = learn.get_preds_streamed(reducer=ReduceMetrics(counting)).values()
    assert streamed == in_learner == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "make, metrics", [(multi_label, [accuracy_multi]), (segmentation, [foreground_acc, DiceMulti])]
)
def test_fastai_metrics_equal_validate(make, metrics):
    learn = make()
    learn.metrics = metrics * 2
    scores = learn.get_preds_streamed(reducer=ReduceMetrics(learn.metrics))
    assert list(scores.values()) == pytest.approx(learn.validate()[1:], rel=1e-6)
    assert {learn.metrics[0].name, f"{learn.metrics[0].name}_2"} <= scores.keys()


def test_a_sum_keeps_counting_beyond_float32():
    values = iter([2.0**26] + [1.0] * 22)
    metric = ReduceMetrics(lambda pred, targ: torch.tensor(next(values)))
    [mean] = points().get_preds_streamed(dl=points_dl(bs=1), reducer=metric).values()
    assert round(mean * 23) == 2**26 + 22


@pytest.mark.parametrize("loss_func", [BCEWithLogitsLossFlat(), nn.BCEWithLogitsLoss()])
def test_logits_between_0_and_1_are_not_taken_for_probabilities(loss_func):
    learn = points(nn.Linear(1, 1), loss_func)
    learn.model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    dl = [(torch.tensor([[0.1], [0.2]]), torch.ones(2, 1))]
    assert learn.get_preds_streamed(dl=dl, reducer=ReduceMetrics(BinaryF1Score())) == {"binary_f1_score": 1.0}


@pytest.mark.filterwarnings("ignore:The metric")
def test_a_binary_metric_on_two_logits():
    learn = points(nn.Linear(4, 2))
    dl = [(x, y.clamp(max=1)) for x, y in learn.dls.valid]
    preds, targs = learn.get_preds(dl=dl)
    scores = learn.get_preds_streamed(dl=dl, reducer=ReduceMetrics(tm.MetricCollection({"auc": BinaryAUROC()})))
    assert scores["auc"] == pytest.approx(roc_auc_score(targs, preds[:, 1]))


def test_metrics_that_keep_every_batch_warn():
    for metric in F1Score(), MulticlassAUROC(3):
        with pytest.warns(UserWarning, match="keeps every batch"):
            ReduceMetrics(metric)
    with warnings.catch_warnings(action="error"):
        ReduceMetrics(accuracy, DiceMulti(), MulticlassAUROC(3, thresholds=50))


def test_a_learner_with_a_torchmetric_exports(tmp_path):
    learn = vision()
    learn.metrics = TorchMetric(MulticlassF1Score(3), "f1")
    learn.fit(1)
    learn.export(tmp_path / "export.pkl")
    assert load_learner(tmp_path / "export.pkl").validate(dl=learn.dls.valid) == learn.validate()
    assert "f1" in learn.recorder.metric_names
