name: Slow call
description: A call or a model is slower inside use_gems().
labels: [performance]
body:
  - type: textarea
    id: call
    attributes:
      label: The call
      description: The operator, shapes, strides and dtype, and how often indices repeat.
    validations:
      required: true
  - type: textarea
    id: timings
    attributes:
      label: Native's time and ours, and how you measured them
      description: Text, please, not a screenshot. `make bench` takes your shapes with `--shape_file`.
    validations:
      required: true
  - type: textarea
    id: environment
    attributes:
      label: Environment
      description: The first line that `python -m flag_gems` prints, which names the card, torch and Triton.
    validations:
      required: true
