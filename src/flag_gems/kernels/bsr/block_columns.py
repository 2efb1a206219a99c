"""Lists the blocks of a block-sparse matrix by column, and checks its pattern. The blocks stay where they are."""

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, floor_pow2, maximum
from ...runtime.tracing import launch, workspace
from ..common.access import Access, Axis, Index
from ..common.pdl import launch_dependents
from ..common.search import count_below
from ..sort.choice import plan_sort
from ..sort.rows import Rows
from .block_pattern import Pattern, check_offsets, check_pattern

BLOCK = tl.constexpr(128)
SCAN_LANES, SCAN_DEPTH, SCAN_WARPS = 512, 8, 16
MOST_SCANNED = 2**16  # indices, by each SM; these take about as long as a sort's launches


def plan_transposition(pattern: Pattern) -> Pattern:
    """The transposed pattern. With PDL, the next launch may start beside a scan."""
    batches, rows, columns, nnz = pattern[:4]
    scanned = maximum(nnz, SCAN_LANES * SCAN_DEPTH) * ceil_div(batches * columns, hardware(pattern.device).sms)
    lists = _plan_by_scanning(pattern) if scanned <= MOST_SCANNED else _plan_by_sorting(pattern)
    return Pattern(batches, columns, rows, nnz, *lists)


def _plan_by_scanning(pattern: Pattern) -> tuple[Pointer, ...]:
    (batches, rows, columns, nnz), where = pattern[:4], pattern.device
    dtype = pattern.indices.dtype if rows >= 2**31 else torch.int32
    lists = tuple([workspace(batches * size, dtype, where) for size in (columns + 1, nnz, nnz)])
    launch(
        gems_bsr_column_scan_kernel,
        pattern.checkers + batches * columns,
        max_offset=pattern.max_offset,
        num_warps=SCAN_WARPS,
        lists=lists,
        pattern=pattern,
        top_of_rows=floor_pow2(rows),
        LANES=SCAN_LANES,
        DEPTH=SCAN_DEPTH,
    )
    return lists


def _plan_by_sorting(pattern: Pattern) -> tuple[Pointer, ...]:
    (batches, rows, columns, nnz), where = pattern[:4], pattern.device
    table = Operand((batches, columns), (columns, 1), workspace(0, torch.int8, where))  # a sort needs only its shape
    axes = (Axis(batches, columns, 0, (nnz,)), Axis(nnz, 0, 0, (1,)))
    keys, order = plan_sort(Rows.of(Access(table, None, axes, (Index(pattern.indices, columns, 1),), vectorizes=False)))
    ends = batches * (columns + 1)
    out = workspace(ends + batches * nnz, keys.dtype, where)
    launch(
        gems_bsr_column_offsets_kernel,
        ceil_div(maximum(ends, batches * rows), BLOCK.value) + ceil_div(batches * nnz, BLOCK.value),
        max_offset=pattern.max_offset,
        out=out,
        keys=keys,
        order=order,
        pattern=pattern,
        top_of_rows=floor_pow2(rows),
        top_of_nnz=floor_pow2(nnz),
    )
    return out, out + ends, order


@triton.jit
def gems_bsr_column_scan_kernel(
    lists: tl.tuple,
    pattern: tl.tuple,
    top_of_rows: tl.tensor,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The `lists` by column: column_offsets of [batches, columns + 1], and block_rows and order of [batches, nnz].

    order[k] is where the k-th block by column is stored. The first programs check the pattern. Each of the others finds
    the blocks of one column among all those of its batch, and lists them lane by lane.
    """
    launch_dependents(USE_PDL)
    column_offsets, block_rows, order = lists
    rows, columns, nnz = pattern.rows, pattern.columns, pattern.nnz
    program = check_pattern(pattern)
    if program < 0:
        return
    batch, column = program // columns, program % columns
    indices = pattern.indices + batch * nnz
    order += batch * nnz
    tile = tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    before, found = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    for first in range(0, nnz, DEPTH * LANES):
        index = tl.load(indices + first + tile, mask=first + tile < nnz, other=columns)
        before += tl.sum((index < column).to(tl.int32), 0)
        found += tl.sum((index == column).to(tl.int32), 0)
    start = tl.sum(before)
    end, filled = start + tl.sum(found), start + tl.cumsum(found, 0) - found
    for first in range(0, nnz, DEPTH * LANES):
        is_own = tl.load(indices + first + tile, mask=first + tile < nnz, other=columns) == column
        tl.store(order + filled[None, :] + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + tile, mask=is_own)
        filled += tl.sum(is_own.to(tl.int32), 0)
    tl.store(column_offsets + program + batch, start, mask=column == 0)
    tl.store(column_offsets + program + batch + 1, end)
    tl.debug_barrier()
    for first in range(start, end, LANES):
        place = first + tl.arange(0, LANES)
        own = tl.load(order + place, mask=place < end, other=0)
        row = count_below(pattern.offsets + batch * (rows + 1) + 1, rows, own + 1, top_of_rows)
        tl.store(block_rows + batch * nnz + place, row, mask=place < end)


@triton.jit
def gems_bsr_column_offsets_kernel(
    out: tl.tensor, keys: tl.tensor, order: tl.tensor, pattern: tl.tuple, top_of_rows: tl.tensor, top_of_nnz: tl.tensor
) -> None:
    """What `gems_bsr_column_scan_kernel` gives, from keys (batch * columns + column) and order that a sort has left.

    out: the offsets of [batches, columns + 1], then the block rows of [batches, nnz]. `order` is made relative to its
    batch, in place. Each `top` is the largest power of two up to that size.
    """
    batches, rows, columns, nnz = pattern.batches, pattern.rows, pattern.columns, pattern.nnz
    ends = batches * (columns + 1)
    beyond = tl.program_id(0) - tl.cdiv(tl.maximum(ends, batches * rows), BLOCK)
    if beyond < 0:
        lane = tl.program_id(0).to(ends.dtype) * BLOCK + tl.arange(0, BLOCK)
        check_offsets(pattern, lane)
        end = tl.minimum(lane, ends - 1)
        batch = end // (columns + 1)
        tl.store(out + end, count_below(keys + batch * nnz, nnz, end - batch, top_of_nnz))
    else:
        place = beyond * BLOCK + tl.arange(0, BLOCK)
        live = place < batches * nnz
        number = tl.load(order + place, mask=live, other=0)
        row_ends = pattern.offsets + number // nnz * (rows + 1) + 1
        tl.store(out + ends + place, count_below(row_ends, rows, number % nnz + 1, top_of_rows), mask=live)
        tl.store(order + place, number % nnz, mask=live)
