"""Reads and writes tiles of a strided matrix, in vectors along whichever side is contiguous."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Pointer
from ..common.access import widest_vector


class Run(NamedTuple):
    """How neighbours in memory lie in a matrix."""

    down: bool  # a column, and not along a row
    vector: int  # how many move at once


def run_of(start: Pointer, row: tuple[int, int], column: tuple[int, int], others: Sequence[int]) -> Run:
    """Axes come as (size, stride), and `others` are the strides of any further ones."""
    down = row[1] == 1 and (column[1] != 1 or column[0] == 1)
    (size, stride), (_, across) = (row, column) if down else (column, row)
    return Run(down, widest_vector([start], size, across, *others) if stride == 1 else 1)


@triton.jit
def tile_places(base: tl.tensor, down: tl.tuple, across: tl.tuple, RUN: tl.tuple) -> tl.tuple:
    """Pointers to a tile and their mask, transposed if the run goes down, so that vectors lie along the last axis.

    `down` has the offsets of its rows and which of them are live, and `across` the same of its columns.
    """
    rows, live_rows = down
    columns, live_columns = across
    if RUN.down:
        offsets, mask = columns[:, None] + rows[None, :], live_columns[:, None] & live_rows[None, :]
    else:
        offsets, mask = rows[:, None] + columns[None, :], live_rows[:, None] & live_columns[None, :]
    BYTES: tl.constexpr = RUN.vector * base.dtype.element_ty.primitive_bitwidth // 8
    places = base + offsets
    if places.numel > 1:  # Triton 3.6 makes a lone pointer a scalar, and then fails on its hints
        places = tl.max_contiguous(tl.multiple_of(places, [1, BYTES]), [1, RUN.vector])
    return places, mask


@triton.jit
def load_tile(base: tl.tensor, down: tl.tuple, across: tl.tuple, RUN: tl.tuple) -> tl.tensor:
    places, mask = tile_places(base, down, across, RUN)
    tile = tl.load(places, mask=mask, other=0)
    return tl.trans(tile) if RUN.down else tile


@triton.jit
def store_tile(base: tl.tensor, tile: tl.tensor, down: tl.tuple, across: tl.tuple, RUN: tl.tuple) -> None:
    places, mask = tile_places(base, down, across, RUN)
    rounded = tile.to(base.dtype.element_ty)
    tl.store(places, tl.trans(rounded) if RUN.down else rounded, mask=mask)


@triton.jit
def tma_load(descriptor: tl.tensor, row: tl.tensor, column: tl.tensor, DOWN: tl.constexpr) -> tl.tensor:
    """Through TMA. If DOWN, the descriptor is that of the transposed matrix."""
    row, column = tl.cast(row, tl.int32), tl.cast(column, tl.int32)
    return tl.trans(descriptor.load([column, row])) if DOWN else descriptor.load([row, column])


@triton.jit
def add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, TILE: tl.tuple, PRECISION: tl.constexpr, USE_CVT: tl.constexpr
) -> tl.tensor:
    """total + left @ right. The total of a swapped tile is transposed. With USE_CVT, the card itself rounds to TF32."""
    if PRECISION == "tf32":
        left, right = nearest_tf32(left, USE_CVT), nearest_tf32(right, USE_CVT)
    if TILE.swapped:
        left, right = tl.trans(right), tl.trans(left)
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def nearest_tf32(x: tl.tensor, USE_CVT: tl.constexpr) -> tl.tensor:
    """Tensor cores drop the low 13 bits, which would make every product 0.07% too small."""
    if USE_CVT:  # pragma: no cover - one instruction from sm_90 on, where the rest takes four
        rounded = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.int32, is_pure=True, pack=1)
    else:  # a NaN could carry over
        rounded = tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000, 0x7FFFE000)
    return rounded.to(tl.float32, bitcast=True)


@triton.jit
def clamp(number: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(number, 0), most)
