"""Reads by index: values[position] = table[position, index]."""

import math

import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.scalars import BITS
from ...runtime.sizes import floor_pow2, minimum
from ..common.access import Access, assert_in_bounds, look_up, vectors
from ..common.tiling import CACHE_SHARE, MOST_LINES, SECTOR_BYTES, Tiles, launch_tiled, tile, tile_position, vectors_at

STRIP = 32  # columns; more would push each other's rows out of the L1 cache
L1_BYTES = 256 << 10


def tile_read(access: Access) -> Tiles:
    """Strips keep the table in a cache, and several lines at once keep their shared indices there."""
    cached, itemsize = hardware(access.table.device).cache_bytes // CACHE_SHARE, access.table.dtype.itemsize
    line_bytes = access.line_bytes
    # Ragged strips share sectors of the result, which is worth it only if they bring the table nearer.
    is_ragged = math.prod([axis.size for axis in access.axes if axis.table]) * itemsize % SECTOR_BYTES
    strips_help = not is_ragged or 2 * STRIP * line_bytes <= L1_BYTES or access.destinations * itemsize > cached
    index_bytes = access.positions // access.width * access.indices[0].pointer.dtype.itemsize
    lines = 1
    if access.width > 1 and index_bytes > cached // 4 and line_bytes > L1_BYTES:
        lines = minimum(floor_pow2(cached // line_bytes), MOST_LINES)
    return tile(access, reads=True, strip=STRIP if strips_help else 0, lines=lines)


def plan_read(access: Access) -> None:
    table, values = access.cast(BITS[access.table.dtype.itemsize])
    launch_tiled(gems_read_by_index_kernel, tile_read(access), access, table=table, values=values)


@triton.jit
def gems_read_by_index_kernel(table: tl.tensor, values: tl.tensor, tiles: tl.tuple, OPERATOR: tl.constexpr) -> None:
    """values[p] = table[p, indices[p]], for each position p of an access."""
    position, live = tile_position(tiles)
    in_table, valid = look_up(tiles, position, live, "" if tiles.REREADS else "evict_first")
    found = tl.load(vectors(table + in_table, tiles.VECTOR), mask=valid[:, None])
    tl.store(vectors_at(values, position, tiles.strides.in_values, tiles), found, mask=valid[:, None])
    assert_in_bounds(live, valid, OPERATOR)
