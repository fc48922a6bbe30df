"""No kill, damage or later job loses a result or a file of the user's, and nothing stale is reused."""

import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.core import Datasets, TfmdDL
from fastai.data.load import SkipItemException
from fastai.data.transforms import ColReader
from preds_learners import Batches, assert_same, points, points_dl, tabular, throw, vision
from test_preds_disk import die, interrupt, killed
from test_preds_outputs import as_files, preds_of, read

import fastai_memsafe.preds.tta  # noqa: F401
from fastai_memsafe.preds.outputs.load import load_preds
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_files import ToFiles
from fastai_memsafe.preds.outputs.to_table import ToTable

pytestmark = pytest.mark.filterwarnings("ignore:Left out")

OUTPUTS = {
    "disk": lambda folder, **options: ToDisk(folder / "out", "preds", **options),
    "table": lambda folder, **options: ToTable(folder / "out.parquet", **options),
    "files": lambda folder, **options: ToFiles(folder / "out", as_files, **options),
}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # which matters only in a power cut


def number_in(path):
    if (text := Path(path).read_text()) == "skip":
        raise SkipItemException
    return torch.full((4,), float(text))


class Numbers:
    "A learner, and a loader over a frame that names `n` files with a number in each."

    def __init__(self, folder, n=8):
        folder.mkdir()
        self.paths, self.learn = [folder / f"{i}.txt" for i in range(n)], points()
        for i, path in enumerate(self.paths):
            path.write_text(str(i))
        self.point_at(folder)

    def point_at(self, folder):
        frame = pd.DataFrame({"file": [str(folder / path.name) for path in self.paths]})
        self.dl = TfmdDL(Datasets(frame, [[ColReader("file"), number_in]]), bs=2, num_workers=0)

    def edit(self, position, text):
        self.paths[position].write_text(text)
        os.utime(self.paths[position], ns=(0, self.paths[position].stat().st_mtime_ns + 10**9))

    def predict(self, reducer=None, at=None, **options):
        self.seen = Batches(at)
        return self.learn.get_preds_streamed(dl=self.dl, reducer=reducer, cbs=self.seen, on_error="drop", **options)

    def interrupt(self, reducer, at=3, **options):
        with pytest.raises(KeyboardInterrupt):
            self.predict(reducer, {at: throw(KeyboardInterrupt())}, **options)

    def fresh(self, **options):
        return self.predict(**options)[0]


def contents(folder):
    "The files that the user sees."
    paths = [path for path in folder.rglob("*") if path.is_file() and "memsafe" not in str(path.relative_to(folder))]
    return {path.relative_to(folder): path.read_bytes() for path in paths if path.name != "manifest.json"}


def is_killed_at(moment, job):
    "Run `job` in a process that is killed just before its `moment`th change to a file. Returns whether it was."

    def run():
        count = itertools.count(1)

        def hook(event, args):
            changes = event in ("os.rename", "os.remove", "os.rmdir", "os.link", "os.truncate")
            creates = event == "os.mkdir" and not os.path.exists(args[0])
            writes = event == "open" and args[1] and args[2] & (os.O_WRONLY | os.O_RDWR)
            if (changes or creates or writes) and next(count) == moment:
                die()

        torch.set_num_threads(1)
        gc.disable()  # a collection would copy all of the parent's pages
        sys.addaudithook(hook)
        job()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


