"""Copies a matrix whose columns are contiguous into one whose rows are."""

import triton
import triton.language as tl

from ...runtime.operand import VECTOR_BYTES, Pointer
from ...runtime.scalars import BITS
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch
from .matrix_tiles import Run, load_tile, store_tile

SIDE = tl.constexpr(64)


def plan_transpose(out: Pointer, source: Pointer, rows: int, columns: int, column_stride: int) -> None:
    """Both pointers, the sides and the stride are whole vectors."""
    bits, vector = BITS[out.dtype.itemsize], VECTOR_BYTES // out.dtype.itemsize
    launch(
        gems_transpose_kernel,
        ceil_div(rows, SIDE.value) * ceil_div(columns, SIDE.value),
        max_offset=columns * (rows + column_stride),
        out=out.cast(bits),
        source=source.cast(bits),
        shape=(rows, columns, column_stride),
        READ=Run(down=True, vector=vector),
        WRITE=Run(down=False, vector=vector),
    )


@triton.jit
def gems_transpose_kernel(out: tl.tensor, source: tl.tensor, shape: tl.tuple, READ: tl.tuple, WRITE: tl.tuple) -> None:
    """out[r, c] = source[c * column_stride + r], for out of [rows, columns]. A program takes a square of SIDE."""
    rows, columns, column_stride = shape
    row = tl.program_id(0) % tl.cdiv(rows, SIDE) * SIDE + tl.arange(0, SIDE)
    column = tl.program_id(0) // tl.cdiv(rows, SIDE) * SIDE + tl.arange(0, SIDE)
    in_rows, in_columns = row < rows // READ.vector * READ.vector, column < columns // READ.vector * READ.vector
    tile = load_tile(source, (row, in_rows), (column * column_stride, in_columns), READ)
    store_tile(out, tile, (row * columns, in_rows), (column, in_columns), WRITE)
