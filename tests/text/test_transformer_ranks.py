"""The transformer loaders under `distrib_ctx`, on real gloo processes."""

import multiprocessing
import os
import pickle

import fastai.distributed  # noqa: F401
import pytest
import torch
from fastai.text.all import Callback, CancelFitException, F1Score, GradientAccumulation, Perplexity, accuracy
from torch.nn.functional import cross_entropy
from transformer_samples import bert, learner, loaders

pytestmark = pytest.mark.posix
TASKS = ["causal", "masked", "classify"]


class Rows(Callback):
    def before_fit(self):
        self.seen = []

    def before_batch(self):
        if self.training:
            self.seen += map(tuple, self.x["input_ids"].tolist())


class FirstGradient(Callback):
    order = 100
    batches = ()

    def after_loss(self):
        self.batches += ((self.x, self.y),)

    def before_step(self):
        self.gradient = torch.cat([p.grad.flatten() for p in self.model.parameters()])
        raise CancelFitException


def steady_bert():
    return bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def make(task, folder):
    metrics = [accuracy, F1Score(average="micro") if task == "classify" else Perplexity()]
    return learner(loaders(task, bs=3, store=folder / task), metrics=metrics)


def run_rank(rank, folder):
    torch.set_num_threads(1)
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    local = {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true", "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in (ranks | local).items()})
    torch.distributed.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    results = {}
    for task in TASKS:
        learn, rows = make(task, folder), Rows()
        with learn.distrib_ctx(sync_bn=False):
            scores = list(learn.validate())
            learn.fit(1, cbs=rows)
        results[task] = scores, rows.seen, torch.cat([p.flatten() for p in learn.model.parameters()]).tolist()
    learn, first = learner(loaders("masked", bs=3, store=folder / "masked"), steady_bert()), FirstGradient()
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(1, cbs=[GradientAccumulation(6), first])
    results["step"] = first.batches, first.gradient
    (folder / f"{rank}.pkl").write_bytes(pickle.dumps(results))


def test_two_ranks_share_the_rows_and_validate_as_one_process(tmp_path):
    alone = {task: list(make(task, tmp_path).validate()) for task in TASKS}
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank, tmp_path)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        process.kill()
    first, second = (pickle.loads((tmp_path / f"{rank}.pkl").read_bytes()) for rank in range(2))
    for task in TASKS:
        (scores, rows, weights), (other_scores, other_rows, other_weights) = first[task], second[task]
        assert scores == other_scores == pytest.approx(alone[task], rel=1e-5)
        assert len(rows) == len(other_rows) > 0 and not set(rows) & set(other_rows) and weights == other_weights

    model, batches = steady_bert(), [*first["step"][0], *second["step"][0]]
    logits, targets = torch.cat([model(**x).logits for x, _ in batches]), torch.cat([y for _, y in batches])
    cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    torch.testing.assert_close(first["step"][1], torch.cat([p.grad.flatten() for p in model.parameters()]))
