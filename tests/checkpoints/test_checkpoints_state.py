"""What a resumed or skipped fit gives back, and what the folder keeps."""

import random
import shutil
from collections import Counter, defaultdict
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoint_jobs import (
    UNSEEDED,
    At,
    Checkpoints,
    as_lists,
    ctrl_c,
    fa,
    interrupted,
    names,
    new_process,
    outcome,
    toy,
)
from torch.optim.swa_utils import AveragedModel

from fastai_memsafe.identity.hashing import digest


class Meter:
    def __init__(self):
        self.total = 0


class InModule(fa.Callback):
    def before_fit(self):
        self.kept = AveragedModel(self.model)

    def after_step(self):
        self.kept.update_parameters(self.model)


class MadeWithTheModel(fa.Callback):
    def __init__(self, model):
        self.kept, self.live, self.anchor = deepcopy(model), list(model.parameters()), deepcopy(model)

    def after_step(self):
        for mean, p, first in zip(self.kept.parameters(), self.live, self.anchor.parameters(), strict=True):
            mean.data.lerp_(p.data, 0.1)
            p.data.lerp_(first.data, 0.01)


class Assorted(fa.Callback):
    def __init__(self):
        self.kept = {"seen": Counter(), "by epoch": defaultdict(list), "rng": np.random.default_rng(0)}

    def before_epoch(self):
        self.kept["meter"], self.kept["copy"] = Meter(), deepcopy(self.model).requires_grad_(False)

    def after_step(self):
        self.kept["seen"].update(self.y.tolist())
        self.kept["by epoch"][self.epoch].append(self.kept["rng"].random())
        self.kept["meter"].total += self.loss.item()
        self.model[2].p *= 0.9
        self.learn.n_steps = getattr(self.learn, "n_steps", 0) + 1


@pytest.mark.parametrize("make", [lambda model: InModule(), MadeWithTheModel, lambda model: Assorted()])
@pytest.mark.parametrize("stop", [(9, True), (3, False), None])
def test_what_a_callback_changes_comes_back(tmp_path, make, stop):
    def script(path, at, seed=UNSEEDED):
        new_process()
        learn = toy(path, Checkpoints(), at, seed=seed)
        learn.fit(3, cbs=(cb := make(learn.model)))
        kept = cb.kept if isinstance(cb.kept, dict) else {"copy": cb.kept}
        plain = {**kept, "copy": as_lists(kept["copy"].state_dict()), "meter": vars(kept.get("meter", Meter()))}
        return outcome(learn), digest(plain), learn.model[2].p, vars(learn).get("n_steps")

    expected = script(tmp_path / "whole", At())
    interrupted(script, tmp_path, ctrl_c(*stop)) if stop else script(tmp_path, At())
    assert script(tmp_path, at := At(), seed=UNSEEDED + 1) == expected
    assert at.counts[True] == {(9, True): 9, (3, False): 6, None: 0}[stop]


def test_an_object_that_cannot_come_back_holds_the_checkpoint_before_it(tmp_path):
    class Late(InModule):
        def before_fit(self):
            self.kept = None

        def after_step(self):
            if self.epoch:
                self.kept = self.kept or AveragedModel(self.model)
                super().after_step()

    def script(at):
        new_process()
        with pytest.warns(UserWarning, match=r"`Late\.kept` holds an object that is made during the fit"):
            toy(tmp_path, Checkpoints(every=1), at, late := Late()).fit(2)
        return as_lists(late.kept.state_dict())

    assert script(At()) == script(at := At()) and at.counts[True] == 6


class Noise(fa.Transform):
    def __init__(self):
        self.generators = np.random.default_rng(0), random.Random(1), torch.Generator().manual_seed(2)

    def encodes(self, x: torch.Tensor):
        numpy, python, of_torch = self.generators
        drawn = numpy.random() + python.random() + torch.rand(1, generator=of_torch) + torch.rand(1)
        return x + drawn if x.is_floating_point() else x


