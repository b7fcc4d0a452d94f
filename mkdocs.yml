# The site mirrors the repository, so that the same links work in both.
site_name: mnnjax
docs_dir: .
use_directory_urls: false
# The patterns also apply to the files of the theme and of the search, whose folders are the first four kept.
exclude_docs: |
  /*
  !/css/
  !/img/
  !/js/
  !/search/
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/benchmarks/**/README.md
  !/notebooks/*.ipynb
  !/mnnjax/_formats/*/table.py
  !/tests/support/sharded_model.py

nav:
  - Home: README.md
  - Contents: docs/index.md
  - Guides:
      - docs/guides/compress.md
      - docs/guides/accuracy.md
      - docs/guides/training.md
      - docs/guides/other-frameworks.md
      - docs/guides/language-models.md
      - docs/guides/serving.md
      - docs/guides/gpus.md
      - docs/guides/ops.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/commands.md
      - docs/reference/ops.md
      - docs/reference/error-bounds.md
      - docs/reference/compression.md
      - docs/reference/accelerate.md
      - docs/reference/graphs.md
      - docs/reference/pretrained.md
      - docs/reference/weights.md
      - docs/reference/files.md
      - docs/reference/devices.md
      - docs/reference/gpus.md
  - docs/figures.md
  - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/glossary.md
      - docs/reference/testing.md
      - Benchmarks:
          - benchmarks/README.md
          - benchmarks/models/README.md
          - benchmarks/layers/README.md
          - benchmarks/graphs/README.md
          - benchmarks/gpu/README.md

validation: # --strict makes each warning an error
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
extra_css:
  - docs/manual.css

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.superfences

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false # one entry may describe several arguments
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_"]
            members_order: alphabetical
            separate_signature: true
            show_root_heading: true
            show_source: false
