"""`ToDisk` loses nothing: not to a kill, a full disk, a narrow type or another result."""

import errno
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.data.core import Datasets, TfmdDL
from fastai.data.load import DataLoader
from preds_learners import (
    Batches,
    Points,
    assert_same,
    language_model,
    points,
    points_dl,
    tabular,
    text_classifier,
    throw,
    vision,
)
from sklearn.neighbors import NearestNeighbors
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Subset, TensorDataset

import fastai_memsafe.preds.get_preds  # noqa: F401
from fastai_memsafe.base.files import in_ram
from fastai_memsafe.preds.outputs.load import load_preds
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.reducers import ConfusionCounts

FIELDS = ("inputs", "preds", "targs", "losses")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "preds_v1"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.npy")}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(work):
    "Do `work`, which ends in `die`, in a process of its own."

    def alone():
        torch.set_num_threads(1)  # a forked process has none of its parent's threads
        work()

    child = multiprocessing.get_context("fork").Process(target=alone)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def interrupt(learn, folder, at=2, reducer=None, **options):
    with pytest.raises(KeyboardInterrupt):
        learn.get_preds_streamed(
            reducer=reducer or ToDisk(folder), cbs=Batches({at: throw(KeyboardInterrupt())}), **options
        )


def resume(learn, folder, fields=("preds", "targs"), **options):
    "Resume, and return the numbers of the batches that were run."
    seen = Batches()
    learn.get_preds_streamed(reducer=ToDisk(folder, fields, resume=True), cbs=seen, **options)
    return seen.numbers


def test_other_libraries_read_the_files(tmp_path):
    points().get_preds_streamed(reducer=ToDisk(tmp_path), layer="0")
    rows = np.load(tmp_path / "preds.npy", mmap_mode="r")
    assert NearestNeighbors().fit(rows).kneighbors(rows[7:8], 1)[1].item() == 7
    index = pytest.importorskip("faiss").IndexFlatL2(rows.shape[1])
    index.add(rows)
    assert index.search(rows[7:8], 1)[1].item() == 7


def test_a_result_is_mapped_and_pickles_as_its_path(tmp_path):
    saved = points().get_preds_streamed(dl=points_dl(2000, bs=500), reducer=ToDisk(tmp_path, "preds"))
    assert isinstance(saved.preds, np.memmap) and not saved.preds.flags.writeable
    assert len(pickle.dumps(saved)) < 1000
    assert np.array_equal(pickle.loads(pickle.dumps(saved)).preds, saved.preds)
    with pytest.raises(AttributeError, match="fields="):
        _ = saved.losses


@pytest.mark.parametrize("at", [0, 1, -1])
@pytest.mark.parametrize("make", [vision, tabular, text_classifier, language_model])
@pytest.mark.posix
def test_resuming_after_a_kill_gives_the_same_files(make, at, tmp_path):
    learn = make()
    numbers = list(range(len(learn.dls.valid)))
    killed(lambda: learn.get_preds_streamed(reducer=ToDisk(tmp_path / "a", FIELDS), cbs=Batches({numbers[at]: die})))
    with pytest.raises(FileNotFoundError, match="unfinished"):
        load_preds(tmp_path / "a")
    assert not list((tmp_path / "a").glob("*.npy"))
    assert resume(learn, tmp_path / "a", FIELDS) == (numbers if make is language_model else numbers[at:])
    learn.get_preds_streamed(reducer=ToDisk(tmp_path / "b", FIELDS))
    assert files(tmp_path / "a") == files(tmp_path / "b")
    assert resume(learn, tmp_path / "a", FIELDS) == []


@pytest.mark.posix
def test_a_job_that_is_stopped_twice_keeps_the_rows_of_both_attempts(tmp_path):
    learn = points()
    interrupt(learn, tmp_path, at=2)
    killed(lambda: learn.get_preds_streamed(reducer=ToDisk(tmp_path, resume=True), cbs=Batches({4: die})))
    assert resume(learn, tmp_path) == [4, 5]
    assert_same(load_preds(tmp_path).preds, learn.get_preds()[0])


def test_other_reducers_see_every_batch_of_a_resumed_pass(tmp_path):
    learn = points()
    interrupt(learn, tmp_path)
    saved, counts = learn.get_preds_streamed(reducer=[ToDisk(tmp_path, resume=True), ConfusionCounts()])
    assert counts.sum() == 23
    assert_same(saved.preds, learn.get_preds()[0])


def test_a_pass_that_met_a_skipped_item_can_go_on_without_it(tmp_path):
    learn, dl = points(), points_dl(skip=[13])
    with pytest.raises(ValueError, match="Item 13"):
        learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path))
    assert resume(learn, tmp_path, dl=dl, on_skip="drop") == [3, 4, 5]
    assert load_preds(tmp_path).idxs.tolist() == [*range(13), *range(14, 23)]
    with pytest.raises(ValueError, match="Item 13"):
        resume(learn, tmp_path, dl=dl)


def one_changed(position):
    dataset = Points()
    dataset.x[position, 0] += 1
    return dataset


