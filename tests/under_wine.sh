#!/usr/bin/env bash
# Runs Python for Windows under Wine, with the Windows builds of our dependencies: under_wine.sh -m pytest tests/preds
# It needs wine, micromamba and uv on the PATH. The first call installs about 2 GB into .windows/.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/.windows

for program in wine micromamba uv; do
    command -v $program >/dev/null || { echo "$0 needs $program on the PATH." >&2; exit 1; }
done

if [ ! "$home/installed" -nt settings.ini ]; then
    [ -d "$home/python" ] || micromamba create --yes --quiet --channel conda-forge --platform win-64 --prefix "$home/python" python=3.11
    # Wine 8 lacks a DLL that extensions built with a recent Rust need. Hence an older pydantic, and no transformers.
    uv pip install --quiet --python-platform windows --python-version 3.11 --target "$home/python/Lib/site-packages" \
        --requirements pyproject.toml --extra metrics pytest "hypothesis<6.140" pydantic==2.6.4
    touch "$home/installed"
fi

# Wine's own C runtime lacks functions that NumPy calls, and OpenMP fails when it asks Wine about the cores.
export WINEDLLOVERRIDES=ucrtbase=n,b KMP_AFFINITY=disabled OMP_NUM_THREADS=1
export WINEPREFIX=$home/wine WINEDEBUG=-all PYTHONUTF8=1 PYTHONPATH=Z:$PWD
# Through pipes, since Python for Windows cannot use this terminal.
wine "$home/python/python.exe" "$@" </dev/null 2>&1 | cat
