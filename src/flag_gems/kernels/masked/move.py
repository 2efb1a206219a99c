"""Moves elements between the places where a mask is set, in row-major order, and the start of a vector."""

from typing import Any

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.scalars import BITS
from ...runtime.sizes import maximum
from ...runtime.tracing import launch
from ..common.access import Axis, merge_neighbours, offset_of, unravel
from .ranks import Ranks, block_has_work, positions_in_block, ranks_at


def plan_masked_scatter(table: Operand, ranks: Ranks, source: Operand, out: Operand | None) -> None:
    """`source` and `out` are contiguous. With no `out`, the table is written."""
    copy = out.pointer.cast(BITS[out.dtype.itemsize]) if out else None
    in_common = _in_common(table, ranks, source.pointer, source.numel)
    launch(gems_masked_scatter_kernel, ranks.blocks, out=copy, numel=table.numel, **in_common)


def plan_masked_select(table: Operand, ranks: Ranks, vector: Pointer, length: int) -> None:
    launch(gems_masked_select_kernel, ranks.blocks, **_in_common(table, ranks, vector, length))


def _in_common(table: Operand, ranks: Ranks, vector: Pointer, length: int) -> dict[str, Any]:
    dims = [Axis(size, stride, 0, ()) for size, stride in zip(table.shape, table.strides, strict=True)]
    axes, bits = merge_neighbours(reversed(dims)) or [Axis(1, 1, 0, ())], BITS[table.dtype.itemsize]
    return {
        "max_offset": maximum(table.numel, table.span),
        "num_warps": 8,
        "table": table.pointer.cast(bits),
        "sizes": tuple([axis.size for axis in axes]),
        "strides": tuple([axis.table for axis in axes]),
        "ranks": ranks.arguments,
        "vector": vector.cast(bits),
        "length": length,
    }


@triton.jit
def gems_masked_scatter_kernel(
    out: tl.tensor,
    numel: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    ranks: tl.tuple,
    vector: tl.tensor,
    length: tl.tensor,
) -> None:
    """out[p] = vector[the rank of p] where mask[p], and elsewhere table[p]. With no `out`, the table is written.

    The table has `numel` elements, and `sizes` and `strides` fastest first. The vector has `length` elements.
    """
    position = positions_in_block(length)
    places, live = table + offset_of(unravel(position, sizes), strides), position < numel
    if out is not None:
        values = tl.load(places, mask=live)
    if block_has_work(ranks, length):
        chosen, rank = ranks_at(ranks, position)
        taken = tl.load(vector + rank, mask=chosen)
        if out is not None:
            values = tl.where(chosen, taken, values)
        else:
            tl.store(places, taken, mask=chosen)
    if out is not None:
        tl.store(out + position, values, mask=live)


@triton.jit
def gems_masked_select_kernel(
    table: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ranks: tl.tuple, vector: tl.tensor, length: tl.tensor
) -> None:
    """vector[the rank of p] = table[p] where mask[p]. The arguments are those of `gems_masked_scatter_kernel`."""
    if block_has_work(ranks, length):
        position = positions_in_block(length)
        chosen, rank = ranks_at(ranks, position)
        values = tl.load(table + offset_of(unravel(position, sizes), strides), mask=chosen)
        tl.store(vector + rank, values, mask=chosen)
