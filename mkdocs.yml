site_name: paddle_qat
theme: readthedocs
nav:
  - Start: index.md
  - The command: command.md
  - Tutorial: tutorial.md
  - 教程: tutorial.zh-CN.md
  - Concepts: concepts.md
  - Troubleshooting: troubleshooting.md
  - From a downloaded model: inference_models.md
  - Calibration: calibration.md
  - Training: training.md
  - Targets: targets.md
  - Other runtimes: runtimes.md
  - Without labels: finetune.md
  - The suites: suites.md
  - Plug-ins: plugins.md
  - Low bits: low_bits.md
  - Transformers: transformers.md
  - Export: export.md
  - Reports: reports.md
  - Training cost: performance.md
  - Migration: migration.md
  - API: api.md
  - Architecture: architecture.md
  - Development: development.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # One line of a docstring may describe several arguments.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            merge_init_into_class: true
            members: [quantize, save_quantized_model, attend, update_bounds, e2m1, e4m3, e5m2]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
