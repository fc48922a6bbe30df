"""A healthy fit under the guard is stock fastai's fit, with three more columns."""

import gc
import multiprocessing
import pickle
import threading
import weakref

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from fastai.callback.all import (
    Callback,
    CancelTrainException,
    CancelValidException,
    CSVLogger,
    EarlyStoppingCallback,
    SaveModelCallback,
)
from fastai.data.core import TfmdDL
from fastai.learner import load_learner
from fastai.metrics import mae
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from memory_learners import Numbers, assert_same_fit, make_learner

from fastai_memsafe.checkpoints.callback import Checkpoints
from fastai_memsafe.memory.explain.history import LOG_COLUMNS
from fastai_memsafe.memory.guard import COLUMNS, MemoryGuard


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("adapt", [True, False])
def test_the_fit_is_stock_even_with_random_items_and_skips(tmp_path, workers, adapt):
    def fit(*cbs):
        learn = make_learner(tmp_path, Numbers(50, skip={3, 4, 20}, noise=1), workers, cbs, drop_last=True)
        learn.fit_one_cycle(2)
        return learn

    assert_same_fit(fit(MemoryGuard(min_workers=workers, max_workers=workers, adapt=adapt)), fit())


def test_the_table_gains_columns_and_the_records_do_not(tmp_path):
    learn = make_learner(tmp_path, workers=1, cbs=[MemoryGuard(max_workers=1), CSVLogger()], metrics=mae)
    learn.fit(2)
    table, history = learn.csv_logger.read_log(), learn.memory_guard.history
    assert list(table) == ["epoch", "train_loss", "valid_loss", "mae", *COLUMNS, "time"]
    assert table.peak_mem_mb.tolist() == (history.groupby("epoch").mem.max() / 2**20).round().tolist()
    assert table.workers.tolist() == [1, 1]
    assert table.data_wait_pct.between(0, 100).all()
    assert list(learn.recorder.values[-1]) == pytest.approx(table.iloc[-1, 1:4].tolist())
    assert len(learn.final_record) == 3
    assert learn.recorder.metric_names == ["epoch", "train_loss", "valid_loss", "mae", "time"]
    assert learn.recorder.log[1:-1] == learn.final_record


def test_columns_stay_under_their_names_when_validation_is_cancelled(tmp_path):
    class Skip(Callback):
        order = 60

        def before_validate(self):
            raise CancelValidException

    learn = make_learner(tmp_path, workers=1, cbs=[MemoryGuard(), CSVLogger(), Skip()], metrics=mae)
    learn.fit(1)
    assert learn.csv_logger.read_log().workers.tolist() == [1]
    assert len(learn.final_record) == 1
    assert learn.dl is None


def test_trackers_and_plots_keep_their_meaning(tmp_path):
    def fit(*cbs):
        trackers = [SaveModelCallback("mae", comp=lambda a, b: a < b), EarlyStoppingCallback(min_delta=9, patience=2)]
        learn = make_learner(tmp_path, cbs=[*cbs, *trackers], metrics=mae)
        learn.save_model.best, learn.save_model.reset_on_fit = float("inf"), False
        learn.fine_tune(5)
        return learn, learn.recorder.plot_loss(ax=plt.subplots()[1]).lines[1].get_ydata()

    (learn, curve), (stock, stock_curve) = fit(MemoryGuard()), fit()
    assert_same_fit(learn, stock)
    assert learn.epoch == 2
    assert learn.save_model.best == stock.save_model.best
    assert list(curve) == list(stock_curve)
    assert learn.memory_guard.history.fit.unique().tolist() == [0, 1]


def test_lr_find_gives_the_same_suggestion(tmp_path):
    found = [
        make_learner(tmp_path, workers=1, cbs=cbs).lr_find(show_plot=False)
        for cbs in ([MemoryGuard(max_workers=1)], [])
    ]
    assert found[0] == found[1]


