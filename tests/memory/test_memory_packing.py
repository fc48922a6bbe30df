"""Packed items act as the lists and frames that they replace, and workers stop copying them."""

import copy
import json
import pickle
import random
from collections import namedtuple
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision.all import (
    DataLoaders,
    Datasets,
    ImageDataLoaders,
    L,
    Learner,
    TfmdDL,
    TfmdLists,
    load_learner,
    set_seed,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_learners import Numbers, learner_on
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from fastai_memsafe.base.sizes import MB
from fastai_memsafe.memory.guard import MemoryGuard
from fastai_memsafe.memory.packed_items import PackedList
from fastai_memsafe.memory.packing import loose_items, pack_items

Row = namedtuple("Row", "file label")
paths = st.text("ab./ \\é\udc80", max_size=8).map(Path)
scalars = st.text() | st.binary() | st.integers() | st.booleans() | st.none() | paths | paths.map(PurePosixPath)
items = scalars | st.tuples(scalars, scalars) | st.builds(Row, paths, st.integers(0, 9).map(np.int16))


@given(st.lists(items), st.slices(5))
@settings(max_examples=200, deadline=None, derandomize=True)
def test_items_come_back_equal_and_of_their_type(values, part):
    packed = PackedList(values)
    assert packed == values and packed[part] == values[part]
    for i, value in enumerate(values):
        assert repr(packed[i]) == repr(packed[i - len(values)]) == repr(value)
        assert hash(packed[i]) == hash(value)
        assert not isinstance(value, Path) or (packed[i].parts, packed[i].name) == (value.parts, value.name)
    with pytest.raises(IndexError):
        packed[len(values)]


@pytest.mark.parametrize(
    "use",
    [
        *(list, tuple, sorted, set, bool, repr, json.dumps, "".join, copy.copy, copy.deepcopy),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: (x + x, ["z"] + x, x * 2, [*x], x.index("a"), x.count("b"), "c" in x, list(reversed(x))),
        lambda x: (np.array(x).tolist(), pd.Series(x).tolist(), pd.DataFrame({"x": x}).x.tolist()),
        lambda x: (L(x)[[2, 0]], L(x).map(str.upper), L(x) + L(x), L(x).sorted(), L(x).shuffle().sorted()),
        lambda x: random.Random(0).sample(x, 3),
        lambda x: (x.append("d"), x.sort(), x.pop(0), x.__setitem__(0, "e"), x),
        lambda x: (random.Random(0).shuffle(x), x),
    ],
)
def test_a_packed_list_acts_as_a_list(use):
    assert use(PackedList("bca")) == use(list("bca"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for i in range(20):
        (folder / "ab"[i % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (i, i, i)).save(folder / "ab"[i % 2] / f"{i}.png")
    return folder


def frame_of(folder):
    files = sorted(folder.glob("*/*.png"))
    return pd.DataFrame([(f"{file.parent.name}/{file.name}", file.parent.name) for file in files], dtype=object)


def torch_loaders(folder, bs, num_workers):
    dataset = ImageFolder(folder, ToTensor())
    return DataLoaders(*(TorchLoader(Subset(dataset, [*range(i, 20, 2)]), bs, True) for i in (0, 1)))


SOURCES = {
    "paths": lambda folder, **options: ImageDataLoaders.from_folder(folder, valid_pct=0.3, **options),
    "frame": lambda folder, **options: ImageDataLoaders.from_df(frame_of(folder), folder, **options),
    "tuples in a PyTorch dataset": torch_loaders,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loaders_give_the_same_batches(images, source, workers):
    def epochs(prepare):
        set_seed(0)
        dls = prepare(SOURCES[source](images, bs=4, num_workers=workers))
        batches = [[(type(t), t.tolist()) for t in batch] for dl in (dls[0], dls[0], dls[1]) for batch in dl]
        return batches, max(map(loose_items, dls.loaders))

    (packed, packed_left), (stock, stock_left) = epochs(pack_items), epochs(lambda dls: dls)
    assert packed == stock
    assert packed_left == 0 < stock_left


@pytest.mark.parametrize("source", ["paths", "frame"])
def test_a_learner_on_packed_items_shows_predicts_and_exports(images, tmp_path, source):
    dls = pack_items(pack_items(SOURCES[source](images, bs=4, num_workers=0)))
    learn = Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), path=tmp_path)
    learn.show_results()
    test_dl = dls.test_dl(dls.valid_ds.items, num_workers=0)
    assert torch.equal(learn.get_preds(dl=test_dl)[0], learn.get_preds()[0])
    assert len(list(dls.train.new(dls.valid_ds, bs=1))) == len(dls.valid_ds)
    learn.export()
    assert b"fastai_memsafe" not in (tmp_path / "export.pkl").read_bytes()
    assert load_learner(tmp_path / "export.pkl").predict(images / "a/0.png")[0] in "ab"


def test_a_packed_frame_answers_as_before_and_the_users_own_is_untouched():
    frame = pd.DataFrame({"file": [Path("a"), Path("b"), None], "pair": [(1, 2), (3, 4), (1, 2)], "n": [1, 2, 3]})
    packed = pack_items(TfmdDL(TfmdLists(frame, None), bs=1)).dataset.items
    assert frame.dtypes.tolist() == [object, object, int] != packed.dtypes.tolist()
    for use in (
        lambda df: df.iloc[1].tolist(),
        lambda df: df[df.file == Path("b")].n.tolist(),
        lambda df: df.dropna().file.map(str).tolist(),
        lambda df: df.groupby("pair").n.sum().tolist(),
        lambda df: pd.concat([df, frame]).iloc[[4, 0]].file.tolist(),
        lambda df: df.to_csv(),
    ):
        assert use(packed) == use(frame)


def test_items_that_can_change_are_left_alone_with_a_warning():
    dl = TfmdDL([[1], [2]], bs=1)
    original = dl.dataset
    with pytest.warns(UserWarning, match="left as they are"):
        assert pack_items(dl).dataset is original


def test_columns_of_arrays_and_lists_are_packed():
    columns = {"x": [np.full(3, i, np.float32) for i in range(8)], "y": [[i, i + 1] for i in range(8)]}
    frame = pd.DataFrame(columns | {"words": [L("a", str(i)) for i in range(8)]})
    dl = TfmdDL(Datasets(frame, [[lambda row: row.x], [lambda row: torch.tensor(row.y)]]), bs=4, num_workers=0)
    before = [[part.tolist() for part in batch] for batch in dl]
    items = pack_items(dl).dataset.items
    assert [[part.tolist() for part in batch] for batch in dl] == before
    assert set(map(str, items.dtypes)) == {"packed"} and list(map(type, items.iloc[5])) == [np.ndarray, list, L]


def test_a_column_of_large_arrays_is_not_held_twice():
    dl = TfmdDL(Datasets(pd.DataFrame({"x": [np.ones(9000), np.ones(9001)]}), [[lambda row: row.x]]), bs=1)
    with pytest.warns(UserWarning, match="up to 16 KB"):
        assert pack_items(dl).dataset.items.x.dtype == object


def test_something_that_is_no_loader_is_refused():
    with pytest.raises(TypeError, match="got a list"):
        pack_items(["a.jpg"])


class Named(Numbers):
    def __init__(self, n):
        super().__init__(n)
        self.files = [Path(f"/data/{i}.{'x' * 2000}") for i in range(n)]

    def __getitem__(self, i):
        return (np.float32([int(self.files[i].stem) % 2]),) * 2


@pytest.mark.linux  # only forked workers copy pages
def test_the_report_names_copying_and_packing_cures_it(tmp_path):
    train = Named(50_000)
    dls = DataLoaders(TfmdDL(train, bs=2000, shuffle=True, num_workers=1), TfmdDL(Numbers(4), bs=4, num_workers=0))
    learn, own_list = learner_on(dls, tmp_path, [MemoryGuard(max_workers=1)]), train.files
    learn.remove_cb(learn.seen).fit(1)
    assert "Call `pack_items(dls)`" in learn.memory_guard.report()
    pack_items(dls)
    learn.fit(1)
    assert "pack_items" not in learn.memory_guard.report()
    before, after = learn.memory_guard.history.groupby("fit").copied_mem.max()
    assert after < before - 40 * MB and len(own_list) == 50_000
