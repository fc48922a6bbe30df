"""Reading files: each format's speed, and the memory for long rows. See nbs/reference/benchmarks/sources.md."""

import gzip
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd
from harness import MB, Meter, publish, run_fresh, run_sections

from fastai_memsafe.sources.decoding import TextReader
from fastai_memsafe.sources.decompression import zstd
from fastai_memsafe.sources.delimited import CsvOptions
from fastai_memsafe.sources.file_sources import FileSource
from fastai_memsafe.text.text_columns import TextColumns

N_TEXTS = 20_000
N_LONG_ROWS = 100


def _count_rows(file: Path) -> int:
    return sum(1 for _ in FileSource(file, TextColumns("text"), TextReader(), CsvOptions(), None).documents(0))


def _read_long_rows(file: Path) -> list[float]:
    peaks = []
    for read in (_count_rows, pd.read_csv):
        with Meter() as meter:
            read(file)
        peaks.append(meter.added_mb)
    return peaks


def csv_memory() -> None:
    "The memory that reading a CSV file with rows of 1 MB takes."
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "long.csv")
        file.write_text("text\n" + "".join(f"{i}{' word' * (MB // 5)}\n" for i in range(N_LONG_ROWS)))
        ours, pandas = run_fresh(_read_long_rows, file).value
    publish(
        "csv-memory",
        [f"{N_LONG_ROWS} rows of 1 MB", "Added memory"],
        [
            ["This package", f"{ours:.0f} MB"],
            ["`pd.read_csv`, as in stock fastai", f"{pandas:.0f} MB"],
        ],
    )


def _cpu_seconds(read: Callable, file: Path) -> float:
    began = time.process_time()
    read(file)
    return time.process_time() - began


def formats() -> None:
    "How fast one core reads each format."
    rng = random.Random(0)
    paragraphs = [part for topic in topics.values() for part in topic.split("\n\n")]
    table = pd.DataFrame({"text": ["\n".join(rng.sample(paragraphs, 8)) for _ in range(N_TEXTS)]})
    lines = "".join(json.dumps({"text": text}) + "\n" for text in table.text).encode()
    files = {
        "a.jsonl": (lines, lambda file: pd.read_json(file, lines=True)),
        "a.jsonl.zst": (zstd.compress(lines), None),
        "a.jsonl.gz": (gzip.compress(lines, 1), lambda file: pd.read_json(file, lines=True)),
        "a.json": (table.to_json(orient="records").encode(), pd.read_json),
        "a.csv": (table.to_csv(index=False).encode(), pd.read_csv),
        "a.parquet": (table.to_parquet(), pd.read_parquet),
    }
    size = table.text.str.len().sum() / MB
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (content, with_pandas) in files.items():
            (file := Path(folder, name)).write_bytes(content)
            ours = f"{size / _cpu_seconds(_count_rows, file):.0f}"
            pandas = f"{size / _cpu_seconds(with_pandas, file):.0f}" if with_pandas else ""
            rows.append([f"`{name[1:]}`", ours, pandas])
    publish("reading-speed", ["MB of text a CPU second", "This package, a row at a time", "pandas, all at once"], rows)


if __name__ == "__main__":
    run_sections(__doc__, formats, csv_memory)
