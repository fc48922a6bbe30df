"""`cache_items` beside stock fastai, FFCV and DALI: images a second, memory, a whole job, and accuracy.

FFCV and DALI are left out where they are not installed. The benchmark page says how to install them.
"""

import importlib.util
import os
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from harness import MB, Meter, publish, run_fresh, run_sections
from image_data import DATA, SETS, image_set

BS = 32
MIN_SCALE = 0.35
WORK = [("small", 224, False), ("small", 224, True), ("medium", 320, False), ("large", 224, False)]  # Set, size, random


def cpu_seconds() -> float:
    "Of all this process's threads, and of its children that have ended."
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(dir=DATA.parent)  # on a disk, which /tmp may not be


def stock_dls(folder: Path, size: int, is_random: bool = False, **options: Any) -> Any:
    from fastai.vision.all import ImageDataLoaders, RandomResizedCrop, Resize

    step = RandomResizedCrop(size, min_scale=MIN_SCALE) if is_random else Resize(size)
    options = {"valid_pct": 0.2, "seed": 1, "bs": BS, "num_workers": 0} | options
    return ImageDataLoaders.from_folder(folder, item_tfms=step, **options)


def as_bytes(dl: Any) -> Any:
    "`dl` without the batch transforms, which a GPU would run."
    dl.after_batch = type(dl.after_batch)()
    return dl


def images_a_second(epoch: Callable[[], Iterable], seconds: float, is_warm: bool = False) -> float:
    "For each second of CPU. Whole epochs are counted, since a loader may read ahead."
    for _ in () if is_warm else epoch():
        pass
    began, n_images = cpu_seconds(), 0
    while cpu_seconds() - began < seconds:
        n_images += sum(len(batch[0]) for batch in epoch())
    return n_images / (cpu_seconds() - began)


def ffcv_loader(dl: Any, size: int, is_random: bool, path: str) -> Any:
    "FFCV's raw mode, with the images shrunk as ours are."
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import ToTensor
    from ffcv.writer import DatasetWriter

    width, height = dl.dataset[0][0].size
    longer = width if is_random else round(size * width / height)
    fields = {"image": RGBImageField("raw", max_resolution=longer), "label": IntField()}

    class Items:
        def __len__(self) -> int:
            return len(dl.dataset)

        def __getitem__(self, position: int) -> tuple:
            image, label = dl.dataset[position]
            return image, int(label)

    DatasetWriter(path, fields, num_workers=2).from_indexed_dataset(Items())
    shape = size, size
    crop = RandomResizedCropRGBImageDecoder(shape, (MIN_SCALE, 1)) if is_random else CenterCropRGBImageDecoder(shape, 1)
    pipelines = {"image": [crop, ToTensor()], "label": [IntDecoder(), ToTensor()]}
    return Loader(path, BS, num_workers=1, order=OrderOption.RANDOM, pipelines=pipelines)


