"""A fit carries on with other ranks, and with `resume="adapt"` after a change."""

import runpy
import shutil
import signal
import sys
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoint_jobs import (
    At,
    Checkpoints,
    ctrl_c,
    fa,
    forked,
    interrupted,
    names,
    new_process,
    send,
    tab,
    toy,
)
from fastai.distributed import DistributedDL
from torch import nn

from fastai_memsafe.all import LazyTextDataLoaders, TokenStore
from fastai_memsafe.base.ranks import all_gather

sys.path.append(str(Path(__file__).parents[1] / "text"))


class Notes(fa.Callback):
    "Appends each trained item, as its epoch and the first number of its input, to a file that outlives a kill."

    def after_backward(self):
        rows = self.x["input_ids"] if isinstance(self.x, dict) else self.x
        with open(self.path / "seen.txt", "a") as file:
            file.write("".join(f"{self.epoch} {row.tolist()}\n" for row in rows))


def seen(path, epoch=0):
    return Counter(line for line in (path / "seen.txt").read_text().splitlines() if line.startswith(f"{epoch} "))


def once_each(path, n_items, epoch=0):
    return len(seen(path, epoch)) == seen(path, epoch).total() == n_items


def numbers(path, *cbs, bs=8, items=range(48), loader=fa.DataLoader, shuffle=True, **options):
    "A learner without dropout, in a new process."
    new_process()
    fa.set_seed(0)
    rows = [(torch.tensor([i / 48]), torch.tensor([i % 3.0])) for i in items]
    valid = [(torch.tensor([-i / 8]), torch.ones(1)) for i in range(1, 9)]
    dls = fa.DataLoaders(loader(rows, batch_size=bs, shuffle=shuffle), loader(valid, batch_size=bs), device="cpu")
    learn = fa.Learner(dls, nn.Linear(1, 1), fa.MSELossFlat(), path=path, cbs=[Notes(), *cbs], **options)
    learn.logger = fa.noop
    return learn.remove_cb(fa.ProgressCallback)


def adapt():
    return Checkpoints(resume="adapt")


@pytest.mark.parametrize(
    ("bs", "options"),
    [
        (4, {}),
        (5, {}),
        (16, {}),
        (5, {"loader": torch.utils.data.DataLoader, "shuffle": False}),
        (4, {"loader": torch.utils.data.DataLoader}),
    ],
)
def test_another_batch_size_finishes_the_epoch_with_the_items_not_yet_seen(tmp_path, capsys, bs, options):
    interrupted((first := numbers(tmp_path, Checkpoints(), ctrl_c(9), **options)).fit_one_cycle, 3)
    interrupted(numbers(tmp_path, adapt(), ctrl_c(1), bs=bs, **options).fit_one_cycle, 3)
    out = capsys.readouterr().out
    assert f"What changed: the batch size was 8, and is now {bs}. 0 of the 8 validation" in out
    assert "50% of the schedule is done" in out and (bs != 4 or "fit, carries on from epoch 1, batch 6." in out)
    (learn := numbers(tmp_path, Checkpoints(), At(), bs=bs, **options)).fit_one_cycle(3)
    assert all(once_each(tmp_path, 48, epoch) for epoch in range(3))
    assert learn.recorder.lrs[:9] == first.recorder.lrs and learn.pct_train == pytest.approx(1)
    assert learn.opt.state[learn.model.weight]["step"] == len(learn.recorder.lrs)


def test_more_epochs_keep_the_weights_and_the_share_of_the_schedule(tmp_path):
    (whole := numbers(tmp_path / "whole", Checkpoints(), At())).fit_one_cycle(2)
    interrupted((first := numbers(tmp_path, Checkpoints(), ctrl_c(8))).fit_one_cycle, 2)
    starts = []
    interrupted(numbers(tmp_path, adapt(), ctrl_c(5)).fit_one_cycle, 4)
    (learn := numbers(tmp_path, adapt(), At(1, lambda: starts.append(learn.train_iter)))).fit_one_cycle(4)
    rates = learn.recorder.lrs
    assert starts == [13] and len(rates) == 24 and rates[:9] == pytest.approx(whole.recorder.lrs[:9])
    assert rates[8:] == sorted(set(rates[8:]), reverse=True) and rates[-1] < rates[8] / 50
    assert learn.recorder.losses[8] == whole.recorder.losses[8] and first.recorder.values[0] in learn.recorder.values


