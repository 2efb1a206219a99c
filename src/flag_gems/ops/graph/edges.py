"""The planners beneath `fused.gather_reduce`, which has checked their arguments.

Features are [nodes, heads, columns], and weights [edges, heads]. `ties` may have features, and perhaps weights, for
each end of the edges. An element then counts only where the two ends agree.
"""

import torch

from ...kernels.common.clear import plan_clear
from ...kernels.common.ties import Side
from ...kernels.gather.row_dots import plan_row_dots
from ...kernels.scatter.edge_reduce import Edges, plan_edge_reduce
from ...kernels.scatter.update import plan_update
from ...kernels.sort.choice import plan_sort
from ...kernels.sort.reuse import plan_sort_again
from ...kernels.sort.rows import Rows, Sorted, rows_of_index
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import Operand
from ...runtime.sizes import maximum
from ...runtime.tracing import INT32_LIMIT, as_contiguous, new, reshaped, zeroed
from .._common.checks import FLOATS, check_indexable, check_operands, is_deterministic
from .._common.combining import KINDS
from .._common.slices import access_slices

NAME = "gather_reduce"


@planner
def sorted_edges(index: Operand, size: int) -> Operand:
    """[2, edges] in int32: the sorted index, and the number of each of those edges."""
    check_operands(NAME, index)
    check_counts(index.numel, size)
    out = new((2, index.numel), torch.int32, index.device)
    if index.numel:
        plan_sort(rows_of(NAME, index, size), out)
    return out


@planner
def resorted_edges(index: Operand, size: int, earlier: Operand) -> Operand:
    """As `sorted_edges`, in a tensor that `plan_sort_again` describes."""
    check_operands(NAME, index, earlier)
    plan_sort_again(rows_of(NAME, index, size), earlier)
    return earlier


@planner
def reduced_edges(
    x: Operand,
    weight: Operand | None,
    src: Operand,
    dst: Operand,
    by_dst: Operand,
    size: int,
    reduce: str,
    *ties: Operand | None,
) -> Operand:
    """out[d] = the reduction of weight[e] * x[src[e]] over the e with dst[e] == d, or 0 if there are none."""
    check_operands(NAME, x, weight, src, dst, by_dst, *ties)
    check_indexable(NAME, x, 0, src)
    (nodes, heads, columns), edges = x.shape, src.numel
    check_counts(edges, nodes, size)
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"{x.dtype} data")
    out = new((size, heads, columns), x.dtype, x.device)
    if not (edges and out.numel):
        return zeroed(out)
    listed = Edges(*Sorted.of(as_contiguous(by_dst)), src, weight and as_contiguous(weight))
    plan_edge_reduce(_matrix(out), _matrix(x), listed, KINDS[reduce], reduce == "mean", ties=_sides(ties))
    return out


@planner
def dotted_edges(
    left: Operand, right: Operand, src: Operand, dst: Operand, by_src: Operand | None, *ties: Operand | None
) -> Operand:
    """out[e, h] = left[src[e], h] · right[dst[e], h]."""
    check_operands(NAME, left, right, src, dst, by_src, *ties)
    check_indexable(NAME, left, 0, src)
    check_indexable(NAME, right, 0, dst)
    out = new((src.numel, left.shape[1]), left.dtype, left.device)
    check_counts(src.numel, left.shape[0])
    if left.dtype not in FLOATS:
        raise UnsupportedError(f"{left.dtype} data")
    if not (out.numel and left.shape[2]):
        return zeroed(out)
    dtype = torch.promote_types(src.dtype, dst.dtype)
    rows = as_contiguous(src, dtype).pointer, as_contiguous(dst, dtype).pointer
    sides = tuple([Side(matrix, weight and weight.pointer) for matrix, weight in _sides(ties)])
    order = Sorted.of(as_contiguous(by_src)).order if by_src else None
    plan_row_dots(out, _matrix(left), _matrix(right), rows, -1, left.shape[1], sides, order)
    return out


@planner
def summed_rows(terms: Operand, index: Operand, size: int, wraps: bool) -> Operand:
    """out[r] = the sum of terms[*i] where index[*i] is r. It needs no sort, so it suits a small result."""
    check_operands(NAME, terms, index)
    out = new((size, *terms.shape[len(index.shape) :]), terms.dtype, terms.device)
    check_indexable(NAME, out, 0, index)
    if not terms.numel:
        return zeroed(out)
    plan_clear(out)
    access = access_slices(out, 0, index, terms)._replace(wraps=bool(wraps))
    plan_update(access, "add", is_deterministic(), pdl_dependent=True)
    return out


def check_counts(*counts: int) -> None:
    if maximum(*counts) >= INT32_LIMIT:
        raise UnsupportedError("more edges or nodes than 31 bits can number")


def rows_of(name: str, index: Operand, bound: int) -> Rows:
    check_indexable(name, Operand((bound,), (1,), index.pointer), 0, index)
    return rows_of_index(index, bound)


def _matrix(features: Operand) -> Operand:
    """With contiguous rows, since each is read many times. They may lie any distance apart."""
    nodes, heads, columns = features.shape
    if features._replace(shape=(1, heads, columns)).is_contiguous:
        return Operand((nodes, heads * columns), (features.strides[0], 1), features.pointer)
    return reshaped(features, (nodes, heads * columns))


def _sides(ties: tuple[Operand | None, ...]) -> tuple[tuple[Operand, Operand | None], ...]:
    return tuple(
        (reshaped(features, (features.shape[0], features.shape[1] * features.shape[2])), w and as_contiguous(w))
        for features, w in zip(ties[::2], ties[1::2], strict=True)
        if features
    )
