"""Reduces bags: ranges of indices, each of which picks a row of a table.

A thread group goes through one bag in order. A bag longer than `piece` is cut into pieces of that length, the first two
of them joined. At most one such piece then begins in each stretch of `piece` indices, which gives it a group and a slot
in the workspace. A second launch reduces each long bag's slots as the first reduced rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, ceil_pow2, floor_pow2, isqrt, maximum, minimum
from ...runtime.tracing import launch, workspace
from ..common.access import vector_of
from ..common.dtypes import computed_in, widen
from ..common.reductions import divide
from ..common.search import count_below
from .columns import SPREAD, load_columns, store_columns

THREADS, MOST_LANES = 128, 32
LEAST_SPREAD_WIDTH = 17
SHORTEST_PIECE = 128
FEW_INDICES = 1 << 15  # up to here, a second launch costs even bags more than it could save uneven ones


class Bags(NamedTuple):
    table: Operand
    indices: Pointer  # this and the next two are contiguous
    offsets: Pointer  # of the indices' dtype
    weights: Pointer | None
    total: int  # of the bags
    length: int  # of the indices
    has_last_offset: bool
    checks_ends: bool  # whether the first offset must be 0, and a last one in order; otherwise neither is read
    mode: str  # "sum", "mean" or "max"
    padding: int  # an index that is left out, or -1


def choose_piece(bags: Bags) -> int | None:
    """The longest walk through a piece and the longest through slots are alike at about the length's square root."""
    piece = maximum(SHORTEST_PIECE, isqrt(bags.length) // 4)
    return piece if bags.length > minimum(FEW_INDICES, piece * bags.total) else None


def plan_bags(bags: Bags, out: Pointer, sizes: Pointer, winners: Pointer, bag_of: Pointer) -> None:
    """The results are the reduced rows, each bag's size, the index of each maximum, and each index's bag."""
    table, index = bags.table, bags.indices.dtype
    width, vector = table.shape[1], vector_of(table)
    # A thread's work on an index is shared by its columns, so it takes several even where they can't move at once.
    spread = SPREAD if vector == 1 and width >= LEAST_SPREAD_WIDTH else 1
    lanes = minimum(ceil_pow2(ceil_div(width, vector * spread)), MOST_LANES)
    strips, groups = maximum(ceil_div(width, vector * spread * lanes), 1), THREADS // lanes
    piece = choose_piece(bags)
    slots = ceil_div(bags.length, piece) if piece else 0
    slot_programs = ceil_div(slots, groups) * strips
    in_common: dict[str, Any] = {
        "max_offset": maximum(table.span, (maximum(bags.total, slots) + THREADS) * (width + 1), 2 * bags.length),
        "out": out,
        "sizes": sizes,
        "winners": winners,
        "bag_of": bag_of,
        "partials": workspace(slots * width, computed_in(table.dtype), table.device),
        "partial_sizes": workspace(slots, index, table.device),
        "partial_winners": workspace(slots * width if bags.mode == "max" else 0, index, table.device),
        "offsets": bags.offsets,
        "shape": (bags.total, bags.length, piece or bags.length, slots, width, lanes, strips),
        "MODE": bags.mode,
        "THREADS": THREADS,
        "UNROLL": 8 if bags.length > 2 * bags.total else 2,
        "COLUMNS": vector * spread,
        "APART": spread > 1,
    }
    launch(
        gems_embedding_bag_kernel,
        slot_programs + ceil_div(bags.total, groups) * strips,
        table=table.pointer,
        indices=bags.indices,
        weights=bags.weights,
        lookup=(table.shape[0], bags.padding, *table.strides),
        has_last_offset=int(bags.has_last_offset),
        top=floor_pow2(bags.total),
        CHECKS_ENDS=bags.checks_ends,
        **in_common,
    )
    if piece:
        launch(gems_embedding_bag_join_kernel, slot_programs, **in_common)


@triton.jit
def gems_embedding_bag_kernel(
    out: tl.tensor,
    sizes: tl.tensor,
    winners: tl.tensor,
    bag_of: tl.tensor,
    partials: tl.tensor,
    partial_sizes: tl.tensor,
    partial_winners: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    shape: tl.tuple,
    lookup: tl.tuple,
    has_last_offset: tl.tensor,
    top: tl.tensor,
    CHECKS_ENDS: tl.constexpr,
    MODE: tl.constexpr,
    THREADS: tl.constexpr,
    UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
    APART: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """out[b] = the MODE of weights[i] * table[indices[i]], over offsets[b] <= i < offsets[b + 1], but for padding.

    out, winners: [count, width], the result and the index of each maximum. sizes: [count], the terms of each bag.
    indices, weights, bag_of: [length]; bag_of[i] = b. table: [rows, width].
    The first programs take the pieces of long bags instead, and write the three `partial` arrays, of `slots` rows.
    A group has `lanes` threads, each with COLUMNS columns: a vector, or single ones that lie `lanes` APART.
    `top` is the largest power of two up to `count`. `Bags` describes CHECKS_ENDS.
    """
    count, length, piece, slots, width, lanes, strips = shape
    rows, padding, row_stride, column_stride = lookup
    slot_programs = tl.cdiv(slots, THREADS // lanes) * strips
    takes_pieces = tl.program_id(0) < slot_programs
    number, column = _thread_group(
        tl.program_id(0) - tl.where(takes_pieces, 0, slot_programs), lanes, strips, THREADS, COLUMNS, APART
    )
    columns = (column, width, lanes)
    bag, active = number, number < tl.where(takes_pieces, slots, count)
    if takes_pieces:
        bag = count_below(offsets + 1, count - 1, number * piece + 1, top)
    first = tl.load(offsets + bag, mask=active if CHECKS_ENDS else active & (bag > 0), other=0)
    listed = count + has_last_offset if CHECKS_ENDS else count
    last = tl.load(offsets + bag + 1, mask=active & (bag + 1 < listed), other=length)
    in_order = (first >= 0) & (first <= last) & (last <= length) & ((bag > 0) | (first == 0))
    start = first.to(length.dtype)
    end = tl.where(bag + 1 < count, last.to(length.dtype), length)  # as in native, the last bag takes all the rest
    wanted, is_later = active & in_order & (end - start <= piece), number < 0
    if takes_pieces:
        begins = number * piece + start % piece
        wanted, is_later = active & in_order & (start < begins) & (begins < end), begins - start > piece
        start, end = tl.where(is_later, begins, start), tl.minimum(begins + piece, end)
    end = tl.where(wanted, end, start)

    leads, in_bounds = wanted & (column == 0), number >= 0
    state = _no_rows(THREADS, COLUMNS, partials.dtype.element_ty, length.dtype)
    for step in range(0, tl.max(end - start), UNROLL):
        loaded = ()  # type: tl.tuple
        for ahead in tl.static_range(UNROLL):
            place = start + step + ahead
            index = tl.load(indices + place, mask=place < end, other=0)
            valid = (index >= 0) & (index < rows)
            in_bounds &= valid | (place >= end)
            counts = (place < end) & valid & (index != padding)
            row = load_columns(
                table + index.to(length.dtype) * row_stride, column_stride, columns, counts, COLUMNS, APART
            )
            weight = 1 if weights is None else widen(tl.load(weights + place, mask=counts, other=0))[:, None]
            loaded += ((row, weight, counts, index.to(length.dtype)),)
        for ahead in tl.static_range(UNROLL):
            row, weight, counts, word = loaded[ahead]
            state = _take_in(state, widen(row) * weight, counts.to(length.dtype), word[:, None], is_later, MODE)
            tl.store(bag_of + start + step + ahead, bag, mask=leads & (start + step + ahead < end))

    if takes_pieces:
        _store(partials, partial_sizes, partial_winners, state, number, columns, wanted, MODE == "max", APART)
    else:
        _finish(out, sizes, winners, state, bag, columns, wanted, MODE, APART)
        tl.store(sizes + bag + 1, 0, mask=(bag + 1 == count) & (has_last_offset > 0))
    tl.device_assert(in_order | ~active, "offsets must rise from 0 to at most the number of indices")
    tl.device_assert(in_bounds, OPERATOR + ": index out of bounds")


@triton.jit
def gems_embedding_bag_join_kernel(
    out: tl.tensor,
    sizes: tl.tensor,
    winners: tl.tensor,
    bag_of: tl.tensor,
    partials: tl.tensor,
    partial_sizes: tl.tensor,
    partial_winners: tl.tensor,
    offsets: tl.tensor,
    shape: tl.tuple,
    MODE: tl.constexpr,
    THREADS: tl.constexpr,
    UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
    APART: tl.constexpr,
) -> None:
    """out[b] = the MODE of partials[s], over the slots s of each long bag b. Shapes are as in the kernel above.

    The thread group of a long bag's first slot goes through all of them.
    """
    count, length, piece, slots, width, lanes, strips = shape
    slot, column = _thread_group(tl.program_id(0), lanes, strips, THREADS, COLUMNS, APART)
    columns = (column, width, lanes)
    bag = tl.load(bag_of + slot * piece, mask=slot < slots, other=0).to(length.dtype)
    start = tl.load(offsets + bag, mask=bag > 0, other=0).to(length.dtype)
    end = tl.load(offsets + bag + 1, mask=bag + 1 < count, other=length).to(length.dtype)
    wanted = (slot < slots) & (slot == start // piece + 1) & (end - start > piece)
    pieces = tl.where(wanted, (end - start - 1) // piece, 0)

    state = _no_rows(THREADS, COLUMNS, partials.dtype.element_ty, length.dtype)
    for step in range(0, tl.max(pieces), UNROLL):
        for ahead in tl.static_range(UNROLL):
            live = step + ahead < pieces
            place = (slot + step + ahead) * width
            row = load_columns(partials + place, 1, columns, live, COLUMNS, APART)
            size = tl.load(partial_sizes + slot + step + ahead, mask=live, other=0).to(length.dtype)
            words = (
                load_columns(partial_winners + place, 1, columns, live, COLUMNS, APART) if MODE == "max" else state[2]
            )
            state = _take_in(state, row, size, words.to(length.dtype), slot < 0, MODE)
    _finish(out, sizes, winners, state, bag, columns, wanted, MODE, APART)


@triton.jit
def _thread_group(
    program: tl.tensor,
    lanes: tl.tensor,
    strips: tl.tensor,
    THREADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    APART: tl.constexpr,
) -> tl.tuple:
    """Each thread's thread group, counted over all programs, and its first column."""
    thread = tl.arange(0, THREADS)
    column = program % strips * lanes * COLUMNS + (thread & (lanes - 1)) * (1 if APART else COLUMNS)
    return program // strips * (THREADS // lanes) + thread // lanes, column


@triton.jit
def _no_rows(THREADS: tl.constexpr, VECTOR: tl.constexpr, FLOAT: tl.constexpr, INTEGER: tl.constexpr) -> tl.tuple:
    """A thread group's state: its result so far, how many rows that holds, and the index of each maximum."""
    return tl.zeros([THREADS, VECTOR], FLOAT), tl.zeros([THREADS], INTEGER), tl.full([THREADS, VECTOR], -1, INTEGER)


@triton.jit
def _take_in(
    state: tl.tuple, row: tl.tensor, size: tl.tensor, words: tl.tensor, is_later: tl.tensor, MODE: tl.constexpr
) -> tl.tuple:
    total, held, winners = state
    if MODE == "max":
        # As in native, the first of equals wins, and NaN only if it comes first in the whole bag.
        wins = (size > 0)[:, None] & ((held == 0)[:, None] | (row > total) | (is_later[:, None] & (total != total)))
        total, winners = tl.where(wins, row, total), tl.where(wins, words, winners)
    else:
        total += row
    return total, held + size, winners


@triton.jit
def _finish(
    out: tl.tensor,
    sizes: tl.tensor,
    winners: tl.tensor,
    state: tl.tuple,
    bag: tl.tensor,
    columns: tl.tuple,
    mask: tl.tensor,
    MODE: tl.constexpr,
    APART: tl.constexpr,
) -> None:
    total, held, words = state
    if MODE == "mean":
        total = divide(total, tl.maximum(held, 1)[:, None])
    _store(out, sizes, winners, (total, held, words), bag, columns, mask, MODE == "max", APART)


@triton.jit
def _store(
    rows: tl.tensor,
    sizes: tl.tensor,
    winners: tl.tensor,
    state: tl.tuple,
    number: tl.tensor,
    columns: tl.tuple,
    mask: tl.tensor,
    HAS_WINNERS: tl.constexpr,
    APART: tl.constexpr,
) -> None:
    total, held, words = state
    column, width, _lanes = columns
    store_columns(rows + number * width, total, columns, mask, APART)
    tl.store(sizes + number, held, mask=mask & (column == 0))
    if HAS_WINNERS:
        store_columns(winners + number * width, words, columns, mask, APART)
