"""Joins a batch of compressed matrices into one, along whose diagonal they lie."""

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import launch, new
from ..common.access import assert_in_bounds
from ..common.search import row_start

BLOCK = tl.constexpr(1024)


def plan_joined_batches(offsets: Operand, indices: Operand, batches: int, columns: int) -> tuple[Operand, Operand]:
    """The offsets and indices of that matrix, in int32. Those given are contiguous: one pattern, or one for each."""
    rows, nnz, is_shared = offsets.shape[-1] - 1, indices.shape[-1], len(indices.shape) == 1
    joined = new((batches * rows + 1,), torch.int32, indices.device), new((batches * nnz,), torch.int32, indices.device)
    launch(
        gems_join_batches_kernel,
        ceil_div(batches * maximum(rows, nnz), BLOCK.value),
        max_offset=batches * maximum(rows + 1, nnz, columns),
        joined=joined,
        offsets=offsets.pointer,
        indices=indices.pointer,
        sizes=(batches, rows, columns, nnz),
        SHARED=is_shared,
    )
    return joined


@triton.jit
def gems_join_batches_kernel(
    joined: tl.tuple,
    offsets: tl.tensor,
    indices: tl.tensor,
    sizes: tl.tuple,
    SHARED: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """offsets: [batches, rows + 1], and indices: [batches, nnz]; with SHARED, neither has the first dimension.

    A bad index becomes -1, or else it would reach into the next matrix.
    """
    batches, rows, columns, nnz = sizes
    joined_offsets, joined_indices = joined
    place = tl.program_id(0).to(nnz.dtype) * BLOCK + tl.arange(0, BLOCK)

    live, batch, row = place < batches * rows, place // rows, place % rows
    start, rises = row_start(offsets + (row if SHARED else place + batch), row, rows, nnz, live)
    tl.store(joined_offsets + place, batch * nnz + start, mask=live)
    tl.store(joined_offsets + place + 1, batches * nnz, mask=place + 1 == batches * rows)
    tl.device_assert(rises, OPERATOR + ": compressed indices must rise from 0 to nnz")

    live = place < batches * nnz
    column = tl.load(indices + (place % nnz if SHARED else place), mask=live, other=0)
    valid = live & (column >= 0) & (column < columns)
    tl.store(joined_indices + place, tl.where(valid, place // nnz * columns + column, -1), mask=live)
    assert_in_bounds(live, valid, OPERATOR)
