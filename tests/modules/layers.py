"""Small layers of whole numbers, whose sums are exact in every dtype."""

import torch
from torch import nn

from flag_gems.modules import BlockSparseLinear

from ..accuracy_utils import DEVICE, data, gems_assert_equal


def dense(bias=True, dtype=torch.float32):
    linear = nn.Linear(48, 32, bias, DEVICE, dtype)
    for parameter in linear.parameters():
        parameter.data = data(parameter.shape, dtype, limit=1)
    return linear


def pruned(sparsity=0.5, block=(16, 8), **options):
    return BlockSparseLinear.from_dense(dense(**options), block, sparsity)


def spread(layer, values):
    """These blocks at the layer's pattern, in a dense matrix."""
    full, (height, width) = values.new_zeros(layer.size.tolist()), layer.blocksize
    rows = torch.repeat_interleave(layer.crow_indices.diff())
    for row, column, block in zip(rows.tolist(), layer.col_indices.tolist(), values, strict=True):
        full[row * height : (row + 1) * height, column * width : (column + 1) * width] = block
    return full


def step(module, x, forward=nn.Module.__call__):
    """The result, and the gradients to x and each parameter."""
    x = x.detach().requires_grad_()
    result = forward(module, x)
    weights = torch.arange(result.numel(), device=DEVICE).remainder(3).view(result.shape).to(result.dtype)
    return result.detach(), *torch.autograd.grad(result, [x, *module.parameters()], weights)


def assert_trains_like_dense(layer, x, forward=nn.Module.__call__, dense_forward=None):
    found, expected = list(step(layer, x, forward)), list(step(layer.to_dense(), x, dense_forward or forward))
    found[2], expected[2] = spread(layer, found[2]), expected[2] * spread(layer, torch.ones_like(layer.values))
    for ours, theirs in zip(found, expected, strict=True):
        gems_assert_equal(ours, theirs)
