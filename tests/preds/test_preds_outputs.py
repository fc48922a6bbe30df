"""Tables, folders of files and named results, beside `get_preds`; bad items; and jobs that must not be mixed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from fastai.vision.all import ImageDataLoaders, Learner, SigmoidRange, TfmdDL
from PIL import Image
from preds_learners import (
    Batches,
    Points,
    assert_same,
    multi_label,
    on_store,
    points,
    points_dl,
    quiet,
    segmentation,
    tabular,
    text_classifier,
    throw,
    vision,
)
from test_preds_disk import die, interrupt, killed
from torch import nn
from torch.utils.data import DataLoader as TorchLoader

from fastai_memsafe.base.folders import ResultFolder
from fastai_memsafe.preds.outputs import table_order, to_table
from fastai_memsafe.preds.outputs.load import load_preds
from fastai_memsafe.preds.outputs.to_disk import ToDisk
from fastai_memsafe.preds.outputs.to_files import ToFiles
from fastai_memsafe.preds.outputs.to_table import ToTable
from fastai_memsafe.preds.reducers import ConfusionCounts


def read(path):
    return pd.read_csv(path) if Path(path).suffix == ".csv" else pd.read_parquet(path)


def as_files(batch):
    return [(f"part/{i}.npy", pred) for i, pred in zip(batch.idxs.tolist(), batch.preds, strict=True)]


OUTPUTS = {
    "disk": lambda folder, **options: ToDisk(folder / "out", **options),
    "table": lambda folder, **options: ToTable(folder / "out.parquet", **options),
    "files": lambda folder, **options: ToFiles(folder / "out", as_files, **options),
}


def preds_of(result):
    if hasattr(result, "preds"):
        return result.preds
    if result.path.is_dir():
        return np.stack([np.load(path) for path in sorted(result.path.glob("*/*"), key=lambda path: int(path.stem))])
    table = read(result)
    return np.stack(table.pred) if "pred" in table else table.iloc[:, 2:].to_numpy()


@pytest.fixture
def photos(tmp_path):
    "A learner, and 12 image files."
    files = [tmp_path / f"{i:02}.png" for i in range(12)]
    for file, pixels in zip(files, np.random.default_rng(0).integers(0, 255, (12, 4, 4, 3), np.uint8), strict=True):
        Image.fromarray(pixels).save(file)
    dls = ImageDataLoaders.from_lists(tmp_path, files, ["cat", "dog"] * 6, bs=2, num_workers=0, device="cpu")
    return quiet(Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(48, 2)))), files


def test_a_submission_is_one_line_and_a_saved_result_knows_its_names(photos, tmp_path):
    learn, files = photos
    dl = learn.dls.test_dl(files)
    learn.get_preds_streamed(dl=dl, reducer=[ToTable(tmp_path / "submission.csv"), ToDisk(tmp_path / "out")])
    table, saved, preds = read(tmp_path / "submission.csv"), load_preds(tmp_path / "out"), learn.get_preds(dl=dl)[0]
    assert list(table) == ["item", "label", *saved.classes] and saved.classes == ["cat", "dog"]
    assert table.item.tolist() == list(saved.items) == list(map(str, files))
    assert table.label.tolist() == [saved.classes[i] for i in preds.argmax(1)]
    assert_same(np.float32(table[saved.classes]), preds)


def test_the_rows_of_a_frame_of_images_are_named_by_their_files(photos, tmp_path):
    learn, files = photos
    frame = pd.DataFrame({"image": [file.stem for file in files], "label": ["cat", "dog"] * 6})
    dl = ImageDataLoaders.from_df(frame, tmp_path, suff=".png", bs=2, num_workers=0).test_dl(frame[3:])
    assert (
        list(map(Path, read(learn.get_preds_streamed(dl=dl, reducer=ToTable(tmp_path / "out.csv"))).item)) == files[3:]
    )


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("make", [tabular, text_classifier, multi_label])
def test_default_tables_are_in_dataset_order(make, suffix, tmp_path, monkeypatch):
    for module in to_table, table_order:
        monkeypatch.setattr(module, "CHUNK_BYTES", 1500)  # several groups and buckets
    learn = make()
    table = read(learn.get_preds_streamed(reducer=ToTable(tmp_path / f"out{suffix}")))
    preds = learn.get_preds()[0]
    assert_same(np.float32(table.iloc[:, 2:]), preds)
    assert table.item.tolist() == (learn.dls.valid.items.index.tolist() if make is tabular else list(range(len(preds))))
    if make is multi_label and suffix == ".parquet":
        assert list(map(list, table.label)) == [
            [c for c, p in zip("abc", row, strict=True) if p > 0.5] for row in preds
        ]


def test_stored_texts_are_named_by_their_origin(tmp_path):
    learn = on_store(tmp_path, is_lm=False)
    table = read(learn.get_preds_streamed(reducer=ToTable(tmp_path / "out.parquet")))
    assert table.item.tolist() == list(map(str, learn.dls.valid.items)) and list(table)[2:] == list("pqr")


def test_columns_hold_strings_numbers_vectors_and_gaps(tmp_path):
    def columns(batch):
        notes = [None if batch.number == 0 else 'a "b",\né'] * len(batch)
        return {"note": notes, "n": batch.idxs / 2 if batch.number else batch.idxs * 0, "top": batch.preds.argsort(1)}

    learn, paths = points(), [tmp_path / "out.csv", tmp_path / "out.parquet"]
    csv, parquet = map(read, learn.get_preds_streamed(reducer=[ToTable(path, columns) for path in paths]))
    top = learn.get_preds()[0].argsort(1).tolist()
    for table in csv, parquet:
        assert table.note[:4].isna().all() and set(table.note[4:]) == {'a "b",\né'} and table.n[5] == 2.5
    assert list(map(list, parquet.top)) == top and csv.top.tolist() == [" ".join(map(str, row)) for row in top]
    frames = ToTable(paths[1], lambda batch: pd.DataFrame(batch.preds.numpy(), columns=list("xyz")).assign(k="k"))
    assert list(read(learn.get_preds_streamed(reducer=frames))) == list("xyzk")


def test_text_that_a_spreadsheet_would_run_is_escaped(tmp_path):
    texts, path = ["=1+1", "@x", "-2+3", "+a", "\tb", "-1", "-1 0.5", "a=b"], tmp_path / "out.csv"
    learn, dl = points(), points_dl(8, bs=8)
    with pytest.warns(UserWarning, match="6 of the cells.*escape_formulas=False"):
        learn.get_preds_streamed(dl=dl, reducer=ToTable(path, lambda _: {"=h": texts}))
    assert read(path)["'=h"].tolist() == [f"'{text}" for text in texts[:5]] + texts[5:]
    learn.get_preds_streamed(dl=dl, reducer=ToTable(path, lambda _: {"=h": texts}, escape_formulas=False))
    assert read(path)["=h"].tolist() == texts


def test_no_kind_of_column_holds_a_live_formula(tmp_path):
    texts = pa.array(["=1+1"] * 4)
    columns = {
        "bytes": [b"=1+1"] * 4,
        "fixed": texts.cast(pa.binary(4)),
        "large": texts.cast(pa.large_binary()),
        "dictionary": texts.dictionary_encode(),
        "category": pd.Categorical(["=1+1"] * 4),
        "chunked": pa.chunked_array([texts]),
        "list": [["=1+1"]] * 4,
        "list of bytes": [[b"=1+1"]] * 4,
        "extension": pa.ExtensionArray.from_storage(pa.json_(), texts),
    }
    with pytest.warns(UserWarning, match="36 of the cells"):
        result = points().get_preds_streamed(dl=points_dl(4), reducer=ToTable(tmp_path / "out.csv", lambda _: columns))
    assert set(read(result).to_numpy().flat) == {"'=1+1"}


@pytest.mark.parametrize(
    "fn, message",
    [
        (lambda batch: batch.preds, "dict of columns"),
        (lambda batch: {"a": [1]}, "has 1 values"),
        (lambda batch: {"a": "text"}, "one str"),
        (lambda batch: {f"a{batch.number}": batch.idxs}, "same columns"),
        (lambda batch: {"a": ["x" if batch.number else 1] * len(batch)}, "same kinds"),
    ],
)
def test_mistakes_in_a_table_are_named(fn, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        points().get_preds_streamed(reducer=ToTable(tmp_path / "out.csv", fn))
    assert not (tmp_path / "out.csv").exists()


def test_masks_become_images_and_replace_only_our_own_files(tmp_path):
    learn, folder = segmentation(), tmp_path / "masks"
    for prefix in "ab":
        masks = ToFiles(folder, lambda b, p=prefix: zip([f"{p}{i}.png" for i in b.items], b.decoded, strict=True))
        learn.get_preds_streamed(reducer=masks)
        (folder / "mine.txt").write_text("mine")
    assert set(os.listdir(folder)) == {"mine.txt", *(f"b{i}.png" for i in range(11))}
    assert np.array_equal(
        [np.array(Image.open(folder / f"b{i}.png")) for i in range(11)], learn.get_preds()[0].argmax(1)
    )
    with pytest.raises(FileExistsError, match=r"mine\.txt"):
        learn.get_preds_streamed(reducer=ToFiles(folder, lambda b: [(str(i or "mine.txt"), b"") for i in b.items]))
    assert (folder / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["../{}", "a/../../{}", "..\\{}", "{folder}/{}", "C:{}", "same", ""])
def test_a_file_name_stays_in_the_folder_and_belongs_to_one_item(name, tmp_path):
    files = ToFiles(tmp_path / "out", lambda batch: [(name.format(i, folder=tmp_path), b"") for i in batch.items])
    with pytest.raises(ValueError, match="Two items" if name == "same" else "inside the folder"):
        points().get_preds_streamed(reducer=files)
    assert os.listdir(tmp_path) == [".out.memsafe"]


@pytest.mark.posix
@pytest.mark.parametrize("when", ["pass", "publish"])
@pytest.mark.parametrize("kind", ["table", "files"])
def test_a_killed_job_resumes(kind, when, tmp_path):
    learn, seen = points(), Batches()
    at = {3: die} if when == "pass" else {0: lambda: setattr(ResultFolder, "publish", lambda *_, **__: die())}
    killed(lambda: learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path), cbs=Batches(at)))
    assert when == "publish" or not list(tmp_path.glob("out*"))
    for _ in range(2):
        result = learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=True), cbs=seen)
        assert_same(preds_of(result), learn.get_preds()[0])
    assert seen.numbers == ([3, 4, 5] if when == "pass" else [])
    shutil.rmtree(result.path) if kind == "files" else result.path.unlink()
    assert len(preds_of(learn.get_preds_streamed(reducer=OUTPUTS[kind](tmp_path, resume=True)))) == 23


@pytest.mark.parametrize("workers", [0, 1])
def test_a_broken_file_is_named_and_its_repair_keeps_the_finished_rows(photos, workers, tmp_path):
    (learn, files), seen = photos, Batches()
    dl, good = learn.dls.test_dl(files, num_workers=workers), files[9].read_bytes()
    files[9].write_bytes(good[:50])
    with pytest.raises(OSError, match=r"(?s)item 9 .*09\.png.*on_error"):
        learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path / "out"))
    files[9].write_bytes(good)
    saved = learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path / "out", resume=True), cbs=seen)
    assert seen.numbers == [4, 5]
    assert_same(saved.preds, learn.get_preds(dl=dl)[0])


@pytest.mark.parametrize("kind", OUTPUTS)
def test_dropped_items_are_listed_and_tried_again(photos, kind, tmp_path):
    learn, files = photos
    dl, good = learn.dls.test_dl(files), files[3].read_bytes()
    expected = learn.get_preds(dl=dl)[0]
    for i in 3, 4, 5:
        files[i].write_bytes(b"broken")
    interrupt(learn, None, at=4, reducer=OUTPUTS[kind](tmp_path), dl=dl, on_error="drop")
    files[3].write_bytes(good)
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"(?s)Left out 2 .*04\.png"):
            result = learn.get_preds_streamed(dl=dl, reducer=OUTPUTS[kind](tmp_path, resume=True), on_error="drop")
        assert [(idx, item) for idx, item, _ in result.errors] == [(4, str(files[4])), (5, str(files[5]))]
        assert "UnidentifiedImageError" in result.errors[0].error
        assert_same(preds_of(result), expected[[0, 1, 2, 3, *range(6, 12)]])


def test_a_finished_result_with_a_broken_item_raises_unless_that_may_be_dropped(photos, tmp_path):
    learn, files = photos
    files[3].write_bytes(b"broken")
    dl = learn.dls.test_dl(files)
    with pytest.warns(UserWarning, match="Left out 1"):
        learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path / "out"), on_error="drop")
    with pytest.raises(OSError, match=r"(?s)03\.png.*on_error"):
        learn.get_preds_streamed(dl=dl, reducer=ToDisk(tmp_path / "out", resume=True))


def test_saved_names_are_picked_as_an_array_is(photos, tmp_path):
    learn, files = photos
    saved = learn.get_preds_streamed(dl=learn.dls.test_dl(files), reducer=ToDisk(tmp_path / "out"))
    names = np.array(list(map(str, files)))
    for index in [3, -1], np.array([[1, 2], [4, 0]]), np.arange(12) % 5 == 0, slice(2, 9, 3), []:
        assert saved.items[index] == names[index].tolist()
    assert saved.items[torch.tensor([5])] == [names[5]]
    assert saved.items[torch.tensor(5)] == names[5]
    with pytest.raises(IndexError, match="mask"):
        saved.items[[True, False]]


class Broken(Points):
    def __getitem__(self, i):
        return 1 / 0 if i in self.skip else super().__getitem__(i)


class OwnIteration(TfmdDL):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("loader", [TfmdDL, TorchLoader, OwnIteration])
def test_every_indexed_loader_can_drop_but_not_nearly_everything(loader, tmp_path):
    learn, dl = points(), loader(Broken(skip=[2, 22]), batch_size=4, num_workers=0)
    with pytest.warns(UserWarning, match="Left out 2"):
        rows = learn.get_preds_streamed(dl=dl, on_error="drop")
    assert [error.idx for error in rows.errors] == [2, 22] and len(rows.idxs) == 21
    assert_same(rows[0], learn.get_preds()[0][rows.idxs])
    dl = loader(Broken(skip=range(1, 23)), batch_size=4, num_workers=0)
    for reducer in ConfusionCounts(), ToDisk(tmp_path), ToDisk(tmp_path, resume=True):
        with pytest.raises(ValueError, match=r"22 of 23 items .*ZeroDivisionError"):
            learn.get_preds_streamed(dl=dl, reducer=reducer, on_error="drop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_change_that_no_fingerprint_shows_is_refused(kind, stream, tmp_path):
    def job(head):
        torch.manual_seed(0)
        learn = points(nn.Sequential(nn.Linear(4, 3), head))
        dl = iter(list(points_dl())) if stream else None
        return lambda **options: learn.get_preds_streamed(
            dl=dl, reducer=OUTPUTS[kind](tmp_path, resume=True), **options
        )

    with pytest.raises(KeyboardInterrupt):
        job(SigmoidRange(0, 5))(cbs=Batches({3: throw(KeyboardInterrupt())}))
    for _ in range(1 if stream else 2):  # unfinished, and then finished
        for head in SigmoidRange(0, 5.1), nn.GELU():
            with pytest.raises(ValueError, match="predicted again"):
                job(head)()
        assert len(job(SigmoidRange(0, 5))()) == 23


def test_rounding_is_no_change(tmp_path):
    learn = points()
    interrupt(learn, tmp_path)
    with learn.model.register_forward_hook(lambda _, __, out: out * (1 + 1e-5)):
        assert len(learn.get_preds_streamed(reducer=ToDisk(tmp_path, resume=True))) == 23


def test_a_random_model_resumes_only_with_the_same_code(tmp_path):
    learn, seen = points(), Batches()
    learn.model.register_forward_hook(lambda _, __, out: out + torch.randn_like(out))
    interrupt(learn, None, reducer=ToDisk(tmp_path, resume=True))
    with learn.model.register_forward_hook(lambda _, __, out: -out), pytest.raises(ValueError, match="predicted again"):
        learn.get_preds_streamed(reducer=ToDisk(tmp_path, resume=True))
    assert len(learn.get_preds_streamed(reducer=ToDisk(tmp_path, resume=True), cbs=seen)) == 23
    assert seen.numbers == [2, 3, 4, 5]


def test_a_mapped_file_is_not_replaced_where_the_system_forbids_it(tmp_path, monkeypatch):
    learn = points()
    old = learn.get_preds_streamed(0, reducer=ToDisk(tmp_path))

    def rename(path, target, rename=Path.rename):
        return throw(PermissionError())() if path == tmp_path / "preds.npy" else rename(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.warns(UserWarning, match="preds~2.npy"):
        learn.get_preds_streamed(reducer=ToDisk(tmp_path))
    assert_same((old.preds, load_preds(tmp_path).preds), (learn.get_preds(0)[0], learn.get_preds()[0]))


def test_an_empty_table_has_a_header(tmp_path):
    assert list(read(vision().get_preds_streamed(dl=[], reducer=ToTable(tmp_path / "out.csv")))) == ["item"]


def test_a_result_of_format_version_2_opens():
    saved = load_preds(Path(__file__).parents[1] / "fixtures" / "preds_v2")
    assert list(saved.items) == ["1", "2", "0"] and saved.idxs.tolist() == [0, 1, 3]
    assert [row["boxes"].tolist() for row in saved.preds] == [[[1] * 4], [[2] * 4] * 2, []]
    assert saved.preds[1]["label"] == "é2" and saved.errors[0][:2] == (2, "x")
