"""The item store is reused where it is right, and only there."""

import functools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.vision.all import (
    CategoryBlock,
    Datasets,
    ImageBlock,
    PILImage,
    PILImageBW,
    Resize,
    ToTensor,
    get_image_files,
)
from image_samples import assert_same_batches, gap, item, loaders, picture, sorted_files, write_photos
from PIL import Image

from fastai_memsafe.all import cache_items
from fastai_memsafe.cli import main
from fastai_memsafe.store.cache import cached_stores, remove_unless_in_use
from fastai_memsafe.vision.item_store import MAX_RECIPES, ItemStore
from fastai_memsafe.vision.recipes import Recipe


@pytest.fixture
def made(monkeypatch):
    "The entries of each item that is loaded for its record."
    seen, make = [], Recipe.make
    monkeypatch.setattr(Recipe, "make", lambda self, entries: seen.append(entries[0]) or make(self, entries))
    return seen


def cached(dls, store, **options):
    return cache_items(dls, store, n_workers=0, **options)


def size_of(store):
    return sum(file.stat().st_size for file in store.glob("*.tail"))


def assert_like_stock(dls, stock):
    assert_same_batches(dls.valid, stock.valid)
    assert all(gap(item(dls.train, p, 0)[0], item(stock.train, p, 0)[0]) < 4 for p in range(len(stock.train_ds)))


def test_a_changed_added_or_relabelled_file_costs_only_itself(photos, store, made):
    def stock():
        return loaders(photos, splitter=lambda files: np.split(np.argsort([int(f.stem) for f in files])[::-1], [-8]))

    cached(stock(), store)
    assert len(made) == 24
    made.clear()
    picture(100, (90, 70)).save(photos / "a" / "020.jpg")
    picture(101, (90, 70)).save(photos / "a" / "030.jpg")
    (photos / "a" / "002.jpg").rename(photos / "b" / "002.jpg")
    dls = cached(stock(), store)
    assert sorted(file.name for file in made) == ["020.jpg", "030.jpg"]
    assert_like_stock(dls, stock())


def test_folds_copies_and_smaller_sizes_reuse_the_store(tmp_path, store, made):
    photos = write_photos(tmp_path / "photos", 60)
    for seed in range(4):
        cached(loaders(photos, Resize(96), seed=seed), store)
    assert len(made) <= 2 * 60
    made.clear()
    before, copied = size_of(store), shutil.copytree(photos, tmp_path / "copy", copy_function=shutil.copy)
    assert_like_stock(cached(loaders(copied, Resize(96)), store), loaders(copied, Resize(96)))
    assert made == [] and size_of(store) < 1.01 * before
    assert_like_stock(cached(loaders(photos, Resize(48)), store), loaders(photos, Resize(48)))
    assert len(made) == 20 + 8  # the validation set, and the sample


def test_other_content_behind_the_same_stamps_is_noticed(tmp_path, store):
    photos = write_photos(tmp_path / "photos", ending="bmp")
    cached(loaders(photos), store)
    for file in get_image_files(photos):
        info = file.stat()
        Image.open(file).rotate(180).save(file)
        os.utime(file, ns=(info.st_atime_ns, info.st_mtime_ns))
    assert_like_stock(cached(loaders(photos), store), loaders(photos))


def by_number(load):
    dataset = Datasets(range(12), [[load]])
    return dataset.dataloaders(4, shuffle=False, num_workers=0).train


def test_a_file_that_the_users_code_opens_is_watched(tmp_path, store, made):
    for number in range(12):
        np.save(tmp_path / f"{number}.npy", np.full(2000, number))
    stock = by_number(lambda number: np.load(tmp_path / f"{number}.npy"))
    cached(stock, store)
    np.save(tmp_path / "5.npy", np.full(2000, 99))
    made.clear()
    assert_same_batches(cached(stock, store), stock)
    assert made == [5]


@pytest.mark.linux
def test_items_from_files_that_cannot_be_seen_are_stored_again(tmp_path, store, capsys):
    for number in range(12):
        np.full(2000, number, np.int32).tofile(tmp_path / f"{number}.bin")

    def load(number):
        fd = os.open(tmp_path / f"{number}.bin", os.O_RDONLY)  # as a library in C would
        data = os.read(fd, 8000)
        os.close(fd)
        return torch.frombuffer(bytearray(data), dtype=torch.int32)

    stock = by_number(load)
    cached(stock, store)
    before = size_of(store)
    np.full(2000, 99, np.int32).tofile(tmp_path / "5.bin")
    for _ in range(3):
        assert_same_batches(cached(stock, store), stock)
    assert "each call stores the items again" in capsys.readouterr().out and size_of(store) <= 2 * before