def test_more_epochs_for_a_finished_fit_say_why_it_is_not_adapted(tmp_path, capsys):
    numbers(tmp_path, adapt()).fit(1)
    numbers(tmp_path, adapt()).fit(2)
    assert 'That fit has finished, and "adapt" carries on only an unfinished one' in capsys.readouterr().out


KEEP = """
ACTS, STEPS = {holder}, []
class Keep(Callback):
    def __init__(self):
        self.acts = []
    def after_step(self):
        ACTS.append({kept})
        self.acts.append({kept})
        {more}
class Count(Callback):
    def after_step(self):
        STEPS.append(len(ACTS))
"""


@pytest.mark.parametrize(
    ("cure", "more", "resume"),
    [
        ({"kept": "1.0"}, "len(STEPS)", True),
        ({"kept": "1.0"}, "self.learn.model.zero_grad()", "adapt"),
        ({"holder": "deque(maxlen=9)"}, "", True),
    ],
)
def test_a_cured_callback_gets_back_none_of_its_leak(tmp_path, cure, more, resume):
    def script(*cbs, holder="[]", kept="torch.ones(3)"):
        (file := tmp_path / f"script{len(list(tmp_path.glob('*.py')))}.py").write_text(
            KEEP.format(holder=holder, kept=kept, more=more)
        )
        scope = runpy.run_path(str(file), {"Callback": fa.Callback, "torch": torch, "deque": deque})
        return numbers(tmp_path, scope["Keep"](), scope["Count"](), *cbs), scope

    interrupted(script(Checkpoints(), ctrl_c(2))[0].fit, 1)
    learn, scope = script(Checkpoints(), ctrl_c(2))
    interrupted(learn.fit, 1)
    assert len(scope["ACTS"]) == len(learn.keep.acts) == 4
    learn, scope = script(Checkpoints(resume=resume), at := At(), **cure)
    learn.fit(1)
    assert at.counts[True] == len(scope["ACTS"]) == len(learn.keep.acts) == 2 and len(scope["STEPS"]) == 6


def test_a_changed_logger_does_not_cost_the_loss_its_count(tmp_path):
    def script(path, at, is_edited):
        steps = []

        def loss(pred, y):
            steps.append(1)
            return (pred - y).square().mean() * len(steps)

        class Logger(fa.Callback):
            def after_step(self):
                print(len(steps), self.width)

        (logger := Logger()).width = 1 + is_edited
        learn = numbers(path, Checkpoints(), at, logger)
        learn.loss_func = loss
        learn.fit(1)
        return learn.model.weight.item(), at.counts[True]

    expected, _ = script(tmp_path / "whole", At(), False)
    interrupted(script, tmp_path, ctrl_c(4), False)
    assert script(tmp_path, At(), True) == (expected, 2)


@pytest.mark.parametrize(("options", "steps"), [({"wd": 0.5}, 12), ({"opt_func": fa.RMSProp}, None)])
def test_new_hyper_parameters_apply_and_another_optimizer_begins_afresh(tmp_path, options, steps):
    interrupted(numbers(tmp_path, Checkpoints(), ctrl_c(8)).fit, 2, 0.1)
    (learn := numbers(tmp_path, adapt(), At(), **options)).fit(2, 0.02)
    assert learn.recorder.lrs == [0.1] * 8 + [0.02] * 4 and learn.opt.hypers[0]["wd"] == options.get("wd", 0)
    assert learn.opt.state[learn.model.weight].get("step") == steps


def images(root, *cbs, valid=None, is_new=True, drop_last=False):
    if is_new:
        new_process()
    fa.set_seed(0)
    files = sorted(root.glob("data/*/*.txt"))
    load, label = [lambda file: torch.tensor([float(file.read_text())])], [lambda file: torch.ones(1)]
    splitter = (
        fa.FuncSplitter(lambda file: int(file.read_text()) in valid) if valid else fa.RandomSplitter(0.25, seed=1)
    )
    dsets = fa.Datasets(files, [load, label], splits=splitter(files))
    dls = dsets.dataloaders(bs=4, drop_last=drop_last, num_workers=0, device="cpu")
    return fa.Learner(dls, nn.Linear(1, 1), fa.MSELossFlat(), path=root, cbs=[Notes(), *cbs])


