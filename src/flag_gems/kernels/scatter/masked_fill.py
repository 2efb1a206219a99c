"""Writes a scalar where a mask is set, without finding the mask's positions, which would stall the host."""

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.plan import Int64
from ...runtime.scalars import BITS
from ..common.access import Access, Axis, Index, offset_of, vectors
from ..common.dtypes import from_bits
from ..common.tiling import launch_tiled, tile, tile_position, vectors_at


def plan_fill(table: Operand, mask: Operand, bits: Int64) -> None:
    """`mask` has the table's shape, with stride 0 where it is repeated."""
    sides = list(zip(table.shape, table.strides, mask.strides, strict=True))
    # A mask that is repeated along rows is read as an index is, and any other as values are.
    by_row = any(size > 1 and stride == 1 and not in_mask for size, stride, in_mask in sides)
    axes = [
        Axis(size, stride, stride, (in_mask,)) if by_row else Axis(size, stride, in_mask, ())
        for size, stride, in_mask in sides
    ]
    entries, moved = mask.pointer.cast(torch.int8), table.pointer.cast(BITS[table.dtype.itemsize])
    access = Access(table, entries, tuple(axes), (Index(entries, bound=1, step=0),) * by_row)
    launch_tiled(gems_masked_fill_kernel, tile(access), access, table=moved, mask=entries, bits=bits, BY_ROW=by_row)


@triton.jit
def gems_masked_fill_kernel(
    table: tl.tensor, mask: tl.tensor, bits: tl.tensor, tiles: tl.tuple, BY_ROW: tl.constexpr
) -> None:
    """table[p] = the scalar with these bits, where mask[p], for each position p.

    With BY_ROW, the VECTOR neighbours at a position share one entry of the mask.
    """
    position, live = tile_position(tiles)
    places = vectors_at(table, position, tiles.strides.in_table, tiles)
    value = from_bits(bits, table.dtype.element_ty)
    if BY_ROW:
        entries = vectors(mask + offset_of(position, tiles.strides.in_indices[0]), 1)
    else:
        entries = vectors_at(mask, position, tiles.strides.in_values, tiles)
    chosen = tl.load(entries, mask=live[:, None], other=0) != 0
    if chosen.shape[1] > 1:  # whole vectors are rewritten, since lone stores are slower
        touched = tl.max(chosen.to(tl.int32), axis=1, keep_dims=True) > 0
        tl.store(places, tl.where(chosen, value, tl.load(places, mask=touched)), mask=touched)
    else:
        tl.store(places, value, mask=chosen)