@pytest.mark.linux
@pytest.mark.parametrize("step", ["after_item", "after_batch"])
def test_generators_that_transforms_own_carry_on(tmp_path, step):
    def script(path, at, workers=0):
        new_process()
        learn = toy(path, Checkpoints(), at, workers=workers, loader=fa.partial(fa.TfmdDL, **{step: Noise()}))
        learn.fit(2)
        return outcome(learn)

    expected = script(tmp_path / "whole", At())
    interrupted(script, tmp_path, ctrl_c(4))
    assert script(tmp_path, at := At(), workers=2) == expected and at.counts[True] == 8


def test_each_skipped_fold_gets_its_own_best_model_table_and_log(tmp_path):
    def script(path, at):
        new_process()
        found = []
        for fold in range(2):
            learn = toy(path, Checkpoints(), at, seed=fold, metrics=fa.accuracy)
            learn.logger = found.append
            cbs = [fa.SaveModelCallback(), fa.EarlyStoppingCallback(min_delta=9), fa.CSVLogger()]
            learn.fit(5, 0.1, cbs=[*cbs, fa.CSVLogger("all.csv", append=True)])
            found += [outcome(learn.load("model", with_opt=False)), cbs[0].best, (path / "history.csv").read_text()]
        return found, (path / "all.csv").read_text()

    assert script(tmp_path, At()) == script(tmp_path, at := At()) and at.counts[True] == 0
    shutil.rmtree(tmp_path / "models")
    first = script(tmp_path, at)
    assert at.counts[True] == 0 and first[1].count("epoch") == 2


def test_a_skipped_fit_writes_its_pretrained_folder_again(tmp_path):
    class Pretrained(torch.nn.Sequential):
        def save_pretrained(self, save_directory):
            save_directory.mkdir(exist_ok=True)
            (save_directory / "weights.txt").write_text(str(as_lists(self.state_dict())))

    def script(seed, at):
        saves = fa.Callback(after_epoch=lambda cb: cb.model.save_pretrained(save_directory=cb.path / "best"))
        learn = toy(tmp_path, Checkpoints(), saves, at, seed=seed)
        learn.model = Pretrained(*learn.model)
        learn.fit(1)
        return (tmp_path / "best" / "weights.txt").read_text()

    assert script(1, At()) != script(2, At()) != script(1, at := At()) and at.counts[True] == 0


def test_a_new_metric_is_measured_for_a_skipped_fit_and_the_others_keep_their_columns(tmp_path):
    (fresh := toy(tmp_path, metrics=[fa.error_rate, fa.accuracy])).fit(2)
    toy(tmp_path, Checkpoints(), metrics=fa.accuracy).fit(2)
    (learn := toy(tmp_path, Checkpoints(), at := At(), metrics=[fa.error_rate, fa.accuracy])).fit(2)
    assert at.counts[True] == 0 and learn.recorder.values[1] == learn.final_record == fresh.recorder.values[1]
    assert np.isnan(learn.recorder.values[0][2]) and learn.recorder.values[0][3] == fresh.recorder.values[0][3]


def test_a_finished_fit_is_trained_again_for_a_new_collector_but_not_for_a_logger(tmp_path):
    class Collects(fa.Callback):
        def before_fit(self):
            self.found = []

        def after_epoch(self):
            self.found.append(float(self.smooth_loss))

    class Prints(fa.Callback):
        def after_epoch(self):
            print(self.epoch, self.recorder.values[-1])

    counts = []
    for cbs in ([], [Prints(), fa.CSVLogger()], [first := Collects()], [second := Collects()]):
        toy(tmp_path, Checkpoints(), at := At(), *cbs).fit(2)
        counts.append(at.counts[True])
    assert counts == [12, 0, 12, 0] and first.found == second.found and len(first.found) == 2


@pytest.mark.parametrize("name", ["fit-0.pt", ".memsafe-fits/0/record.json", ".memsafe-fits/0/*.copy"])
def test_zeroed_bytes_are_named_and_the_remedy_works(tmp_path, name):
    def script():
        (learn := toy(tmp_path, Checkpoints(), fa.SaveModelCallback(), width=512)).fit(1)
        return outcome(learn)

    expected = script()
    (tmp_path / "models" / "model.pth").unlink()
    file = next((tmp_path / "checkpoints").glob(name))
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = b"0" * 3000
    file.write_bytes(content)
    with pytest.raises(ValueError, match=f"{file.name}.* is damaged"):
        script()
    (tmp_path / "checkpoints" / "fit-0.pt").unlink()
    if name.endswith("json"):
        file.unlink()
    assert script() == expected


