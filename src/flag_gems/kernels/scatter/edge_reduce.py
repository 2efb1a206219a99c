"""Reduces rows along a graph's edges: table[dst] = the reduction of weight * values[src]."""

from typing import NamedTuple

from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import gcd
from ..common.access import Access, Axis, Index, vector_of
from ..common.dtypes import Bias
from ..common.ties import Side
from ..sort.edge_lists import plan_edge_list
from ..sort.rows import Rows
from .row_gather import RowGather
from .segmented_reduce import plan_segmented_reduce


class Edges(NamedTuple):
    dst: Pointer  # sorted, in int32
    order: Pointer | None  # of the next two, unless they are in that of `dst`
    src: Operand
    weight: Operand | None  # contiguous, and [edges, heads]


def plan_edge_reduce(
    table: Operand,
    values: Operand,
    edges: Edges,
    reduce: str,
    mean: bool = False,
    alpha: Int64 | None = None,
    old: str = "absent",
    ties: tuple[tuple[Operand, Operand | None], ...] = (),
    bias: Bias | None = None,
) -> None:
    """The table is contiguous, and so is each row of the values. `ties` has a matrix and weights for each `Side`.

    The table's `old` values are "kept" as terms, "dropped" where there are others, or "absent", as in new memory.
    Where a row has terms, `bias` gives its kept value, as `plan_segmented_reduce` describes.
    """
    width, weights = table.shape[1], [edges.weight, *[weight for _, weight in ties]]
    given = list(filter(None, weights))
    via, listed = plan_edge_list(edges.src, values.shape[0], edges.order, given, table if old == "absent" else None)
    own, *of_sides = [weight and listed.pop(0) for weight in weights]
    sides = tuple([Side(matrix, weight) for (matrix, _), weight in zip(ties, of_sides, strict=True)])
    heads = given[0].shape[1] if given else 1
    # A vector must lie within one head, and be aligned in every matrix.
    widest = gcd(vector_of(values), *[vector_of(side.matrix) for side in sides], width // heads)
    axes = Axis(edges.src.numel, 0, 0, (1,)), Axis(width, 1, 1, (0,))
    access = Access(table, values.pointer, axes, (Index(edges.dst, table.shape[0], width),))
    rows, gather = Rows.of(access, widest=widest), RowGather(values, via, None, own, heads, sides)
    plan_segmented_reduce(rows, reduce, alpha, mean, old == "kept", gather, edges.dst, bias=bias)
