#!/usr/bin/env bash
# Runs Python for Windows under Wine, with the Windows builds of our dependencies: under_wine.sh -m pytest tests/preds
# It needs micromamba, uv, and the Debian packages wine, wine64 and binutils-mingw-w64-x86-64.
# The first call installs about 2 GB into .windows/.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/.windows

for program in wine x86_64-w64-mingw32-ld micromamba uv; do
    command -v $program >/dev/null || { echo "$0 needs $program on the PATH." >&2; exit 1; }
done

if [ ! "$home/installed" -nt settings.ini ]; then
    [ -d "$home/python" ] || micromamba create --yes --quiet --channel conda-forge --platform win-64 --prefix "$home/python" python=3.11
    uv pip install --quiet --python-platform windows --python-version 3.11 --target "$home/python/Lib/site-packages" \
        --requirements pyproject.toml --extra metrics --extra distributed --extra transformers --extra dask \
        pytest pytest-xdist hypothesis sentencepiece datasets zstandard aiohttp
    # Extensions written in Rust take random bytes from a DLL that Wine 8 lacks. This one forwards to an older call.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$home/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 -o "$home/python/bcryptprimitives.dll" "$home/random.def"
    touch "$home/installed"
fi

# Wine's own C runtime lacks functions that NumPy calls, and its C++ runtime corrupts the heap when torch raises.
export WINEDLLOVERRIDES=ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b
export KMP_AFFINITY=disabled OMP_NUM_THREADS=1  # OpenMP fails when it asks Wine about the cores
export WINEPREFIX=$home/wine WINEDEBUG=-all PYTHONUTF8=1 PYTHONPATH=Z:$PWD
unset PYTHONDONTWRITEBYTECODE  # without cached bytecode, each new process takes a minute
# Through pipes, since Python for Windows cannot use this terminal.
wine "$home/python/python.exe" "$@" </dev/null 2>&1 | cat