@pytest.mark.posix
@pytest.mark.parametrize(
    "kind, start", [*((kind, "result") for kind in OUTPUTS), ("files", "nothing"), ("files", "result and notes")]
)
def test_a_kill_at_any_file_operation_loses_nothing(kind, start, tmp_path):
    "The job reopens any earlier result, in which one item is repaired, one changed and one broken."
    numbers, before, after = Numbers(tmp_path / "data", n=4), tmp_path / "before", tmp_path / "after"
    before.mkdir()
    if "result" in start:
        numbers.edit(1, "x")
        numbers.predict(OUTPUTS[kind](before))
        for position, text in (1, "1"), (2, "7"), (3, "x"):
            numbers.edit(position, text)
    numbers.predict(OUTPUTS[kind](after))
    for folder in (before, after) if "notes" in start else ():
        (folder / "out" / "notes.txt").write_text("mine")
    old, new = contents(before), contents(after)
    for moment in itertools.count(1):
        folder = shutil.copytree(before, tmp_path / str(moment))
        output = OUTPUTS[kind](folder, resume=True)
        if not is_killed_at(moment, lambda: numbers.predict(output)):  # noqa: B023
            break
        if output.folder.pending() is None:
            assert contents(folder) in (old, new), moment
        elif kind == "disk":
            assert len(load_preds(folder / "out")) == 3 and contents(folder) == new, moment
        elif (found := contents(folder)) not in (old, new, {} if kind == "files" else new):
            assert "notes" in start and found.pop(Path("out/UNFINISHED-run-the-job-again.txt")) == b"", moment
            assert found.items() <= old.items() or found.items() <= new.items(), moment
        numbers.predict(output)
        assert contents(folder) == new, moment
    assert moment > 20 and contents(folder) == new != old


def _zeroed(data):
    return data[: len(data) // 2] + bytes(len(data) - len(data) // 2)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(_zeroed(path.read_bytes())),
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 64])),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_damage_to_any_unfinished_file_is_repaired(kind, tmp_path):
    numbers, work = Numbers(tmp_path / "data", n=6), tmp_path / "work"
    numbers.edit(1, "x")
    numbers.interrupt(OUTPUTS[kind](work), at=1)
    numbers.interrupt(OUTPUTS[kind](work, resume=True), at=2)
    numbers.predict(OUTPUTS[kind](tmp_path / "whole"))
    files = [path.relative_to(work) for path in work.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) >= 2
    for number, (file, damage) in enumerate(itertools.product(files, DAMAGE)):
        folder = shutil.copytree(work, tmp_path / str(number))
        DAMAGE[damage](folder / file)
        result = numbers.predict(OUTPUTS[kind](folder, resume=True))
        assert contents(folder) == contents(tmp_path / "whole") and len(result.errors) == 1, (file, damage)


def a_file_of(result):
    return next(path for path in (result.path, result.path / "preds.npy", result.path / "part/3.npy") if path.is_file())


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_edited_file_is_replaced_only_when_asked(kind, resume, tmp_path):
    learn = points()
    file = a_file_of(learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path)))
    written = contents(tmp_path)
    DAMAGE["flipped"](file)  # the size stays
    os.utime(file, ns=(0, 0))
    edited = contents(tmp_path)
    with pytest.raises(FileExistsError, match=rf"{file.name}.*overwrite=True"):
        learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=resume))
    assert contents(tmp_path) == edited
    learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=resume, overwrite=True))
    assert contents(tmp_path) == written


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_file_that_is_edited_during_the_pass_stays_and_so_do_the_new_rows(kind, tmp_path):
    learn, seen = points(), Batches()
    file = a_file_of(learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path)))
    written = contents(tmp_path)
    with pytest.raises(FileExistsError, match=file.name):
        learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path), cbs=Batches({5: lambda: file.write_text("mine")}))
    assert contents(tmp_path) == written | {file.relative_to(tmp_path): b"mine"}
    file.unlink()
    learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=True), cbs=seen)
    assert contents(tmp_path) == written and seen.numbers == []


def test_a_new_set_of_files_leaves_those_that_were_corrected(tmp_path):
    def predict(day):
        points().get_preds_streamed(
            dl=points_dl(3), reducer=ToFiles(tmp_path / "out", lambda b: [(f"{day}{i}", b"x") for i in b.items])
        )

    predict("monday")
    (tmp_path / "out" / "monday1").write_text("corrected")
    predict("tuesday")
    assert sorted(os.listdir(tmp_path / "out")) == ["monday1", "tuesday0", "tuesday1", "tuesday2"]


