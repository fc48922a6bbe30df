"""What the evidence must notice, and what it must not mind."""

import os
import random
import shutil
import threading
import time
import uuid
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from torch import nn

from fastai_memsafe.all import ToDisk
from fastai_memsafe.identity.evidence import Identity, Replayed
from fastai_memsafe.identity.hashing import digest
from fastai_memsafe.identity.seeds import seed_of
from fastai_memsafe.identity.stamps import FileSet
from fastai_memsafe.identity.weights import Weights
from fastai_memsafe.loading.adapters import adapt
from fastai_memsafe.loading.items import items_of


def defined(source, name="f", **scope):
    exec(source, scope)
    return scope[name]


def test_code_counts_without_its_comments_and_formatting():
    plain = digest(defined("def f(x):\n if x: return x + 1\n return 2"))
    wordy = 'def f(x):\n "Words."\n # More\n if (\nx\n):\n  return (x +\n 1)\n\n return 2'
    assert plain == digest(defined(wordy)) != digest(defined("def f(x):\n if x: return x + 1\n return 3"))


def test_only_the_options_that_a_function_reads_count():
    def of(**options):
        source = "def f(x): return helper(x)\ndef helper(x): return x * args.size * table['size']"
        return digest(defined(source, args=Namespace(**options), table=options))

    assert of(size=1, workers=2) == of(size=1, workers=8) != of(size=2, workers=2)


class Scale(fa.Transform):
    def __init__(self, by):
        self.factor, self.began, self.run = 2 * by, time.time(), uuid.uuid4().hex
        self.lock, self.calls, self.seen = threading.Lock(), 0, {}

    def encodes(self, x):
        self.calls += 1
        self.seen[self.calls] = x
        return x * self.factor


@pytest.mark.parametrize(
    "make",
    [
        Scale,
        lambda n: fa.Transform(lambda x: x * n),
        lambda n: fa.Normalize.from_stats([n] * 3, [1.0] * 3),
        fa.IntToFloatTensor,
        lambda n: fa.Pipeline(fa.aug_transforms(mult=n), split_idx=0),
        lambda n: fa.Pipeline([fa.RandomErasing(max_count=int(n)), fa.RandomResizedCropGPU(4)], split_idx=0),
        lambda n: nn.Dropout(n / 4),
    ],
)
def test_settings_count_and_use_does_not(make):
    used = make(1.0)
    used(fa.TensorImage(torch.rand(2, 3, 8, 8)))
    assert digest(used) == digest(make(1.0)) != digest(make(2.0))


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize("n_draws", [0, 1, 312, 313, 20_000])
def test_a_generator_counts_by_its_seed_however_much_it_has_drawn(kind, n_draws):
    seeds = [0, 42, 2**32 - 1, None]
    generators = list(map(kind, seeds))
    for generator in generators * n_draws:
        generator.random()
    assert list(map(seed_of, generators)) == seeds
    assert digest(generators[1]) == digest(kind(42)) != digest(generators[0])


def test_a_metric_is_the_same_after_it_has_counted():
    (used := fa.Perplexity()).reset()
    assert digest(used) == digest(fa.Perplexity())


def test_any_row_of_a_memory_map_counts(tmp_path):
    array = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(1000, 3))
    before = digest(array), items_of(array).scan().hashes
    array[777, 1] = 1
    assert digest(array) != before[0] and np.flatnonzero(items_of(array).scan().hashes != before[1]).tolist() == [777]


def test_a_replay_allows_for_rounding_in_floats_alone():
    def differs(floats, ids):
        earlier = Identity.from_json(Identity({"it": Replayed.of([torch.ones(500), torch.tensor([1000])])}).to_json())
        return bool(Identity({"it": Replayed.of([floats, torch.tensor([ids])])}).differences(earlier))

    assert [differs(torch.ones(500) * x, ids) for x, ids in [(1.0005, 1000), (1.01, 1000), (1, 1001)]] == [0, 1, 1]


def weights(model, seeded=False, origins=None):
    tensors = model.state_dict()
    digests = {name: digest(t) for name, t in tensors.items()}
    return Weights.of(tensors, digests, dict.fromkeys(digests.values(), origins or ""), list(tensors), seeded)


def net():
    return nn.Sequential(nn.Embedding(9, 4, 0), nn.LSTM(4, 8), nn.Conv2d(3, 8, 3), nn.Linear(8, 2), nn.Linear(2, 1))


def test_new_draws_are_the_same_start_unless_there_is_a_seed():
    torch.manual_seed(0)
    draws = [weights(net()) for _ in range(25)]
    assert not any(a.change_from(b) for a in draws for b in draws)
    assert weights(net(), seeded=True).change_from(draws[0])


