"""Scripts and notebooks with several fits, other jobs, and callbacks with state."""

import shutil
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checkpoint_jobs import UNSEEDED, At, Checkpoints, ctrl_c, fa, interrupted, names, new_process, outcome, toy

from fastai_memsafe.all import MemoryGuard, pack_items
from fastai_memsafe.base.followed_fits import FollowsFits, leave_checkpoint
from fastai_memsafe.base.generators import CPU, get_generators, set_generators
from fastai_memsafe.checkpoints.state.plain import decode, encode
from fastai_memsafe.checkpoints.timer import Interval, parse_interval
from fastai_memsafe.loading.passes import coming_pass

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoints_v1"


def with_extras(learn):
    learn.fine_tune(2, 0.01, cbs=[fa.MixUp(), fa.CSVLogger()])


@pytest.mark.parametrize("same_learner", [True, False])
@pytest.mark.parametrize("step", [2, 6, 14])
def test_an_interrupted_cell_carries_on(tmp_path, step, same_learner):
    with_extras(whole := toy(tmp_path / "whole", Checkpoints()))
    expected = outcome(whole)
    learn = toy(tmp_path, Checkpoints(), at := ctrl_c(step))
    interrupted(with_extras, learn)
    learn = learn if same_learner else toy(tmp_path, Checkpoints(), at)
    with_extras(learn)
    assert (outcome(learn), at.counts[True]) == (expected, 18)


