# The same targets as CI, so the two cannot disagree.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: lint-workflows
        name: actionlint
        entry: make lint-workflows
        language: system
        files: ^\.github/workflows/
        pass_filenames: false