@pytest.fixture
def files(tmp_path):
    "Each of two folders has the names 0.txt to 19.txt."
    for number in range(40):
        (file := tmp_path / "data" / "ab"[number % 2] / f"{number // 2}.txt").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(number))
    return tmp_path


def test_a_deleted_file_moves_the_split_and_the_leak_is_counted(files, capsys):
    def items(dataset):
        return {f"0 {x.tolist()}" for x, _ in dataset}

    interrupted(images(files, Checkpoints(), ctrl_c(4)).fit, 1)
    before = set(seen(files))
    (files / "data" / "a" / "1.txt").unlink()
    (learn := images(files, adapt(), At())).fit(1)
    n_leaked = len(before & items(learn.dls.valid_ds))
    assert n_leaked and f" {n_leaked} of the 9 validation items were trained on, so" in capsys.readouterr().out
    assert set(seen(files)) == before | items(learn.dls.train_ds) and max(seen(files).values()) == 1


def test_a_deleted_file_that_was_seen_costs_no_batch_of_the_others(files):
    interrupted(images(files, Checkpoints(), ctrl_c(3), valid=range(8), drop_last=True).fit, 1)
    number = int(float(next(iter(seen(files)))[3:-1]))
    (files / "data" / "ab"[number % 2] / f"{number // 2}.txt").unlink()
    images(files, adapt(), At(), valid=range(8), drop_last=True).fit(1)
    assert once_each(files, 32)


def test_the_refusal_of_another_split_names_a_remedy_that_works(files, capsys):
    interrupted(images(files, Checkpoints(), ctrl_c(10), valid=range(8)).fit, 2)
    with pytest.raises(ValueError, match=r'the split came out differently.*resume="adapt"'):
        images(files, Checkpoints(), At(), valid=range(5, 13)).fit(2)
    interrupted(images(files, adapt(), ctrl_c(1), valid=range(5, 13)).fit, 2)
    assert "5 of the 8 validation items were trained on" in capsys.readouterr().out
    images(files, adapt(), At(), valid=range(7, 15)).fit(2)
    assert "7 of the 8 validation items were trained on" in capsys.readouterr().out


def test_a_table_that_lost_a_row_is_matched_by_its_index(tmp_path, capsys):
    def script(frame, *cbs):
        new_process()
        fa.set_seed(0)
        splits = fa.MaskSplitter(frame.index >= 40)(frame)
        table = tab.TabularPandas(frame, [tab.Normalize], cont_names=["a"], y_names="y", splits=splits)
        notes = fa.Callback(after_backward=lambda cb: print("trained", *cb.y.flatten().tolist()))
        learn = tab.tabular_learner(
            table.dataloaders(bs=5, drop_last=False, dl_type=tab.TabDataLoader), [2], path=tmp_path, cbs=[notes, *cbs]
        )
        with learn.no_bar():
            learn.fit(1)

    frame = pd.DataFrame({"a": np.arange(50.0) ** 2, "y": np.arange(50.0)})
    interrupted(script, frame, Checkpoints(), ctrl_c(3))
    script(frame.drop(index=[3, 4]), adapt(), At())
    lines = [line[8:] for line in capsys.readouterr().out.splitlines() if line.startswith("trained ")]
    trained = Counter(float(word) for line in lines for word in line.split())
    assert set(trained) | {3, 4} == set(range(40)) and max(trained.values()) == 1


def test_the_message_of_a_run_without_it_can_still_be_followed(tmp_path, capsys):
    def script(*cbs, bs):
        new_process()
        toy(tmp_path, *cbs, bs=bs).fine_tune(2)

    interrupted(script, Checkpoints(), ctrl_c(15), bs=8)
    interrupted(script, Checkpoints(), ctrl_c(2), bs=4)
    assert 'fit-1.pt is unfinished. To keep its training, pass `resume="adapt"`' in capsys.readouterr().out
    for left in (6, 0):
        script(adapt(), at := At(), bs=4)
        assert at.counts[True] == left


