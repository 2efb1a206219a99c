"""Repeatable sums for few keys and few rows, in one launch and without a sort. It needs shared memory.

A program takes one key and a strip of columns. It looks through all the indices, lists the rows that have
its key, and sums them.
"""

import triton
import triton.language as tl

from ...runtime.compat import smem
from ...runtime.device import hardware
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div
from ..common.access import offset_of, unravel, vectors
from ..common.dtypes import scaled, widen
from ..sort.rows import Rows, keys_of, launch_on_keys

THREADS, LANES, UNROLL = tl.constexpr(512), tl.constexpr(16), tl.constexpr(8)
REGISTERS = 64  # left to itself, the assembler takes fewer and waits for each load before it issues the next
MOST_ROWS = 4096  # if all have one key, a few programs read them all
PROGRAMS_PER_SM = 3
ITEMS, SMEM_BYTES = tl.constexpr(MOST_ROWS // THREADS.value), tl.constexpr(4 * (MOST_ROWS + THREADS.value))


def scanning_pays(rows: Rows) -> bool:
    card = hardware(rows.access.table.device)
    is_small = rows.length <= MOST_ROWS and _programs(rows) <= PROGRAMS_PER_SM * card.sms
    return is_small and card.smem_bytes >= SMEM_BYTES.value


def _programs(rows: Rows) -> int:
    return rows.no_key * ceil_div(rows.width // rows.vector, LANES.value)


def plan_key_scan(rows: Rows, alpha: Int64 | None = None, mean: bool = False) -> None:
    launch_on_keys(
        gems_sum_rows_by_key_kernel,
        _programs(rows),
        rows,
        num_warps=THREADS.value // 32,
        maxnreg=REGISTERS,
        extra_smem=SMEM_BYTES.value,
        table=rows.access.table,
        values=rows.access.values,
        alpha=alpha,
        unit=rows.unit,
        columns=rows.column_axes,
        MEAN=mean,
        FRESH=rows.fresh,
        VECTOR=rows.vector,
    )


@triton.jit
def gems_sum_rows_by_key_kernel(
    table: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    keying: tl.tuple,
    unit: tl.tensor,
    columns: tl.tuple,
    MEAN: tl.constexpr,
    FRESH: tl.constexpr,
    VECTOR: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """table[key, :] += alpha * the sum (or MEAN) of values[row, :], over the rows that have the key.

    There are at most ITEMS * THREADS rows. `Rows` describes `columns`. A key's row starts at
    key * unit. With FRESH the table's old values count as 0. A group of LANES threads reads one row at a time.
    """
    GROUPS: tl.constexpr = THREADS // LANES
    vectors_a_row, column_sizes, columns_in_table, columns_in_values = columns
    length, row_sizes, rows_in_values = keying.length, keying.sizes, keying.strides.in_values
    strips = tl.cdiv(vectors_a_row, LANES)
    own_key, first_column = tl.program_id(0) // strips, tl.program_id(0) % strips * LANES
    thread = tl.arange(0, THREADS)

    own_items, count, in_bounds = tl.zeros_like(thread), tl.zeros_like(thread), thread >= 0
    for item in tl.static_range(ITEMS):
        row = item * THREADS + thread
        key, valid = keys_of(row, row < length, keying)
        in_bounds = in_bounds & (valid == (row < length))
        own_items |= tl.where(key == own_key, 1 << item, 0)
        count += (key == own_key).to(tl.int32)
    shared = smem.base(tl.cast(SMEM_BYTES, tl.int32))
    slot, terms = tl.cumsum(count, axis=0) - count, tl.sum(count)
    for item in range(tl.cdiv(length, THREADS).to(tl.int32)):
        is_own = (own_items >> item) & 1  # other rows go to a spare slot behind the list
        smem.store_int(shared, tl.where(is_own > 0, slot, thread + ITEMS * THREADS), thread + item * THREADS)
        slot += is_own
    tl.debug_barrier()

    column = first_column + thread % LANES
    values += offset_of(unravel(column, column_sizes), columns_in_values)
    totals = widen(tl.zeros([THREADS, VECTOR], table.dtype.element_ty))
    for first in range(0, terms, GROUPS * UNROLL):
        loaded = ()  # type: tl.tuple
        for ahead in tl.static_range(UNROLL):
            place = first + ahead * GROUPS + thread // LANES
            found = smem.load_int(shared, place)
            source = vectors(values + offset_of(unravel(found, row_sizes), rows_in_values), VECTOR)
            wanted = (place < terms) & (column < vectors_a_row)
            loaded += (tl.load(source, mask=wanted[:, None], other=0, eviction_policy="evict_first"),)
        for ahead in tl.static_range(UNROLL):
            totals += widen(loaded[ahead])

    result = tl.sum(tl.reshape(totals, [GROUPS, LANES, VECTOR]), axis=0)
    if MEAN:
        result /= tl.maximum(terms, 1)
    result = scaled(result, alpha)
    own_column = first_column + tl.arange(0, LANES)
    places = vectors(table + own_key * unit + offset_of(unravel(own_column, column_sizes), columns_in_table), VECTOR)
    changed = (own_column < vectors_a_row)[:, None]
    if not FRESH:
        changed = changed & (terms > 0)
        result += widen(tl.load(places, mask=changed))
    tl.store(places, result, mask=changed)
    tl.device_assert(in_bounds, OPERATOR + ": index out of bounds")
