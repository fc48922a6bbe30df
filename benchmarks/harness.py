"""What the benchmarks share: fresh processes under a watchdog, a memory meter, and the tables on the benchmark pages.

Linux only, since it reads /proc.
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

MB = 1024**2
PAGE = Path(__file__).parents[1] / "nbs" / "reference" / "benchmarks.md"
PAGES = [PAGE, *PAGE.with_suffix("").glob("*.md")]


def proc_bytes(file: str, *fields: str) -> int:
    "The sum of the `fields`, given in kB, of a file in /proc."
    return sum(int(kb) for kb in re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+)", Path(file).read_text(), re.M)) * 1024


def held_bytes(pid: int) -> int:
    "The memory of process `pid` that cannot be reclaimed, with shared pages split among their owners."
    try:
        return proc_bytes(f"/proc/{pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem")
    except (FileNotFoundError, ProcessLookupError):
        return 0


class Meter:
    "Measures a block: its `seconds`, and `added_mb`, the peak of this process's plain RSS above where it began."

    def __enter__(self) -> Self:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._rss, self._start = proc_bytes("/proc/self/status", "VmRSS"), time.perf_counter()
        return self

    def __exit__(self, *exc: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self.added_mb = (proc_bytes("/proc/self/status", "VmHWM") - self._rss) / MB


@dataclass
class Run:
    "How a fresh process went."

    value: Any  # What the function returned; `None` if the watchdog ended it
    peak_mb: float  # The watchdog's highest reading for the process and its children
    ended: bool  # Whether the watchdog ended it


def _call(pipe: Connection, fn: Callable, args: tuple) -> None:
    multiprocessing.set_start_method("fork", force=True)  # workers start as they do in a user's script
    pipe.send(fn(*args))


def run_fresh(fn: Callable, *args: Any, limit_mb: float = 8192, interval: float = 0.5) -> Run:
    "Call `fn(*args)` in a new interpreter, and end it if it holds over `limit_mb` at a look every `interval` seconds."
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_call, args=(writer, fn, args))
    child.start()
    writer.close()
    root, peak = psutil.Process(child.pid), 0.0
    while not reader.poll(interval):
        family = [root, *root.children(recursive=True)]
        peak = max(peak, sum(held_bytes(process.pid) for process in family) / MB)
        if peak > limit_mb:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            child.join()
            return Run(None, peak, ended=True)
    try:
        return Run(reader.recv(), peak, ended=False)
    except EOFError:
        raise RuntimeError(f"{fn.__name__}{args} failed: see its traceback above.") from None
    finally:
        child.join()


def publish(name: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    "Print a table, and put it between the marks `<!-- name -->` and `<!-- /name -->` of a benchmark page."
    table = "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
    print(f"\n{name}\n{table}", flush=True)
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    page = next((page for page in PAGES if start in page.read_text()), None)
    if page is None:
        raise ValueError(f"No benchmark page has a place for this table. Add the lines {start} and {end}.")
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n\n{table}\n\n{end}{rest.partition(end)[2]}")


def run_sections(description: str | None, *sections: Callable[[], None]) -> None:
    "Run the `sections` that the command line names, or all of them."
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(by_name))
    names = parser.parse_args().sections or list(by_name)
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(by_name)}")
    for name in names:
        by_name[name]()
