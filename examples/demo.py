"""Run three small jobs with stock fastai and with fastai_memsafe, and compare their time and memory.

Usage: python examples/demo.py [FOLDER]

FOLDER may hold images or .txt files. A part of it is copied, small enough for stock fastai, and it is not changed.
"""

import contextlib
import io
import multiprocessing
import shutil
import sys
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pydoc_data.topics import topics

warnings.simplefilter("ignore", FutureWarning)  # fastai's own, on import

import psutil  # noqa: E402
from fastai.text.all import *  # noqa: E402
from fastai.vision.all import *  # noqa: E402
from sklearn.datasets import load_sample_images  # noqa: E402

from fastai_memsafe.all import *  # noqa: E402

MB = 1024**2
CHART = Path("demo_output", "demo.png")
ROUTES = ("stock fastai", "fastai_memsafe")


# The jobs. Each differs from stock fastai in one line.


def images(folder: Path, is_ours: bool) -> None:
    block = DataBlock(ImageBlock, get_items=get_image_files, splitter=RandomSplitter(seed=1), item_tfms=Resize(224))
    dls = block.dataloaders(folder / "images", bs=8, num_workers=4, drop_last=False)
    if is_ours:
        dls = cache_items(dls, folder / "image store")
    for _ in range(5):
        for _batch in itertools.chain(dls.train, dls.valid):
            pass


def text(folder: Path, is_ours: bool) -> None:
    if is_ours:
        dls = LazyTextDataLoaders.from_folder(folder / "texts", is_lm=True, valid_pct=0.1, store=folder / "tokens")
    else:
        dls = TextDataLoaders.from_folder(folder / "texts", is_lm=True, valid_pct=0.1)
    for _batch in dls.train:
        pass


def predictions(folder: Path, is_ours: bool) -> None:
    rows = torch.utils.data.TensorDataset(torch.randn(50_000, 16), torch.zeros(50_000, dtype=torch.int64))
    dls = DataLoaders(*(DataLoader(rows, bs=500) for _ in range(2)))
    learn = Learner(dls, nn.Linear(16, 1000), CrossEntropyLossFlat(), path=folder)
    if is_ours:
        learn.get_preds_streamed(reducer=ToDisk(folder / "predictions"))
    else:
        learn.get_preds()


# The data


def make_images(folder: Path) -> None:
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for number in range(96):
        box = number, number // 2, 540 + number, 360 + number // 2
        photos[number % 2].resize((1920, 1280), Image.BILINEAR, box).save(folder / f"{number}.jpg", quality=90)


def make_texts(folder: Path) -> None:
    paragraphs, rng = "\n\n".join(topics.values()).split("\n\n"), random.Random(0)
    for number in range(500):
        (folder / f"{number}.txt").write_text("\n\n".join(rng.sample(paragraphs, 30)), encoding="utf-8")


def copy_some(files: list[Path], folder: Path, most_files: int, most_bytes: int) -> None:
    for number, file in enumerate(sorted(files)[:most_files]):
        if most_bytes > 0:
            most_bytes -= Path(shutil.copyfile(file, folder / f"{number}{file.suffix}")).stat().st_size


def prepare(folder: Path, data: Path | None) -> None:
    "Put the user's images and texts in `folder`, and made-up ones where there are none."
    own_images, own_texts = (get_image_files(data), get_text_files(data)) if data else ([], [])
    if data and max(len(own_images), len(own_texts)) < 10:
        sys.exit(f"{data} is not a folder with at least ten images or ten .txt files.")
    for name, own, make, most in [
        ("images", own_images, make_images, (500, 40 * MB)),
        ("texts", own_texts, make_texts, (2000, 4 * MB)),
    ]:
        (folder / name).mkdir()
        copy_some(own, folder / name, *most) if len(own) >= 10 else make(folder / name)


# The measuring


def own_memory(process: psutil.Process) -> int:
    info = process.memory_info()
    return info.rss - getattr(info, "shared", 0)  # without the libraries' files


def run_job(job: Callable, folder: Path, is_ours: bool, pipe: Connection) -> None:
    pipe.send(own_memory(psutil.Process()))
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):  # progress bars
        job(folder, is_ours)
    pipe.send(time.perf_counter() - began)


def measure(job: Callable, folder: Path, is_ours: bool) -> tuple[float, float]:
    "The seconds that `job` takes in a new process, and the most MB that it adds, with its workers."
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=run_job, args=(job, folder, is_ours, writer))
    child.start()
    writer.close()
    process, before, peak, workers = psutil.Process(child.pid), reader.recv(), 0, 0
    for look in itertools.count():
        with contextlib.suppress(psutil.Error):
            if look % 25 == 0:  # a worker's own pages are slow to count
                workers = sum(worker.memory_full_info().uss for worker in process.children(recursive=True))
            peak = max(peak, own_memory(process) - before + workers)
        if reader.poll(0.01):
            break
    child.join()
    if child.exitcode:
        sys.exit(f"The job '{job.__name__}' failed with {ROUTES[is_ours]}. Its error is printed above.")
    return reader.recv(), peak / MB


def draw(results: dict[str, list[tuple[float, float]]]) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
    for column, (ax, title) in enumerate(zip(axes, ("Seconds", "Peak memory added (MB)"), strict=True)):
        for route, colour in enumerate(("#d55e00", "#0072b2")):
            values = [both[route][column] for both in results.values()]
            bars = ax.barh(np.arange(len(values)) + 0.4 * route - 0.2, values, 0.4, color=colour, label=ROUTES[route])
            ax.bar_label(bars, fmt="%.0f" if column else "%.1f", padding=3)
        ax.set(title=title, yticks=range(len(results)), yticklabels=results)
        ax.margins(x=0.15)
    axes[0].invert_yaxis()
    axes[0].legend(frameon=False)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=110)


def main() -> None:
    CHART.parent.mkdir(exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory(dir=CHART.parent) as scratch:
        folder = Path(scratch).absolute()
        prepare(folder, Path(sys.argv[1]) if len(sys.argv) > 1 else None)
        n_images, n_texts = (len((folder / name).ls()) for name in ("images", "texts"))
        jobs = {
            f"Load {n_images} images for 5 epochs": images,
            f"Tokenize {n_texts} texts, load 1 epoch": text,
            "Keep 190 MB of predictions": predictions,
        }
        print(f"{'':36}{ROUTES[0]:>20}{ROUTES[1]:>22}")
        for title, job in jobs.items():
            results[title] = [measure(job, folder, is_ours) for is_ours in (False, True)]
            print(f"{title:34}", *(f"{seconds:10.1f} s {mb:5,.0f} MB" for seconds, mb in results[title]), flush=True)
    draw(results)
    print(f"\nMemory is the peak that a job adds, with its workers. The chart is in {CHART}")


if __name__ == "__main__":
    main()