def test_a_cell_starts_from_the_same_weights_after_an_error_in_a_batch(tmp_path):
    with_extras(whole := toy(tmp_path / "whole", Checkpoints()))
    expected = outcome(whole)
    learn = toy(tmp_path, Checkpoints(), At(3, lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        with_extras(learn)
    with_extras(learn)
    assert outcome(learn) == expected


def test_a_skipped_fit_leaves_the_learner_as_it_was(tmp_path, capsys):
    def script():
        new_process()
        learn = toy(tmp_path, fa.EarlyStoppingCallback())
        learn.fit_one_cycle(2, cbs=Checkpoints())
        found = [learn.save("between").read_bytes(), learn.recorder.hps, learn.recorder.metric_names]
        return [*found, learn.early_stopping.best, learn.final_record, learn.get_preds()[0].tolist()]

    assert script() == script()
    assert capsys.readouterr().out.strip().endswith("fit-0.pt finished before, so it is skipped.")


def test_the_table_shows_the_earlier_epochs(tmp_path):
    tables = [[], [], []]
    for path, table, at in zip(["whole", "cut", "cut"], tables, [At(), ctrl_c(14), At()], strict=True):
        learn = toy(tmp_path / path, Checkpoints(), at)
        learn.logger = lambda row, table=table: table.append(list(row[:-1]))
        with suppress(KeyboardInterrupt):
            learn.fit(3)
    assert tables[2] == tables[0] and len(tables[0]) == 3


def test_lr_find_may_be_left_out_of_an_unseeded_script(tmp_path):
    learn = toy(tmp_path, Checkpoints(), ctrl_c(9), seed=UNSEEDED)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    interrupted(learn.fit, 1)
    new_process()
    toy(tmp_path, Checkpoints(), at := At(), seed=UNSEEDED + 1).fit(1)
    assert at.counts[True] == 3


def test_two_learners_share_a_folder(tmp_path):
    def script(at):
        new_process()
        learners = [toy(tmp_path, Checkpoints(), seed=seed) for seed in (1, 2)]
        for learn in learners:
            learn.fit(1, cbs=at)
        return [learn.recorder.values for learn in learners]

    interrupted(script, ctrl_c(8))
    first, second = script(at := At())
    assert at.counts[True] == 4 and first != second


def test_a_job_that_trained_nothing_is_replaced(tmp_path):
    with pytest.raises(ZeroDivisionError):
        toy(tmp_path, Checkpoints(), At(1, lambda: 1 / 0)).fit(1)
    new_process()
    (learn := toy(tmp_path, Checkpoints(), bs=4)).fit(1)
    assert learn.train_iter == 12 and len(names(tmp_path / "checkpoints")) == 1


class Average(fa.Callback):
    "Validates an average of the weights, by swapping it in."

    def before_fit(self):
        self.means = [p.detach().clone() for p in self.model.parameters()]

    def after_step(self):
        for mean, p in zip(self.means, self.model.parameters(), strict=True):
            mean.lerp_(p.detach(), 0.1)

    def before_validate(self):
        for i, p in enumerate(self.model.parameters()):
            p.data, self.means[i] = self.means[i], p.data

    after_validate = before_validate


class AverageWithStateDict(Average):
    def state_dict(self):
        return {"means": self.means}

    def load_state_dict(self, state):
        self.means = state["means"]


class Validates(fa.Callback):
    def after_step(self):
        if self.iter == 1:
            before = {name: getattr(self.learn, name) for name in ("dl", "n_iter", "training", "loss", "pred", "yb")}
            self.learn._do_epoch_validate()
            vars(self.learn).update(before)
            self.model.train()


@pytest.mark.parametrize("kind", [Average, AverageWithStateDict, Validates])
@pytest.mark.parametrize("stop", [(9, True), (3, False)])
def test_callbacks_of_the_users_carry_on(tmp_path, kind, stop):
    (whole := toy(tmp_path / "whole", kind())).fit(3)
    expected = outcome(whole)
    interrupted(toy(tmp_path, Checkpoints(), kind(), ctrl_c(*stop)).fit, 3)
    (learn := toy(tmp_path, Checkpoints(), kind())).fit(3)
    assert outcome(learn) == expected


def test_state_that_cannot_be_saved_is_refused_before_any_training(tmp_path):
    class Odd(At):
        def state_dict(self):
            return {"thing": object()}

    with pytest.raises(TypeError, match=r"`Odd\.state_dict` must return.*cannot hold a object"):
        toy(tmp_path, Checkpoints(), odd := Odd()).fit(1)
    assert odd.counts[True] == 0


def test_the_loss_scaler_carries_on(tmp_path):
    class OnCPU(fa.MixedPrecision):
        def before_fit(self):
            self.autocast, self.scales = torch.autocast("cpu"), fa.L()
            self.learn.scaler = torch.amp.GradScaler("cpu", growth_interval=4)

        def after_fit(self):
            self.learn.last_scale = self.scaler.get_scale()

    (whole := toy(tmp_path / "whole", OnCPU())).fit(2)
    interrupted(toy(tmp_path, Checkpoints(), OnCPU(), ctrl_c(7)).fit, 2)
    (learn := toy(tmp_path, Checkpoints(), OnCPU())).fit(2)
    assert learn.last_scale == whole.last_scale == 2.0**19
    assert learn.recorder.values == whole.recorder.values


def test_a_pytorch_optimizer_carries_on(tmp_path):
    options = {"opt_func": fa.partial(fa.OptimWrapper, opt=torch.optim.AdamW)}
    (whole := toy(tmp_path / "whole", **options)).fit_one_cycle(2)
    expected = outcome(whole)
    interrupted(toy(tmp_path, Checkpoints(), ctrl_c(7), **options).fit_one_cycle, 2)
    (learn := toy(tmp_path, Checkpoints(), **options)).fit_one_cycle(2)
    assert outcome(learn) == expected


def test_the_generator_of_a_gpu_is_saved(monkeypatch):
    gpu, restored = torch.device("cuda", 1), []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.tensor([device.index]))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.append((state.tolist(), device)))
    set_generators(decode(encode(get_generators(gpu)), CPU), gpu)
    assert restored == [([1], gpu)]


def test_resuming_loads_no_finished_batch(tmp_path):
    def learner(*cbs):
        return toy(tmp_path, Checkpoints(), *cbs, after_item=lambda item: loaded.append(item) or item)

    loaded = []
    interrupted(learner(ctrl_c(11)).fit, 2)
    counts = [len(loaded)]
    learner(At(1, lambda: counts.append(len(loaded)))).fit(2)
    assert counts[1] - counts[0] == 8 + 2 * (8 + 8 + 2)  # the batch, and the replayed samples


def test_the_user_is_told_once_how_a_pytorch_loader_is_resumed(tmp_path, capsys):
    options = {"loader": torch.utils.data.DataLoader}
    interrupted(toy(tmp_path, Checkpoints(), ctrl_c(9), **options).fine_tune, 2)
    assert capsys.readouterr().out.count("read from its start") == 1


