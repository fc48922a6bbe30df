"""A fit that is run again gives what a fresh run would give, and repeats nothing that it need not."""

import os
import random
import shutil
import signal
import time
import uuid
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint_jobs import (
    TINY,
    UNSEEDED,
    At,
    Checkpoints,
    as_lists,
    ctrl_c,
    fa,
    forked,
    interrupted,
    names,
    new_process,
    outcome,
    send,
    tab,
    text,
    toy,
)
from torch import nn

from fastai_memsafe.all import LazyTextDataLoaders, MemoryGuard, TokenStore
from fastai_memsafe.checkpoints.finding import coming_fit, seeding
from fastai_memsafe.checkpoints.finding.observers import is_observer


class Script(NamedTuple):
    kind: str
    folds: int = 1
    fits: int = 1
    seed: int | None = 0  # `None` for no seed
    # The edits that change the result
    first_label: int = 0
    strength: float = 0.1  # Of a transform, or of the dropout
    activation: str = "relu"
    pretrained: float = 1.0
    smoothing: float = 0.0
    momentum: float = 0.9
    lr: float = 0.01
    clip: float = 1.0
    # Those that do not
    folder: str = "data"
    workers: int = 0
    watched: bool = False


CHANGES = {"first_label": 1, "strength": 0.3, "activation": "tanh", "pretrained": 2.0, "seed": 1}
CHANGES |= {"smoothing": 0.2, "momentum": 0.5, "lr": 0.02, "clip": 0.01}
HARMLESS = {"folder": "copy", "workers": 1, "watched": True}
N_ITEMS, EVERY = 12, 2


def activation(name):
    scope = {"nn": nn, "torch": torch, "__name__": "__main__"}
    exec(f"class Activation(nn.Module):\n def forward(self, x): return torch.{name}(x)  # {uuid.uuid4()}", scope)
    return scope["Activation"]()


def vision(script, root, labels, valid, **options):
    folder = root / script.folder
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(np.random.RandomState(0).randint(0, 255, (N_ITEMS, 10, 10, 3), np.uint8)):
        fa.Image.fromarray(pixels).save(folder / f"{number}.png")
    frame = pd.DataFrame({"file": [f"{i}.png" for i in range(N_ITEMS)], "label": labels, "valid": valid})
    transforms = {"item_tfms": fa.RandomResizedCrop(6), "batch_tfms": fa.Brightness(script.strength)}
    dls = fa.ImageDataLoaders.from_df(frame, folder, valid_col="valid", bs=4, **transforms, num_workers=script.workers)
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), activation(script.activation), nn.Flatten())
    return fa.Learner(dls, nn.Sequential(body, nn.Linear(64, 2)), **options), body[1].weight


def tabular(script, root, labels, valid, **options):
    frame = pd.DataFrame({"a": np.arange(N_ITEMS) / 3, "b": list("xyz") * 4, "y": labels})
    columns = {"cat_names": ["b"], "cont_names": ["a"], "y_names": "y", "y_block": tab.CategoryBlock()}
    splits = fa.MaskSplitter(valid)(frame)
    dls = tab.TabularPandas(frame, [tab.Categorify, tab.Normalize], splits=splits, **columns).dataloaders(bs=4)
    config = {"ps": script.strength, "act_cls": activation(script.activation)}
    learn = tab.tabular_learner(dls, [4], config=config, **options)
    return learn, learn.model.bn_cont.weight


def texts(script, root, labels, valid, **options):
    words = np.random.RandomState(0).choice(list("abcdefg"), (N_ITEMS, 6))
    frame = pd.DataFrame({"text": map(" ".join, words), "label": labels, "valid": valid})
    reading = {"text_col": "text", "label_col": "label", "valid_col": "valid", "tok_tfm": text.BaseTokenizer()}
    store = root / f"{script.folder}-{script.first_label}-{valid.argmax()}"
    dls = LazyTextDataLoaders.from_df(frame, store=store, **reading, n_workers=0, bs=4, num_workers=script.workers)
    config = text.awd_lstm_clas_config | TINY | {"n_layers": 1}
    learn = text.text_classifier_learner(
        dls, text.AWD_LSTM, config=config, pretrained=False, drop_mult=script.strength, lin_ftrs=[4], **options
    )
    learn.model[1].layers[0][3] = activation(script.activation)
    return learn, learn.model[1].layers[0][0].weight


