"""Growth is traced to its holder, whatever holds it and whatever it consists of.

The search sees the whole process, with all that other tests have left in it, so `make test` runs this file alone.
"""

import ctypes
import functools
import linecache
import re
import time
from collections import deque

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import TfmdDL
from fastcore.foundation import L
from memory_learners import Numbers, WorkerBallast, ballast, limit_with_room, make_learner, report_of
from PIL import Image
from torch.utils.checkpoint import checkpoint

from fastai_memsafe.base.sizes import KB, MB
from fastai_memsafe.identity.settings import syntax_of
from fastai_memsafe.memory.epoch_end import MemoryBudgetError
from fastai_memsafe.memory.explain.history import History, Sample
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.memory.leaks import growth_watch
from fastai_memsafe.memory.leaks.census import Roots, take_census
from fastai_memsafe.memory.leaks.installed import Libraries
from fastai_memsafe.memory.leaks.suspects import find_suspects
from fastai_memsafe.memory.measure.monitor import free_memory
from fastai_memsafe.memory.measure.processes import make_probe

KEPT = []


@pytest.fixture(autouse=True)
def _clear(monkeypatch):
    monkeypatch.setattr(growth_watch, "FREE_SECONDS", 600)  # so that a busy machine cuts no search short
    free_memory()  # or a leak first fills the room that the other tests' garbage leaves, and the process does not grow
    yield
    KEPT.clear()


def suspects_after(grow, times=8, libraries=None, **named):
    for _ in range(2):
        grow()
    before = take_census(Roots(named), libraries)
    for _ in range(times):
        grow()
    return find_suspects(before, take_census(Roots(named), libraries), least=MB)


class Record:
    __slots__ = ("data",)

    def __init__(self):
        self.data = ballast(1)


