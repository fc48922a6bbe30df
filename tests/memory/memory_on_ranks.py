"""The jobs of `test_memory_ranks.py`, on 2 and on 3 ranks: `python memory_on_ranks.py FOLDER`."""

import contextlib
import io
import json
import multiprocessing
import os
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from fastai.distributed import DistributedDL
from fastai.text.all import Callback, CrossEntropyLossFlat, DataLoaders, Learner, TensorText, set_seed
from memory_learners import InWorker, Numbers, Seen, die, make_learner, write_tree
from torch import nn

import fastai_memsafe.memory.fit_state
from fastai_memsafe.base.limits import Machine
from fastai_memsafe.memory.epoch_end import MemoryBudgetError
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.text.rnn.language_model import LazyLMDataLoader


def broadcast(self, idxs, rank):
    "fastai's own sends the order through the GPU."
    idxs = torch.tensor(idxs)
    dist.broadcast(idxs, rank)
    return idxs.tolist()


def numbers(folder, *cbs, hook=None):
    return make_learner(folder, Numbers(48, hook), 2, cbs, shuffle=False)


def language_model(folder, *cbs):
    set_seed(0)
    texts = [TensorText(range(start, start + 10)) for start in range(0, 200, 10)]
    dls = DataLoaders(*(LazyLMDataLoader(texts, bs=2, seq_len=4, shuffle=True, num_workers=n) for n in (2, 0)))
    return Learner(dls, nn.Embedding(200, 200), CrossEntropyLossFlat(), path=folder, cbs=[Seen(), *cbs])


def kill_a_worker(self):
    if (self.epoch, self.iter) == (0, 0):
        multiprocessing.active_children()[0].kill()


def fit(learn):
    error = None
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with learn.distrib_ctx(sync_bn=False):
                learn.fit_one_cycle(2)
        except MemoryBudgetError as stop:
            error = [str(stop), stop.checkpoint.exists()]
    return {
        "fit": [learn.seen.batches, [p.tolist() for p in learn.model.parameters()]],
        "said": [line for line in printed.getvalue().splitlines() if line.startswith("MemoryGuard")],
        "warned": [str(warning.message) for warning in warned if "MemoryGuard" in str(warning.message)],
        "error": error,
    }


def scenarios(folder, last):
    "The trouble is always the last rank's alone."
    results = {"stock": fit(numbers(folder)), "unguarded text": fit(language_model(folder))}
    guard = MemoryGuard(log=f"log-{dist.get_rank()}.csv")
    results["lost worker"] = fit(numbers(folder, guard, hook=InWorker(44, die, folder / "once") if last else None))
    results["text"] = fit(language_model(folder, MemoryGuard(), Callback(after_step=kill_a_worker if last else None)))
    results["given limit"] = fit(numbers(folder / "given", MemoryGuard("10MB" if last else None)))
    if last:
        root = write_tree(folder / "machine", {"proc/meminfo": "MemTotal: 8000000 kB\nMemAvailable: 1000 kB\n"})
        fastai_memsafe.memory.fit_state.Machine = partial(Machine, root)
    results["inferred limit"] = fit(numbers(folder / "inferred", MemoryGuard()))
    return results


def run_rank(rank, world, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), timedelta(seconds=120), world, rank)
    (folder / f"{rank}.json").write_text(json.dumps(scenarios(folder, rank == world - 1)))
    dist.destroy_process_group()


if __name__ == "__main__":
    DistributedDL._broadcast = broadcast
    for world in (2, 3):  # the ranks are forked, since importing takes longer than all that they do
        folder = Path(sys.argv[1], str(world))
        folder.mkdir()
        torch.multiprocessing.start_processes(run_rank, (world, folder), world, start_method="fork")