class Stops(FollowsFits):
    "Stops a fit as the guard does: with a batch in hand."

    left = 0

    def before_train(self):
        coming_pass(self.learn).runner = self.batches

    def batches(self, current):
        for batch in current.open():
            self.left -= 1
            if self.left == 0:
                raise MemoryError(leave_checkpoint(self.learn))
            yield batch


def test_a_stop_without_the_callback_leaves_a_checkpoint_and_its_advice_works(tmp_path):
    def script(path, *cbs):
        new_process()
        learn = toy(path, *cbs)
        learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
        lr = float(learn.recorder.losses[-1]) / 100
        learn.fit(1, lr)
        learn.save("between", with_opt=False)
        learn.fit_one_cycle(2, lr)
        return outcome(learn)

    expected = script(tmp_path / "whole", Stops())
    assert not (tmp_path / "whole" / "models" / "memory_guard").exists()
    stops = Stops()
    stops.left = 21
    with pytest.raises(MemoryError, match=r"from epoch 1, batch 2, add `Checkpoints\('models/memory_guard'\)`"):
        script(tmp_path, stops)
    assert script(tmp_path, Checkpoints("models/memory_guard"), at := At()) == expected
    assert at.counts[True] == 6 + 4  # the first fit has no checkpoint


def test_a_fit_that_the_guard_stopped_adapts_to_a_smaller_batch(tmp_path):
    stops = Stops()
    stops.left = 9
    with pytest.raises(MemoryError, match='give it `resume="adapt"`'):
        toy(tmp_path, stops).fine_tune(1)
    new_process()
    toy(tmp_path, Checkpoints("models/memory_guard", resume="adapt"), at := At(), bs=4).fine_tune(1)
    assert at.counts[True] == 12 + 8


def test_an_export_predicts_and_writes_nothing(tmp_path):
    learn = toy(tmp_path, Checkpoints())
    learn.dls.new_empty = lambda: fa.DataLoaders(fa.DataLoader([], bs=1))
    learn.fit(1)
    learn.export()
    shutil.rmtree(tmp_path / "checkpoints")
    assert torch.equal(fa.load_learner(tmp_path / "export.pkl").get_preds(dl=learn.dls.valid)[0], learn.get_preds()[0])
    assert not (tmp_path / "checkpoints").exists()


def test_a_damaged_file_is_named_and_its_remedy_works(tmp_path):
    interrupted(toy(tmp_path, Checkpoints(), ctrl_c(3)).fit, 1)
    file = tmp_path / "checkpoints" / "fit-0.pt"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"fit-0\.pt is damaged"):
        toy(tmp_path, Checkpoints()).fit(1)
    file.unlink()
    toy(tmp_path, Checkpoints(), at := At()).fit(1)
    assert at.counts[True] == 6


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot keep checkpoints in"):
        toy(tmp_path, Checkpoints("file/run")).fit(1)


def released_script(path, *cbs):
    learn = toy(path, fa.GradientAccumulation(24), fa.EarlyStoppingCallback(patience=9), *cbs)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fine_tune(2, 0.01)
    return learn


def test_the_first_format_opens_without_unpickling_and_resumes(tmp_path, capsys):
    "The fixture is `released_script`, stopped after 20 batches."
    shutil.copytree(FIXTURE, tmp_path / "checkpoints")
    assert all("ranks" in torch.load(file, weights_only=True) for file in FIXTURE.glob("*.pt"))
    learn = released_script(tmp_path, Checkpoints(), at := At())
    assert at.counts[True] == 4 and capsys.readouterr().out.count("written by an earlier release") == 1
    new_process()
    assert outcome(released_script(tmp_path, Checkpoints(), at))["weights"] == outcome(learn)["weights"]
    assert at.counts[True] == 4 and "earlier release" not in capsys.readouterr().out
    torch.testing.assert_close(
        learn.model.state_dict(), released_script(tmp_path).model.state_dict(), atol=0.02, rtol=0
    )


