name: Wrong result or error
description: A call behaves differently inside use_gems() than outside it.
labels: [bug]
body:
  - type: textarea
    id: script
    attributes:
      label: A short script that shows it
      render: python
    validations:
      required: true
  - type: textarea
    id: difference
    attributes:
      label: What PyTorch does, and what happens instead
      description: Include the traceback, and the output of `gems.report()`.
    validations:
      required: true
  - type: textarea
    id: environment
    attributes:
      label: Environment
      description: The output of `python -m flag_gems --version`.
    validations:
      required: true
