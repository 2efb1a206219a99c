"""masked_scatter and masked_select, with their gradients, from small to large and from rare masks to full ones."""

import pytest
import torch

from .cases import Case, randn
from .harness import marked

# The shape, the percentage that is set, and whether whole rows are, as where image tokens replace placeholders.
SHAPES = [
    ((64, 64), 50, False),
    ((1000, 301), 50, False),
    ((2048, 1024), 50, False),
    ((8192, 4096), 1, False),
    ((8192, 4096), 50, False),
    ((8192, 4096), 99, False),
    ((8192, 4096), 20, True),
]
CALLS = {
    "masked_select": lambda x, mask, other: x.masked_select(mask),
    "masked_select backward": lambda x, mask, other: x.masked_select(mask),
    "masked_scatter": lambda x, mask, other: x.masked_scatter(mask, other),
    "masked_scatter_": lambda x, mask, other: x.masked_scatter_(mask, other),
    "masked_scatter_backward": lambda x, mask, other: torch.ops.aten.masked_scatter_backward(x, mask, other.shape),
}


@pytest.mark.parametrize("name", marked(CALLS))
def test_masked(bench, name):
    def case(dtype, shape, percent_set, by_row):
        x, other = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
        mask = torch.rand((*shape[:-1], 1) if by_row else shape, device=x.device) < percent_set / 100
        out_grad = other.masked_select(mask) if name.endswith(" backward") else None
        return Case(CALLS[name], (x, mask, other), out_grad, note=f"{percent_set}% set")

    bench.run(name, case, SHAPES, small=[((6, 4), 50, False)], from_shape=lambda shape: (shape, 50, False))
