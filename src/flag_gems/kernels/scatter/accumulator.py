"""Workspace with one element for each destination of an access, for their sums in fp32 or their counts."""

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, contiguous_strides
from ...runtime.plan import Int64
from ..common.access import Access, Axis, Extent, Index
from ..common.clear import zeroed_workspace
from ..common.dtypes import scaled
from ..common.pdl import follow_primary
from ..common.tiling import launch_tiled, tile, tile_position, vectors_at


def zeroed_accumulator(access: Access, dtype: torch.dtype) -> tuple[Access, list[Axis]]:
    """The same access into dense zeros, whose axes are in the table's order.

    Also the axes of all destinations, with their strides in the table and, as values, in the accumulator.
    """
    sides = [[Extent(axis.size if axis.table else 1, axis.table)] for axis in access.axes]
    sides += [index.extents for index in access.indices]
    sizes = [axis.size if axis.table else 1 for axis in access.axes] + [index.bound for index in access.indices]
    order = sorted(range(len(sides)), key=lambda k: sides[k][0].stride, reverse=True)
    strides = dict(zip(order, contiguous_strides([sizes[k] for k in order]), strict=True))
    pairs = []
    for k, side in enumerate(sides):
        in_accumulator = strides[k]
        for size, in_table in side:
            pairs += [Axis(size, in_table, in_accumulator, ())] if in_table else []
            in_accumulator *= size

    accumulator = zeroed_workspace(access.destinations, dtype, access.table.device)
    axes = [axis._replace(table=strides[k]) if axis.table else axis for k, axis in enumerate(access.axes)]
    indices = [Index(index.pointer, index.bound, strides[k]) for k, index in enumerate(access.indices, len(axes))]
    return access._replace(table=accumulator, axes=tuple(axes), indices=tuple(indices)), pairs


def plan_fold(table: Operand, sums: Operand, pairs: list[Axis], alpha: Int64 | None, fresh: bool) -> None:
    access = Access(table, sums.pointer, tuple(pairs), ())
    arguments = {"table": table, "sums": sums, "alpha": alpha, "FRESH": fresh}
    launch_tiled(gems_fold_sums_kernel, tile(access), access, launch_pdl=True, **arguments)


@triton.jit
def gems_fold_sums_kernel(
    table: tl.tensor, sums: tl.tensor, alpha: tl.tensor, tiles: tl.tuple, FRESH: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """table[p] += alpha * sums[p], rounded once, for each position p. With FRESH, its old value counts as 0."""
    position, live = tile_position(tiles)
    places = vectors_at(table, position, tiles.strides.in_table, tiles)
    # The launch that zeroed the sums was an ordinary one, so no earlier write to the table is still under way.
    old = tl.zeros(places.shape, table.dtype.element_ty) if FRESH else tl.load(places, mask=live[:, None])
    follow_primary(USE_PDL)
    total = tl.load(vectors_at(sums, position, tiles.strides.in_values, tiles), mask=live[:, None])
    result = (old.to(total.dtype) + scaled(total, alpha)).to(old.dtype)
    tl.store(places, tl.where(total != 0, result, old), mask=live[:, None])
