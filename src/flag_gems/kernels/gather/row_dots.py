"""out[i] = first[first_rows[i]] · second[second_rows[i]], summed in a fixed order."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div, ceil_pow2, gcd, maximum, minimum
from ...runtime.tracing import launch
from ..common.access import assert_in_bounds, vector_of, vectors
from ..common.dtypes import Bias, scaled, widen
from ..common.ties import Side, are_tied, pointers_of

BLOCK, LANES = tl.constexpr(256), 8  # with 32 lanes, rows of 128 floats took a third longer
MOST_BYTES = 128  # of a row for each lane; wider rows get more lanes, or else a few would leave the card idle


class _Factor(NamedTuple):
    matrix: Operand
    picked: Pointer  # the row of each pair
    rows: int
    row_stride: int
    column_stride: int


def plan_row_dots(
    out: Operand,
    first: Operand,
    second: Operand,
    rows: tuple[Pointer, Pointer],
    skipped: int,
    heads: int = 1,
    ties: tuple[Side, ...] = (),
    order: Pointer | None = None,
    alpha: Int64 | None = None,
    bias: Bias | None = None,
) -> None:
    """`out` and both lists of `rows` are contiguous. Where the first list has `skipped`, the result is 0.

    A row has `heads` equal parts, each with its own product. With `ties`, a column counts only where they agree.
    The pairs are taken in `order`, in which neighbours should share a row.
    Before it is rounded, a product is multiplied by `alpha`, and gains `bias`: a list like `out`, and its factor.
    """
    length, matrices = out.numel, [first, second, *[side.matrix for side in ties]]
    vector = int(gcd(vector_of(*matrices), first.shape[1] // heads))
    vectors_a_row = first.shape[1] // heads // vector
    most_steps = MOST_BYTES // (vector * first.dtype.itemsize)
    lanes = int(minimum(ceil_pow2(vectors_a_row), maximum(LANES, ceil_pow2(vectors_a_row) // most_steps), BLOCK.value))
    launch(
        gems_row_dots_kernel,
        ceil_div(length * lanes, BLOCK.value),
        max_offset=maximum(length, *[matrix.span for matrix in matrices]),
        out=out.pointer,
        first=_Factor(first, rows[0], first.shape[0], *first.strides),
        second=_Factor(second, rows[1], second.shape[0], *second.strides),
        order=order,
        length=length,
        vectors_a_row=vectors_a_row,
        skipped=skipped,
        heads=None if heads == 1 else heads,
        ties=pointers_of(ties),
        alpha=alpha,
        bias=bias,
        LANES=lanes,
        VECTOR=vector,
    )


@triton.jit
def gems_row_dots_kernel(
    out: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    order: tl.tensor,
    length: tl.tensor,
    vectors_a_row: tl.tensor,
    skipped: tl.tensor,
    heads: tl.tensor,
    ties: tl.tuple,
    alpha: tl.tensor,
    bias: tl.tuple,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """out[i] = the product of the two factors' picked rows, or 0 where the first has picked `skipped`.

    out: [length]. The matrices are [rows, vectors_a_row * VECTOR]. LANES threads share a pair of rows. With `heads`,
    out is [pairs, heads], and a row holds that many of those widths. ties: see ties.py.
    """
    start, lane = tl.program_id(0).to(length.dtype) * (BLOCK // LANES), tl.arange(0, BLOCK)
    live = start + lane // LANES < length
    pair, place = _in_order(start + lane // LANES, live, order, heads)
    a, b = tl.load(first.picked + pair, mask=live, other=0), tl.load(second.picked + pair, mask=live, other=0)
    valid = live & (a >= 0) & (a < first.rows) & (b >= 0) & (b < second.rows)
    lefts = first.matrix + a.to(length.dtype) * first.row_stride
    rights = second.matrix + b.to(length.dtype) * second.row_stride
    totals = widen(tl.zeros([BLOCK, VECTOR], out.dtype.element_ty))
    for step in range(0, vectors_a_row, LANES):
        column = step + lane % LANES
        wanted = valid & (a != skipped) & (column < vectors_a_row)
        mask = wanted[:, None]
        if heads is not None:
            column += place % heads * vectors_a_row
        left = tl.load(vectors(lefts + column * VECTOR * first.column_stride, VECTOR), mask=mask, other=0)
        right = tl.load(vectors(rights + column * VECTOR * second.column_stride, VECTOR), mask=mask, other=0)
        if ties[0] is not None:
            width = vectors_a_row if heads is None else heads * vectors_a_row
            starts = (a.to(length.dtype) * width + column) * VECTOR, (b.to(length.dtype) * width + column) * VECTOR
            right = widen(right) * are_tied(ties, starts, place, wanted, VECTOR, False).to(totals.dtype)
        totals += widen(left) * widen(right)
    own = start + tl.arange(0, BLOCK // LANES)
    _pair, slot = _in_order(own, own < length, order, heads)
    dots = tl.sum(tl.reshape(tl.sum(totals, axis=1), [BLOCK // LANES, LANES]), axis=1)
    dots = scaled(dots, alpha)
    if bias is not None:
        dots += scaled(widen(tl.load(bias.matrix + slot, mask=own < length)), bias.factor)
    tl.store(out + slot, dots, mask=own < length)
    assert_in_bounds(live, valid, OPERATOR)


@triton.jit
def _in_order(number: tl.tensor, live: tl.tensor, order: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """The pair of the product that is taken as that `number`, and the product's place in the result."""
    turn = number if heads is None else number // heads
    pair = turn if order is None else tl.load(order + turn, mask=live, other=0).to(number.dtype)
    return pair, pair if heads is None else number + (pair - turn) * heads
