site_name: jaxhooks
site_dir: build/site
strict: true
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false # it would come from another host
  navigation_depth: 2

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: { noclasses: true }
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub does

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

# docs/site.py makes index.md, contributing.md and the reference.
nav:
  - Start:
      - index.md
      - tour.md
      - training.md
      - steps.md
      - hooks.md
      - choosing.md
      - migrating.md
  - Train:
      - batches.md
      - evaluation.md
      - checkpoints.md
      - restarts.md
      - changing.md
      - steering.md
      - experiments.md
      - populations.md
      - serving.md
  - Watch and debug:
      - report.md
      - summaries.md
      - monitoring.md
      - notices.md
      - costs.md
      - profiling.md
      - nan.md
      - lint.md
      - debugging.md
      - watching.md
  - Scale:
      - scaling.md
      - accelerators.md
      - cloud-tpu.md
  - Reference:
      - api.md
  - About:
      - performance.md
      - tested.md
      - internals.md
      - contributing.md
      - changelog.md