def test_plain_data_comes_back_with_its_types():
    values = [
        np.float32(1.5),
        [np.float64(2)],
        fa.L(1, "a"),
        (None, b"x"),
        {(1, 2): {3}},
        Path("a"),
        [torch.tensor(1.0)],
    ]
    values += [np.arange(6).reshape(2, 3).T, np.empty((0, 2)), [], np.bool_(True), b"x" * 2**21]
    assert repr(decode(encode(values), CPU)) == repr(values)


def test_intervals():
    assert [parse_interval(text).seconds for text in ("30s", "10 min", "2H", timedelta(minutes=1))] == [
        30,
        600,
        7200,
        60,
    ]
    assert parse_interval(np.int64(5)) == Interval(batches=5)
    for bad in (0, "0s", "10", 2.5, "5ms", "soon", None):
        with pytest.raises(ValueError, match="is no interval"):
            Checkpoints(every=bad)


class Caching(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.loaded, self.by_position = torch.arange(8.0)[:, None], [None] * 8, {}

    def __len__(self):
        return 8

    def __getitem__(self, i):
        self.loaded[i] = self.by_position[i] = (self.rows[i], self.rows[i])
        return self.loaded[i]


def test_a_dataset_that_fills_a_cache_is_still_the_same(tmp_path):
    def script(at):
        new_process()
        fa.set_seed(0)
        dls = fa.DataLoaders(*(fa.DataLoader(Caching(), bs=2) for _ in range(2)), device="cpu")
        learn = fa.Learner(dls, torch.nn.Linear(1, 1), fa.MSELossFlat(), path=tmp_path, cbs=[Checkpoints(), at])
        learn.fit(1)
        learn.fit(1)

    interrupted(script, ctrl_c(5))
    script(at := At())
    assert at.counts[True] == 3


def test_a_fit_inside_a_fit_is_part_of_it(tmp_path):
    probe = At(2, lambda: toy(tmp_path, Checkpoints()).fit(1))
    toy(tmp_path, Checkpoints(), probe).fit(1)
    assert names(tmp_path / "checkpoints") == ["fit-0.pt"]


@pytest.mark.parametrize("as_frame", [False, True])
def test_packed_items_are_the_same_items(tmp_path, as_frame):
    def learner(at):
        files = [Path(f"images/{i}.png") for i in range(20)]
        items = fa.pd.DataFrame({"file": list(map(str, files))}) if as_frame else files
        load = [lambda item: torch.tensor([float(Path(item.file if as_frame else item).stem)])]
        dls = fa.Datasets(items, [load, load], splits=fa.EndSplitter()(items)).dataloaders(bs=4, num_workers=0)
        return fa.Learner(dls, torch.nn.Linear(1, 1), fa.MSELossFlat(), path=tmp_path, cbs=[Checkpoints(), at])

    interrupted(learner(ctrl_c(1)).fit, 1)
    learn = learner(at := At())
    pack_items(learn.dls)
    learn.fit(1)
    assert at.counts[True] == 3


class Bf16OnCpu(fa.MixedPrecision):
    def before_fit(self):
        self.autocast, self.scales = torch.autocast("cpu", torch.bfloat16), fa.L()
        self.learn.scaler = torch.amp.GradScaler("cpu", enabled=False)


@pytest.mark.parametrize(
    ("callback", "call"),
    [
        (Checkpoints, lambda learn: learn.fit(1)),
        (MemoryGuard, lambda learn: learn.fit(1)),
        (Checkpoints, lambda learn: learn.validate()),
        (MemoryGuard, lambda learn: learn.get_preds()),
        (fa.Callback, lambda learn: learn.get_preds_streamed()),
        (fa.Callback, lambda learn: learn.find_bottleneck(2)),
    ],
)
def test_an_error_under_mixed_precision_leaves_autocast(tmp_path, callback, call):
    learn = toy(tmp_path, callback(), Bf16OnCpu())
    learn.model[3].register_forward_hook(lambda *_: 1 / (not torch.is_autocast_enabled("cpu")) and None)
    with pytest.raises(ZeroDivisionError):
        call(learn)
    assert not torch.is_autocast_enabled("cpu")


def test_a_disk_that_reports_no_size_is_not_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=0, used=0, free=0))
    for lr in (0.1, 0.2):
        toy(tmp_path, Checkpoints()).fit(1, lr)
    assert names(tmp_path / "checkpoints") == ["fit-0.pt", "fit-1.pt"]