def test_files_of_the_users_are_left_alone(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    torch.save("mine", tmp_path / "checkpoints" / "fit-0.pt")
    toy(tmp_path, Checkpoints()).fit(1)
    torch.save("mine", tmp_path / "checkpoints" / "fit-1.pt")
    toy(tmp_path, Checkpoints(resume=False)).fit(1)
    assert [torch.load(file) == "mine" for file in sorted(tmp_path.glob("*/*.pt"))] == [True, True, False]


def test_finished_fits_give_way_when_the_disk_fills_and_are_then_trained_again(tmp_path, monkeypatch):
    def script(at):
        new_process()
        learn, found = toy(tmp_path, Checkpoints(), at), []
        for _ in range(4):
            learn.fit(1)
            found.append(outcome(learn))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1, free=1))
        expected = script(At())
    assert names(tmp_path / "checkpoints") == ["fit-3.pt"]
    assert script(at := At()) == expected and at.counts[True] == 18


def test_an_error_under_mixed_precision_leaves_autocast(tmp_path):
    class OnCPU(fa.MixedPrecision):
        def before_fit(self):
            super().before_fit()
            self.autocast = torch.autocast("cpu")

    learn = toy(tmp_path, Checkpoints(), OnCPU(), At(2, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        learn.fit(1)
    assert not torch.is_autocast_enabled("cpu")


class CFG:
    best = 9.0


STEP = 0


def test_a_callbacks_globals_and_files_come_back_fit_by_fit(tmp_path):
    def script(path, at, first_seed=0):
        global STEP
        path.mkdir(exist_ok=True)
        new_process()
        history, found = [], []

        class Keeps(fa.Callback):
            order = 60

            def after_step(self):
                global STEP
                STEP += 1
                self.opt.set_hyper("lr", STEP / 1000)

            def after_epoch(self):
                average.update_parameters(self.model)
                history.append(loss := self.recorder.values[-1][1])
                CFG.best = min(CFG.best, loss)
                np.save(self.path / "losses.npy", loss)

        for seed in (first_seed, 1):
            STEP, CFG.best, learn = 0, 9.0, toy(path, Checkpoints(), at, seed=seed)
            average = AveragedModel(learn.model)
            learn.fit(3, cbs=Keeps())
            found += [outcome(learn), as_lists(average.state_dict()), STEP, CFG.best, np.load(path / "losses.npy")]
        return found, history

    expected = script(tmp_path / "whole", At())
    interrupted(script, tmp_path, ctrl_c(27))
    assert script(tmp_path, at := At()) == expected and at.counts[True] == 9
    assert script(tmp_path, at := At(), first_seed=2) == script(tmp_path / "other", At(), first_seed=2)
    assert at.counts[True] == 18


def other_loss(self):
    if self.epoch == 1:
        self.learn.loss_func = fa.CrossEntropyLossFlat(label_smoothing=0.5)


def no_more_clipping(self):
    if self.epoch == 1:
        self.learn.remove_cb(fa.GradientClip)


def other_settings(self):
    if self.epoch == 1:
        self.gradient_clip.max_norm, self.loss_func.func.weight = 1.0, torch.arange(4.0)


@pytest.mark.parametrize(("change", "left"), [(other_loss, 6), (no_more_clipping, 3), (other_settings, 3)])
def test_what_a_callback_changed_in_an_earlier_epoch_still_holds(tmp_path, change, left):
    def script(path, at):
        new_process()
        learn = toy(path, Checkpoints(every=1), at, fa.GradientClip(0.01), fa.Callback(before_epoch=change))
        learn.fit(3)
        return outcome(learn), learn.validate()

    expected = script(tmp_path / "whole", At())
    interrupted(script, tmp_path, ctrl_c(15))
    assert script(tmp_path, at := At()) == expected and at.counts[True] == left
    assert script(tmp_path, At()) == expected