class Logs(fa.Callback):
    def __init__(self, run):
        self.run_id, self.began = run, time.time()

    def after_epoch(self):
        print(self.run_id, self.epoch, time.time() - self.began)


def run_script(script, root, at, draw):
    "The result of each fit. Without a seed, `draw` stands for the system's entropy."
    new_process()
    root.mkdir(exist_ok=True)
    results = []
    for fold in range(script.folds):
        fa.set_seed(UNSEEDED + draw + 100 * fold if script.seed is None else script.seed)
        labels, valid = np.arange(N_ITEMS) % 2, np.arange(N_ITEMS) // 4 == 2 - fold
        labels[0] = script.first_label
        watchers = [Logs(uuid.uuid4().hex), MemoryGuard(), fa.CSVLogger()] * script.watched
        learn, pretrained = globals()[script.kind](
            *(script, root, labels, valid),
            path=root,
            loss_func=fa.CrossEntropyLossFlat(label_smoothing=script.smoothing),
            opt_func=fa.partial(fa.Adam, sqr_mom=script.momentum),
            metrics=[fa.accuracy] * script.watched,
            cbs=[Checkpoints(every=EVERY), at, fa.GradientClip(script.clip), *watchers],
        )
        pretrained.data.fill_(script.pretrained)
        for _ in range(script.fits):
            with learn.no_bar():
                learn.fit_one_cycle(2, script.lr, cbs=fa.SaveModelCallback())
            losses = [row[:2] for row in map(list, learn.recorder.values)]
            results.append(
                [as_lists(learn.model.state_dict()), as_lists(torch.load(root / "models/model.pth")), losses]
            )
    return results, at.counts[True]


def drawn(seed):
    "A script, the batch in which it is killed, and at most one edit. Every edit comes up for every 13 seeds."
    draws = random.Random(seed)
    script = Script(["vision", "tabular", "texts"][seed % 3], draws.randint(1, 2), draws.randint(1, 2))
    script = script._replace(seed=draws.choice([0, None]))
    name = [*CHANGES, *HARMLESS, None][seed % 13]
    n_batches = script.folds * script.fits * 4
    return script, draws.randint(3, n_batches + 1), {name: (CHANGES | HARMLESS)[name]} if name else {}


