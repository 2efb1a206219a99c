"""Writes where most rows would be overwritten: finds the last row for each destination, and moves only those."""

import triton
import triton.language as tl

from ...runtime.scalars import BITS
from ...runtime.sizes import ceil_div, maximum, minimum
from ..common.access import Access, Axis, Index, assert_in_bounds, offset_of
from ..common.clear import zeroed_workspace
from ..common.dtypes import from_bits
from ..common.pdl import follow_primary
from ..common.tiling import SECTOR_BYTES, Side, digits_of, launch_tiled, tile, tile_position, vectors_at
from ..sort.rows import Rows, keys_of, launch_on_keys
from .write import plan_write

BLOCK = tl.constexpr(256)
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
    winners = zeroed_workspace(rows.no_key, rows.key_dtype, where).pointer
    programs, options = ceil_div(rows.length, BLOCK.value), {"num_warps": BLOCK.value // 32, "launch_pdl": True}
    launch_on_keys(gems_find_winners_kernel, programs, rows, winners=winners, **options)

    # The winners are read as an index is. Its step keeps vectors no wider than the rows' offsets allow.
    columns = [axis._replace(indices=(0,)) for axis in access.axes if axis.is_column]
    space = (Axis(rows.no_key, rows.unit, 0, (1,)), *columns)
    tiles = tile(Access(access.table, access.values, space, (Index(winners, 1, step=rows.vector),)))
    table, values = access.cast(BITS[access.table.dtype.itemsize])
    launch_tiled(
        gems_write_winners_kernel, tiles, access, launch_pdl=True, table=table, values=values, rows=Side.of(rows.axes)
    )


@triton.jit
def gems_find_winners_kernel(
    winners: tl.tensor, keying: tl.tuple, USE_PDL: tl.constexpr, OPERATOR: tl.constexpr
) -> None:
    """winners[key] = 1 + the last row that has the key. It starts at 0.

    The last rows go first, so that most of the others find a later one there and need no atomic.
    """
    lane = tl.arange(0, BLOCK)
    row = keying.length - 1 - (tl.program_id(0).to(keying.length.dtype) * BLOCK + lane)
    key, valid = keys_of(row, row >= 0, keying)
    beats = valid & ((lane == 0) | (tl.gather(key, tl.maximum(lane - 1, 0), axis=0) != key))  # the last of its run
    follow_primary(USE_PDL)
    beats &= tl.load(winners + key, mask=beats, cache_modifier=".cg") <= row
    tl.atomic_max(winners + key, (row + 1).to(winners.dtype.element_ty), mask=beats, sem="relaxed")
    assert_in_bounds(row >= 0, valid, OPERATOR)


@triton.jit
def gems_write_winners_kernel(
    table: tl.tensor, values: tl.tensor, tiles: tl.tuple, rows: tl.tuple, USE_PDL: tl.constexpr
) -> None:
    """table[key, c] = values[winners[key] - 1, c], where winners[key] > 0. `values` may be a scalar's bits.

    The iteration space is [keys, columns], and the winners are its index. `rows` is the `Side` that numbers the values.
    """
    position, live = tile_position(tiles)
    follow_primary(USE_PDL)
    winners = tiles.indices[0].pointer + offset_of(position, tiles.strides.in_indices[0])
    winner = tl.load(winners, mask=live, other=0).to(tiles.radices.last.dtype)
    if values.dtype.is_ptr():
        row, _inside = digits_of(winner - 1, rows.radices)
        source = vectors_at(values + offset_of(row, rows.strides.in_values), position, tiles.strides.in_values, tiles)
        found = tl.load(source, mask=(winner > 0)[:, None])
    else:
        found = from_bits(values, table.dtype.element_ty)
    tl.store(vectors_at(table, position, tiles.strides.in_table, tiles), found, mask=(winner > 0)[:, None])
