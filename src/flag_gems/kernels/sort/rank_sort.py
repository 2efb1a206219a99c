"""A stable sort for few rows, in at most two launches: each row counts the rows that go before it."""

from typing import Any

import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch, workspace
from ..common.access import assert_in_bounds
from ..common.clear import clear
from ..common.pdl import follow_primary
from ..common.search import count_below
from .rows import Rows, Sorted, keys_of, launch_sort

ONE_BLOCK = 4096  # up to here, comparing all pairs is quicker than a second launch
BLOCK = tl.constexpr(1024)
OWN, OTHERS = tl.constexpr(32), tl.constexpr(1024)
RANK_WARPS = 8
ROWS, BLOCKS = tl.constexpr(32), tl.constexpr(16)  # of a merge


def plan_rank_sort(rows: Rows, into: Operand | None = None) -> Sorted:
    """Ranks the rows within blocks by comparing all pairs, then among blocks by binary search."""
    length, where = rows.length, rows.access.table.device
    block = ONE_BLOCK if length <= ONE_BLOCK else BLOCK.value
    blocks = into.pointer if into and length <= block else workspace(2 * length, rows.key_dtype, where)
    launch_sort(gems_rank_sort_kernel, ceil_div(length, OWN.value), rows, num_warps=RANK_WARPS, out=blocks, block=block)
    if length <= block:
        return Sorted(blocks, blocks + length)
    merged = into.pointer if into else workspace(2 * length, rows.key_dtype, where)
    arguments: dict[str, Any] = {"out": merged, "blocks": blocks, "length": length, "launch_pdl": True}
    launch(gems_rank_sort_merge_kernel, ceil_div(length, ROWS.value), max_offset=2 * length, **arguments)
    return Sorted(merged, merged + length)


@triton.jit
def gems_rank_sort_kernel(
    zeros: tl.tuple, out: tl.tensor, keying: tl.tuple, block: tl.tensor, OPERATOR: tl.constexpr
) -> None:
    """Sorts each `block` of rows by key: a row's place is the number of its block's rows that go before it.

    out: [2, length], the keys and the row numbers. A program ranks OWN rows against OTHERS
    at a time. The programs after those write the `zeros`.
    """
    KEY: tl.constexpr = out.dtype.element_ty
    length = keying.length
    beyond = tl.program_id(0) - tl.cdiv(length, OWN)
    if beyond >= 0:
        clear(zeros, beyond)
        return
    first = tl.program_id(0) * OWN
    row = first + tl.arange(0, OWN)
    key, valid = keys_of(row, row < length, keying)
    key = key.to(KEY)
    start = first // block * block
    ties = (key[:, None] == key[None, :]) & (row[:, None] < row[None, :])
    place = start + tl.sum(ties.to(tl.int32), axis=0)
    for others in range(start, tl.minimum(start + block, length), OTHERS):
        other = others + tl.arange(0, OTHERS)
        other_key, _ = keys_of(other, other < length, keying)
        # An earlier program's row also goes first when the keys are equal.
        other_key = other_key.to(KEY) - (other < first).to(KEY)
        place += tl.sum((other_key[:, None] < key[None, :]).to(tl.int32), axis=0)
    tl.store(out + place, key, mask=row < length)
    tl.store(out + length + place, row, mask=row < length)
    assert_in_bounds(row < length, valid, OPERATOR)


@triton.jit
def gems_rank_sort_merge_kernel(out: tl.tensor, blocks: tl.tensor, length: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Merges sorted blocks of BLOCK rows: a row moves by the number of other blocks' rows that go before it.

    out, blocks: [2, length], the keys and the row numbers. A program searches BLOCKS blocks at a time for ROWS rows.
    """
    follow_primary(USE_PDL)
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = tl.load(blocks + place, mask=place < length, other=0)
    row = tl.load(blocks + length + place, mask=place < length)
    own_start = tl.program_id(0) * ROWS // BLOCK * BLOCK
    before = tl.zeros([BLOCKS, ROWS], length.dtype)
    for first in range(0, length, BLOCKS * BLOCK):
        start = first + BLOCK * tl.arange(0, BLOCKS)[:, None]
        limit = key[None, :] + (start < own_start).to(key.dtype)
        size = tl.where(start == own_start, 0, tl.minimum(length - start, BLOCK))
        before += count_below(blocks + start, size, limit, BLOCK)
    place = place - own_start + tl.sum(before, axis=0)
    live = tl.program_id(0) * ROWS + tl.arange(0, ROWS) < length
    tl.store(out + place, key, mask=live)
    tl.store(out + length + place, row, mask=live)
