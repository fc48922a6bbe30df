"""Results of earlier releases, finished or not, are reused where they are still right."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from preds_learners import Batches
from test_preds_never_lost import contents

sys.path.append(str(Path(__file__).parents[1]))
import released_jobs
import released_predictions as released

from fastai_memsafe.all import TokenStore

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = [f"{path.parent.name}/{path.name}" for path in sorted(FIXTURES.glob("predictions_v*/*"))]
pytestmark = [
    pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the fixtures hold hashes of Python 3.11's bytecode"),
    pytest.mark.filterwarnings("ignore:Left out"),
]


BOOKKEEPING = ("item_ledger.npy", "batch_checksums.npy")


def is_same(name, old, fresh):
    "The fixtures' floats were rounded by another processor."
    if name.suffix == ".csv":
        old, fresh = (re.split(rb"(\d\.\d+)", text) for text in (old, fresh))
        return old[::2] == fresh[::2] and np.allclose(*(list(map(float, parts[1::2])) for parts in (old, fresh)))
    if name.suffix != ".npy":
        return old == fresh
    old, fresh = (np.load(io.BytesIO(data)) for data in (old, fresh))
    is_equal = np.allclose if old.dtype.kind == "f" else np.array_equal
    return (old.dtype, old.shape) == (fresh.dtype, fresh.shape) and is_equal(old, fresh)


class Released:
    "A copy of the fixture `name`, and its job."

    def __init__(self, name, tmp_path):
        self.folder, self.fresh = shutil.copytree(FIXTURES / name, tmp_path / "old"), tmp_path / "fresh"
        for path in self.folder.rglob("*"):
            os.utime(path, ns=(released.WRITTEN + 1,) * 2)  # git keeps no dates
        job, self.kind, _ = Path(name).name.split("-")
        if job == "text":
            self.job = lambda: released_jobs.prediction_jobs(TokenStore(FIXTURES / "store_v1"))["text"]
        else:
            made = released.job(job)
            self.job = lambda: released.job(job) if job == "stream" else made

    def predict(self, folder=None, resume=True, **options):
        "Returns the numbers of the batches that were run."
        (learn, arguments), seen = self.job(), Batches()
        reducer = released.output(self.kind, folder or self.folder, resume)
        with learn.no_bar():
            learn.get_preds_streamed(reducer=reducer, cbs=seen, **arguments | options)
        return seen.numbers

    def is_right(self):
        self.predict(self.fresh, resume=False)
        old, fresh = contents(self.folder), contents(self.fresh)
        return all(is_same(name, old[name], fresh[name]) for name in fresh if name.name not in BOOKKEEPING)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_earlier_rows_are_kept(name, tmp_path):
    old = Released(name, tmp_path)
    if "frame" in name:  # its rows have other names now
        expected = [0, 1, 2, 3, 4]
    elif "unfinished" in name:  # the batch with the broken item is tried again
        expected = [3, 4] if "rows" in name or "stream" in name else [0, 3, 4]
    else:
        expected = []
    assert old.predict() == expected and old.is_right()
    assert "stream" in name or old.predict() == []


@pytest.mark.parametrize("name", [name for name in NAMES if "text" not in name])
def test_another_job_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="settings differ"):
        Released(name, tmp_path).predict(act=abs)


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("kind", ["disk", "table", "files"])
def test_a_repaired_item_is_predicted(kind, state, tmp_path):
    old = Released(f"predictions_v2/paths-{kind}-{state}", tmp_path)
    Path("1.txt").write_text("1")
    assert 0 in old.predict() and old.is_right()


@pytest.mark.parametrize("state, expected", [("finished", [2]), ("unfinished", [0, 2, 3, 4])])
def test_a_file_that_a_string_names_may_have_changed(state, expected, tmp_path):
    old = Released(f"predictions_v2/strings-disk-{state}", tmp_path)
    Path("5.txt").write_text("9")
    assert old.predict() == expected and old.is_right()


@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[:-8] + bytes(8)])
def test_rows_without_checksums_are_not_taken_if_they_are_cut_or_zeroed(damage, tmp_path):
    old = Released("predictions_v2/rows-disk-unfinished", tmp_path)
    rows = old.folder / "out/.memsafe-work/preds.rows"
    rows.write_bytes(damage(rows.read_bytes()))
    assert old.predict() == [2, 3, 4] and old.is_right()


@pytest.mark.parametrize("kind, file", [("disk", "out/preds.npy"), ("table", "out.csv"), ("files", "out/3.npy")])
def test_an_earlier_result_is_replaced_unless_it_was_edited(kind, file, tmp_path):
    old = Released(f"predictions_v2/paths-{kind}-finished", tmp_path)
    edited = shutil.copytree(old.folder, tmp_path / "edited")
    (edited / file).write_bytes((edited / file).read_bytes()[:-1] + b"1")
    assert len(old.predict(resume=False)) == 5 and old.is_right()
    with pytest.raises(FileExistsError, match="edited"):
        old.predict(edited, resume=False)


def test_an_earlier_result_with_other_classes_is_refused(tmp_path):
    old = Released("predictions_v2/rows-disk-finished", tmp_path)
    manifest = old.folder / "out" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"classes": ["a", "b"]}))
    learn, _ = old.job()
    learn.dls.vocab = ["b", "a"]
    with pytest.raises(ValueError, match="the classes differ"):
        old.predict()
    learn.dls.vocab = ["a", "b"]
    assert old.predict() == []