def check_second_run(seed, folder):
    script, kill_at, edit = drawn(seed)
    edited, is_same = script._replace(**edit), not edit.keys() & CHANGES.keys()
    fresh, n_batches = run_script(edited, folder / "fresh", At(), draw=1 if is_same else 2)
    first = forked(lambda: run_script(script, folder / "cut", At(kill_at, send("SIGKILL")), draw=1))
    second, n_trained = run_script(edited, folder / "cut", At(), draw=2)
    assert first == -signal.SIGKILL or kill_at > n_batches, first
    # Without a seed, a fold that the first run had not got far with has the second run's draws.
    n_begun = -(-max(kill_at - 1 - EVERY, 0) // (4 * script.fits)) * script.fits
    n_compared = n_begun if is_same and edited.seed is None else None
    assert second[:n_compared] == fresh[:n_compared]
    assert n_trained <= n_batches - kill_at + 1 + EVERY if is_same else n_trained == n_batches


@pytest.mark.linux
@pytest.mark.parametrize("seed", [*range(13), 16])
def test_a_second_run_equals_a_fresh_run_of_the_edited_script(tmp_path, seed):
    check_second_run(seed, tmp_path)


@pytest.mark.parametrize(
    ("options", "fit", "words"),
    [
        ({"width": 9}, (2, 0.01), "the model changed"),
        ({"bs": 4}, (2, 0.01), "the batch size was 8, and is now 4"),
        ({"seed": 1}, (2, 0.01), "the seed was 0, and is now 1"),
        ({}, (3, 0.01), "the number of epochs was 2, and is now 3"),
        ({}, (2, 0.02), "the schedule was a rate of up to 0.01, and is now a rate of up to 0.02"),
        ({"opt_func": fa.RAdam}, (2, 0.01), "the optimizer was adam, and is now radam"),
    ],
)
def test_another_fit_says_how_it_differs_and_harms_no_checkpoint(tmp_path, capsys, options, fit, words):
    interrupted(toy(tmp_path, Checkpoints(), ctrl_c(3)).fit_one_cycle, 2, 0.01)
    new_process()
    (learn := toy(tmp_path, Checkpoints(), **options)).fit_one_cycle(*fit)
    assert learn.train_iter == fit[0] * learn.n_iter * 3 and words in capsys.readouterr().out
    toy(tmp_path, Checkpoints(), at := At()).fit_one_cycle(2, 0.01)
    assert at.counts[True] == 9


def test_another_precision_is_another_fit(tmp_path):
    for mode in ("fp16", "bf16"):
        toy(tmp_path, Checkpoints(), at := At(), fa.MixedPrecision(mode)).fit(1)
        assert at.counts[True] == 6


def test_a_file_that_a_transform_opens_is_replayed(tmp_path):
    def shift(item):
        return item[0] + float((tmp_path / "shift.txt").read_text()), item[1]

    counts = []
    for content in "112":
        (tmp_path / "shift.txt").write_text(content)
        toy(tmp_path, Checkpoints(), at := At(), after_item=shift).fit(1)
        counts.append(at.counts[True])
    assert counts == [6, 0, 6]


def test_the_files_and_the_environment_that_a_callback_reads_count(tmp_path, monkeypatch):
    def sets_the_rate(self):
        self.opt.set_hyper("lr", float((self.path / "rate.txt").read_text()) * float(os.environ["SCALE"]))

    counts = []
    for rate, scale in ["11", "11", "21", "22"]:
        (tmp_path / "rate.txt").write_text(f"0.0{rate}")
        monkeypatch.setenv("SCALE", scale)
        toy(tmp_path, Checkpoints(), at := At(), fa.Callback(before_epoch=sets_the_rate)).fit(1)
        counts.append(at.counts[True])
    assert counts == [6, 0, 6, 6]


def seeds_python():
    random.seed(1)


def seeds_numpy():
    np.random.seed(1)


@pytest.mark.parametrize("edit", [seeds_python, seeds_numpy, random.random, np.random.rand, lambda: torch.rand(1)])
def test_each_generators_seed_and_the_draws_before_a_fit_count(tmp_path, capsys, edit):
    def jitter(self):
        self.learn.xb = (self.x + random.random() + np.random.rand(),)

    def script(folder, before_fit):
        new_process()
        learn = toy(tmp_path / folder, Checkpoints(), at := At(), fa.Callback(before_batch=jitter))
        before_fit()
        learn.fit(1)
        return outcome(learn)["weights"], at.counts[True]

    first, fresh = script("run", fa.noop), script("fresh", edit)
    assert first != fresh and script("run", edit) == fresh and script("run", edit) == (fresh[0], 0)
    assert (
        "the seeding of" if edit in (seeds_python, seeds_numpy) else "the random numbers"
    ) in capsys.readouterr().out


def test_with_only_a_splitters_seed_draws_do_not_count_and_members_stay_apart(tmp_path):
    def script(members, n_draws):
        new_process()
        found = {}
        for member in members:
            learn = toy(tmp_path, Checkpoints(), at := At())
            random.seed(UNSEEDED + member)
            learn.dls.train.rng.seed(UNSEEDED + member)
            torch.rand(n_draws)
            learn.fit(1)
            found[member] = str(outcome(learn)["weights"]), at.counts[True]
        return found

    first, second = script([0], 1), script([1], 1)
    assert first[0][0] != second[1][0] and script([0], 2) == {0: (first[0][0], 0)}


def test_the_seed_of_a_lazy_loader_counts(tmp_path):
    store = TokenStore.from_ids([[2 + i % 5] * 9 for i in range(10)], tmp_path / "store", list("abcdefg"), key="1")
    counts = []
    for seed in (1, 1, 2):
        new_process()
        fa.set_seed(0)
        dls = LazyTextDataLoaders.from_store(store, seed=1, bs=2, seq_len=8, num_workers=0)
        dls.train.seed = seed
        fa.Learner(dls, nn.Embedding(7, 7), fa.CrossEntropyLossFlat(), path=tmp_path).fit(
            1, cbs=[Checkpoints(), at := At()]
        )
        counts.append(at.counts[True] > 0)
    assert counts == [True, False, True]


def scaled(args, gradient):
    return args.scale * gradient


def test_gradient_hooks_count_and_options_that_no_code_reads_do_not(tmp_path):
    counts = []
    for scale, out in [(1, "a"), (1, "b"), (2, "b")]:
        learn = toy(tmp_path, Checkpoints(), at := At())
        learn.model[0].weight.register_hook(fa.partial(scaled, Namespace(scale=scale, output_folder=out)))
        learn.fit(1)
        counts.append(at.counts[True])
    assert counts == [6, 0, 6]


def test_the_members_of_an_unseeded_ensemble_stay_apart_also_if_some_are_passed_over(tmp_path):
    def script(members, at, draw):
        new_process()
        found = {}
        for member in members:
            (learn := toy(tmp_path, Checkpoints(), at, seed=UNSEEDED + draw + member)).fit(1)
            found[member] = str(outcome(learn)["weights"])
        return found

    first = script([0, 1], At(), 0)
    second = script([1, 2], at := At(), 10)
    assert len({*first.values(), *second.values()}) == 3 and second[1] == first[1] and at.counts[True] == 6


def test_under_the_runners_seed_a_member_after_those_passed_over_is_no_twin(tmp_path, monkeypatch):
    def script(members):
        new_process()
        for member in members:
            (learn := toy(tmp_path, Checkpoints(), seed=7)).fit(1)
            return member, outcome(learn)["weights"]

    monkeypatch.setattr(coming_fit, "NOT_CHOSEN_SEEDS", {7})
    monkeypatch.setattr(seeding, "NOT_CHOSEN_SEEDS", {7})
    assert script([0])[1] != script([1])[1] == script([1])[1]


def labelled_files(root, tmp_path, valid, at, order=1):
    files = sorted(Path(tmp_path, root).glob("*.txt"))[::order]
    load = [lambda file: torch.tensor([float(file.stem) / 20]) + torch.rand(1)]
    splits = fa.FuncSplitter(lambda file: int(file.stem) in valid)(files)
    new_process()
    fa.set_seed(0)
    dls = fa.Datasets(files, [load, load], splits=splits).dataloaders(bs=4, num_workers=0, device="cpu")
    learn = fa.Learner(dls, nn.Linear(1, 1), fa.MSELossFlat(), path=tmp_path, cbs=[Checkpoints(), at])
    learn.fit(2)
    return as_lists(learn.model.state_dict())


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(20):
        (tmp_path / "data" / f"{number}.txt").touch()
    return tmp_path


def test_a_split_that_came_out_differently_is_refused_but_another_fold_is_not(files):
    interrupted(labelled_files, "data", files, {0, 1, 2, 3}, ctrl_c(1))
    with pytest.raises(ValueError, match=r"fit-0\.pt is an unfinished run of this fit, but the split came out"):
        labelled_files("data", files, {3, 4, 5, 6}, At())
    labelled_files("data", files, {4, 5, 6, 7}, At())
    (files / "checkpoints" / "fit-0.pt").unlink()
    labelled_files("data", files, {3, 4, 5, 6}, At())


def test_another_split_of_a_store_is_refused(tmp_path):
    def script(seed, at):
        new_process()
        fa.set_seed(0)
        store = TokenStore.from_ids([[2 + i % 5] * 9 for i in range(40)], tmp_path / "store", list("abcdefg"), key="1")
        dls = LazyTextDataLoaders.from_store(store, valid_pct=0.5, seed=seed, bs=2, seq_len=8, num_workers=0)
        fa.Learner(dls, nn.Embedding(7, 7), fa.CrossEntropyLossFlat(), path=tmp_path, cbs=[Checkpoints(), at]).fit(1)

    interrupted(script, 1, ctrl_c(2))
    with pytest.raises(ValueError, match="the split came out differently"):
        script(2, At())


def test_a_copy_that_lists_its_files_in_another_order_carries_on_exactly(files):
    expected = labelled_files("data", files, {0, 1, 2, 3}, At())
    shutil.rmtree(files / "checkpoints")
    interrupted(labelled_files, "data", files, {0, 1, 2, 3}, ctrl_c(2))
    shutil.copytree(files / "data", files / "copy", copy_function=shutil.copyfile)
    assert labelled_files("copy", files, {0, 1, 2, 3}, at := At(), order=-1) == expected and at.counts[True] == 6


def test_a_later_fit_is_known_by_its_lineage_if_the_earlier_one_gives_other_bits(tmp_path, monkeypatch):
    def script(at):
        new_process()
        toy(tmp_path, Checkpoints(), at).fine_tune(2)

    interrupted(script, ctrl_c(9))
    (tmp_path / "checkpoints" / "fit-0.pt").unlink()
    monkeypatch.setattr(torch.Tensor, "addcdiv_", lambda p, a, b, value: p.add_(a / b * value * 1.001), raising=False)
    script(at := At())
    assert at.counts[True] == 6 + 9


SHARED = {"weight": 1.0}


def changes_shared(self):
    SHARED["weight"] = self.epoch


def clamps(self):
    self.pred.data.clamp_(-1, 1)


def scales(self):
    loss = self.loss
    loss *= 2


def stops(self):
    raise fa.CancelFitException


def draws(self):
    print(torch.rand(1))


def passes_the_learner(self):
    print(self.learn)


def sets_the_rate(self):
    for group in self.opt.hypers:
        group["lr"] = 0


def sets_the_loss(self):
    self.learn.loss = 0


def reports(self):
    row = {"epoch": self.epoch, "weight": SHARED.get("weight")}
    row["lr"] = self.learn.opt.hypers[-1]["lr"]
    with open(self.path / "log.txt", "a") as file:
        file.write(f"{row} {self.smooth_loss.item()}")


@pytest.mark.parametrize(
    "event", [changes_shared, clamps, scales, stops, draws, passes_the_learner, sets_the_rate, sets_the_loss, reports]
)
def test_only_a_callback_that_cannot_affect_training_is_an_observer(event):
    assert is_observer(fa.Callback(after_loss=event), shared={id(SHARED)}) == (event is reports)


PREAMBLE = """
import sys; sys.path.insert(0, {folder!r})
from checkpoint_jobs import *
class Slow(fa.Callback):
    def after_step(self):
        print("step", flush=True)
        time.sleep(0.3 * (self.train_iter == 8))
"""
FIT = "learn = toy(Path('.'), Checkpoints(keep=2), Slow()); learn.fine_tune(2, {})\nprint(outcome(learn)['weights'])"


@pytest.mark.posix
def test_in_a_jupyter_kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    def cell(code, stop_at=None):
        "The number of batches that the cell trained, and its last line."
        lines = []

        def on_output(message):
            lines.extend(filter(None, message["content"].get("text", "").splitlines()))
            if lines.count("step") == stop_at and lines[-1] == "step" and "text" in message["content"]:
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=on_output, timeout=300)["content"]
        assert reply.get("ename") == (stop_at and "KeyboardInterrupt"), reply
        return lines.count("step"), lines[-1] if lines else ""

    def fresh(lr):
        (learn := toy(tmp_path / "fresh")).fine_tune(2, lr)
        return str(outcome(learn)["weights"])

    preamble = PREAMBLE.format(folder=str(Path(__file__).parent))
    manager, client = start_new_kernel(cwd=tmp_path, startup_timeout=300)
    try:
        cell(preamble)
        n_before, _ = cell(FIT.format(0.01), stop_at=15)
        assert cell(FIT.format(0.02)) == (18, fresh(0.02))
        assert cell(FIT.format(0.01) + "  # as it was") == (18 - n_before, fresh(0.01))
        manager.restart_kernel(now=True)
        client.wait_for_ready(300)
        cell(preamble)
        assert cell(FIT.format(0.01)) == (0, fresh(0.01))

        three = "for _ in range(3): learn.fit(2)"  # on the same learner, so each run of it trains on
        assert cell(three, stop_at=21)[0] + cell(three)[0] == 36
        assert [cell("learn.fit(1)")[0] for _ in range(6)] == [6] * 6
        assert len(names(tmp_path / "checkpoints")) == 2 * 2 + 3 + 2  # two runs of each cell, of which one failed
    finally:
        client.stop_channels()
        with suppress(RuntimeError):
            manager.shutdown_kernel(now=True)