@pytest.mark.parametrize(
    "loader",
    [
        lambda d: DataLoader(d, bs=4),
        lambda d: DataLoader(list(zip(d.x, d.y, strict=True)), bs=4),
        lambda d: TorchLoader(Subset(TensorDataset(d.x, d.y), range(22)), batch_size=4),
        lambda d: iter(TorchLoader(d, batch_size=4)),
    ],
)
def test_resuming_refuses_other_items(loader, tmp_path):
    learn = points()
    interrupt(learn, tmp_path, at=4, dl=loader(Points()))
    with pytest.raises(ValueError, match="items differ"):
        resume(learn, tmp_path, dl=loader(one_changed(14)))
    assert resume(learn, tmp_path, dl=loader(Points()))[-2:] == [4, 5]
    assert_same(load_preds(tmp_path).preds, learn.get_preds(dl=list(loader(Points())))[0])


def test_resuming_refuses_changed_files_and_table_rows(tmp_path):
    paths = [tmp_path / f"{i}.txt" for i in range(12)]
    for path in paths:
        path.write_text("1")
    dsets = Datasets(paths, [lambda path: torch.full((4,), float(path.read_text())), lambda _: 0])
    learn, dl = points(), dsets.dataloaders(bs=2, num_workers=0).train
    interrupt(learn, tmp_path / "files", dl=dl)
    for path in paths:
        path.write_text("22")
    with pytest.raises(ValueError, match="items differ"):
        resume(learn, tmp_path / "files", dl=dl)

    learn = tabular()
    interrupt(learn, tmp_path / "table")
    frame = learn.dls.valid.items
    frame.loc[frame.index[-1], "rating"] = 0.0
    with pytest.raises(ValueError, match="items differ"):
        resume(learn, tmp_path / "table")


@pytest.mark.parametrize("finished", [False, True])
def test_resuming_refuses_other_weights_or_settings_and_keeps_the_work(finished, tmp_path):
    learn, trained = points(), points()
    trained.fit(1)
    interrupt(learn, tmp_path)
    if finished:
        resume(learn, tmp_path)
    with pytest.raises(ValueError, match="weights differ"):
        resume(trained, tmp_path)
    for options in {"act": torch.sigmoid}, {"layer": "0"}, {"fields": "preds"}, {"dl": points_dl(bs=5)}:
        with pytest.raises(ValueError, match="differ"):
            resume(learn, tmp_path, **options)
    assert resume(learn, tmp_path) == ([] if finished else [2, 3, 4, 5])


def test_an_earlier_result_stays_until_the_new_one_is_complete(tmp_path):
    learn = points()
    (tmp_path / "notes.txt").write_text("mine")
    old = learn.get_preds_streamed(0, reducer=ToDisk(tmp_path, FIELDS))
    before = files(tmp_path)
    interrupt(learn, tmp_path)
    assert files(tmp_path) == before and len(load_preds(tmp_path).losses) == 23
    assert resume(learn, tmp_path) == [2, 3, 4, 5]
    assert_same((old.preds, load_preds(tmp_path).preds), (learn.get_preds(0)[0], learn.get_preds()[0]))
    if sys.platform == "win32":  # where mapped files stay until a result is written without them
        del old
        gc.collect()
        learn.get_preds_streamed(reducer=ToDisk(tmp_path))
    left = {*os.listdir(tmp_path)} - {".memsafe-lock"}
    assert left == {"notes.txt", "manifest.json", "batch_checksums.npy", "idxs.npy", "preds.npy", "targs.npy"}


@pytest.mark.parametrize("name", ["preds.npy", "idxs.npy", "manifest.json"])
def test_files_that_are_not_ours_are_refused_at_the_start(name, tmp_path):
    (tmp_path / name).write_text("mine")
    seen = Batches()
    with pytest.raises(FileExistsError, match=name):
        points().get_preds_streamed(reducer=ToDisk(tmp_path), cbs=seen)
    assert (tmp_path / name).read_text() == "mine" and seen.numbers == ([0] if name == "preds.npy" else [])


def test_an_added_file_is_in_the_way_only_if_its_name_is_needed(tmp_path):
    learn, unlabelled = points(), TfmdDL([(torch.ones(4),)] * 5, bs=2, num_workers=0)
    for name in "targs.npy", "preds.values.npy":
        (tmp_path / name).write_text("mine")
    for options in {}, {"resume": True}, {"overwrite": True}:
        assert len(learn.get_preds_streamed(dl=unlabelled, reducer=ToDisk(tmp_path, **options))) == 5
    with pytest.raises(FileExistsError, match=r"targs\.npy.*overwrite=True"):
        learn.get_preds_streamed(reducer=ToDisk(tmp_path))
    assert (tmp_path / "targs.npy").read_text() == "mine"
    saved = learn.get_preds_streamed(reducer=ToDisk(tmp_path, overwrite=True))
    assert_same((saved.preds, saved.targs), learn.get_preds())
    assert (tmp_path / "preds.values.npy").read_text() == "mine"


def test_overwrite_never_replaces_a_folder(tmp_path):
    (tmp_path / "preds.npy").mkdir()
    with pytest.raises(FileExistsError, match="a folder has its name"):
        points().get_preds_streamed(reducer=ToDisk(tmp_path, overwrite=True))


