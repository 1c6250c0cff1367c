site_name: lightning-persample
site_description: Differentially private training and per-sample gradients for PyTorch Lightning
site_dir: build/site
use_directory_urls: false # So that the built files open without a server.
exclude_docs: ruff.toml
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Nothing is loaded from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "!^(on_|setup|teardown|configure_|forward$|state_key$|of$)"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/patient-study.md
      - tutorials/language-model.md
      - tutorials/debugging-data.md
  - How to:
      - how-to/settings.md
      - how-to/data.md
      - how-to/training-step.md
      - how-to/logging.md
      - how-to/sign-off.md
      - how-to/budget.md
      - how-to/audit.md
      - how-to/own-loop.md
      - how-to/huggingface.md
      - how-to/devices.md
      - how-to/command.md
      - how-to/opacus.md
      - how-to/extend.md
  - Explanation:
      - explanation/guarantee.md
      - explanation/mechanism.md
      - explanation/architecture.md
  - Reference:
      - reference/glossary.md
      - reference/training.md
      - reference/reports.md
      - reference/budget.md
      - reference/gradients.md
      - reference/tracking.md
      - reference/toolkit.md
      - reference/set-ups.md
      - reference/formats.md
      - reference/performance.md
      - reference/results.md
