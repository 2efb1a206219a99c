"""Moves elements between the places where a mask is set, in row-major order, and the start of a vector."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.scalars import BITS
from ...runtime.tracing import launch
from ..common.access import axes_of, offset_of, unravel
from .ranks import Ranks, block_has_work, positions_in_block, ranks_at


class _Table(NamedTuple):
    start: Pointer
    sizes: tuple[int, ...]  # these and the strides come fastest first
    strides: tuple[int, ...]
    numel: int


def plan_masked_scatter(table: Operand, ranks: Ranks, source: Operand, out: Operand | None) -> None:
    """`source` and `out` are contiguous. With no `out`, the table is written."""
    copy = out.pointer.cast(BITS[out.dtype.itemsize]) if out else None
    _launch(gems_masked_scatter_kernel, table, source.pointer, ranks=ranks, length=source.numel, out=copy)


def plan_masked_select(table: Operand, ranks: Ranks, vector: Pointer, length: int) -> None:
    _launch(gems_masked_select_kernel, table, vector, ranks=ranks, length=length)


def _launch(kernel: Any, table: Operand, vector: Pointer, **arguments: Any) -> None:
    axes, bits = axes_of(table), BITS[table.dtype.itemsize]
    sizes, strides = tuple([axis.size for axis in axes]), tuple([axis.table for axis in axes])
    arguments |= {"table": _Table(table.pointer.cast(bits), sizes, strides, table.numel), "vector": vector.cast(bits)}
    launch(kernel, arguments["ranks"].blocks, max_offset=table.span, num_warps=8, **arguments)


@triton.jit
def gems_masked_scatter_kernel(
    out: tl.tensor, table: tl.tuple, ranks: tl.tuple, vector: tl.tensor, length: tl.tensor
) -> None:
    """out[p] = vector[the rank of p] where mask[p], and elsewhere table[p]. With no `out`, the table is written.

    The vector has `length` elements.
    """
    position = positions_in_block(length)
    places, live = table.start + offset_of(unravel(position, table.sizes), table.strides), position < table.numel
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
def gems_masked_select_kernel(table: tl.tuple, ranks: tl.tuple, vector: tl.tensor, length: tl.tensor) -> None:
    """vector[the rank of p] = table[p] where mask[p]. The arguments are those of `gems_masked_scatter_kernel`."""
    if block_has_work(ranks, length):
        position = positions_in_block(length)
        chosen, rank = ranks_at(ranks, position)
        values = tl.load(table.start + offset_of(unravel(position, table.sizes), table.strides), mask=chosen)
        tl.store(vector + rank, values, mask=chosen)