@pytest.mark.parametrize("change", [lambda w: w + torch.randn_like(w) / 200, lambda w: w.normal_(), lambda w: w * 0])
def test_other_trained_weights_are_another_start(change):
    torch.manual_seed(0)
    before = weights(model := net())
    model[2].weight.data = change(model[2].weight.data)
    assert weights(model).change_from(before) == "differ, first in `2.weight`"


def test_a_fits_result_is_known_by_its_origin():
    first, again, other = (weights(net(), seeded=True, origins=fit) for fit in "aab")
    assert not again.change_from(first) and other.change_from(first)


def test_a_large_set_of_files_may_be_copied_but_not_edited(tmp_path):
    def evidence(folder):
        files = sorted(map(str, folder.iterdir()))
        return FileSet.of_sample(files[:2], items_of(files).scan().dates)

    (tmp_path / "data").mkdir()
    for number in range(5):
        (tmp_path / "data" / f"{number}.npy").write_bytes(b"old")
        os.utime(tmp_path / "data" / f"{number}.npy", (1, number))
    before = evidence(tmp_path / "data")
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "data" / "4.npy").write_bytes(b"new")
    assert not evidence(copy).change_from(before) and "written again" in evidence(tmp_path / "data").change_from(before)


class Folder(torch.utils.data.Dataset):
    def __init__(self, root, frame):
        self.root, self.frame = root, frame

    def __len__(self):
        return len(self.frame)


def from_function(root, frame):
    labels = dict(zip(frame.file, frame.label, strict=True))
    block = fa.DataBlock((fa.ImageBlock, fa.CategoryBlock), get_y=lambda file: labels[file.name], splitter=every)
    return block.datasets([root / name for name in frame.file]).train


def every(items):
    return list(range(len(items))), []


@pytest.mark.parametrize(
    "make",
    [
        from_function,
        lambda root, frame: fa.ImageDataLoaders.from_df(frame.assign(v=False), root, valid_col="v", bs=2).train_ds,
        lambda root, frame: torch.utils.data.Subset(Folder(root, frame), range(len(frame))),
        lambda root, frame: torch.utils.data.ConcatDataset([Folder(root, frame[:5]), Folder(root, frame[5:])]),
        lambda root, frame: [(str(root / file), label) for file, label in frame.to_numpy()],
    ],
)
def test_each_item_is_known_by_its_file_and_label_wherever_the_folder_is(tmp_path, make):
    frame = pd.DataFrame({"file": [f"{i}.png" for i in range(20)], "label": list("ab") * 10})
    (tmp_path / "data").mkdir()
    for name in frame.file:
        fa.Image.new("RGB", (4, 4)).save(tmp_path / "data" / name)
    items = adapt(fa.DataLoader(make(tmp_path / "data", frame), bs=2)).items
    assert str(items.name(7)) == items.files(7)[0] == str(tmp_path / "data" / "7.png")
    before = items.scan().hashes
    moved = shutil.move(tmp_path / "data", tmp_path / "elsewhere")
    frame.loc[11, "label"] = "a"
    fa.Image.new("RGB", (40, 40)).save(moved / "13.png")
    assert np.flatnonzero(items_of(make(moved, frame)).scan().hashes != before).tolist() == [11, 13]


SETTINGS = {"temperature": 1.0}


def tempered(logits):
    return logits / SETTINGS["temperature"]


def test_a_global_that_the_activation_reads_counts_for_predictions(tmp_path, monkeypatch):
    rows = fa.DataLoader([(torch.tensor([float(i)]), torch.zeros(1)) for i in range(12)], bs=4)
    learn = fa.Learner(fa.DataLoaders(rows, rows), nn.Linear(1, 1), loss_func=fa.MSELossFlat())
    for _ in range(2):
        assert len(learn.get_preds_streamed(act=tempered, reducer=ToDisk(tmp_path / "out", resume=True))) == 12
    monkeypatch.setitem(SETTINGS, "temperature", 2.0)
    with pytest.raises(ValueError, match="`act`"):
        learn.get_preds_streamed(act=tempered, reducer=ToDisk(tmp_path / "out", resume=True))


def test_a_transform_counts_with_what_its_method_is_bound_to():
    from fastai.vision.all import PILImage, PILImageBW, Transform

    assert (
        digest(Transform(PILImage.create)) == digest(Transform(PILImage.create)) != digest(Transform(PILImageBW.create))
    )
    assert digest(Transform({"a": 1}.get)) != digest(Transform({"a": 2}.get))
