"""The rules of architecture.md, and the import paths of earlier releases."""

import ast
import subprocess
import sys
from collections import Counter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import fastai_memsafe.all

PACKAGE = Path(fastai_memsafe.__file__).parent
MODULES = [path for path in PACKAGE.rglob("*.py") if path.stem not in ("__init__", "_modidx")]
LAYERS = ["base", "identity", "loading", "sampling", "sources", "store"]  # Each may import those before it
PARTS = ["text", "preds", "memory", "checkpoints"]
MAY_IMPORT = {
    **{layer: set(LAYERS[:number]) for number, layer in enumerate(LAYERS)},
    **{part: {*LAYERS, "migrations"} for part in PARTS},
    "memory": {*LAYERS, "migrations", "checkpoints"},
    "migrations": {*LAYERS, *PARTS},
    "cli": {*LAYERS, *PARTS},
}
RELEASED_PATHS = {
    "memory.guard": "MemoryGuard",
    "memory.outcomes": "MemoryBudgetError",
    "memory.packing": "pack_items",
    "preds.batch": "PredBatch",
    "preds.disk": "ToDisk",
    "preds.gather": "TopK",
    "preds.interpret": "StreamedInterpretation",
    "preds.metrics": "ReduceMetrics TorchMetric",
    "preds.reducers": "ConfusionCounts Fold Reducer TopLosses",
    "preds.saved": "load_preds",
    "text.factories": "LazyTextDataLoaders",
    "text.lens": "compute_lens",
    "text.lm": "LazyLMDataLoader",
    "text.store": "TokenStore",
}


def test_folders_say_what_they_are_for():
    for folder in {path.parent for path in MODULES}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text(encoding="utf-8"))), folder


def test_no_two_modules_share_a_name():
    assert [name for name, count in Counter(path.stem for path in MODULES).items() if count > 1] == []


def test_a_part_imports_only_the_layers_below_it():
    for path in MODULES:
        part, *inside = path.relative_to(PACKAGE).parts
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if inside and isinstance(node, ast.ImportFrom):
                name = resolve_name("." * node.level + (node.module or ""), package)
                if name.startswith("fastai_memsafe."):
                    assert name.split(".")[1] in {part, *MAY_IMPORT[part]}, f"{path} imports {name}"


@pytest.mark.parametrize("module", RELEASED_PATHS)
def test_public_names_import_from_their_released_paths(module):
    starred = {}
    exec(f"from fastai_memsafe.{module} import *", starred)
    for name in RELEASED_PATHS[module].split():
        public = getattr(fastai_memsafe.all, name)
        assert getattr(import_module(f"fastai_memsafe.{module}"), name) is public and starred[name] is public


def test_the_import_loads_no_heavy_library_that_a_text_job_would_not():
    heavy = {"torchvision", "torch._dynamo", "transformers", "datasets", "dask", "accelerate", "torchmetrics"}
    code = "import sys, fastai.text.all; old = {*sys.modules}; import fastai_memsafe.all; print(*{*sys.modules} - old)"
    added = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "fastai_memsafe.all" in added and not added & heavy


def test_an_old_module_alone_still_adds_its_method():
    code = "import fastai_memsafe.preds.stream; from fastai.learner import Learner; Learner.get_preds_streamed"
    subprocess.run([sys.executable, "-c", code], check=True)