def test_each_fold_keeps_its_own_weights_and_a_later_one_starts_afresh(files):
    def script(checkpoints, at, lr):
        found = []
        for fold in range(3):
            learn = images(files, checkpoints, at, valid=range(8 * fold, 8 * fold + 8), is_new=not fold)
            learn.fit(1, lr)
            found.append(learn.recorder.lrs)
        return found

    interrupted(script, Checkpoints(), ctrl_c(11), 0.1)
    assert script(adapt(), At(), 0.2) == [[0.1] * 8, [0.1] * 3 + [0.2] * 5, [0.2] * 8]


def test_the_same_learner_adapts_after_it_ran_out_of_memory(tmp_path):
    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    learn = numbers(tmp_path, checkpoints := Checkpoints(every=1), At(4, fail))
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    learn.dls.train.bs, checkpoints.resume = 4, "adapt"
    learn.fit(1)
    assert once_each(tmp_path, 48) and learn.train_iter == 3 + 6


def test_weights_that_do_not_fit_are_not_adapted(tmp_path, capsys):
    interrupted(toy(tmp_path, Checkpoints(), ctrl_c(3)).fit, 1)
    new_process()
    toy(tmp_path, adapt(), at := At(), width=9).fit(1)
    assert at.counts[True] == 6 and "its weights do not fit" in capsys.readouterr().out
    assert names(tmp_path / "checkpoints") == ["fit-0.pt", "fit-1.pt"]


class Scaled(fa.MixedPrecision):
    "A loss scaler on the CPU, which is off where a file says that there is no GPU."

    def before_fit(self):
        self.autocast, self.scales = torch.autocast("cpu", enabled=False), fa.L()
        self.learn.scaler = torch.amp.GradScaler("cpu", 1024, enabled=not (self.path / "no gpu").exists())


@pytest.mark.parametrize("gpu_first", [True, False])
def test_accumulated_gradients_get_the_loss_scale_of_the_new_machine(tmp_path, gpu_first):
    def learner(path, at, has_gpu):
        path.mkdir(exist_ok=True)
        (path / "no gpu").unlink(missing_ok=True) if has_gpu else (path / "no gpu").touch()
        return numbers(path, Checkpoints(), at, Scaled(), fa.GradientAccumulation(24), opt_func=fa.SGD)

    (whole := learner(tmp_path / "whole", At(), True)).fit(1, 0.1)
    interrupted(learner(tmp_path, ctrl_c(2), gpu_first).fit, 1, 0.1)
    (learn := learner(tmp_path, at := At(), not gpu_first)).fit(1, 0.1)
    assert at.counts[True] == 4 and torch.allclose(learn.model.weight, whole.model.weight)


def test_another_precision_drops_the_scaled_gradients(tmp_path):
    accumulate = fa.partial(fa.GradientAccumulation, 24)
    interrupted(numbers(tmp_path, Checkpoints(), ctrl_c(4), Scaled(), accumulate()).fit, 1)
    found = []
    at = At(1, lambda: found.append((learn.model.weight.grad, learn.gradient_accumulation.count)))
    (learn := numbers(tmp_path, adapt(), at, accumulate())).fit(1)
    assert found == [(None, 0)] and once_each(tmp_path, 48)


def transformer(path, *cbs, task, **options):
    import transformer_samples as samples

    new_process()
    fa.set_seed(0)
    tok = samples.bert_tokenizer()
    ids = np.random.RandomState(0).randint(5, len(tok), (40, 12))
    frame = pd.DataFrame({"text": tok.batch_decode(ids), "label": np.arange(40) % 2})
    columns = {"text_col": "text"} | ({"label_col": "label"} if task == "classify" else {})
    dls = samples.LazyTransformerDataLoaders.from_df(
        frame, tok=tok, task=task, store=path / "store", valid_pct=0.2, seed=1, n_workers=0, **columns, **options
    )
    model = samples.bert("ForSequenceClassification" if task == "classify" else "ForMaskedLM")
    return samples.learner(dls, model, path=path, cbs=[Notes(), *cbs])


