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
        contents:
          - tutorials/images.ipynb
          - tutorials/ulmfit.ipynb
          - tutorials/transformers.ipynb
          - tutorials/predictions.ipynb
          - tutorials/preempted.ipynb
          - tutorials/memory.ipynb
      - section: Reference
        contents:
          - reference/from-fastai.md
          - reference/api.ipynb
          - reference/images.md
          - reference/corpora.md
          - reference/tokenizers.md
          - reference/stores.md
          - reference/text-loaders.md
          - reference/transformers.md
          - reference/predictions.md
          - reference/checkpoints.md
          - reference/memory-guard.md
          - reference/formats.md
          - reference/limits.md
          - reference/architecture.md
      - section: Benchmarks
        contents: [reference/benchmarks.md, auto: reference/benchmarks/*.md]
      - section: Source
        contents:
          - section: Vision
            contents: api/vision/*
          - section: Text
            contents: api/text/**
          - section: Predictions
            contents: api/preds/**
          - section: Memory
            contents: api/memory/**
          - section: Checkpoints
            contents: api/checkpoints/**
          - section: Store
            contents: api/store/*
          - section: Sources
            contents: api/sources/*
          - section: Sampling
            contents: api/sampling/*
          - section: Loading
            contents: api/loading/*
          - section: Identity
            contents: api/identity/*
          - section: Base
            contents: api/base/*
          - section: Migrations
            contents: api/migrations/*
          - section: Entry points
            contents: [auto: api/*.ipynb, auto: api/cli/*]

metadata-files: [nbdev.yml]
