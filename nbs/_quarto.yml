project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    grid:
      body-width: 1080px
    keep-md: true
  commonmark: default

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents: [tutorials/ulmfit.ipynb, tutorials/predictions.ipynb, tutorials/memory.ipynb]
      - section: Reference
        contents:
          - reference/from-fastai.md
          - reference/troubleshooting.md
          - reference/formats.md
          - reference/limits.md
          - reference/benchmarks.md
          - reference/architecture.md
      - section: Source
        contents:
          - section: Text
            contents: api/text/**
          - section: Predictions
            contents: api/preds/**
          - section: Memory
            contents: api/memory/**
          - section: Loading
            contents: api/loading/*
          - section: Base
            contents: api/base/*
          - section: Entry points
            contents: api/*.ipynb

metadata-files: [nbdev.yml]
