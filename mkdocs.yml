# `make docs` builds this site into build/site. A broken link or anchor fails the build.
site_name: rayform
site_dir: build/site
use_directory_urls: false # The site then opens from a disk, with no server.
strict: true
hooks: [docs/mkdocs_hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/api] # The Makefile copies the packages there, in their installed layout.
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            extensions: [docs/mkdocs_hooks.py:FieldsOnly]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started:
      - Overview: README.md
      - docs/tutorial.md
      - docs/jobs.md
      - docs/recipes.md
  - Guides:
      - docs/accuracy.md
      - docs/cost.md
      - docs/quotes.md
      - docs/labels.md
      - docs/documents.md
      - docs/long-texts.md
      - docs/images.md
      - docs/steps.md
      - docs/student.md
      - docs/embeddings.md
      - docs/report.md
      - docs/notebooks.md
      - docs/ray-data.md
      - docs/run-batch.md
      - docs/migrating.md
  - Operations:
      - docs/reruns.md
      - docs/clusters.md
      - docs/gpus.md
      - docs/quantization.md
      - docs/lora.md
      - docs/performance.md
  - Reference:
      - docs/api.md
      - docs/cli.md
      - docs/inputs.md
      - docs/outputs.md
      - docs/constraints.md
      - docs/models.md
      - docs/limits.md
      - CHANGELOG.md
  - Internals:
      - docs/architecture.md
      - docs/output-format.md
      - docs/gpu-backend.md
      - CONTRIBUTING.md
