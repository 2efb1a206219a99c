"""Reduces bags: ranges of indices, each of which picks a row of a table.

A thread group goes through one bag. A bag longer than `piece` is cut into pieces of that length, with the first two
of them joined. At most one such piece then begins in each stretch of `piece` indices, which gives it a group and a slot
in the workspace. A second launch reduces each long bag's slots as the first reduced rows.

With `Features`, each bag reads its feature's table, and the results of one sample lie side by side.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import VECTOR_BYTES, Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, ceil_pow2, floor_pow2, isqrt, maximum, minimum
from ...runtime.tracing import launch, workspace
from ..common.access import vector_of
from ..common.columns import load_columns, parts_for, store_columns
from ..common.dtypes import Bias, computed_in, scaled, widen
from ..common.features import IS_MEAN, PADDING, ROWS, WIDTH, Features, fact, place_of, table_of
from ..common.pdl import follow_primary, launch_dependents
from ..common.reductions import divide
from ..common.search import count_below

THREADS, MOST_LANES = 128, 32
THREAD_BYTES, SHORT_BAGS_BYTES = 32, 64  # of each row; starting a program takes as long as a short bag does
IN_FLIGHT_BYTES, MOST_UNROLL = 128, 8  # for each thread
REGISTERS = 64  # left to itself, the assembler takes fewer and waits for each load before it issues the next
TEAM_THREADS = 8  # that the teams of a narrow bag have between them
WARP_BYTES = 4096  # of rows, from which a warp's work repays a program of its own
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
    ends: str  # the outer offsets are "ignored", or must be 0 and "within" the indices, or 0 and "exact"ly their end
    mode: str  # "sum", "mean" or "max"
    padding: int = -1  # an index that is left out
    are_uneven: bool = False  # as a graph's degrees are
    mean_width: int | None = None  # of several tables; `table` then only bounds them


class BagResults(NamedTuple):
    out: Pointer
    sizes: Pointer | None = None  # of the bags
    winners: Pointer | None = None  # the index of each maximum
    bag_of: Pointer | None = None  # each index
    alpha: Int64 | None = None  # scales a result before it is rounded
    bias: Bias | None = None  # its matrix is like `out`, or `out` itself
    features: Features | None = None


def choose_piece(bags: Bags) -> int | None:
    """The longest walk through a piece and the longest through slots are alike at about the length's square root."""
    if bags.are_uneven:  # a hub may have a sixteenth of a graph's edges, but no node twice
        hub = minimum(bags.length // 16, bags.table.shape[0])
        piece = maximum(SHORTEST_PIECE // 4, isqrt(hub) // 2, bags.length // bags.total // 4)
        return piece if bags.length > piece else None
    piece = maximum(SHORTEST_PIECE, isqrt(bags.length) // 4)
    return piece if bags.length > minimum(FEW_INDICES, piece * bags.total) else None


class Split(NamedTuple):
    threads: int
    teams: int  # of a thread group, which take rows in turn
    lanes: int  # threads of a team
    sharers: int  # threads that read the indices for one another
    unroll: int
    vector: int  # columns.py describes this and the next
    parts: int
    mode: str  # as in `Bags`


def choose_split(bags: Bags) -> Split:
    table, mean_length = bags.table, bags.length // bags.total
    width, vector, are_short = bags.mean_width or table.shape[1], vector_of(table), bags.length <= 2 * bags.total
    vector_bytes = vector * table.dtype.itemsize
    wanted = VECTOR_BYTES if bags.mode == "max" else SHORT_BAGS_BYTES if are_short else THREAD_BYTES
    parts = parts_for(width // vector, vector_bytes, wanted)
    lanes = int(minimum(ceil_pow2(ceil_div(width, vector * parts)), MOST_LANES))
    # Narrow rows leave threads free to share a bag, which then read its indices together.
    teams = 1 if bags.mode == "max" or mean_length < TEAM_THREADS else max(TEAM_THREADS // lanes, 1)
    unroll = 1 if are_short else min(IN_FLIGHT_BYTES // (parts * vector_bytes), MOST_UNROLL)
    # A program lasts as long as its longest bag.
    warp = hardware(table.device).warp_size
    is_one_warp = bags.are_uneven and mean_length * warp * parts * vector_bytes >= teams * WARP_BYTES
    return Split(warp if is_one_warp else THREADS, teams, lanes, min(lanes, unroll), unroll, vector, parts, bags.mode)


def plan_bags(bags: Bags, results: BagResults) -> None:
    table, index, split, piece = bags.table, bags.indices.dtype, choose_split(bags), choose_piece(bags)
    width, groups = table.shape[1], split.threads // (split.teams * split.lanes)
    strips = maximum(ceil_div(width, split.vector * split.parts * split.lanes), 1)
    slots = ceil_div(bags.length, piece) if piece else 0
    slot_programs = ceil_div(slots, groups) * strips
    is_lean = bags.mode != "max" and split.vector * table.dtype.itemsize == VECTOR_BYTES and not bags.weights
    in_common: dict[str, Any] = {
        "max_offset": maximum(table.span, (maximum(bags.total, slots) + THREADS) * (width + 1), 2 * bags.length),
        "num_warps": split.threads // hardware(table.device).warp_size,
        "results": results,
        "partials": (
            workspace(slots * width, computed_in(table.dtype), table.device),
            workspace(slots, index, table.device),
            workspace(slots * width, index, table.device) if bags.mode == "max" else None,
        ),
        "first_slots": workspace(2 * slots, index, table.device),
        "shape": (bags.total, bags.length, piece or bags.length, slots, width, strips),
        "SPLIT": split,
    }
    launch(
        gems_embedding_bag_kernel,
        slot_programs + ceil_div(bags.total, groups) * strips,
        maxnreg=REGISTERS if is_lean else REGISTERS + 16,
        table=table.pointer,
        indices=bags.indices,
        offsets=bags.offsets,
        weights=bags.weights,
        lookup=(table.shape[0], bags.padding, *table.strides),
        has_last_offset=int(bags.has_last_offset),
        top=floor_pow2(bags.total),
        ENDS=bags.ends,
        **in_common,
    )
    if piece:
        in_common |= {"SPLIT": split._replace(unroll=MOST_UNROLL), "maxnreg": 2 * REGISTERS, "launch_pdl": True}
        launch(gems_embedding_bag_join_kernel, slot_programs, **in_common)


@triton.jit
def gems_embedding_bag_kernel(
    results: tl.tuple,
    partials: tl.tuple,
    first_slots: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    shape: tl.tuple,
    lookup: tl.tuple,
    has_last_offset: tl.tensor,
    top: tl.tensor,
    ENDS: tl.constexpr,
    SPLIT: tl.tuple,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """out[b] = the sum, mean or maximum of weights[i] * table[indices[i]], over offsets[b] <= i < offsets[b + 1].

    out, winners: [count, width]. sizes: [count]. indices, weights, bag_of: [length]. table: [rows, width].
    The first programs take the pieces of long bags instead. They write `partials`, which are like the first three
    `BagResults`, and first_slots: [slots, 2], with each slot's bag, and in a bag's first slot its number of pieces.
    `top` is the largest power of two up to `count`. `Bags` describes ENDS.
    """
    count, length, piece, slots, width, strips = shape
    rows, padding, row_stride, column_stride = lookup
    launch_dependents(USE_PDL)
    slot_programs = tl.cdiv(slots, SPLIT.threads // (SPLIT.teams * SPLIT.lanes)) * strips
    takes_pieces = tl.program_id(0) < slot_programs
    program = tl.program_id(0) - tl.where(takes_pieces, 0, slot_programs)
    number, team, column = _thread_group(program, strips, SPLIT)
    bag, active = number, number < tl.where(takes_pieces, slots, count)
    if takes_pieces:
        bag = count_below(offsets + 1, count - 1, number * piece + 1, top)
    first = tl.load(offsets + bag, mask=active & (bag > 0) if ENDS == "ignored" else active, other=0)
    listed = count if ENDS == "ignored" else count + has_last_offset
    last = tl.load(offsets + bag + 1, mask=active & (bag + 1 < listed), other=length)
    in_order = (first >= 0) & (first <= last) & (last <= length) & ((bag > 0) | (first == 0))
    if ENDS == "exact":
        in_order &= (bag + 1 < count) | (last == length)
    start = first.to(length.dtype)
    end = tl.where(bag + 1 < count, last.to(length.dtype), length)  # as in PyTorch, the last bag takes all the rest
    wanted, is_later = active & in_order & (end - start <= piece), number < 0
    if takes_pieces:
        begins = number * piece + start % piece
        wanted, is_later = active & in_order & (start < begins) & (begins < end), begins - start > piece
        tl.store(first_slots + 2 * number, bag, mask=active)
        tl.store(first_slots + 2 * number + 1, tl.where(wanted & ~is_later, (end - start - 1) // piece, 0), mask=active)
        start, end = tl.where(is_later, begins, start), tl.minimum(begins + piece, end)
    end = tl.where(wanted, end, start)

    own_width = width
    if results.features is not None:
        table, own_width = table_of(results.features, bag, table, active), fact(results.features, bag, WIDTH, active)
        rows, padding = fact(results.features, bag, ROWS, active), fact(results.features, bag, PADDING, active)
        row_stride, column_stride = own_width, 1
        end = tl.where(program % strips * (SPLIT.lanes * SPLIT.parts * SPLIT.vector) < own_width, end, start)
    table, spread = table + column * column_stride, (own_width - column, SPLIT.lanes * SPLIT.vector, column_stride)
    own_place, in_bounds = start + team + tl.arange(0, SPLIT.threads) % SPLIT.sharers * SPLIT.teams, number >= 0
    leads = column < SPLIT.sharers * SPLIT.vector
    state = _no_rows(SPLIT, partials[0].dtype.element_ty, length.dtype)
    upcoming = _load_terms(indices, weights, own_place, end, SPLIT)
    for step in range(0, tl.max(end - start), SPLIT.unroll * SPLIT.teams):
        loaded = ()  # type: tl.tuple
        for k in tl.static_range(SPLIT.unroll // SPLIT.sharers):
            index, own_weight = upcoming[k]
            place = own_place + step + k * SPLIT.sharers * SPLIT.teams
            valid = (index >= 0) & (index < rows)
            in_bounds &= valid | (place >= end)
            own_word = tl.where((place < end) & valid & (index != padding), index.to(length.dtype), -1)
            for sharer in tl.static_range(SPLIT.sharers):
                word = _shared(own_word, sharer, SPLIT.sharers)
                row = load_columns(table + word * row_stride, spread, (word >= 0) & (column < own_width), SPLIT)
                loaded += ((row, word, own_weight),)
        upcoming = _load_terms(indices, weights, own_place + step + SPLIT.unroll * SPLIT.teams, end, SPLIT)
        for ahead in tl.static_range(SPLIT.unroll):
            row, word, own_weight = loaded[ahead]
            term = widen(row)
            if weights is not None:
                term *= tl.where(word >= 0, _shared(widen(own_weight), ahead % SPLIT.sharers, SPLIT.sharers), 0)[
                    :, None
                ]
            state = _take_in(state, term, (word >= 0).to(length.dtype), word[:, None], is_later, SPLIT.mode)
        if results.bag_of is not None:
            for k in tl.static_range(SPLIT.unroll // SPLIT.sharers):
                place = own_place + step + k * SPLIT.sharers * SPLIT.teams
                tl.store(results.bag_of + place, bag, mask=leads & (place < end))

    state, wanted = _join_teams(state, SPLIT), wanted & (team == 0)
    if takes_pieces:
        _store(partials, state, number, (column, width), wanted, SPLIT)
    else:
        _finish(results, state, bag, (column, width), wanted, SPLIT)
        if results.sizes is not None:
            tl.store(results.sizes + bag + 1, 0, mask=(bag + 1 == count) & (has_last_offset > 0))
    if results.features is not None:
        tl.device_assert(in_order | ~active, OPERATOR + ": offsets must rise from 0 to the number of ids")
    elif ENDS == "exact":
        tl.device_assert(in_order | ~active, OPERATOR + ": compressed indices must rise from 0 to nnz")
    else:
        tl.device_assert(in_order | ~active, "offsets must rise from 0 to at most the number of indices")
    tl.device_assert(in_bounds, OPERATOR + ": index out of bounds")


@triton.jit
def gems_embedding_bag_join_kernel(
    results: tl.tuple,
    partials: tl.tuple,
    first_slots: tl.tensor,
    shape: tl.tuple,
    SPLIT: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """out[b] = the sum, mean or maximum of partials[s], over the slots s of each long bag b.

    Shapes are as in the kernel above. The thread group of a long bag's first slot goes through all of them.
    """
    _count, length, _piece, slots, width, strips = shape
    slot, team, column = _thread_group(tl.program_id(0), strips, SPLIT)
    follow_primary(USE_PDL)
    pieces = tl.load(first_slots + 2 * slot + 1, mask=slot < slots, other=0).to(length.dtype)
    bag = tl.load(first_slots + 2 * slot, mask=slot < slots, other=0).to(length.dtype)

    spread = (width - column, SPLIT.lanes * SPLIT.vector, 1)
    state = _no_rows(SPLIT, partials[0].dtype.element_ty, length.dtype)
    for step in range(0, tl.max(pieces), SPLIT.unroll * SPLIT.teams):
        for ahead in tl.static_range(SPLIT.unroll):
            number = step + ahead * SPLIT.teams + team
            place, live = (slot + number) * width + column, (number < pieces) & (column < width)
            row = load_columns(partials[0] + place, spread, live, SPLIT)
            size = tl.load(partials[1] + slot + number, mask=number < pieces, other=0).to(length.dtype)
            words = load_columns(partials[2] + place, spread, live, SPLIT) if SPLIT.mode == "max" else state[2]
            state = _take_in(state, row, size, words.to(length.dtype), slot < 0, SPLIT.mode)
    state = _join_teams(state, SPLIT)
    _finish(results, state, bag, (column, width), (pieces > 0) & (team == 0), SPLIT)


@triton.jit
def _thread_group(program: tl.tensor, strips: tl.tensor, SPLIT: tl.tuple) -> tl.tuple:
    """Each thread's thread group, counted over all programs, its team, and its first column."""
    thread = tl.arange(0, SPLIT.threads)
    group = program // strips * (SPLIT.threads // (SPLIT.teams * SPLIT.lanes)) + thread // (SPLIT.teams * SPLIT.lanes)
    column = (program % strips * SPLIT.lanes * SPLIT.parts + thread % SPLIT.lanes) * SPLIT.vector
    return group, thread // SPLIT.lanes % SPLIT.teams, column


@triton.jit
def _load_terms(indices: tl.tensor, weights: tl.tensor, first: tl.tensor, end: tl.tensor, SPLIT: tl.tuple) -> tl.tuple:
    """Pairs of an index and a weight. They are read a step ahead, so that rows never wait for them."""
    terms = ()  # type: tl.tuple
    for k in tl.static_range(SPLIT.unroll // SPLIT.sharers):
        place = first + k * SPLIT.sharers * SPLIT.teams
        index = tl.load(indices + place, mask=place < end, other=0)
        terms += ((index, index if weights is None else tl.load(weights + place, mask=place < end, other=0)),)
    return terms


@triton.jit
def _shared(own: tl.tensor, sharer: tl.constexpr, SHARERS: tl.constexpr) -> tl.tensor:
    """What that one of each SHARERS neighbouring threads has."""
    if SHARERS > 1:
        WARPS: tl.constexpr = own.shape[0] // 32
        source = tl.broadcast_to((tl.arange(0, 32) // SHARERS * SHARERS + sharer)[None, :], [WARPS, 32])
        own = tl.reshape(tl.gather(tl.reshape(own, [WARPS, 32]), source, axis=1), own.shape)
    return own


@triton.jit
def _no_rows(SPLIT: tl.tuple, FLOAT: tl.constexpr, INTEGER: tl.constexpr) -> tl.tuple:
    """A thread's state: its result so far, how many rows that holds, and the index of each maximum."""
    total = tl.zeros([SPLIT.threads, SPLIT.parts * SPLIT.vector], FLOAT)
    return total, tl.zeros([SPLIT.threads], INTEGER), tl.full(total.shape, -1, INTEGER)


@triton.jit
def _take_in(
    state: tl.tuple, row: tl.tensor, size: tl.tensor, words: tl.tensor, is_later: tl.tensor, MODE: tl.constexpr
) -> tl.tuple:
    total, held, winners = state
    if MODE == "max":
        # As in PyTorch, the first of equals wins, and NaN only if it comes first in the whole bag.
        wins = (size > 0)[:, None] & ((held == 0)[:, None] | (row > total) | (is_later[:, None] & (total != total)))
        total, winners = tl.where(wins, row, total), tl.where(wins, words, winners)
    else:
        total += row
    return total, held + size, winners


@triton.jit
def _join_teams(state: tl.tuple, SPLIT: tl.tuple) -> tl.tuple:
    total, held, winners = state
    if SPLIT.teams > 1:
        GROUPS: tl.constexpr = total.shape[0] // (SPLIT.teams * SPLIT.lanes)
        by_team = tl.reshape(total, [GROUPS, SPLIT.teams, SPLIT.lanes, total.shape[1]])
        held_by_team = tl.reshape(held, [GROUPS, SPLIT.teams, SPLIT.lanes])
        total = tl.reshape(tl.broadcast_to(tl.sum(by_team, axis=1, keep_dims=True), by_team.shape), total.shape)
        held = tl.reshape(tl.broadcast_to(tl.sum(held_by_team, axis=1, keep_dims=True), held_by_team.shape), held.shape)
    return total, held, winners


@triton.jit
def _finish(
    results: tl.tuple, state: tl.tuple, bag: tl.tensor, columns: tl.tuple, mask: tl.tensor, SPLIT: tl.tuple
) -> None:
    total, held, words = state
    column, width = columns
    if SPLIT.mode == "mean":
        total = divide(total, tl.maximum(held, 1)[:, None])
    total = scaled(total, results.alpha)
    if results.bias is not None:
        starts, spread = results.bias.matrix + bag * width + column, (width - column, SPLIT.lanes * SPLIT.vector, 1)
        bias = load_columns(starts, spread, mask & (column < width), SPLIT)
        total += scaled(widen(bias), results.bias.factor)
    if results.features is None:
        _store(results, (total, held, words), bag, columns, mask, SPLIT)
    else:
        is_mean = fact(results.features, bag, IS_MEAN, mask) > 0
        total *= divide(tl.full(held.shape, 1, tl.float32), tl.where(is_mean, tl.maximum(held, 1), 1))[:, None]
        left = fact(results.features, bag, WIDTH, mask) - column
        out = results.out + place_of(results.features, bag, mask) + column
        store_columns(out, total, (left, SPLIT.lanes * SPLIT.vector, 1), left > 0, SPLIT)
        if results.sizes is not None:
            tl.store(results.sizes + bag, held, mask=mask & (column == 0))


@triton.jit
def _store(
    places: tl.tuple, state: tl.tuple, number: tl.tensor, columns: tl.tuple, mask: tl.tensor, SPLIT: tl.tuple
) -> None:
    """`places` begins with those of the three parts of the state."""
    total, held, words = state
    column, width = columns
    start, spread = number * width + column, (width - column, SPLIT.lanes * SPLIT.vector, 1)
    store_columns(places[0] + start, total, spread, mask & (column < width), SPLIT)
    if places[1] is not None:
        tl.store(places[1] + number, held, mask=mask & (column == 0))
    if SPLIT.mode == "max":
        store_columns(places[2] + start, words, spread, mask & (column < width), SPLIT)
