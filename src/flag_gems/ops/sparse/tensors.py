"""Compressed tensors of any layout as a pattern and its values, in PyTorch's own operators."""

import math

import torch
from torch import Tensor

from ...runtime.arguments import BLOCK_LAYOUTS, compressed_pattern
from ...runtime.scalars import Number
from .csr_products import sampled_dots
from .sampled_blocks import sampled_blocks


def with_values(sparse: Tensor, values: Tensor, copies_pattern: bool = False) -> Tensor:
    """A tensor of the same pattern. `values` may add batch dimensions."""
    offsets, indices = compressed_pattern(sparse)
    batch = values.shape[: -3 if sparse.layout in BLOCK_LAYOUTS else -1]
    if batch != indices.shape[:-1]:
        offsets, indices = (part.expand(*batch, -1).contiguous() for part in (offsets, indices))
    elif copies_pattern:
        offsets, indices = offsets.clone(), indices.clone()
    shape = (*batch, *sparse.shape[-2:])
    return torch.sparse_compressed_tensor(
        offsets, indices, values, shape, layout=sparse.layout, device=values.device, check_invariants=False
    )


def sampled_values(sparse: Tensor, left: Tensor, right: Tensor, beta: Number, alpha: Number) -> Tensor:
    """The values of beta * sparse + alpha * left @ right, at the pattern of `sparse`."""
    if sparse.layout in BLOCK_LAYOUTS:
        return sampled_blocks(sparse, left, right, beta, alpha)
    return sampled_dots(sparse, left, right, beta, alpha)


def block_of(sparse: Tensor) -> tuple[int, ...]:
    """It has no sides in CSR and CSC."""
    return tuple(sparse.detach().values().shape[-2:]) if sparse.layout in BLOCK_LAYOUTS else ()


def places_of(sparse: Tensor) -> Tensor:
    """Where each stored block or element lies, counted row by row through all batches. It has the indices' shape."""
    (offsets, indices), (height, width) = compressed_pattern(sparse), block_of(sparse) or (1, 1)
    numbers = torch.arange(indices.shape[-1], dtype=offsets.dtype, device=offsets.device).expand_as(indices)
    compressed = torch.searchsorted(offsets[..., 1:].contiguous(), numbers.contiguous(), right=True)
    is_by_rows = sparse.layout in (torch.sparse_csr, torch.sparse_bsr)
    row, column = (compressed, indices.long()) if is_by_rows else (indices.long(), compressed)
    batch = torch.arange(math.prod(indices.shape[:-1]), device=offsets.device).view(*indices.shape[:-1], 1)
    return (batch * (sparse.shape[-2] // height) + row) * (sparse.shape[-1] // width) + column


def values_in(dense: Tensor, sparse: Tensor) -> Tensor:
    """What `dense` has at the pattern of `sparse`, in the order in which that is stored."""
    block, places = block_of(sparse), places_of(sparse)
    (height, width), (*batch, rows, columns) = block or (1, 1), dense.shape
    across = columns // width
    blocks = dense.reshape(math.prod(batch) * rows // height, height, across, width).transpose(1, 2)
    return blocks[places // max(across, 1), places % max(across, 1)].reshape(*places.shape, *block)
