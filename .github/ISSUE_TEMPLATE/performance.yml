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
      label: PyTorch's time and ours, and how you measured them
      description: The output of `flag_gems.compare` will do, as text. `make bench` takes your shapes with `--shape_file`.
    validations:
      required: true
  - type: textarea
    id: environment
    attributes:
      label: Environment
      description: The output of `python -m flag_gems --version`.
    validations:
      required: true