def test_outside_a_fit_the_guard_changes_nothing(tmp_path):
    learn = make_learner(tmp_path, cbs=[MemoryGuard("1MB", min_workers=2, log="log.csv")], metrics=mae)
    stock = make_learner(tmp_path, metrics=mae)
    assert list(learn.validate()) == list(stock.validate())
    assert all(map(torch.equal, learn.get_preds(), stock.get_preds()))
    assert learn.recorder.metric_names == stock.recorder.metric_names
    assert learn.memory_guard.history.empty
    assert learn.dls.valid.fake_l.num_workers == 0
    assert not (tmp_path / "log.csv").exists()


def test_predictions_inside_a_fit_are_left_alone(tmp_path):
    class Predict(Callback):
        order = 70

        def after_epoch(self):
            self.learn.get_preds(inner=True)

    learn = make_learner(tmp_path, cbs=[MemoryGuard(), Predict()])
    learn.fit(2)
    assert [done.last.training for done in learn.memory_guard._history.passes] == [True, False] * 2


def test_the_guard_of_one_fit_leaves_its_report_and_nothing_in_the_learner(tmp_path):
    learn = make_learner(tmp_path)
    assert not hasattr(learn, "memory_guard")
    learn.fit(1, cbs=MemoryGuard())
    assert learn.memory_guard.report().startswith("Peak memory")
    learn.remove_cb(learn.seen).export()
    assert b"fastai_memsafe" not in (tmp_path / "export.pkl").read_bytes()
    alive = weakref.ref(learn)
    del learn
    gc.collect()
    assert alive() is None


def test_two_guards_are_one(tmp_path):
    first, second = MemoryGuard("3GB", log="log.csv"), MemoryGuard("4GB", min_workers=1)
    learn = make_learner(tmp_path, cbs=[first, CSVLogger()])
    learn.fit(1, cbs=second)
    assert list(learn.csv_logger.read_log()) == ["epoch", "train_loss", "valid_loss", *COLUMNS, "time"]
    assert learn.memory_guard is first and first.report() == second.report()
    log = pd.read_csv(tmp_path / "log.csv")
    assert log.limit.max() <= 3 * 2**30 and log.workers.max() == 1


def test_an_export_holds_neither_the_guard_nor_checkpoints(tmp_path):
    learn = make_learner(tmp_path, cbs=[MemoryGuard("64GB"), Checkpoints()])
    learn.fit(1)
    cbs = list(learn.remove_cb(learn.seen).cbs)
    learn.export()
    assert b"fastai_memsafe" not in (tmp_path / "export.pkl").read_bytes()
    assert torch.equal(load_learner(tmp_path / "export.pkl").get_preds(dl=learn.dls.valid)[0], learn.get_preds()[0])
    assert list(learn.cbs) == cbs and learn.checkpoints in cbs and not learn.memory_guard.history.empty
    assert pickle.dumps(MemoryGuard()).count(b"fastai_memsafe") == 1  # one import path to keep for good


def test_a_tabular_export_holds_nothing_of_workers_that_the_guard_added(tmp_path):
    frame = pd.DataFrame({"kind": list("abcd") * 4, "y": list("xy") * 8})
    dls = TabularDataLoaders.from_df(frame, tmp_path, [Categorify], ["kind"], [], "y", bs=4, num_workers=0)
    learn = tabular_learner(dls, layers=[4], cbs=[MemoryGuard(min_workers=1), Checkpoints()])
    learn.fit(1)
    learn.export()
    assert b"fastai_memsafe" not in (tmp_path / "export.pkl").read_bytes()
    assert torch.equal(load_learner(tmp_path / "export.pkl").predict(frame.iloc[0])[2], learn.predict(frame.iloc[0])[2])