def test_another_image_class_has_its_own_records(photos, store):
    for cls in (PILImage, PILImageBW, PILImage):
        stock = loaders(photos, blocks=(ImageBlock(cls), CategoryBlock))
        assert_like_stock(cached(stock, store), stock)


@pytest.mark.parametrize("way", ["exists", "glob", "table", "table for each"])
def test_a_file_that_is_looked_for_or_read_once_is_watched(tmp_path, store, way):
    (folder := tmp_path / "notes").mkdir()
    for name in ("all", "0", "1"):
        (folder / f"{name}.txt").write_text("0")

    @functools.cache
    def note(name):
        return int((folder / name).read_text())

    extra = {
        "exists": lambda number: (folder / f"{number}.new").exists(),
        "glob": lambda number: len(list(folder.glob(f"{number}.n*"))),
        "table": lambda number: note("all.txt") * (number == 5),
        "table for each": lambda number: note(f"{number % 2}.txt") * (number == 5),
    }[way]
    stock = by_number(lambda number: np.full(2000, number + extra(number)))
    before = list(cached(stock, store))
    for name in ("5.new", "all.txt", "1.txt"):
        (folder / name).write_text("70")
    note.cache_clear()
    assert_same_batches(cached(stock, store), stock)
    assert not torch.equal(before[1][0], list(stock)[1][0])


@pytest.mark.linux
def test_an_unseen_file_beside_a_named_one_and_the_remedy(tmp_path, store, capsys):
    def read(file):
        fd = os.open(file, os.O_RDONLY)
        data = os.read(fd, 40_000)
        os.close(fd)
        return np.frombuffer(data, np.int32)

    files = [tmp_path / f"{number}.rgb" for number in range(6)]
    for number, file in enumerate([*files, *(file.with_suffix(".nir") for file in files)]):
        np.full(10_000, number, np.int32).tofile(file)
    hidden = [lambda file: read(file) + read(file.with_suffix(".nir"))]
    named = [lambda file: [file, file.with_suffix(".nir")], lambda both: read(both[0]) + read(both[1])]
    for shade, steps in enumerate([hidden, named]):
        stock = Datasets(files, [steps]).dataloaders(2, shuffle=False, num_workers=0).train
        cached(stock, store)
        np.full(10_000, 50 + shade, np.int32).tofile(tmp_path / "2.nir")
        assert_same_batches(cached(stock, store), stock)
        assert ("stores the items again" in capsys.readouterr().out) == (steps is hidden)


def test_edited_code_gets_its_own_records_and_old_ones_go(store):
    for shade in range(MAX_RECIPES + 2):
        stock = by_number(lambda number, shade=shade: np.full(2000, number + shade))
        assert_same_batches(cached(stock, store), stock)
    assert len(ItemStore(store).recipes) == MAX_RECIPES and len(list(store.glob("*.tail"))) == 4 * MAX_RECIPES
    cached(stock, store, overwrite=True)
    assert len(list(store.glob("*.tail"))) == 4


KILLED = """
import os, sys
from pathlib import Path
from image_samples import loaders
from fastai_memsafe.all import cache_items
from fastai_memsafe.vision import filling, item_store
filling._PUBLISH_SECONDS, add, added = 0, item_store.Appender.add, []
def add_and_die(*args):
    added.append(add(*args))
    if len(added) == 40:
        args[0]._writer.finish()
        os._exit(9)
item_store.Appender.add = add_and_die
cache_items(loaders(Path(sys.argv[1])), sys.argv[2], n_workers=0)
"""


def test_a_killed_build_goes_on(tmp_path, store, made):
    photos = write_photos(tmp_path / "photos", 60)
    killed = subprocess.run([sys.executable, "-c", KILLED, photos, store], cwd=Path(__file__).parent)
    assert killed.returncode == 9
    assert_like_stock(cached(loaders(photos), store), loaders(photos))
    assert 20 < len(made) < 30
    ItemStore(store).verify()


def test_workers_and_executors_make_the_same_records(tmp_path):
    stock = loaders(write_photos(tmp_path / "photos", 60))
    expected = list(cached(stock, tmp_path / "here").train)
    assert_same_batches(cache_items(stock, tmp_path / "workers", n_workers=2).train, expected)
    with ThreadPoolExecutor(2) as executor:
        assert_same_batches(cache_items(stock, tmp_path / "executor", executor=executor).train, expected)


