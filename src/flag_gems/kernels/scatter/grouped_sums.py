"""Sums of rows that seldom repeat, with one write for each destination and without a sort.

Each row takes a ticket from its key's counter. The holder of the first is the key's owner, and sums the rows of the
next few, which have left their numbers for it. Rows that come later still are added with atomics: to the table, or if
that would round them, to `LateSums`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import VECTOR_BYTES, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, ceil_pow2, less, maximum, minimum, where
from ...runtime.tracing import launch, workspace
from ..common.access import assert_in_bounds, offset_of, strides_of, unravel, vectors
from ..common.clear import zeroed_workspace
from ..common.columns import Columns, load_columns, parts_for, store_columns
from ..common.dtypes import rounds, scaled, widen
from ..common.pdl import follow_primary, launch_dependents, wait_for_primary
from ..sort.rows import Rows, keys_of
from .late_sums import LateSums, plan_late_sums

BLOCK, THREADS, MOST_LANES = tl.constexpr(256), 128, 32
THREAD_BYTES, MOST_PARTS = 64, 8  # of each row; with 16 bytes, sums took up to a quarter longer
LATE_STEPS = tl.constexpr(8)  # late rows that a thread group takes in turn
REGISTERS = 80  # for fp32; left to itself, the assembler takes fewer and issues loads later
LENGTHS = 4  # of the lists, before the counters


class _Groups(NamedTuple):
    lengths: Pointer  # of the two lists in `listed`
    counts: Pointer  # [keys], the tickets that each has handed out
    # [keys, most], the row of each ticket but the first. There, a key with late rows has the number of its `LateSums`.
    members: Pointer
    listed: Pointer  # [length, 2], a key and a row. Owners are listed from the front, and late rows from the back.
    length: int
    unit: int  # a key's row starts at key * unit
    width: int
    most: int


def most_members(rows: Rows) -> int:
    """How many rows an owner sums. Evenly spread indices should leave few late."""
    return where(less(2 * rows.no_key, rows.length), 16, 8)


def bytes_for_keys(rows: Rows) -> int:
    """The workspace that does not follow the number of rows."""
    return 4 * (1 + most_members(rows)) * rows.no_key


def plan_grouped_sums(rows: Rows, alpha: Int64 | None) -> None:
    """The rows are contiguous, and their keys fit 32 bits."""
    access, length, width, device = rows.access, rows.length, rows.width, rows.access.table.device
    cleared = zeroed_workspace(LENGTHS + rows.no_key, torch.int32, device).pointer
    most, vector_bytes, late = most_members(rows), rows.vector * access.table.dtype.itemsize, None
    most_owners, most_busy = minimum(length, rows.no_key), minimum(length // (most + 1), rows.no_key)
    if rounds(access.table.dtype):
        sums = workspace(most_busy * width, torch.float32, device)
        late = LateSums(cleared + 2, workspace(most_busy, torch.int64, device), sums)
    members, listed = workspace(most * rows.no_key, torch.int32, device), workspace(2 * length, torch.int32, device)
    in_common: dict[str, Any] = {
        "max_offset": maximum(access.max_offset, most * rows.no_key, 2 * length + THREADS * LATE_STEPS.value),
        "launch_pdl": True,
        "groups": _Groups(cleared, cleared + LENGTHS, members, listed, length, rows.unit, width, most),
        "late": late,
    }
    programs, vector = ceil_div(length, BLOCK.value), min(rows.vector, 4)
    warps = BLOCK.value // hardware(device).warp_size
    launch(gems_group_rows_kernel, programs, num_warps=warps, keying=rows.keying, VECTOR=vector, **in_common)
    vectors_a_row = width // rows.vector
    parts = parts_for(vectors_a_row, vector_bytes, THREAD_BYTES, MOST_PARTS)
    lanes = minimum(ceil_pow2(ceil_div(vectors_a_row, parts)), MOST_LANES)
    strips, groups = ceil_div(vectors_a_row, lanes * parts), THREADS // lanes
    late_programs = ceil_div(length, groups * LATE_STEPS.value) * strips
    launch(
        gems_sum_groups_kernel,
        late_programs + ceil_div(most_owners, groups) * strips,
        maxnreg=None if late else REGISTERS,
        table=access.table.pointer,
        values=access.values,
        alpha=alpha,
        sources=(tuple([axis.size for axis in rows.axes]), strides_of(rows.axes).in_values),
        grid=(lanes, strips, late_programs),
        THREADS=THREADS,
        SPLIT=Columns(rows.vector, parts, "evict_first" if vector_bytes == VECTOR_BYTES else ""),
        **in_common,
    )
    if late:
        plan_late_sums(access.table, late, maximum(most_busy, 1), width, vector, alpha)


@triton.jit
def gems_group_rows_kernel(
    groups: tl.tuple,
    late: tl.tuple,
    keying: tl.tuple,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """Hands out a ticket to each row, and zeroes the `LateSums` of each key that has late rows."""
    lengths, counts, members, listed, length, unit, width, most = groups
    launch_dependents(USE_PDL)
    lane = tl.arange(0, BLOCK)
    row = tl.program_id(0).to(length.dtype) * BLOCK + lane
    key, valid = keys_of(row, row < length, keying)
    # Far into a run of one key, a row is known to be late, and need not queue at the counter.
    begins = key != tl.gather(key, tl.maximum(lane - 1, 0), axis=0)
    takes = valid & (lane - tl.associative_scan(tl.where(begins, lane, 0), 0, _larger) <= most)
    wait_for_primary(USE_PDL)
    ticket = tl.where(takes, tl.atomic_add(counts + key, 1, mask=takes, sem="relaxed"), most + 1).to(tl.int32)
    tl.store(members + key * most + ticket, row, mask=(ticket > 0) & (ticket < most))
    # The three lists share one scan, with 10 bits each, and one round of atomics.
    owns, is_late, opens = ticket == 0, valid & (ticket >= most), ticket == most
    packed, which = owns.to(tl.int32) + (is_late.to(tl.int32) << 10) + (opens.to(tl.int32) << 20), lane % 4
    before, added = tl.cumsum(packed, axis=0) - packed, (tl.sum(packed) >> (10 * which)) & 1023
    firsts = tl.atomic_add(lengths + which, added, mask=(lane < 3) & (added > 0), sem="relaxed")
    place = tl.gather(firsts, is_late.to(tl.int32), axis=0) + (tl.where(is_late, before >> 10, before) & 1023)
    pair = listed + 2 * tl.where(is_late, length - 1 - place, place.to(length.dtype))
    tl.store(pair, key, mask=owns | is_late)
    tl.store(pair + 1, row, mask=owns | is_late)
    opened = tl.sum(packed) >> 20
    if late is not None:  # noqa: SIM102 (the first condition is the compiler's)
        if opened > 0:
            first = tl.sum(tl.where(lane == 2, firsts, 0))
            tl.store(members + key * most, first + (before >> 20), mask=opens)
            tl.store(late.offsets + first + (before >> 20), key * unit, mask=opens)
            end = (first + opened) * width
            for done in range(first * width, end, BLOCK * VECTOR):
                column = done + lane * VECTOR
                tl.store(vectors(late.sums + column, VECTOR), 0, mask=(column < end)[:, None])
    assert_in_bounds(row < length, valid, OPERATOR)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def gems_sum_groups_kernel(
    table: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    groups: tl.tuple,
    late: tl.tuple,
    sources: tl.tuple,
    grid: tl.tuple,
    THREADS: tl.constexpr,
    SPLIT: tl.tuple,
    USE_PDL: tl.constexpr,
) -> None:
    """table[key, :] += alpha * values[row, :], for the rows that the kernel above has grouped.

    `sources` has the sizes and the strides of a row's number. A group of `lanes` threads takes a strip of an owner's
    rows. The first programs take the late rows.
    """
    lengths, counts, members, listed, length, unit, width, most = groups
    lanes, strips, late_programs = grid
    is_late = tl.program_id(0) < late_programs
    program, thread = tl.program_id(0) - tl.where(is_late, 0, late_programs), tl.arange(0, THREADS)
    first_group = program // strips * (THREADS // lanes)
    group = first_group + thread // lanes
    column = (program % strips * lanes * SPLIT.parts + (thread & (lanes - 1))) * SPLIT.vector
    in_row, spread = column < width, (width - column, lanes * SPLIT.vector, 1)
    table, values = table + column, values + column
    follow_primary(USE_PDL)
    if is_late:
        late_rows = tl.load(lengths + 1)
        if first_group * LATE_STEPS < late_rows:
            key = tl.full([THREADS], -1, length.dtype)
            total = widen(tl.zeros([THREADS, SPLIT.parts * SPLIT.vector], table.dtype.element_ty))
            for step in range(LATE_STEPS + 1):
                place = group * LATE_STEPS + step
                live = in_row & (place < late_rows) & (step < LATE_STEPS)
                pair = listed + 2 * (length - 1 - place)
                next_key = tl.load(pair, mask=live, other=-1).to(key.dtype)
                start = _start_of(tl.load(pair + 1, mask=live, other=0), sources)
                term = widen(load_columns(values + start, spread, live, SPLIT, SPLIT.eviction))
                ends = (key != next_key) & (key >= 0)
                if late is None:
                    store_columns(table + key * unit, scaled(total, alpha), spread, ends, SPLIT, True)
                else:
                    number = tl.load(members + key * most, mask=ends, other=0)
                    store_columns(late.sums + number * width + column, total, spread, ends, SPLIT, True)
                total, key = tl.where((key == next_key)[:, None], total + term, term), next_key
    else:
        owners = tl.load(lengths)
        owns = in_row & (group < length)
        owned = tl.load(listed + 2 * group, mask=owns, other=0).to(length.dtype)
        own_start = _start_of(tl.load(listed + 2 * group + 1, mask=owns, other=0), sources)
        if first_group < owners:
            owns &= group < owners
            count = tl.load(counts + owned, mask=owns, other=0)
            sums = load_columns(values + own_start, spread, owns, SPLIT, SPLIT.eviction)
            old = load_columns(table + owned * unit, spread, owns, SPLIT)
            member, sums = tl.load(members + owned * most + 1, mask=count > 1, other=0), widen(sums)
            for ticket in range(1, tl.minimum(tl.max(count), most).to(tl.int32)):
                source = values + _start_of(member, sources)
                other = load_columns(source, spread, ticket < count, SPLIT, SPLIT.eviction)
                more = ticket + 1 < tl.minimum(count, most)
                member = tl.load(members + owned * most + ticket + 1, mask=more, other=0)
                sums = tl.where((ticket < count)[:, None], sums + widen(other), sums)
            sums = scaled(sums, alpha)
            if late is None:
                store_columns(table + owned * unit, sums, spread, count > most, SPLIT, True)
                owns &= count <= most
            store_columns(table + owned * unit, widen(old) + sums, spread, owns, SPLIT)


@triton.jit
def _start_of(row: tl.tensor, sources: tl.tuple) -> tl.tensor:
    return offset_of(unravel(row, sources[0]), sources[1])
