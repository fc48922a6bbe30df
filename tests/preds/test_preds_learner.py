"""A streamed pass hands the learner back as it found it, however the pass ends."""

import gc
import multiprocessing
import weakref
from copy import deepcopy

import psutil
import pytest
import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.hook import ActivationStats
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import TfmdDL
from fastai.metrics import F1Score
from preds_learners import Batches, Points, assert_same, language_model, points, points_dl, throw
from torch.utils.data import DataLoader as TorchLoader

import fastai_memsafe.preds.get_preds  # noqa: F401
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.reducers import Fold


def state_of(learn):
    return {
        "attributes": {name: id(value) for name, value in vars(learn).items()},
        "callbacks": [(id(cb), id(cb.learn), cb.run) for cb in learn.cbs],
        "recorder": deepcopy((learn.recorder.values, [loss.item() for loss in learn.recorder.losses])),
        "metric": len(learn.metrics[0].preds),
        "best": learn.save_model.best,
        "files": {path: path.read_bytes() for path in learn.path.rglob("*") if path.suffix in (".csv", ".pth")},
        "weights": {name: value.tolist() for name, value in learn.model.state_dict().items()},
        "modules": [(module.training, len(module._forward_hooks)) for module in learn.model.modules()],
        "locked": learn.lock.locked(),
        "reduction": learn.loss_func.reduction,
        "grad": torch.is_grad_enabled(),
        "children": set(multiprocessing.active_children()),
    }


@pytest.mark.parametrize("where", ["nowhere", "callback", "reducer", "model"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_nothing_changes(where, error, tmp_path):
    cbs = [CSVLogger(), SaveModelCallback(), ActivationStats()]
    learn = points(path=tmp_path, cbs=cbs, metrics=F1Score(average="macro"))
    learn.fit(2)
    learn.model.train()
    stop = throw(error("stop"))
    hook = learn.model[3].register_forward_hook(stop if where == "model" else lambda *_: None)
    before, extra = state_of(learn), Batches({2: stop} if where == "callback" else {})
    reducer = [ToDisk(tmp_path / "out"), stop if where == "reducer" else lambda batch: batch.losses]
    options = {"dl": points_dl(workers=2), "reducer": reducer, "layer": "0", "cbs": extra}
    if where == "nowhere":
        learn.get_preds_streamed(**options)
    else:
        with pytest.raises(error) as kept_as_a_notebook_would:  # noqa: F841
            learn.get_preds_streamed(**options)
    assert state_of(learn) == before
    assert extra.learn is None
    hook.remove()
    assert len(learn.get_preds_streamed(reducer=ToDisk(tmp_path / "out"))) == 23


class Broken(Points):
    def __getitem__(self, i):
        return 1 / 0 if i == 9 else super().__getitem__(i)


class OwnIteration(TfmdDL):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("loader", [TfmdDL, TorchLoader, OwnIteration])
def test_an_error_in_a_worker_leaves_no_worker(loader):
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError) as kept_as_a_notebook_would:  # noqa: F841
        points().get_preds_streamed(dl=loader(Broken(), batch_size=4, num_workers=2))
    assert set(multiprocessing.active_children()) == before


def test_no_batch_stays_behind():
    learn, alive = language_model(), []

    def watch(_, batch):
        alive.extend(map(weakref.ref, (batch.step.x, batch.step.pred, learn.rnn.raw_out)))
        return 0

    learn.get_preds_streamed(reducer=Fold(watch, 0))
    gc.collect()
    assert alive and not any(ref() is not None for ref in alive)


def test_kept_batches_stay_valid_and_hold_no_descriptors():
    learn, counts = points(), []

    def keep(batches, batch):
        counts.append(psutil.Process().num_fds())
        return [*batches, batch]

    batches = learn.get_preds_streamed(dl=points_dl(400, workers=2), reducer=Fold(keep, []))
    assert max(counts) - min(counts) < 20 < len(batches)
    fields = [[getattr(batch, name) for batch in batches] for name in ("inputs", "preds", "targs", "losses")]
    assert_same(
        [torch.cat(rows) for rows in fields], learn.get_preds(dl=points_dl(400), with_input=True, with_loss=True)
    )


def test_only_what_is_read_is_worked_out():
    learn = points(loss_func=lambda pred, targ: pred.sum())
    assert len(learn.get_preds_streamed(act=throw(AssertionError()), reducer=lambda batch: batch.targs)) == 23
    with pytest.raises(TypeError, match="reduction"):
        learn.get_preds_streamed(reducer=lambda batch: batch.losses)


class HalfOnCpu(MixedPrecision):
    def before_fit(self):
        self.autocast = torch.autocast("cpu", torch.bfloat16)


def test_mixed_precision_applies_and_ends_with_the_pass():
    learn = points(cbs=HalfOnCpu())
    preds, _ = learn.get_preds_streamed()
    assert torch.equal(preds, learn.get_preds()[0]) and not torch.equal(preds, points().get_preds()[0])
    assert learn.get_preds_streamed(layer="0")[0].dtype == torch.float32
    learn.model[3].register_forward_hook(throw(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        learn.get_preds_streamed()
    assert not torch.is_autocast_enabled("cpu")


class PredictEachEpoch(Callback):
    remove_on_fetch = True

    def after_epoch(self):
        with torch.random.fork_rng():
            self.latest = self.learn.get_preds_streamed()


def test_a_pass_inside_a_fit_does_not_disturb_it():
    plain = points()
    plain.fit_one_cycle(2)
    learn = points(cbs=PredictEachEpoch())
    learn.fit_one_cycle(2)
    assert learn.recorder.values == plain.recorder.values and learn.recorder.hps == plain.recorder.hps
    assert_same(learn.predict_each_epoch.latest, plain.get_preds())


def test_a_pass_inside_a_pass_raises_instead_of_hanging():
    learn = points()
    with pytest.raises(RuntimeError, match="remove_on_fetch"):
        learn.get_preds_streamed(reducer=lambda _: learn.get_preds_streamed())


def test_a_pass_that_a_callback_cuts_short_is_no_result():
    with pytest.raises(RuntimeError, match="before its last batch"):
        points().get_preds_streamed(cbs=Batches({2: throw(CancelValidException())}))


@pytest.mark.parametrize("dl, share", [(None, 0.5), (iter(list(points_dl())), None)])
def test_the_progress_bar(dl, share, monkeypatch):
    lines = []
    monkeypatch.setattr("fastai_memsafe.base.console.Progress._write_line", lambda _, *line: lines.append(line))
    learn = points()
    learn.get_preds_streamed()
    assert lines == []
    learn.add_cb(ProgressCallback()).get_preds_streamed(dl=dl)
    assert (lines[2][0], lines[2][2]) == (share, "3 batches predicted")