@pytest.mark.parametrize("resume", [False, True])
def test_a_table_replaces_another_programs_file_only_when_asked(resume, tmp_path):
    learn, path, seen = points(), tmp_path / "out.csv", Batches()
    path.write_text("mine")
    with pytest.raises(FileExistsError, match=r"out\.csv.*overwrite=True"):
        learn.get_preds_streamed(reducer=ToTable(path, resume=resume), cbs=seen)
    interrupt(learn, None, reducer=ToTable(path, overwrite=True))
    assert path.read_text() == "mine" and seen.numbers == []
    assert len(read(learn.get_preds_streamed(reducer=ToTable(path, resume=resume, overwrite=True)))) == 23
    (tmp_path / "empty.csv").touch()
    assert len(read(learn.get_preds_streamed(reducer=ToTable(tmp_path / "empty.csv", resume=resume)))) == 23


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_only_the_items_that_changed_or_were_repaired_are_predicted_again(kind, finished, tmp_path):
    numbers, options = Numbers(tmp_path / "data", n=14), {"on_skip": "drop"}
    numbers.edit(0, "x")
    numbers.paths[2].unlink()
    numbers.edit(4, "skip")
    numbers.edit(10, "x")
    first = OUTPUTS[kind](tmp_path)
    numbers.predict(first, **options) if finished else numbers.interrupt(first, at=6, **options)
    for position in 0, 2, 4, 7:  # the last keeps its size
        numbers.edit(position, "9")
    for expected in [0, 1, 2, 3] + [6] * (not finished), []:
        result = numbers.predict(OUTPUTS[kind](tmp_path, resume=True), **options)
        assert numbers.seen.numbers == expected and [error.idx for error in result.errors] == [10]
        assert_same(preds_of(result), numbers.fresh(**options))


@pytest.mark.parametrize("kind", OUTPUTS)
def test_copied_items_and_a_copied_result_are_the_same_but_a_later_edit_is_not(kind, tmp_path):
    numbers = Numbers(tmp_path / "data", n=10)
    numbers.interrupt(OUTPUTS[kind](tmp_path / "first"), at=4)
    for position in range(10):
        numbers.edit(position, str(position))
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    numbers.point_at(tmp_path / "moved")
    numbers.interrupt(OUTPUTS[kind](tmp_path / "first", resume=True), at=4)
    assert numbers.seen.numbers == []
    numbers.paths = [tmp_path / "moved" / path.name for path in numbers.paths]
    numbers.edit(7, "1")
    numbers.predict(OUTPUTS[kind](tmp_path / "first", resume=True))
    assert numbers.seen.numbers == [3, 4]
    shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copyfile)
    result = numbers.predict(OUTPUTS[kind](tmp_path / "second", resume=True))
    assert numbers.seen.numbers == []
    assert_same(preds_of(result), numbers.fresh())


@pytest.mark.parametrize("is_finished", [False, True])
def test_an_edit_that_keeps_a_size_is_noticed_when_all_files_are_written_again(is_finished, tmp_path):
    numbers, reducer = Numbers(tmp_path / "data", n=10), OUTPUTS["disk"](tmp_path, resume=True)
    numbers.predict(reducer) if is_finished else numbers.interrupt(reducer, at=4)
    for position in range(10):
        numbers.edit(position, "1" if position == 7 else str(position))  # in a batch that is not replayed
    result = numbers.predict(reducer)
    assert numbers.seen.numbers == ([3] if is_finished else [3, 4])
    assert_same(preds_of(result), numbers.fresh())


def test_other_files_in_the_same_places_are_refused(tmp_path):
    numbers = Numbers(tmp_path / "data")
    numbers.interrupt(ToDisk(tmp_path / "out"))
    numbers.paths.reverse()
    numbers.point_at(tmp_path / "data")
    with pytest.raises(ValueError, match=r"items differ, as .*7\.txt"):
        numbers.predict(ToDisk(tmp_path / "out", resume=True))


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return (torch.tensor(self.rows[i]),)


def test_any_changed_row_of_a_memory_map_is_noticed(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.float32, (1000, 4))
    learn, dl = points(), TfmdDL(Rows(rows), bs=100, num_workers=0)
    learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path / "out"))
    rows[701, 2] = 1
    with pytest.raises(ValueError, match="items differ"):
        learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path / "out", resume=True))