def test_a_truncated_or_missing_result_does_not_load(tmp_path):
    with pytest.raises(FileNotFoundError, match="no prediction result"):
        load_preds(tmp_path / "nothing")
    points().get_preds_streamed(reducer=ToDisk(tmp_path))
    with pytest.raises(NotADirectoryError, match="Pass a folder"):
        load_preds(tmp_path / "preds.npy")
    os.truncate(tmp_path / "preds.npy", 300)
    with pytest.raises(ValueError, match="truncated"):
        load_preds(tmp_path)
    assert resume(points(), tmp_path) == [0, 1, 2, 3, 4, 5]


def test_two_reducers_cannot_share_a_folder(tmp_path):
    with pytest.raises(ValueError, match="its own folder"):
        points().get_preds_streamed(reducer=[ToDisk(tmp_path), ToDisk(tmp_path, "losses")])


@pytest.mark.parametrize("to_disk", [False, True])
def test_the_disk_is_checked_after_the_first_batch(to_disk, tmp_path):
    class Endless(Points):
        def __len__(self):
            return shutil.disk_usage(tmp_path).total

    seen, dl = Batches(), TorchLoader(Endless(), batch_size=4)
    with pytest.raises(OSError, match="free, but needs") as error:
        points().get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path) if to_disk else None, cbs=seen)
    assert error.value.errno == errno.ENOSPC and seen.numbers == [0]


def test_a_sorted_loader_is_not_judged_by_its_longest_batch(tmp_path, monkeypatch):
    learn = text_classifier()
    dl = learn.dls.test_dl([(["a"] * length,) for length in [200] + [3] * 39], bs=1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=10**9, free=200 * 8 * 10))
    assert len(learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path, "inputs"))) == 40


@pytest.mark.skipif(not (Path("/dev/shm").is_dir() and in_ram(Path("/dev/shm"))), reason="needs a tmpfs")
def test_a_folder_in_ram_warns():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pytest.warns(UserWarning, match="in RAM"):
        points().get_preds_streamed(reducer=ToDisk(folder))


@pytest.mark.parametrize(
    "dtype, expected",
    [
        ("float16", ["float16", "int64", "int64"]),
        (torch.uint8, ["float32", "uint8", "uint8"]),
        ({"preds": np.float16, "decoded": "uint8"}, ["float16", "int64", "uint8"]),
    ],
)
def test_narrowing(dtype, expected, tmp_path):
    learn = points()
    saved = learn.get_preds_streamed(reducer=ToDisk(tmp_path, ("preds", "targs", "decoded"), dtype))
    arrays = saved.preds, saved.targs, saved.decoded
    assert [array.dtype for array in arrays] == expected
    for array, rows in zip(arrays, learn.get_preds(with_decoded=True), strict=True):
        assert np.array_equal(array, rows.numpy().astype(array.dtype))


@pytest.mark.parametrize(
    "value, dtype",
    [
        (70000.0, "float16"),
        (-70000.0, "float16"),
        (256, "uint8"),
        (-1, "uint8"),
        (-1, "uint64"),
        (2049, {"preds": "float16"}),
        (0.5, {"preds": "uint8"}),
        (float("nan"), {"preds": "int32"}),
    ],
)
def test_narrowing_never_overflows_silently(value, dtype, tmp_path):
    with pytest.raises(OverflowError, match="wider"):
        points().get_preds_streamed(
            reducer=ToDisk(tmp_path, "preds", dtype), act=lambda x: torch.full((len(x),), value)
        )


def test_infinities_and_nans_that_were_there_are_kept(tmp_path):
    row = torch.tensor([float("inf"), float("nan")])
    saved = points().get_preds_streamed(reducer=ToDisk(tmp_path, dtype="float16"), act=lambda x: row.expand(len(x), 2))
    np.testing.assert_array_equal(saved.preds[-1], row)


@pytest.mark.parametrize(
    "options", [{"fields": "pred"}, {"fields": ()}, {"dtype": "bfloat16"}, {"dtype": {"x": "int8"}}]
)
def test_bad_arguments_raise_at_once(options, tmp_path):
    with pytest.raises(ValueError):
        ToDisk(tmp_path, **options)


def test_a_type_that_fits_no_field_is_refused(tmp_path):
    with pytest.raises(ValueError, match="decoded"):
        points().get_preds_streamed(reducer=ToDisk(tmp_path, "preds", "uint8"))


def test_a_result_of_format_version_1_opens():
    saved = load_preds(FIXTURE)
    assert saved.idxs.tolist() == [0, 1, 3, 4]
    assert saved.preds[0].dtype == np.float16 and saved.preds[0][:, 0].tolist() == [0, 1, 3, 4]
    assert saved.preds[1]["doubled"][:, 0].tolist() == [0, 2, 6, 8]
    assert saved.targs.tolist() == [0, 10, 30, 40]
    assert [row.tolist() for row in saved.inputs] == [[0, 0], [1, 1], [3], [4, 4, 4]]