@pytest.mark.parametrize("error", [CancelTrainException, KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_fit_leaves_nothing_running(tmp_path, error):
    class Interrupt(Callback):
        def after_batch(self):
            if self.training and self.iter == 2:
                raise error("now")

    children = multiprocessing.active_children()
    learn = make_learner(tmp_path, workers=2, cbs=[MemoryGuard()])
    try:
        learn.fit(1, cbs=Interrupt())
    except (KeyboardInterrupt, ZeroDivisionError):
        assert type(learn.dl) is TfmdDL
    assert set(multiprocessing.active_children()) <= set(children)
    assert "MemoryGuard" not in [thread.name for thread in threading.enumerate()]
    learn.fit(1)
    assert len(learn.seen.batches) == 3 + 12


def test_callbacks_see_the_real_loader(tmp_path):
    class Look(Callback):
        order = -20

        def before_batch(self):
            assert self.dl is (self.dls.train if self.training else self.dls.valid)
            assert self.n_iter == len(self.dl)

    learn = make_learner(tmp_path, cbs=[MemoryGuard(), Look()])
    learn.fit(1)
    assert len(learn.seen.batches) == 12


def test_the_log_is_written_as_the_fit_goes_and_appended_to(tmp_path):
    class Peek(Callback):
        def after_batch(self):
            assert len(pd.read_csv(tmp_path / "logs/memory.csv"))

    learn = make_learner(tmp_path, cbs=[MemoryGuard(log="logs/memory.csv", min_workers=1), Peek()])
    learn.fit(1)
    learn.fit(1)
    log = pd.read_csv(tmp_path / "logs/memory.csv")
    assert tuple(log) == LOG_COLUMNS
    samples = log[log.note.isna()].drop(columns="note").reset_index(drop=True)
    pd.testing.assert_frame_equal(samples, learn.memory_guard.history)
    assert "workers 0 -> 1" in log.note.dropna().iloc[0]


def test_the_log_refuses_another_file(tmp_path):
    (tmp_path / "history.csv").write_text("epoch,train_loss\n")
    with pytest.raises(FileExistsError, match="not a MemoryGuard log"):
        make_learner(tmp_path, cbs=[MemoryGuard(log="history.csv")]).fit(1)
    assert (tmp_path / "history.csv").read_text() == "epoch,train_loss\n"


def test_a_log_that_cannot_be_written_does_not_end_the_fit(tmp_path):
    class Remove(Callback):
        def before_epoch(self):
            (tmp_path / "logs").rename(tmp_path / "moved")

    learn = make_learner(tmp_path, cbs=[MemoryGuard(log="logs/memory.csv"), Remove()])
    with pytest.warns(UserWarning, match="stops writing"):
        learn.fit(1)
    assert len(learn.seen.batches) == 12


def test_the_plot_shows_the_history(tmp_path):
    learn = make_learner(tmp_path, cbs=[MemoryGuard(min_workers=1)])
    with pytest.raises(ValueError, match="nothing to plot"):
        learn.memory_guard.plot()
    learn.fit(2)
    memory, workers, wait = learn.memory_guard.plot().axes
    labels = [text.get_text() for text in memory.get_legend().get_texts()]
    assert labels[:2] == ["main process", "workers"] and labels[2].startswith("limit") and "workers tuned" in labels
    assert pd.Series(workers.lines[0].get_ydata()).max() >= 1
    assert wait.get_ylabel() == "data wait" and "new fit" not in labels
    learn.fit(1)
    assert "new fit" in [text.get_text() for text in learn.memory_guard.plot().axes[0].get_legend().get_texts()]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"limit": "lots"}, "not a size"),
        ({"limit": 8}, "Add a unit"),
        ({"limit": 0.8}, "not a size"),
        ({"min_workers": -1}, "min_workers"),
        ({"max_workers": 1.5}, "max_workers"),
        ({"min_workers": 3, "max_workers": 2}, "below"),
        ({"stall_after": 0}, "stall_after"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MemoryGuard(**options)


def test_a_log_needs_a_name():
    with pytest.raises(TypeError, match="name of a CSV file"):
        MemoryGuard(log=True)


def test_lazy_layers_train_as_in_stock(tmp_path):
    def fit(*cbs):
        learn = make_learner(tmp_path, cbs=cbs)
        learn.model = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.LazyBatchNorm1d(), torch.nn.LazyLinear(1))
        learn.fit(2)
        return learn

    assert_same_fit(fit(MemoryGuard()), fit())