def dali_epoch(files: list[str], size: int, is_random: bool) -> Callable[[], Iterable]:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BS, num_threads=1, device_id=None, prefetch_queue_depth=1)
    def pipeline() -> Any:
        encoded, labels = fn.readers.file(files=files, random_shuffle=True, initial_fill=BS)
        if is_random:
            cut = fn.decoders.image_random_crop(encoded, random_area=[MIN_SCALE, 1])
            return fn.resize(cut, size=[size, size]), labels
        shrunk = fn.resize(fn.decoders.image(encoded), resize_shorter=size)
        across, down = (fn.random.uniform(range=(0, 1)) for _ in range(2))
        return fn.crop(shrunk, crop=(size, size), crop_pos_x=across, crop_pos_y=down), labels

    built = pipeline()
    return lambda: (built.run() for _ in range(min(len(files) // BS, 2 if "large" in files[0] else 8)))


def drop_from_page_cache(folder: Path) -> None:
    for file in folder.glob("*.tail"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_work(name: str, size: int, is_random: bool) -> dict[str, float]:
    from fastai_memsafe.all import cache_items

    stock, found = stock_dls(image_set(name), size, is_random), {}
    began = cpu_seconds()
    n_images = sum(len(x) for dl in stock.loaders for x, _ in as_bytes(dl))
    stock_epoch = cpu_seconds() - began
    with scratch() as folder:
        began = cpu_seconds()
        train = as_bytes(cache_items(stock, Path(folder, "store")).train)
        found["build"] = (cpu_seconds() - began) / stock_epoch
        found["stock"] = n_images / stock_epoch
        routes = {"ours": lambda: train}
        if importlib.util.find_spec("ffcv"):
            ffcv = ffcv_loader(stock.train, size, is_random, f"{folder}/set.beton")
            routes["ffcv"] = lambda: ffcv
        rounds = [{key: images_a_second(epoch, 0.7, n > 0) for key, epoch in routes.items()} for n in range(3)]
        found |= {key: statistics.median(one[key] for one in rounds) for key in routes}
        drop_from_page_cache(Path(folder, "store"))
        with Meter() as cold:
            found["cold"] = sum(len(x) for x, _ in train)
        found["cold"] /= cold.seconds
    if importlib.util.find_spec("nvidia.dali"):
        found["dali"] = images_a_second(dali_epoch(list(map(str, stock.train.items)), size, is_random), 1)
    return found


def speed() -> None:
    rows = []
    for name, size, is_random in WORK:
        found = run_fresh(one_work, name, size, is_random, interval=5).value
        step = f"RandomResizedCrop({size}, min_scale={MIN_SCALE})" if is_random else f"Resize({size})"
        rates = [f"{found[key]:,.0f}" if key in found else "" for key in ("stock", "dali", "ffcv", "ours")]
        work = f"{SETS[name][0]} x {SETS[name][1]}, `{step}`"
        ours = [f"{found['ours'] / found['stock']:,.1f}x", f"{found['cold']:,.0f}", f"{found['build']:.2f}"]
        rows.append([work, *rates, *ours])
    peers = ["Stock fastai", "DALI", "FFCV, raw", "`cache_items`"]
    publish("image speed", ["Work", *peers, "Against stock", "Cold, by the clock", "Build, in stock epochs"], rows)


def epoch_mb(copies: int, size: int, is_random: bool) -> tuple[int, float, float]:
    from fastai_memsafe.all import cache_items

    with scratch() as folder:
        for copy in range(copies):
            shutil.copytree(image_set("small"), Path(folder, "images", str(copy)))
        train = as_bytes(cache_items(stock_dls(Path(folder, "images"), size, is_random).train, Path(folder, "store")))
        with Meter() as meter:
            n_images = sum(len(x) for x, _ in train)
        return n_images, sum(file.stat().st_size for file in Path(folder, "store").iterdir()) / MB, meter.added_mb


def memory() -> None:
    rows = []
    for copies, is_random in [(1, False), (10, False), (1, True)]:
        n_images, store_mb, added_mb = run_fresh(epoch_mb, copies, 224, is_random).value
        step = "`RandomResizedCrop`" if is_random else "`Resize`"
        rows.append([step, f"{n_images:,}", f"{store_mb:,.0f} MB", f"{added_mb:.0f} MB"])
    publish("image memory", ["Transform", "Images", "The store", "Peak RSS that an epoch adds"], rows)


def five_epochs(route: str) -> float:
    import torch
    from fastai.vision.all import Learner

    from fastai_memsafe.all import MemoryGuard, cache_items

    class Waiting(torch.nn.Linear):
        "Waits as long as a GPU takes for a batch of a ResNet-50."

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            time.sleep(0.05)
            return super().forward(images[:, :, 0, 0].float())

    dls = stock_dls(image_set("medium"), 320, num_workers=30, bs=8)
    with scratch() as folder, Meter() as meter:
        dls = cache_items(dls, folder) if route == "cache_items" else dls
        for dl in dls.loaders:
            as_bytes(dl)
        learn = Learner(dls, Waiting(3, dls.c), cbs=MemoryGuard("1.2GB") if route == "guard" else None, path=folder)
        with learn.no_bar(), learn.no_logging():
            learn.fit(5)
    return meter.seconds


def whole_job() -> None:
    names = {"stock": "Stock fastai", "guard": '`MemoryGuard("1.2GB")`', "cache_items": "`cache_items`, with its build"}
    runs = {name: run_fresh(five_epochs, route, interval=1) for route, name in names.items()}
    rows = [[name, f"{run.value:.1f} s", f"{run.peak_mb:,.0f} MB"] for name, run in runs.items()]
    publish("image job", ["Route", "Five epochs", "Peak memory of all processes"], rows)


def accuracies() -> dict[str, list[float]]:
    from fastai.vision.all import Learner, Normalize, accuracy, imagenet_stats, resnet18, set_seed

    from fastai_memsafe.all import cache_items

    found: dict[str, list[float]] = {"Stock fastai": [], "`cache_items`": []}
    with scratch() as folder:
        for seed in range(3):
            for name, results in found.items():
                set_seed(seed)
                dls = stock_dls(image_set("small"), 32, True, batch_tfms=Normalize.from_stats(*imagenet_stats))
                dls = cache_items(dls, folder) if "cache" in name else dls
                learn = Learner(dls, resnet18(num_classes=dls.c), metrics=accuracy)
                with learn.no_bar(), learn.no_logging():
                    learn.fit_one_cycle(1, 1e-3)
                results.append(learn.recorder.values[-1][-1])
    return found


def accuracy() -> None:
    found = run_fresh(accuracies).value
    rows = [[name, *(f"{one:.1%}" for one in [*each, statistics.mean(each)])] for name, each in found.items()]
    publish("image accuracy", ["Route", "Seed 0", "Seed 1", "Seed 2", "Mean"], rows)


if __name__ == "__main__":
    run_sections(__doc__, speed, memory, whole_job, accuracy)
