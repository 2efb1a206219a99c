"""Repeatable sums for few keys and few rows, without a sort: each key's program finds its rows by itself."""

import triton
import triton.language as tl

from ..runtime.device import Hardware, hardware
from ..runtime.launch import Call, Launch, bind
from ..runtime.layout import ceil_div
from .access import assert_in_bounds, dot, strides_of, unravel, vectors
from .atomics import from_bits, widen
from .rows import Rows, keys_of

WALKERS, LANES = 32, 8
SPREAD = 2  # vectors of a row for each thread, which share the work of finding the row
UNROLL = 6
REGISTERS = 96  # left to itself, the assembler takes fewer and waits for each load before it issues the next
MOST_ROWS = 4096  # if all have one key, a few programs read them all
SCAN_ROWS = 2048  # looking through so many takes as long as the rest of a program
SCANS_A_PROCESSOR = 4


def scanning_pays(rows: Rows, card: Hardware) -> bool:
    scans = _programs(rows) * ceil_div(rows.length, SCAN_ROWS)
    return rows.length <= MOST_ROWS and scans <= SCANS_A_PROCESSOR * card.processors


def _programs(rows: Rows) -> int:
    return rows.no_key * ceil_div(rows.width // rows.vector, LANES * SPREAD)


def plan_key_scan(rows: Rows, scaled: bool = False, mean: bool = False) -> Launch:
    """The launch takes what `plan_write`'s does."""
    access, dtype = rows.access, rows.access.table.dtype
    operands = (dtype, dtype, access.index_dtypes, int if scaled else None)
    columns = (rows.width // rows.vector, tuple([axis.size for axis in rows.columns]), *strides_of(rows.columns)[:2])
    fits_cache = 2 * access.positions * dtype.itemsize <= hardware(access.table.device).cache_bytes
    scalars = (rows.keying, rows.length, fits_cache * ceil_div(rows.length, rows.no_key), rows.unit, columns)
    constants = (access.wraps, mean, rows.fresh, WALKERS, LANES, SPREAD, UNROLL, rows.vector)
    call = Call(
        key_scan_kernel,
        _programs(rows),
        operands,
        scalars,
        constants,
        access.reach,
        WALKERS * LANES // 32,
        registers=REGISTERS,
    )
    return bind(call, access.table.device)


@triton.jit
def key_scan_kernel(
    table: tl.tensor,
    values: tl.tensor,
    indices: tl.tuple,
    factor: tl.tensor,
    keying: tl.tuple,
    length: tl.tensor,
    share: tl.tensor,
    unit: tl.tensor,
    columns: tl.tuple,
    WRAP: tl.constexpr,
    MEAN: tl.constexpr,
    FRESH: tl.constexpr,
    WALKERS: tl.constexpr,
    LANES: tl.constexpr,
    SPREAD: tl.constexpr,
    UNROLL: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    vectors_a_row, column_sizes, columns_in_table, columns_in_values = columns
    row_sizes, row_strides = keying[0], keying[1][1]
    strips = tl.cdiv(vectors_a_row, LANES * SPREAD)
    own_key, first_column = tl.program_id(0) // strips, tl.program_id(0) % strips * LANES * SPREAD
    thread = tl.arange(0, WALKERS * LANES)
    # Rows are found in several rounds, so first pull an even share of them into the cache, with loads left unread.
    for first in range(own_key * share, (own_key + 1) * share, WALKERS):
        early_row, early_column = first + thread // LANES, first_column + thread % LANES * SPREAD
        early = dot(unravel(early_row, row_sizes), row_strides) + dot(
            unravel(early_column, column_sizes), columns_in_values
        )
        tl.load(values + early, mask=(early_row < length) & (early_column < vectors_a_row), volatile=True)

    totals = ()  # type: tl.tuple
    for _ in tl.static_range(SPREAD):
        totals += (widen(tl.zeros([WALKERS * LANES, VECTOR], table.dtype.element_ty)),)
    count = tl.zeros([WALKERS * 32], tl.int32)
    for first in range(0, length, WALKERS * 32):
        # A walker takes 32 rows, and keeps those with the program's key as the bits of a word.
        row = first + tl.arange(0, WALKERS * 32)
        key, valid = keys_of(row, row < length, indices, keying, WRAP)
        assert_in_bounds(row < length, valid)
        is_own = (key == own_key).to(tl.int32)
        count += is_own
        words = tl.sum(tl.reshape(is_own, [WALKERS, 32]) << tl.arange(0, 32)[None, :], axis=1)
        pending = tl.gather(words, thread // LANES, axis=0).to(tl.uint32)
        more = length > 0
        while more:
            sources = ()  # type: tl.tuple
            for _slot in tl.static_range(UNROLL):
                rest = pending & (pending - 1)
                lowest_bit = ((pending ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
                found = first + thread // LANES * 32 + lowest_bit
                sources += ((values + dot(unravel(found, row_sizes), row_strides), pending > 0),)
                pending = rest
            sums = ()  # type: tl.tuple
            for part in tl.static_range(SPREAD):
                column, total = first_column + part * LANES + thread % LANES, totals[part]
                in_row = dot(unravel(column, column_sizes), columns_in_values)
                for item in tl.static_range(UNROLL):
                    source, wanted = sources[item][0] + in_row, sources[item][1] & (column < vectors_a_row)
                    total += widen(tl.load(vectors(source, VECTOR), wanted[:, None], 0, eviction_policy="evict_first"))
                sums += (total,)
            totals = sums
            more = tl.max(pending) > 0

    terms = tl.sum(count)
    for part in tl.static_range(SPREAD):
        result = tl.sum(tl.reshape(totals[part], [WALKERS, LANES, VECTOR]), axis=0)
        if MEAN:
            result /= tl.maximum(terms, 1)
        if factor is not None:
            result *= from_bits(factor, result.dtype)
        own_column = first_column + part * LANES + tl.arange(0, LANES)
        places = vectors(table + own_key * unit + dot(unravel(own_column, column_sizes), columns_in_table), VECTOR)
        changed = (own_column < vectors_a_row)[:, None]
        if not FRESH:
            changed = changed & (terms > 0)
            result += widen(tl.load(places, mask=changed))
        tl.store(places, result, mask=changed)
