"""The layer's two products in plain PyTorch, through a dense weight. ops/sparse/sampled_blocks.py has the formulas."""

import torch
from torch import Tensor


def rows_of_blocks(offsets: Tensor, nnz: int) -> Tensor:
    return torch.searchsorted(offsets[1:], torch.arange(nnz, dtype=offsets.dtype, device=offsets.device), right=True)


def by_blocks(matrix: Tensor, height: int, width: int) -> Tensor:
    """As [block rows, block columns, height, width]."""
    return matrix.reshape(matrix.shape[0] // height, height, matrix.shape[1] // width, width).transpose(1, 2)


def densified(values: Tensor, offsets: Tensor, indices: Tensor, shape: tuple[int, int]) -> Tensor:
    nnz, height, width = values.shape
    zeros = values.new_zeros(shape[0] // height, shape[1] // width, height, width)
    blocks = zeros.index_put((rows_of_blocks(offsets, nnz), indices), values, accumulate=True)
    return blocks.transpose(1, 2).reshape(shape)


def layer_spmm(
    x: Tensor, values: Tensor, bias: Tensor | None, offsets: Tensor, indices: Tensor, size: int, transposes: bool
) -> Tensor:
    weight = densified(values, offsets, indices, (size, x.shape[1]) if transposes else (x.shape[1], size))
    return torch.nn.functional.linear(x, weight if transposes else weight.t(), bias)


def layer_sddmm(left: Tensor, right: Tensor, offsets: Tensor, indices: Tensor, height: int, width: int) -> Tensor:
    blocks = by_blocks(left.t() @ right, height, width)
    return blocks[rows_of_blocks(offsets, indices.shape[0]), indices].contiguous()