def test_damage_is_refused_in_the_users_folder_and_repaired_in_the_cache(photos, store):
    stock = loaders(photos)
    for path in (store, None):
        cached(stock, path)
        folder = path or next(one.path for one in cached_stores() if (one.manifest or {}).get("source") == str(photos))
        largest = max(folder.glob("*.tail"), key=lambda file: file.stat().st_size)
        with largest.open("r+b") as file:
            file.seek(5000)
            file.write(b"damage")
        if path:
            with pytest.raises(FileExistsError, match=f"{largest.name}.*overwrite=True"):
                cached(stock, path)
        assert_like_stock(cached(stock, path, overwrite=bool(path)), stock)


def test_the_commands_know_an_item_store(photos, capsys):
    dls = cached(loaders(photos), None)
    (folder,) = (one.path for one in cached_stores() if (one.manifest or {}).get("source") == str(photos))
    for arguments in (["info", str(folder)], ["verify", str(folder)], ["cache", "list"]):
        main(arguments)
    printed = capsys.readouterr().out
    assert "16 training items, shrunk" in printed and "is as it was written" in printed and folder.name in printed
    assert not remove_unless_in_use(folder) and dls.one_batch()


def test_a_disk_that_is_too_small_is_refused_first_and_quality_helps(photos, store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1, free=350_000))
    stock = loaders(photos, Resize(96))
    with pytest.raises(OSError, match=r"needs \d+ KB\. Pass quality=90"):
        cached(stock, store)
    assert size_of(store) < 250_000  # the validation set
    assert_like_stock(cached(stock, store, quality=90), stock)


@pytest.mark.parametrize("n_workers", [0, 2])
def test_an_unreadable_image_is_named_or_dropped(tmp_path, store, n_workers):
    photos = write_photos(tmp_path / "photos", 60)
    stock = loaders(photos)
    bad = [stock.train.items[9], stock.valid.items[2]]
    good = bad[1].read_bytes()
    bad[0].write_bytes(b"no image")
    bad[1].write_bytes(good[:700])
    with pytest.raises(ValueError, match=f"{bad[1].name}.*on_error='drop'"):
        cache_items(stock, store, n_workers=n_workers)
    dls = cache_items(stock, store, n_workers=n_workers, on_error="drop")
    assert [Path(name) for name, _ in dls.dropped] == bad and len(stock.valid.items) == 20
    assert sum(len(y) for _, y in dls.valid) == len(dls.valid.items) == 19 and dls.train.has_threads
    assert_same_batches(dls.valid, stock.test_dl(dls.valid.items, with_labels=True))
    bad[1].write_bytes(good)
    assert len(cache_items(stock, store, on_error="drop").dropped) == 1


def test_an_image_past_the_limit_of_pixels_is_named(photos, store, monkeypatch):
    stock = loaders(photos)
    picture(0, (400, 400)).save(huge := stock.train.items[5])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    with pytest.raises(ValueError, match=f"{huge.name}.*limit of 100000 pixels.*MAX_IMAGE_PIXELS"):
        cached(stock, store)


def test_rounding_does_not_cost_the_store(store, made, monkeypatch):
    def load(number):
        return np.linspace(number, 2000, 2000)

    linspace = np.linspace
    for noise, n_made in [(0, 12), (1e-9, 0), (1, 12)]:  # as if NumPy had changed
        monkeypatch.setattr(np, "linspace", lambda *args, noise=noise: linspace(*args) + noise * (args[2] == 2000))
        made.clear()
        cached(by_number(load), store)
        assert len(made) == n_made


@pytest.mark.posix
def test_slow_transforms_keep_the_workers_that_they_need(photos, store, monkeypatch):
    def slow(image: PILImage):
        time.sleep(0.02)
        return image

    monkeypatch.setattr("fastai_memsafe.vision.cached_dls.Machine", lambda: SimpleNamespace(cores=8))
    dataset = Datasets(sorted_files(photos) * 20, [[PILImage.create]])
    for steps, n_workers in [([slow], 3), ([], 0)]:
        dl = cached(dataset.dataloaders(2, after_item=[*steps, Resize(8), ToTensor], num_workers=3).train, store)
        assert dl.fake_l.num_workers == n_workers and next(iter(dl))[0].shape == (2, 3, 8, 8)
