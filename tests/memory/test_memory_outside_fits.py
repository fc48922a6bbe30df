"""The guard in predictions, and in the command that reads its log."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import Datasets, TfmdDL
from memory_learners import Numbers, WorkerBallast, ballast, limit_with_room, make_learner, report_of

from fastai_memsafe.all import MemoryBudgetError, MemoryGuard, ToDisk
from fastai_memsafe.base.sizes import MB
from fastai_memsafe.cli.report_command import diagnose
from fastai_memsafe.memory.explain.log_file import read_log
from fastai_memsafe.memory.measure.monitor import free_memory

RELEASED_LOG = Path(__file__).parents[1] / "fixtures" / "guard_log_v1.csv"


class Leak(Callback):
    def __init__(self, mb, seconds=0.03):
        self.mb, self.seconds, self.kept = mb, seconds, []

    def after_pred(self):
        self.kept.append(ballast(self.mb))
        time.sleep(self.seconds)


def predictor(path, *cbs, hook=None, workers=0, n=80):
    return make_learner(path, valid=TfmdDL(Numbers(n, hook), bs=4, num_workers=workers), cbs=cbs)


@pytest.mark.parametrize("method", ["validate", "get_preds", "get_preds_streamed"])
def test_a_given_limit_only_warns_in_predictions(tmp_path, method):
    learn = predictor(tmp_path, MemoryGuard(limit_with_room(20)), Leak(8))
    with pytest.warns(UserWarning, match="MemoryGuard: memory reached") as said:
        result = getattr(learn, method)()
    assert sum("MemoryGuard" in str(warning.message) for warning in said) == 1
    assert np.array_equal(result[0], getattr(predictor(tmp_path), method)()[0])


def test_get_preds_is_warned_after_one_batch_that_its_result_will_not_fit(tmp_path):
    widen = Callback(after_loss=lambda self: setattr(self.learn, "pred", torch.ones(4, MB // 4)))
    learn = predictor(tmp_path, MemoryGuard(limit_with_room(200)), widen, n=4000)
    with pytest.raises(UserWarning, match="about 3.9 GB.*get_preds_streamed"), warnings.catch_warnings():
        warnings.filterwarnings("error", "MemoryGuard")
        learn.get_preds()
    assert learn.iter == 0


@pytest.mark.parametrize("method", ["get_preds", "tta"])
def test_the_call_that_the_warning_gives_works_in_a_script_with_folds(tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    expected, results = [], []
    for fold in range(2):
        rows = Datasets(range(16 + fold), [[lambda i: torch.tensor([float(i)])]] * 2)
        learn = make_learner(tmp_path, valid=TfmdDL(rows, bs=4, num_workers=0), cbs=[MemoryGuard("10MB"), Leak(0)])
        with pytest.warns(UserWarning, match=f"in `{method}` at .* each call or fold a folder") as said:
            expected.append(getattr(learn, method)())
        call = re.search(r"call `(.*?)`", str(said.pop(UserWarning).message))[1].replace("'preds'", f"'preds{fold}'")
        results.append(eval(call, {"learn": learn.remove_cb(MemoryGuard), "ToDisk": ToDisk}))
    for (preds, targs), result in zip(expected, results, strict=True):
        assert np.allclose(result.preds, preds) and np.array_equal(result.targs, targs)


@pytest.mark.linux
def test_a_streamed_pass_sheds_workers_and_keeps_its_rows(tmp_path):
    learn = predictor(tmp_path, MemoryGuard(limit_with_room(300)), hook=WorkerBallast(100), workers=8)
    assert torch.equal(learn.get_preds_streamed()[0], predictor(tmp_path).get_preds()[0])
    assert "prediction workers 8 -> " in report_of(learn)
    assert learn.dls.valid.fake_l.num_workers == 8


def test_the_runners_limit_stops_a_streamed_pass_which_then_carries_on(tmp_path):
    guard = MemoryGuard()
    guard.default_to(limit_with_room(50), tmp_path / "memory.csv")
    with pytest.raises(MemoryBudgetError, match=r"(?s)`learn.leak.kept`.*resume=True"):
        predictor(tmp_path, guard, Leak(8), n=400).get_preds_streamed(reducer=ToDisk(tmp_path / "out"))
    counter = Leak(0, seconds=0)
    result = predictor(tmp_path, counter, n=400).get_preds_streamed(reducer=ToDisk(tmp_path / "out", resume=True))
    assert np.array_equal(result.preds, predictor(tmp_path, n=400).get_preds()[0])
    assert len(counter.kept) < 100  # batches, of which a few saved ones are predicted again to compare them
    assert "learn.leak.kept" in diagnose(tmp_path)


@pytest.mark.linux
def test_the_log_of_a_killed_job_gives_the_diagnosis(tmp_path):
    def job():
        torch.set_num_threads(1)
        kill = Callback(before_validate=lambda self: self.epoch == 3 and os.kill(os.getpid(), signal.SIGKILL))
        make_learner(tmp_path, cbs=[MemoryGuard(log="memory.csv"), Leak(4), kill]).fit(9)

    make_learner(tmp_path, cbs=[MemoryGuard(log="memory.csv")]).fit(1)
    free_memory()  # or the job would shrink by the garbage of other tests
    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with (tmp_path / "memory.csv").open("a") as log:
        log.write("12.5,0,3,1")
    text = " ".join(diagnose(tmp_path).split())
    assert "ends in epoch 3, after 12 training batches" in text and "1 earlier fit" in text
    assert "`learn.leak.kept`, a list in a `Leak`, grows by 56.0 MB an epoch" in text and "keeps rising" in text
    times = [sample.time for sample in read_log(tmp_path / "memory.csv").samples]
    assert times == sorted(times)


def test_predictions_in_a_log_are_not_called_a_fit(tmp_path):
    guard = MemoryGuard()
    guard.default_to(None, tmp_path / "memory.csv")  # only the runner's log has predictions
    learn = make_learner(tmp_path, cbs=[guard])
    for _ in range(2):
        learn.fit(1)
        learn.get_preds_streamed()
    text = " ".join(diagnose(tmp_path).split())
    assert "batches of predictions or validation" in text and "2 earlier fits, with a peak of" in text


def test_the_command_reads_a_released_log_and_draws_it_without_torch(tmp_path):
    code = "import sys; from fastai_memsafe.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "report", RELEASED_LOG, "--chart", tmp_path / "chart.png"]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "ends in epoch 4, after 5 validation batches, with 610 MB" in said and "Memory keeps rising" in said
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_notes_of_a_released_log_keep_their_kinds():
    log = RELEASED_LOG.with_name("guard_log_v1_stopped.csv")
    assert [(note.kind, note.cause) for note in read_log(log).notes] == [("shed", "shm")] * 2 + [("stop", "")]
    assert all(words in diagnose(log) for words in ("had to stop the job", "`learn.leak.kept`", "--shm-size"))


def test_what_is_no_log_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no log at"):
        diagnose(tmp_path)
    (tmp_path / "memory.csv").write_bytes(b"\x89PNG\r\n")
    with pytest.raises(ValueError, match="not a MemoryGuard log"):
        diagnose(tmp_path)
    (tmp_path / "memory.csv").write_text(RELEASED_LOG.read_text().splitlines()[0] + "\n")
    with pytest.raises(ValueError, match="no readings"):
        diagnose(tmp_path)