PAYLOADS = {  # Each holds 1 MB
    "tensor": lambda: torch.ones(MB // 4),
    "slice of a tensor": lambda: torch.ones(MB // 4)[:2].detach(),
    "tensor as an array": lambda: torch.ones(MB // 4).numpy()[:2],
    "graph": lambda: torch.ones(MB // 4).mul(torch.ones(1, requires_grad=True)).sum(),
    "slice of an array": lambda: np.ones(MB, np.uint8)[:2],
    "frame": lambda: pd.DataFrame({"x": np.ones(MB // 8)}),
    "frame of text": lambda: pd.DataFrame({"x": [f"{i:04}" * 1024 for i in range(256)]}),
    "image": lambda: Image.new("RGB", (512, 512)),
    "numbers": lambda: [i + 0.5 for i in range(MB // 32)],
    "object": Record,
}


@pytest.mark.parametrize("name", PAYLOADS)
def test_any_payload_is_sized(name):
    [suspect] = suspects_after(lambda: KEPT.append({"entry": PAYLOADS[name]()}))
    assert suspect.holder.name == f"{__name__}.KEPT"
    assert suspect.growth == pytest.approx(8 * MB, rel=0.1)


class Registry:
    entries = {}


@functools.cache
def load(key):
    return ballast(1)


def make_hook():
    outputs = deque()
    return lambda: outputs.append(ballast(1))


def test_any_holder_is_named():
    hook, model, state = make_hook(), torch.nn.Sequential(torch.nn.ReLU()), {"valid": L(), "all": torch.ones(0)}
    model[0].seen = set()

    def grow():
        hook()
        load(object())
        Registry.entries[len(Registry.entries)] = ballast(1)
        model[0].seen.add(Record())
        state["valid"].append(ballast(1))
        state["all"] = torch.cat([state["all"], torch.ones(MB // 4)])

    found = {suspect.holder.name for suspect in suspects_after(grow, hook=hook, model=model, state=state)}
    load.cache_clear(), Registry.entries.clear()
    in_module = {f"{__name__}.{name}" for name in ("make_hook.<locals>.outputs", "load", "Registry.entries")}
    assert found == {"model[0].seen", "state['valid']", "state['all']", *in_module}


def test_open_figures_are_found_in_their_library():
    plt.close(plt.figure())
    [suspect] = suspects_after(plt.figure, times=3, libraries=Libraries())
    plt.close("all")
    assert suspect.holder.name.endswith("Gcf.figs") and suspect.holder.tag == "figure"


def test_what_the_package_fills_is_not_blamed(monkeypatch):
    monkeypatch.setattr(pd, "alias", linecache.cache, raising=False)
    syntax_of.cache_clear(), linecache.clearcache()
    libraries = Libraries()
    assert syntax_of(pd.DataFrame.dot.__code__) and linecache.cache
    for name, container, _ in libraries.grown():
        assert container is not linecache.cache and not name.startswith(("fastai_memsafe", "inspect"))


def test_a_long_list_is_sampled_and_what_its_entries_share_counts_once():
    table = torch.ones(MB)
    roots = Roots({"rows": [(table[i], bytes(KB) + b"%d" % i) for i in range(20_000)]})
    census = take_census(roots, budget=20_000)
    assert census.complete and 24 * MB < census.holders["rows"].size < 36 * MB
    assert not take_census(roots, budget=100).complete


def test_a_census_runs_no_code_of_the_objects():
    calls = []
    hooks = ("__getattribute__", "__len__", "__iter__", "__getitem__", "__sizeof__", "__repr__", "__bool__", "items")
    spies = {name: lambda *args, name=name: calls.append(name) for name in hooks}
    spies["__class__"] = spies["__dict__"] = property(lambda self: calls.append("property"))
    objects = [type("Spy", (base,), spies)() for base in (object, list, dict, set, deque, tuple, str)]
    loss = checkpoint(
        lambda x: calls.append("forward") or x.exp(), torch.ones(9, requires_grad=True), use_reentrant=False
    )
    numbers = iter(range(3))
    calls.clear()
    take_census(Roots({"named": objects, "unnamed": deque([list(objects), loss, numbers])}))
    assert not calls and next(numbers) == 0


class Keep(Callback):
    def __init__(self, mb, training):
        self.mb, self.in_training = mb, training

    def after_batch(self):
        if self.training == self.in_training:
            KEPT.append(np.ones(self.mb * MB, np.uint8))


def test_a_leak_is_reported_with_its_rate_and_its_pass(tmp_path):
    valid = TfmdDL(Numbers(40), bs=4, num_workers=0)
    learn = make_learner(tmp_path, Numbers(16), valid=valid, cbs=[MemoryGuard(), Keep(5, training=False)])
    learn.fit(4)
    assert f"`{__name__}.KEPT`, a list, grows by 50.0 MB an epoch, in validation only." in report_of(learn)


def test_a_leak_that_reaches_the_limit_in_the_first_epoch_is_named(tmp_path):
    learn = make_learner(tmp_path, Numbers(4000), cbs=[MemoryGuard(limit_with_room(150)), Keep(4, training=True)])
    with pytest.raises(MemoryBudgetError, match=r"epoch 0(?s:.*)KEPT`, a list, grows by 4.0 MB a batch"):
        learn.fit(1)


@pytest.mark.parametrize("last_step", ["examine", "conclude"])
def test_a_small_finding_does_not_end_the_search(last_step):
    "The search begins as training ends, so it first sees only the little that validation keeps."
    history, small = History(), [ballast(1)]
    at = Sample._make([0] * len(Sample._fields))._replace(limit=2**40)
    watch = growth_watch.GrowthWatch(make_probe(), history, lambda: Roots({"small": small, "kept": KEPT}))

    def run(name, batches, holder, size, examine=False):
        for _ in range(batches):
            holder.append(np.ones(size, np.uint8))
            if watch.count_batch(name) and examine:
                watch.examine(at)

    run("training", 4, KEPT, 8 * MB)
    watch.search(at)
    run("validation", 4, small, MB // 2)
    watch.reach(at, "validation end")
    assert growth_watch.holders_in(history) == {"small"}
    run("training", 24, KEPT, 8 * MB, examine=last_step == "examine")
    if last_step == "conclude":
        watch.conclude(at, 28 * 8 * MB)
    assert "grows by 8.0 MB a batch" in history.findings["leak", "kept"].problem
    assert last_step == "conclude" or "a batch, in training only" in history.findings["leak", "kept"].problem


def test_a_cache_that_fills_once_is_no_leak(tmp_path):
    cache = {}
    learn = make_learner(tmp_path, Numbers(240, lambda i: i in cache or cache.update({i: ballast(1)})))
    learn.fit(3, cbs=MemoryGuard(log="log.csv"))
    assert "Memory looks healthy" in report_of(learn)
    assert re.search("(?s)found leak.*withdrawn leak", (tmp_path / "log.csv").read_text())


@pytest.mark.linux  # needs workers that are forked
def test_a_leak_in_the_workers_is_named(tmp_path):
    pause = Callback(after_step=lambda self: time.sleep(0.03))
    learn = make_learner(tmp_path, Numbers(200, WorkerBallast(1, leak=True)), 1, [MemoryGuard(max_workers=1), pause])
    learn.fit(1)
    name = "`learn.dls.train.dataset.hook.kept`, a list in a `WorkerBallast`"
    assert f"{name}, grows by 4.0 MB a batch in the workers" in report_of(learn)


@pytest.fixture
def malloc():
    "Allocates and fills a block as a C library would. `malloc.free` frees one."
    libc, blocks = ctypes.CDLL(None), set()
    libc.malloc.restype = ctypes.c_void_p

    def allocate(size, filled=True):
        blocks.add(block := libc.malloc(size))
        return ctypes.memset(block, 1, size * filled)

    allocate.free = lambda block: blocks.remove(block) or libc.free(ctypes.c_void_p(block))
    yield allocate
    for block in list(blocks):
        allocate.free(block)


@pytest.mark.linux
def test_native_growth_is_called_that(tmp_path, malloc):
    learn = make_learner(tmp_path, cbs=[MemoryGuard(), Callback(after_step=lambda self: malloc(6 * MB))])
    learn.fit(4)
    assert re.search("no Python object holds it. It is native memory.*memray", report_of(learn))


@pytest.mark.linux
def test_a_fragmented_heap_is_trimmed_and_is_no_leak(tmp_path, malloc, monkeypatch):
    blocks = [malloc(120 * KB, filled=False) for _ in range(12_000)][::2]

    def fragment(self):
        "Uses and frees blocks that lie between others, so the C library keeps them."
        for _ in range(50):
            malloc.free(ctypes.memset(blocks.pop(), 1, 120 * KB))

    monkeypatch.setattr(growth_watch, "TIME_SHARE", 1)
    learn = make_learner(tmp_path, Numbers(480), cbs=[MemoryGuard(), Callback(after_step=fragment)])
    learn.fit(1)
    memory = learn.memory_guard.history.main_mem
    assert memory.max() - memory.iloc[0] < 250 * MB
    assert "The heap fragments" in report_of(learn) and "native" not in report_of(learn)


def test_a_healthy_fit_is_never_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(growth_watch, "take_census", lambda *args: pytest.fail("a census was taken"))
    learn = make_learner(tmp_path, Numbers(200), cbs=[MemoryGuard()])
    learn.fit(4)
    assert "Memory looks healthy" in report_of(learn)
