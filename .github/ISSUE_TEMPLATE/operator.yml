name: New operator or form
description: An indexing or block-sparse call still runs on PyTorch's kernel.
labels: [operator]
body:
  - type: input
    id: operator
    attributes:
      label: The operator
      placeholder: aten::masked_scatter
    validations:
      required: true
  - type: textarea
    id: use
    attributes:
      label: Where it matters
      description: The model, typical shapes and dtypes, and the call's share of a step.
    validations:
      required: true
