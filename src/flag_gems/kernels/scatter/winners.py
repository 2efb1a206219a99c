"""Writes where most rows would be overwritten: finds the last row for each destination, and moves only those."""

import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.scalars import BITS
from ...runtime.sizes import ceil_div, maximum, minimum
from ...runtime.tracing import launch, workspace
from ..common.access import Access, Axis, Index, assert_in_bounds, offset_of, strides_of, vectors
from ..common.clear import plan_clear
from ..common.dtypes import from_bits
from ..common.pdl import chained, follow_primary
from ..common.tiling import SECTOR_BYTES, digits_of, radices, tile, tile_position
from ..sort.rows import Rows, keys_of
from .write import plan_write

BLOCK = 256
LEAST_POSITIONS = 1 << 20  # below, two more launches cost more than they save
LEAST_WIDTH = 4
LEAST_REPEATS = 4
LINE_BYTES = 128
SPARSEST = 16  # destinations for each row, up to which writing them in order beats scattered writes within sectors


def winners_pay(access: Access) -> bool:
    if access.positions < LEAST_POSITIONS or access.width < LEAST_WIDTH:
        return False
    rows, itemsize = Rows.of(access), access.table.dtype.itemsize
    if LEAST_WIDTH * access.step > minimum(SECTOR_BYTES // itemsize, access.width):
        return rows.length >= LEAST_REPEATS * rows.no_key
    # Visiting every key is worth it only if most are destinations, and plain writes would leave their cache line.
    has_gaps = rows.no_key * rows.width > 2 * access.destinations
    scatters = maximum(*[index.bound * index.step for index in access.indices]) * itemsize > LINE_BYTES
    return (SPARSEST if scatters and not has_gaps else 1) * rows.length >= rows.no_key


def plan_fill_by_index(access: Access) -> None:
    """Sets the destinations to a scalar."""
    return plan_winners(Rows.of(access)) if winners_pay(access) else plan_write(access, None)


def plan_winners(rows: Rows) -> None:
    access, where = rows.access, rows.access.table.device
    winners = workspace(rows.no_key, rows.key_dtype, where)
    plan_clear(Operand((rows.no_key,), (1,), winners))
    launch(
        gems_find_winners_kernel,
        ceil_div(rows.length, BLOCK),
        max_offset=access.max_offset,
        num_warps=BLOCK // 32,
        winners=winners,
        indices=access.index_pointers,
        keying=rows.keying,
        length=rows.length,
        WRAP=access.wraps,
        BLOCK=BLOCK,
        **chained(where),
    )

    # The winners are read as an index is. Its step keeps vectors no wider than the rows' offsets allow.
    in_rows = strides_of(rows.axes).in_values
    columns = [axis._replace(indices=(0,)) for axis in access.axes if axis.is_column]
    space = (Axis(rows.no_key, rows.unit, 0, (1,)), *columns)
    tiling = tile(Access(access.table, access.values, space, (Index(winners, 1, step=rows.vector),)))
    table, values = access.cast(BITS[access.table.dtype.itemsize])
    launch(
        gems_write_winners_kernel,
        tiling.programs,
        max_offset=access.max_offset,
        table=table,
        values=values,
        winners=winners,
        strides=tiling.strides,
        row_radices=radices([axis.size for axis in rows.axes]),
        row_strides=in_rows,
        **tiling.arguments,
        **chained(where),
    )


@triton.jit
def gems_find_winners_kernel(
    winners: tl.tensor,
    indices: tl.tuple,
    keying: tl.tuple,
    length: tl.tensor,
    WRAP: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """winners[key] = 1 + the last of `length` rows that has the key. It starts at 0.

    The last rows go first, so that most of the others find a later one there and need no atomic.
    """
    lane = tl.arange(0, BLOCK)
    row = length - 1 - (tl.program_id(0).to(length.dtype) * BLOCK + lane)
    key, valid = keys_of(row, row >= 0, indices, keying, WRAP)
    beats = valid & ((lane == 0) | (tl.gather(key, tl.maximum(lane - 1, 0), axis=0) != key))  # the last of its run
    follow_primary(USE_PDL)
    beats &= tl.load(winners + key, mask=beats, cache_modifier=".cg") <= row
    tl.atomic_max(winners + key, (row + 1).to(winners.dtype.element_ty), mask=beats, sem="relaxed")
    assert_in_bounds(row >= 0, valid, OPERATOR)


@triton.jit
def gems_write_winners_kernel(
    table: tl.tensor,
    values: tl.tensor,
    winners: tl.tensor,
    tiles: tl.tuple,
    strides: tl.tuple,
    row_radices: tl.tuple,
    row_strides: tl.tuple,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """table[key, c] = values[winners[key] - 1, c], where winners[key] > 0. `values` may be a scalar's bits.

    The iteration space is [keys, columns]; see tiling.py.
    """
    position, live = tile_position(tiles, BLOCK, THREADS)
    follow_primary(USE_PDL)
    winner = tl.load(winners + offset_of(position, strides.in_indices[0]), mask=live, other=0).to(
        strides.in_table[0].dtype
    )
    if values.dtype.is_ptr():
        row, _inside = digits_of(winner - 1, row_radices)
        source = vectors(values + offset_of(row, row_strides) + offset_of(position, strides.in_values), VECTOR)
        found = tl.load(source, mask=(winner > 0)[:, None])
    else:
        found = from_bits(values, table.dtype.element_ty)
    tl.store(vectors(table + offset_of(position, strides.in_table), VECTOR), found, mask=(winner > 0)[:, None])
