project:
  output-dir: _docs

website:
  title: "fastai_memsafe"
  site-url: "/"
  description: "Train and predict with fastai on data that does not fit in RAM"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