@pytest.mark.filterwarnings("ignore:A spreadsheet")
def test_a_reopened_csv_is_what_a_fresh_run_writes(tmp_path):
    def columns(batch):
        texts = ["", None, 'a,"b"\n', "=1", "NA", "007", "é", " "]
        odd = (batch.idxs - 3) / (batch.idxs % 3)
        return {"=a\nb": [texts[i] for i in batch.idxs], "odd": odd, "is": odd > 0, "scores": batch.preds}

    numbers = Numbers(tmp_path / "data")
    numbers.edit(7, "x")
    numbers.predict(ToTable(tmp_path / "out.csv", columns))
    numbers.edit(7, "7")
    numbers.predict(ToTable(tmp_path / "out.csv", columns, resume=True))
    assert numbers.seen.numbers == [3]
    numbers.predict(ToTable(tmp_path / "fresh.csv", columns))
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "fresh.csv").read_bytes()


def test_tta_predicts_a_repaired_item(tmp_path):
    numbers = Numbers(tmp_path / "data")
    for text in "x", "3":
        numbers.edit(3, text)
        saved = numbers.learn.tta_streamed(
            dl=numbers.dl, n=1, reducer=ToDisk(tmp_path / "out", resume=True), on_error="drop"
        )
    assert_same(saved.preds, numbers.fresh())


@pytest.mark.posix
def test_the_temporary_rows_of_a_killed_pass_are_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    learn, counts = points(), []
    killed(lambda: learn.get_preds_streamed(cbs=Batches({2: die})))
    assert len(list(tmp_path.glob("memsafe-*"))) == 1
    learn.get_preds_streamed(
        reducer=[None, None], cbs=Batches({2: lambda: counts.append(len(list(tmp_path.glob("memsafe-*"))))})
    )
    assert counts == [2] and not list(tmp_path.glob("memsafe-*"))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_other_classes_are_refused_and_the_rows_are_kept(kind, finished, tmp_path):
    learn, seen = vision(), Batches()
    with nullcontext() if finished else pytest.raises(KeyboardInterrupt):
        stop = Batches({} if finished else {2: throw(KeyboardInterrupt())})
        learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path), cbs=stop)
    names = learn.dls.vocab.items
    for others in ["cat", "dog", "fox"], names[::-1]:
        learn.dls.vocab.items = others
        with pytest.raises(ValueError, match=r"the classes differ .*was \['cat', 'dog', 'eel'\]"):
            learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=True))
    learn.dls.vocab.items = names
    result = learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=True), cbs=seen)
    assert seen.numbers == ([] if finished else [2]) and len(result) == 11


@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_edit_is_noticed_after_a_finished_result_was_resumed_on_a_copy(kind, tmp_path):
    numbers = Numbers(tmp_path / "data", n=10)
    numbers.edit(9, "oops")
    numbers.predict(OUTPUTS[kind](tmp_path))
    for position, path in enumerate(numbers.paths[:9]):
        numbers.edit(position, path.read_text())
    for edits, expected in ({}, []), ({}, []), ({7: "1"}, [3]):
        for position, text in edits.items():
            numbers.edit(position, text)
        result = numbers.predict(OUTPUTS[kind](tmp_path, resume=True))
        assert numbers.seen.numbers == expected and [error.idx for error in result.errors] == [9]
        assert_same(preds_of(result), numbers.fresh())


@pytest.mark.parametrize("index", [pd.RangeIndex(-3, 12), pd.Index([f"é{i}" for i in range(15)], dtype="string")])
def test_the_same_index_in_another_type_is_resumed(index, tmp_path):
    learn, frame = tabular(), pd.DataFrame({"user": 1, "rating": np.linspace(0, 1, 15)})

    def batches_predicted(index):
        dl, seen = learn.dls.test_dl(frame.set_index(index)), Batches()
        learn.get_preds_streamed(dl=dl, reducer=ToTable(tmp_path / "out.csv", resume=True), cbs=seen)
        return seen.numbers

    assert batches_predicted(index) and not batches_predicted(index.astype(object))
    with pytest.raises(ValueError, match="the rows' names"):
        batches_predicted(index[::-1])


