"""Copies a matrix whose columns are contiguous into one whose rows are."""

import triton
import triton.language as tl

from ...runtime.operand import VECTOR_BYTES, Pointer
from ...runtime.scalars import BITS
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch
from .matrix_tiles import load_tile, store_tile

SIDE = 64


def plan_transpose(out: Pointer, source: Pointer, rows: int, columns: int, column_stride: int) -> None:
    """Both pointers, the sides and the stride are whole vectors."""
    bits = BITS[out.dtype.itemsize]
    launch(
        gems_transpose_kernel,
        ceil_div(rows, SIDE) * ceil_div(columns, SIDE),
        max_offset=columns * (rows + column_stride),
        out=out.cast(bits),
        source=source.cast(bits),
        rows=rows,
        columns=columns,
        column_stride=column_stride,
        SIDE=SIDE,
        VECTOR=VECTOR_BYTES // bits.itemsize,
    )


@triton.jit
def gems_transpose_kernel(
    out: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    column_stride: tl.tensor,
    SIDE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """out[r, c] = source[c * column_stride + r], for out of [rows, columns]. A program takes a square of SIDE."""
    row = tl.program_id(0) % tl.cdiv(rows, SIDE) * SIDE + tl.arange(0, SIDE)
    column = tl.program_id(0) // tl.cdiv(rows, SIDE) * SIDE + tl.arange(0, SIDE)
    in_rows, in_columns = row < rows // VECTOR * VECTOR, column < columns // VECTOR * VECTOR
    tile = load_tile(source, row, column * column_stride, in_rows, in_columns, True, VECTOR)
    store_tile(out, tile, row * columns, column, in_rows, in_columns, False, VECTOR)
