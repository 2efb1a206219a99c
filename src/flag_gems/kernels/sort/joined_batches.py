"""Joins a batch of compressed matrices into one, along whose diagonal they lie."""

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import launch, new
from ..common.access import assert_in_bounds

BLOCK = 1024


def plan_joined_batches(offsets: Operand, indices: Operand, batches: int, columns: int) -> tuple[Operand, Operand]:
    """The offsets and indices of that matrix, in int32. Those given are contiguous: one pattern, or one for each."""
    rows, nnz, is_shared = offsets.shape[-1] - 1, indices.shape[-1], len(indices.shape) == 1
    joined = new((batches * rows + 1,), torch.int32, indices.device), new((batches * nnz,), torch.int32, indices.device)
    launch(
        gems_join_batches_kernel,
        ceil_div(batches * maximum(rows, nnz), BLOCK),
        max_offset=batches * maximum(rows + 1, nnz, columns),
        joined_offsets=joined[0].pointer,
        joined_indices=joined[1].pointer,
        offsets=offsets.pointer,
        indices=indices.pointer,
        sizes=(batches, rows, columns, nnz),
        SHARED=is_shared,
        BLOCK=BLOCK,
    )
    return joined


@triton.jit
def gems_join_batches_kernel(
    joined_offsets: tl.tensor,
    joined_indices: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    sizes: tl.tuple,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """offsets: [batches, rows + 1], and indices: [batches, nnz]; with SHARED, neither has the first dimension.

    A bad index becomes -1, or else it would reach into the next matrix.
    """
    batches, rows, columns, nnz = sizes
    place = tl.program_id(0).to(nnz.dtype) * BLOCK + tl.arange(0, BLOCK)

    live, batch, row = place < batches * rows, place // rows, place % rows
    own = offsets + (row if SHARED else place + batch)
    start, end = tl.load(own, mask=live, other=0), tl.load(own + 1, mask=live, other=0)
    tl.store(joined_offsets + place, batch * nnz + start, mask=live)
    tl.store(joined_offsets + place + 1, batches * nnz, mask=place + 1 == batches * rows)
    rises = (start <= end) & ((row != 0) | (start == 0)) & ((row != rows - 1) | (end == nnz))
    tl.device_assert(rises | ~live, OPERATOR + ": compressed indices must rise from 0 to nnz")

    live = place < batches * nnz
    column = tl.load(indices + (place % nnz if SHARED else place), mask=live, other=0)
    valid = live & (column >= 0) & (column < columns)
    tl.store(joined_indices + place, tl.where(valid, place // nnz * columns + column, -1), mask=live)
    assert_in_bounds(live, valid, OPERATOR)
