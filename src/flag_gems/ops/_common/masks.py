"""What masked_scatter and masked_select share: their checks, and a mask as their kernels take it."""

import torch

from ...runtime.fallback import rejected
from ...runtime.operand import VECTOR_BYTES, Operand, alignment_of, broadcast_shape
from ...runtime.tracing import filled, new
from .advanced import broadcast_strides
from .checks import check_operands


def broadcast_with_mask(name: str, inp: Operand, mask: Operand, source: Operand | None = None) -> Operand:
    """`inp`, in the shape that it shares with the mask."""
    check_operands(name, inp, mask, source)
    if mask.dtype != torch.bool:
        raise rejected(f"{name}(): expected a boolean mask, but got {mask.dtype}")
    if source and source.dtype != inp.dtype:
        raise rejected(f"{name}(): expected tensors of one dtype, but got {inp.dtype} and {source.dtype}")
    if (shape := broadcast_shape(inp.shape, mask.shape)) is None:
        raise rejected(f"{name}(): a mask of {list(mask.shape)} does not broadcast with {list(inp.shape)}")
    return Operand(shape, broadcast_strides(inp, shape), inp.pointer)


def full_mask(mask: Operand, table: Operand) -> Operand:
    """Contiguous, aligned, and of the table's shape."""
    if mask.numel == table.numel and mask.is_contiguous and alignment_of(mask.pointer) == VECTOR_BYTES:
        return mask
    return filled(new(table.shape, torch.bool, mask.device), mask)