def test_a_changed_max_len_is_named_and_can_be_adapted_to(tmp_path, capsys):
    interrupted(transformer(tmp_path, Checkpoints(), ctrl_c(2), task="classify", max_len=12, bs=4).fit, 1)
    interrupted(transformer(tmp_path, Checkpoints(), At(1, second_ctrl_c), task="classify", max_len=8, bs=2).fit, 1)
    out = capsys.readouterr().out
    assert "fit-0.pt, the length of the rows was max_len=12, and is now max_len=8" in out and "seed" not in out
    transformer(tmp_path, adapt(), At(), task="classify", max_len=8, bs=2).fit(1)
    beginnings = Counter(",".join(row.split(",")[:6]) for row in seen(tmp_path).elements())
    assert set(beginnings.values()) == {1} and len(beginnings) == 32


def second_ctrl_c():
    raise KeyboardInterrupt


def on_ranks(world, make, at, checkpoints=Checkpoints, epochs=1):
    "The weights after `make(world, *cbs)` has been fitted on `world` ranks, and how many batches that took."

    def script():
        DistributedDL._broadcast = lambda self, values, rank: all_gather(values)[rank]  # fastai's needs CUDA
        learn = make(world, checkpoints(), at)
        with learn.distrib_ctx(sync_bn=False):
            learn.fit_one_cycle(epochs, 0.1)
        return [p.tolist() for p in learn.model.parameters()], at.counts[True]

    return forked(script, world if world > 1 else None)


@pytest.mark.linux
def test_one_rank_and_two_take_the_same_steps(tmp_path):
    def make(path):
        return lambda world, *cbs: numbers(path, *cbs, fa.GradientAccumulation(16 // world), bs=8 // world)

    (tmp_path / "whole").mkdir()
    expected, _ = on_ranks(1, make(tmp_path / "whole"), At())
    assert on_ranks(1, make(tmp_path), At(1, send("SIGTERM"))) == -signal.SIGTERM
    assert on_ranks(2, make(tmp_path), At(2, send("SIGTERM"))) == -signal.SIGTERM
    weights, n_batches = on_ranks(1, make(tmp_path), At())
    assert n_batches == 3 and once_each(tmp_path, 48)
    np.testing.assert_allclose(list(map(np.ravel, weights)), list(map(np.ravel, expected)), rtol=1e-5)
    assert on_ranks(2, make(tmp_path), At()) == (weights, 0)


def lazy_windows(path, bs, cbs):
    fa.set_seed(0)
    store = TokenStore.from_ids(np.arange(800).reshape(20, 40), path / "store", [f"w{i}" for i in range(800)], key="1")
    dls = LazyTextDataLoaders.from_store(store, valid_pct=0.2, seed=1, bs=bs, seq_len=25, num_workers=0, device="cpu")
    return fa.Learner(dls, nn.Embedding(800, 800), fa.CrossEntropyLossFlat(), path=path, cbs=[Notes(), *cbs])


@pytest.mark.linux
@pytest.mark.parametrize("kind", ["stock", "windows", "classify", "masked"])
def test_two_ranks_leave_one_rank_each_other_item_once(tmp_path, kind):
    def make(world, *cbs):
        if kind == "stock":
            return numbers(tmp_path, *cbs, bs=8 // world)
        if kind == "windows":
            return lazy_windows(tmp_path, 4 // world, cbs)
        return transformer(tmp_path, *cbs, task=kind, max_len=14, bs=4 // world)

    train = make(1).dls.train
    assert on_ranks(2, make, At(2, send("SIGTERM"))) == -signal.SIGTERM
    assert on_ranks(1, make, At())[1] == len(train) - 2
    assert once_each(tmp_path, len(train) * train.bs)


@pytest.mark.linux
def test_more_ranks_with_the_same_batch_size_are_another_fit_that_can_be_adapted_to(tmp_path):
    def make(world, *cbs):
        return numbers(tmp_path, *cbs, bs=4)

    assert on_ranks(1, make, At(2, send("SIGTERM"))) == -signal.SIGTERM
    shutil.copytree(tmp_path, tmp_path / "copy")
    assert on_ranks(2, make, At(), adapt)[1] == 5 and once_each(tmp_path, 48)
    assert on_ranks(2, lambda world, *cbs: numbers(tmp_path / "copy", *cbs, bs=4), At())[1] == 6
