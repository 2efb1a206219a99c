"""Reads sorted lists: keys, and the offsets of a compressed matrix."""

import triton
import triton.language as tl


@triton.jit
def count_below(keys: tl.tensor, size: tl.tensor, limit: tl.tensor, top: tl.tensor) -> tl.tensor:
    """How many of `size` sorted keys are below `limit`. `top` is a power of two that is over half of `size`."""
    count = tl.zeros(limit.shape, size.dtype)
    stride = tl.cast(top, size.dtype)
    while stride > 0:
        inside = count + stride <= size
        count += tl.where(inside & (tl.load(keys + count + stride - 1, mask=inside, other=0) < limit), stride, 0)
        stride //= 2
    return count


@triton.jit
def row_start(offset: tl.tensor, row: tl.tensor, rows: tl.tensor, nnz: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The `offset` of each row, and whether it and the next are as they must be if all rise from 0 to nnz."""
    start, end = tl.load(offset, mask=live, other=0), tl.load(offset + 1, mask=live, other=0)
    return start, ~live | ((start <= end) & ((row != 0) | (start == 0)) & ((row != rows - 1) | (end == nnz)))
