"""Where the blocks of a block-sparse matrix lie, how that is checked, and how they are listed by column."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.launch import Call, allocator, bind, skip
from ..runtime.layout import Layout, ceil_div, floor_pow2
from .access import Access, Axis, Index, assert_in_bounds
from .rank_sort import count_below
from .rows import Rows
from .sort import plan_sort

BLOCK, CHECK_BLOCK = 128, 512


class Pattern(NamedTuple):
    """Describes contiguous offsets of shape (batches, rows + 1) and indices of shape (batches, stored)."""

    batches: int
    rows: int  # this and the next count blocks
    columns: int
    stored: int
    dtype: torch.dtype
    device: torch.device


# Takes the addresses of a pattern's offsets and indices, and stops at a device-side assert if they are out of range.
# Returns the memory to keep alive, the same two addresses for the pattern that is to be walked, and that of the place
# in which each of its blocks is stored, unless they are stored in order.
Preparation = Callable[[int, int], tuple[object, int, int, int | None]]


def plan_check(pattern: Pattern) -> Preparation:
    batches, rows, columns, stored, dtype, where = pattern
    length = batches * max(rows, stored)
    call = Call(check_kernel, ceil_div(length, CHECK_BLOCK), (dtype, dtype), pattern[:4], (CHECK_BLOCK,), 2 * length)
    check = bind(call._replace(reach=max(call.reach, columns)), where) if stored else skip

    def prepare(offsets: int, indices: int) -> tuple[None, int, int, None]:
        check(offsets, indices)
        return None, offsets, indices, None

    return prepare


def plan_transposition(pattern: Pattern) -> tuple[Pattern, Preparation]:
    """The transposed pattern, and what computes it. The blocks themselves stay where they are."""
    batches, rows, columns, stored, index_dtype, where = pattern
    table = Layout.contiguous((batches, columns), torch.int8, where)
    axes = (Axis(batches, columns, 0, (stored,)), Axis(stored, 0, 0, (1,)))
    blocks = Rows.of(Access(table, axes, (Index(index_dtype, columns, 1),), alignment=1))
    sort, dtype = plan_sort(blocks), blocks.key_dtype
    ends = batches * (columns + 1)
    allocate = allocator(Layout.contiguous((ends + blocks.length,), dtype, where))
    programs = ceil_div(max(ends, batches * rows), BLOCK) + ceil_div(blocks.length, BLOCK)
    scalars = (batches, rows, columns, stored, floor_pow2(rows), floor_pow2(stored))
    reach = 2 * batches * max(rows + 1, columns + 1, stored)
    finish = bind(Call(transpose_kernel, programs, (dtype,) * 3 + (index_dtype,), scalars, (BLOCK,), reach), where)

    def transpose(offsets: int, indices: int) -> tuple[object, int, int, int]:
        sorted_memory, keys, order = sort(0, (indices,))
        memory = allocate()
        start = memory.data_ptr()
        finish(start, keys, order, offsets)
        return (sorted_memory, memory), start, start + ends * dtype.itemsize, order

    return Pattern(batches, columns, rows, stored, dtype, where), transpose


@triton.jit
def check_kernel(
    offsets: tl.tensor,
    indices: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stored: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(stored.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = lane < batches * stored
    index = tl.load(indices + lane, mask=live, other=0)
    _check_offsets(offsets, lane, batches, rows, stored)
    assert_in_bounds(live, live & (index >= 0) & (index < columns))


@triton.jit
def _check_offsets(offsets: tl.tensor, lane: tl.tensor, batches: tl.tensor, rows: tl.tensor, stored: tl.tensor) -> None:
    live, row = lane < batches * rows, lane % rows
    offsets += lane + lane // rows
    start, end = tl.load(offsets, mask=live, other=0), tl.load(offsets + 1, mask=live, other=0)
    valid = (start <= end) & ((row > 0) | (start == 0)) & ((row < rows - 1) | (end == stored))
    tl.device_assert(valid | ~live, "compressed indices must rise from 0 to the number of blocks")


@triton.jit
def transpose_kernel(
    out: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    batches: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stored: tl.tensor,
    top_of_rows: tl.tensor,
    top_of_stored: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """From blocks sorted by batch and column, fills `out` with the columns' offsets and then with each block's row."""
    ends = batches * (columns + 1)
    beyond = tl.program_id(0) - tl.cdiv(tl.maximum(ends, batches * rows), BLOCK)
    if beyond < 0:
        lane = tl.program_id(0).to(ends.dtype) * BLOCK + tl.arange(0, BLOCK)
        _check_offsets(offsets, lane, batches, rows, stored)
        end = tl.minimum(lane, ends - 1)
        batch = end // (columns + 1)
        tl.store(out + end, count_below(keys + batch * stored, stored, end - batch, top_of_stored))
    else:
        place = beyond * BLOCK + tl.arange(0, BLOCK)
        live = place < batches * stored
        number = tl.load(order + place, mask=live, other=0)
        row_ends = offsets + number // stored * (rows + 1) + 1
        tl.store(out + ends + place, count_below(row_ends, rows, number % stored + 1, top_of_rows), mask=live)
        tl.store(order + place, number % stored, mask=live)
