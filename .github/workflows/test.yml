name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"  # weekly, so that a new release of a dependency that breaks the install shows

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: settings.ini
      - run: make test

  others:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-latest, python: "3.11" }
          - { os: macos-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.13", pins: fastai==2.8.8 fastcore==2.0.6 fasttransform==0.0.2 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120  # workers that are not forked import torch anew
    env:
      OMP_NUM_THREADS: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: settings.ini
      - run: >-
          pip install ".[metrics,distributed,transformers,dask]" ${{ matrix.pins }}
          pytest pytest-xdist hypothesis sentencepiece datasets zstandard aiohttp
      - run: python -m pytest --numprocesses 2 --dist loadfile
      - run: python -m pytest tests/memory/test_memory_leaks.py
