"""Lets a segmented reduce read its rows through a second index, so that they are never written out."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import maximum
from ..common.columns import load_columns
from ..common.dtypes import widen
from ..common.reductions import divide
from ..common.ties import Side, are_tied, pointers_of


class RowGather(NamedTuple):
    """Row r takes its values from row via[r] of `values`, divided by divisors[via[r]] and multiplied by weights[r].

    With `ties`, an element counts only where the first side's row via[r] equals the second side's row of r's key.
    If `values` are then integers they are not read: the term is r, or where it does not count, the largest int32.
    """

    values: Operand
    via: Pointer  # this and the next two are contiguous
    divisors: Pointer | None
    weights: Pointer | None
    heads: int = 1  # equal parts of a row, each with its own weight
    ties: tuple[Side, ...] = ()

    @property
    def max_offset(self) -> int:
        return maximum(self.values.span, *[side.matrix.span for side in self.ties])

    def arguments(self, vectors_a_row: int) -> tuple[Any, ...]:
        heads = None if self.heads == 1 else (self.heads, vectors_a_row // self.heads)
        return self.via, self.divisors, self.weights, heads, pointers_of(self.ties)


@triton.jit
def gather_rows(
    values: tl.tensor,
    source: tl.tuple,
    gather: tl.tuple,
    place: tl.tuple,
    spread: tl.tuple,
    mask: tl.tensor,
    SPLIT: tl.tuple,
) -> tl.tensor:
    """Terms, as from `load_columns`. `values` points at a matrix, whose rows and their stride are in `source`.

    `place` has the rows' numbers, their keys, the table's width and the columns in vectors.
    """
    via, divisors, weights, heads, ties = gather
    rows, row_stride = source
    row, key, width, column = place
    number = tl.load(via + row, mask=mask, other=0).to(row.dtype)
    mask &= (number >= 0) & (number < rows)
    weight = row if heads is None else row * heads[0] + column // heads[1]
    starts = number * width + column * SPLIT.vector, key * width + column * SPLIT.vector
    if values.dtype.element_ty.is_int():
        item = tl.where(are_tied(ties, starts, weight, mask, SPLIT.vector, True), row.to(tl.int32)[:, None], 2**31 - 1)
    else:
        item = widen(load_columns(values + number * row_stride, spread, mask, SPLIT))
        if ties[0] is not None:  # a product, so that an infinite gradient gives NaN as in PyTorch
            item *= are_tied(ties, starts, weight, mask, SPLIT.vector, False).to(item.dtype)
    if divisors is not None:
        item = divide(item, tl.load(divisors + number, mask=mask, other=1)[:, None])
    if weights is not None:
        item *= widen(tl.load(weights + weight, mask=mask, other=0))[:, None]
    return item
