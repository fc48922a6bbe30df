"""The rules of architecture.md."""

import ast
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import fastai_memsafe.all

PACKAGE = Path(fastai_memsafe.__file__).parent
MODULES = [path for path in PACKAGE.rglob("*.py") if path.stem not in ("__init__", "_modidx")]
LAYERS = ["base", "identity", "loading", "sampling", "sources", "store"]  # Each may import those before it
PARTS = ["text", "vision", "preds", "memory", "checkpoints"]
MAY_IMPORT = {
    **{layer: set(LAYERS[:number]) for number, layer in enumerate(LAYERS)},
    **{part: {*LAYERS, "migrations"} for part in PARTS},
    "migrations": {*LAYERS, *PARTS},
    "cli": {*LAYERS, *PARTS},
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


def test_the_import_loads_no_heavy_library_that_a_text_job_would_not():
    heavy = {"torchvision", "torch._dynamo", "transformers", "datasets", "dask", "accelerate", "torchmetrics"}
    heavy.add("pyarrow.parquet")  # half of what the import would take
    code = "import sys, fastai.text.all; old = {*sys.modules}; import fastai_memsafe.all; print(*{*sys.modules} - old)"
    added = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "fastai_memsafe.all" in added and not added & heavy
