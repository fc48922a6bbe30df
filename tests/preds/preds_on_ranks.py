"""What each rank does in `test_preds_ranks.py`."""

import operator
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta

import fastai.distributed  # noqa: F401
import numpy as np
import preds_learners as learners
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.learner import Metric
from fastai.metrics import CorpusBLEUMetric, DiceMulti, F1Score, Perplexity, accuracy
from preds_learners import Batches, Points, points, points_dl
from torch.utils.data import DataLoader as TorchLoader
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

import fastai_memsafe.preds.tta  # noqa: F401
from fastai_memsafe.base.nests import map_leaves
from fastai_memsafe.base.ranks import all_gather, current_share
from fastai_memsafe.preds.interpret import StreamedInterpretation
from fastai_memsafe.preds.metrics import ReduceMetrics
from fastai_memsafe.preds.outputs.scratch import Spool
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_files import ToFiles
from fastai_memsafe.preds.outputs.to_table import ToTable
from fastai_memsafe.preds.outputs.to_tensors import TopK
from fastai_memsafe.preds.reducers import ConfusionCounts, Fold, Reducer, TopLosses

FIELDS = ("inputs", "preds", "targs", "losses")


def as_lists(value):
    if hasattr(value, "fields"):
        return map_leaves(as_lists, value.fields)
    return [np.array(row) for row in value] if hasattr(value, "offsets") else np.array(value)


def all_reducers(learn, folder, *metrics, **options):
    with warnings.catch_warnings(action="ignore"):
        scores = ReduceMetrics(
            *metrics or [accuracy, F1Score(average="macro"), MulticlassF1Score(3), MulticlassAUROC(3)]
        )
    count = Fold(lambda n, batch: n + len(batch), 0, merge=operator.add)
    reducers = [
        None,
        lambda b: b.inputs,
        TopK(2),
        TopLosses(3),
        ConfusionCounts(),
        scores,
        count,
        Fold(lambda worst, batch: max(worst or 0, batch.losses.max().item()), None, merge=max),
        ToDisk(folder, FIELDS),
    ]
    return map_leaves(as_lists, learn.get_preds_streamed(reducer=reducers, **options))


def results(folder):
    "What must not depend on the number of ranks."
    lm_metrics = accuracy, Perplexity(), CorpusBLEUMetric()
    return {
        "points": all_reducers(points(), folder / "points"),
        "workers": all_reducers(points(), folder / "workers", dl=points_dl(workers=1)),
        "one item": all_reducers(points(), folder / "one", accuracy, MulticlassF1Score(3), dl=points_dl(1)),
        "skips": all_reducers(points(), folder / "skips", dl=points_dl(skip=[1, 4, 5, 6, 7, 22]), on_skip="drop"),
        "pytorch": all_reducers(points(), folder / "pytorch", dl=TorchLoader(Points(), batch_size=4)),
        "stream": all_reducers(points(), folder / "stream", dl=iter(list(points_dl()))),
        "masks": all_reducers(learners.segmentation(), folder / "masks", DiceMulti()),
        "sorted": all_reducers(learners.text_classifier(), folder / "sorted"),
        "language model": all_reducers(learners.language_model(), folder / "lm", *lm_metrics),
        "two rows": all_reducers(learners.language_model(bs=2), folder / "lm2", *lm_metrics),
        "stored texts": all_reducers(learners.on_store(folder, is_lm=False), folder / "stored"),
        "stored corpus": all_reducers(learners.on_store(folder, is_lm=True), folder / "corpus", *lm_metrics),
        "tta": learners.vision().tta_streamed(n=2),
        "interpretation": StreamedInterpretation.from_learner(learners.vision()).top_losses(),
    }


def shares(learn):
    seen = Batches()
    rows = Fold(lambda rows, batch: rows + [batch.idxs.tolist()], [], merge=operator.add)
    return learn.get_preds_streamed(reducer=rows, cbs=seen), seen.numbers


class Unmergeable(Reducer):
    def update(self, batch):
        raise AssertionError("The pass began.")


class Unpicklable(ConfusionCounts):
    def __init__(self):
        self.lock = threading.Lock()


