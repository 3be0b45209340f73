site_name: hpkern
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # some entries describe several arguments at once
nav:
  - index.md
  - Kernels:
      - accelerate.md
      - nnunet.md
      - unet.md
      - layers.md
      - bpca.md
      - stain.md
      - normalisers.md
      - slides.md
      - cam.md
      - register.md
      - spatial.md
      - backends.md
  - Recipes:
      - recipes/index.md
      - recipes/segmentation.md
      - recipes/registration.md
      - recipes/classifiers.md
      - recipes/cam-audit.md
      - recipes/transfer.md
      - recipes/mvt-ofml.md
      - recipes/stain-study.md
      - volumes.md
      - images.md
      - departures.md
      - results.md
  - Reference:
      - api.md
      - commands.md
      - benchmarks.md
      - install.md
      - development.md
