PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS := $(filter-out harness text_data image_data chart,$(basename $(notdir $(wildcard benchmarks/*.py)))) chart

.PHONY: demo test test-windows lint exported bench docs

.venv/installed: settings.ini setup.py pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

test: lint exported
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/memory/test_memory_leaks.py
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/devices

test-windows:
	tests/under_wine.sh -m pytest $(TESTS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Exports into a copy, so that the check changes nothing and also finds a module that has no notebook.
exported: .venv/installed
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && \
	cp -R pyproject.toml nbs "$$copy" && mkdir "$$copy/fastai_memsafe" && \
	cp fastai_memsafe/__init__.py "$$copy/fastai_memsafe" && \
	(cd "$$copy" && "$(CURDIR)/$(BIN)/nbdev-export") && \
	diff -r -x __pycache__ fastai_memsafe "$$copy/fastai_memsafe" || \
	{ echo "The package differs from the notebooks. Run $(BIN)/nbdev-export."; exit 1; }

bench: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	for script in $(BENCHMARKS); do $(BIN)/python benchmarks/$$script.py || exit 1; done

# The README's source lies in nbs/ and links from there, so its links get that prefix. Those into the site go.
docs: .venv/installed
	@command -v quarto >/dev/null || { echo "make docs needs Quarto on the PATH. conda-forge has it."; exit 1; }
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-readme
	sed -E 's#\]\((tutorials|reference)/#](nbs/\1/#g; s#\[(`[^`]+`)\]\(\./api/[^)]+\)#\1#g' README.md > README.tmp && mv README.tmp README.md