def refusals():
    rank, stateful, drifted = current_share().rank, points(), points()
    stateful.model.reset = lambda: None
    drifted.model[0].bias.data += rank
    calls = {
        "no merge": (points(), {"reducer": Unmergeable()}),
        "no pickle": (points(), {"reducer": Unpicklable()}),
        "fold": (points(), {"reducer": Fold(max, 0)}),
        "counted twice": (points(), {"reducer": Fold(lambda n, batch: n + len(batch), 10, merge=operator.add)}),
        "metric": (points(), {"reducer": ReduceMetrics(Metric())}),
        "shuffled": (points(), {"reducer": ConfusionCounts(), "dl": TorchLoader(Points(), shuffle=True)}),
        "stateful": (stateful, {}),
        "weights": (drifted, {}),
        "items": (points(), {"dl": points_dl(seed=rank)}),
        "streams": (points(), {"dl": list(points_dl(seed=rank))}),
        "skip": (points(), {"dl": points_dl(skip=[5])}),
    }
    outcomes = {}
    for name, (learn, options) in calls.items():
        seen = Batches()
        try:
            learn.get_preds_streamed(cbs=seen, **options)
        except (TypeError, ValueError) as error:
            outcomes[name] = str(error), seen.numbers
    return outcomes


def around_distrib_ctx(folder):
    learn = points()
    with learn.distrib_ctx(sync_bn=False):
        inside, cbs = all_reducers(learn, folder / "inside"), [type(cb).__name__ for cb in learn.cbs]
    return {"inside": inside, "after": all_reducers(learn, folder / "after"), "cbs": cbs}


class PredictInFit(Callback):
    remove_on_fetch = True

    def after_epoch(self):
        self.result = self.learn.get_preds_streamed(dl=self.dls.valid, reducer=[None, ConfusionCounts()])


def inside_a_shared_fit(folder):
    "Predictions on the loader that the fit has split among the ranks, and then on this rank alone."
    learn, callback = learners.on_store(folder, is_lm=False), PredictInFit()
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(1, cbs=callback)
    return callback.result, learn.get_preds_streamed(reducer=[None, ConfusionCounts()], shard=False)


def everything(folder):
    rank = current_share().rank
    return {
        "results": results(folder),
        "shares": (shares(points()), shares(learners.language_model())),
        "refusals": refusals(),
        "context": around_distrib_ctx(folder),
        "in a fit": inside_a_shared_fit(folder),
        "alone": points().get_preds_streamed(shard=False) if rank == 0 else None,
        "gathered": all_gather(rank),
    }


def die():
    time.sleep(0.5)  # the others finish their shares meanwhile
    os.kill(os.getpid(), signal.SIGKILL)


def as_files(batch):
    return [(f"{item}.npy", pred) for item, pred in zip(batch.items, batch.preds, strict=True)]


def outputs(folder, resume=False):
    return [
        ToDisk(folder / "disk", resume=resume),
        ToTable(folder / "table.csv", resume=resume),
        ToFiles(folder / "files", as_files, resume=resume),
    ]


def write_outputs(folder):
    "Returns the files that this rank opened for writing during the pass, and the results' errors."
    opened, watching = set(), []

    def note(event, args):
        if event == "open" and watching and args[2] & (os.O_WRONLY | os.O_RDWR):
            opened.add(str(args[0]))

    sys.addaudithook(note)
    cbs = Callback(before_validate=lambda _: watching.append(True), after_validate=lambda _: watching.clear())
    with warnings.catch_warnings(action="ignore"):
        results = points().get_preds_streamed(dl=points_dl(skip=[5]), reducer=outputs(folder), cbs=cbs, on_skip="drop")
    return opened, [len(result) for result in results]


def lose_a_journal(folder):
    "Rank 1's rows never reach the disk."
    if dist.get_rank() == 1:
        Spool.put = lambda *args: 0
    outcomes = []
    for output in outputs(folder):
        try:
            points().get_preds_streamed(reducer=output)
        except OSError as error:
            outcomes.append(str(error))
    return outcomes


def crash(folder):
    "Rank 1 dies in its second batch."
    points().get_preds_streamed(reducer=ToDisk(folder / "out"), cbs=Batches({1: die} if dist.get_rank() == 1 else {}))


def resume(folder):
    ran = {}
    for name in "out", "from_one":
        seen = Batches()
        points().get_preds_streamed(reducer=ToDisk(folder / name, resume=True), cbs=seen)
        ran[name] = seen.numbers
    return ran


def run_rank(scenario, rank, world, folder):
    "Join the others as a launcher would have us, and save what `scenario` returns."
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true")
    torch.set_num_threads(1)  # a forked process has none of its parent's threads
    meeting = (folder / f"{scenario.__name__}.meeting").as_uri()
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), world, rank)
    (folder / f"{scenario.__name__}-{rank}.pkl").write_bytes(pickle.dumps(scenario(folder)))
    dist.destroy_process_group()
