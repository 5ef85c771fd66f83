site_name: paddle_qat
theme: readthedocs
nav:
  - Start: index.md
  - From a downloaded folder: downloaded.md
  - Training: training.md
  - 训练: training.zh-CN.md
  - Your own quantizer: plugins.md
  - Concepts: concepts.md
  - Results: results.md
  - Troubleshooting: troubleshooting.md
  - The command: command.md
  - quantize: quantize.md
  - calibrate and finetune: calibration.md
  - Targets: targets.md
  - Export: export.md
  - Reports: reports.md
  - Transformers: transformers.md
  - The suites: suites.md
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
