site_name: ctagd_optax
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Choosing a method: index.md
  - Eigentune and averaging: eigentune.md
  - The epoch methods: epoch-methods.md
  - Variance reduction: variance-reduction.md
  - Recipes: recipes.md
  - Benchmarks:
      - Eigentune: benchmark-eigentune.md
      - Fewer epochs: benchmark-epochs.md
      - Cost of an update: benchmark-cost.md
      - Variance reduction: benchmark-variance-reduction.md
  - API: api.md
  - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            show_bases: false
            show_labels: false
            group_by_category: false
            show_if_no_docstring: true
            separate_signature: true
            docstring_section_style: list
