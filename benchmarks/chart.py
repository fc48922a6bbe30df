"""Memory against the size of the data, as a table and a chart; and the hardware that the benchmark page was run on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import matplotlib.pyplot as plt
import preds
import psutil
import text_loaders
from harness import PAGE, publish, run_fresh, run_sections
from matplotlib.ticker import StrMethodFormatter

STOCK, OURS = "#d55e00", "#0072b2"
PANELS = [
    ("Language-model loader", "million documents", text_loaders.added_mb, ("stock", "ours"), [2e5, 2e6, 2e7], 1e6),
    ("Predictions", "MB of predictions", preds.added_mb, ("get_preds", "ToDisk"), [100, 300, 1000], 1),
]


def growth() -> None:
    figure, axes = plt.subplots(1, len(PANELS), figsize=(9, 3.4), sharey=True, layout="constrained")
    rows = []
    for ax, (title, unit, added_mb, routes, sizes, scale) in zip(axes, PANELS, strict=True):
        xs = [size / scale for size in sizes]
        series = [[run_fresh(added_mb, route, int(size), interval=1).value for size in sizes] for route in routes]
        for ys, label, colour in zip(series, ("stock fastai", "fastai_memsafe"), (STOCK, OURS), strict=True):
            ax.plot(xs, ys, "o-", color=colour, label=label)
            ax.annotate(f"{ys[-1]:,.0f} MB", (xs[-1], ys[-1]), (0, 8), textcoords="offset points", ha="right")
        ax.set(title=title, xlabel=unit, xlim=0)
        ax.spines[["top", "right"]].set_visible(False)
        ax.margins(y=0.12)
        for x, stock, ours in zip(xs, *series, strict=True):
            rows.append([title, f"{x:,g} {unit}", f"{stock:,.0f} MB", f"{ours:,.0f} MB"])
    axes[0].set(ylabel="Peak RSS added (MB)", ylim=0)
    axes[0].yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(PAGE.with_name("memory.png"), dpi=110)
    publish("growth", ["Peak RSS added", "Size", "Stock fastai", "fastai_memsafe"], rows)


def hardware() -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{psutil.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}"
    machine += f", {psutil.virtual_memory().total / 1024**3:.0f} GB, Linux"
    libraries = [f"{name} {version(name)}" for name in ("fastai", "torch", "numpy", "datasets", "litdata")]
    publish(
        "hardware", ["Machine", "Software"], [[machine, ", ".join([f"Python {platform.python_version()}", *libraries])]]
    )


if __name__ == "__main__":
    run_sections(__doc__, growth, hardware)
