site_name: occupax
site_description: Maximise any function of a policy's occupancy measure.
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            members: false
            merge_init_into_class: true
            members_order: source
            docstring_style: google
            extensions: [docs/griffe_examples.py]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Tutorial:
      - index.md
      - examples.md
  - How-to guides:
      - utilities.md
      - constraints.md
      - environments.md
      - large-spaces.md
      - files.md
      - solving.md
      - runs.md
      - sweeps.md
      - comparing.md
      - gpu.md
      - your-algorithm.md
  - Reference:
      - meanings.md
      - api.md
      - command.md
      - Algorithms:
          - algorithms/auto.md
          - algorithms/nvrpg.md
          - algorithms/linear-pg.md
          - algorithms/pg-oma.md
          - algorithms/tsivr-pg.md
          - algorithms/maxent.md
          - algorithms/primal-dual.md
          - algorithms/variational-pg.md
          - algorithms/reinforce.md
      - architecture.md
  - Benchmarks:
      - benchmarks.md
      - speed.md
      - paper.md