@pytest.mark.parametrize("position", [0, 10])  # in a batch that is replayed, and in one that is not
def test_another_index_of_a_frame_is_named_as_the_cause(position, tmp_path):
    learn, frame = tabular(), pd.DataFrame({"user": 1, "rating": np.linspace(0, 1, 15)})

    def predict(frame, resume=True):
        reducer = ToTable(tmp_path / "out.csv", resume=resume)
        return pd.read_csv(learn.get_preds_streamed(dl=learn.dls.test_dl(frame), reducer=reducer)).item.tolist()

    assert predict(frame) == list(range(15))
    renamed = frame.rename(index={position: 99})
    with pytest.raises(ValueError, match=r": the rows' names \(such as a frame's index\) differ"):
        predict(renamed)
    assert predict(frame.copy()) == list(range(15))
    assert predict(renamed, resume=False) == renamed.index.tolist()


class ById(torch.utils.data.Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, i):
        return (number_by_id(self.frame.iloc[i]),)


def number_by_id(row):
    return number_in(f"{row.id}.txt")


def by_id(numbers, dataset=ById, **columns):
    frame = pd.DataFrame({"id": [str(path.with_suffix("")) for path in numbers.paths], **columns})
    numbers.dl = TfmdDL(dataset(frame), bs=2, num_workers=0)


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize("dataset", [ById, lambda frame: Datasets(frame, [[number_by_id]])])
def test_a_changed_file_that_the_dataset_opens_by_id_is_predicted_again(dataset, kind, finished, tmp_path):
    numbers = Numbers(tmp_path / "data", n=14)
    by_id(numbers, dataset)
    numbers.edit(1, "x")
    numbers.predict(OUTPUTS[kind](tmp_path)) if finished else numbers.interrupt(OUTPUTS[kind](tmp_path), at=6)
    for edits, expected in ({7: "1"}, [3] + [6] * (not finished)), ({1: "1", 0: "5", 11: "2"}, [0, 5]), ({}, []):
        for position, text in edits.items():
            numbers.edit(position, text)
        result = numbers.predict(OUTPUTS[kind](tmp_path, resume=True))
        assert numbers.seen.numbers == expected
        assert_same(preds_of(result), numbers.fresh())


@pytest.mark.posix
def test_workers_check_the_finished_batches_and_other_data_is_refused(tmp_path):
    numbers = Numbers(tmp_path / "data")
    by_id(numbers)
    numbers.dl = numbers.dl.new(num_workers=2)
    numbers.predict(ToDisk(tmp_path / "out"))
    numbers.edit(7, "1")
    saved = numbers.predict(ToDisk(tmp_path / "out", resume=True))
    assert numbers.seen.numbers == [3]
    assert_same(saved.preds, numbers.fresh())
    for position in range(8):
        numbers.edit(position, "9")
    with pytest.raises(ValueError, match="every finished batch now loads with other values"):
        numbers.predict(ToDisk(tmp_path / "out", resume=True))


@pytest.mark.parametrize("names_its_own", [False, True])
def test_only_a_dataset_that_reads_unnamed_files_is_loaded_again(names_its_own, tmp_path, monkeypatch):
    numbers, others, loads = Numbers(tmp_path / "data", n=40), Numbers(tmp_path / "other", n=40), []
    by_id(numbers, file=(numbers if names_its_own else others).paths)
    numbers.predict(ToDisk(tmp_path / "out"))
    numbers.edit(7, "1")
    monkeypatch.setattr(
        Path, "read_text", lambda *args, read=Path.read_text, **kw: loads.append(1) or read(*args, **kw)
    )
    result = numbers.predict(ToDisk(tmp_path / "out", resume=True))
    assert numbers.seen.numbers == [3] and (len(loads) < 40) == names_its_own
    assert_same(preds_of(result), numbers.fresh())


class Noisy(ById):
    def __getitem__(self, i):
        return (number_by_id(self.frame.iloc[i]) + torch.rand(4),)


def test_files_that_are_opened_by_id_and_changed_at_random_must_be_named(tmp_path):
    numbers = Numbers(tmp_path / "data")
    by_id(numbers, Noisy)
    numbers.interrupt(ToDisk(tmp_path / "out"))
    with pytest.raises(ValueError, match="give the dataset the paths"):
        numbers.predict(ToDisk(tmp_path / "out", resume=True))
    by_id(numbers, Noisy, file=numbers.paths)
    numbers.interrupt(ToDisk(tmp_path / "out"))
    numbers.edit(2, "7")
    assert len(numbers.predict(ToDisk(tmp_path / "out", resume=True))) == 8 and numbers.seen.numbers == [1, 3]
