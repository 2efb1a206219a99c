"""Reads by index: values[position] = table[position, index]."""

import triton
import triton.language as tl

from ...runtime.scalars import BITS
from ...runtime.tracing import launch
from ..common.access import Access, assert_in_bounds, look_up, offset_of, vectors
from ..common.tiling import tile, tile_position

STRIP = 32  # columns; more would push each other's rows out of the L1 cache


def plan_read(access: Access) -> None:
    tiling = tile(access, reads=True, strip=STRIP)
    table, values = access.cast(BITS[access.table.dtype.itemsize])
    launch(
        gems_read_by_index_kernel,
        tiling.programs,
        max_offset=access.max_offset,
        table=table,
        values=values,
        indices=access.index_pointers,
        strides=tiling.strides,
        lookups=tiling.lookups,
        WRAP=access.wraps,
        **tiling.arguments,
    )


@triton.jit
def gems_read_by_index_kernel(
    table: tl.tensor,
    values: tl.tensor,
    indices: tl.tuple,
    tiles: tl.tuple,
    strides: tl.tuple,
    lookups: tl.tuple,
    WRAP: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """values[p] = table[p, indices[p]], for each position p of an access. access.py and tiling.py describe the tuples.

    A program takes a tile of BLOCK positions, each of VECTOR neighbours. With WRAP, negative indices wrap.
    """
    position, live = tile_position(tiles, BLOCK, THREADS)
    in_table, valid = look_up(indices, position, live, strides, lookups, WRAP)
    found = tl.load(vectors(table + in_table, VECTOR), mask=valid[:, None])
    tl.store(vectors(values + offset_of(position, strides[1]), VECTOR), found, mask=valid[:, None])
    assert_in_bounds(live, valid, OPERATOR)
