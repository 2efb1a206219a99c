"""The planners beneath `fused.gather_reduce`, which has checked their arguments.

Features are [nodes, heads, columns], and weights [edges, heads]. `ties` may have features, and perhaps weights, for
each end of the edges. An element then counts only where the two ends agree.
"""

import torch

from ...kernels.common.access import Access, Axis, Index, vector_of
from ...kernels.common.clear import plan_clear
from ...kernels.common.ties import Side
from ...kernels.gather.row_dots import plan_row_dots
from ...kernels.scatter.row_gather import RowGather
from ...kernels.scatter.segmented_reduce import plan_segmented_reduce
from ...kernels.sort.choice import plan_sort
from ...kernels.sort.reuse import plan_sort_again
from ...kernels.sort.rows import Rows, Sorted, plan_keys
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import Operand
from ...runtime.sizes import gcd, maximum
from ...runtime.tracing import INT32_LIMIT, as_contiguous, new, reshaped, workspace, zeroed
from .checks import FLOATS, check_indexable, check_operands
from .combining import KINDS
from .slices import access_slices

NAME = "gather_reduce"

# The planners' parameters, as a schema has them.
_TIES = "Tensor? at_src, Tensor? src_weight, Tensor? at_dst, Tensor? dst_weight"
SORTED = "Tensor index, SymInt size"
REDUCED = f"Tensor x, Tensor? weight, Tensor src, Tensor dst, Tensor by_dst, SymInt size, str reduce, {_TIES}"
DOTTED = f"Tensor left, Tensor right, Tensor src, Tensor dst, {_TIES}"


@planner
def sorted_edges(index: Operand, size: int) -> Operand:
    """[2, edges] in int32: the sorted index, and the number of each of those edges."""
    check_operands(NAME, index)
    _check_counts(index.numel, size)
    out = new((2, index.numel), torch.int32, index.device)
    if index.numel:
        plan_sort(_rows_of(index, size), out)
    return out


@planner
def resorted_edges(index: Operand, size: int, earlier: Operand) -> Operand:
    """As `sorted_edges`, in the place of its earlier result."""
    check_operands(NAME, index, earlier)
    plan_sort_again(_rows_of(index, size), earlier)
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
    (nodes, heads, columns), edges = x.shape, src.numel
    _check_counts(edges, nodes, size)
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"{x.dtype} data")
    out = new((size, heads, columns), x.dtype, x.device)
    if not (edges and out.numel):
        return zeroed(out)
    table, values, sides = _matrix(out), _matrix(x), _sides(ties)
    by_dst = as_contiguous(by_dst)
    weights = weight and as_contiguous(weight).pointer
    # This checks the sources, and leaves them at half the size for the reads in sorted order.
    via = workspace(edges, torch.int32, x.device)
    plan_keys(_rows_of(src, nodes), via)
    plan_clear(table)

    # A vector must lie within one head, and be aligned in every matrix.
    widest = gcd(vector_of(values, *[side.matrix for side in sides]), columns)
    terms = values._replace(shape=(edges, heads * columns), strides=(0, 1))
    rows = Rows.of(access_slices(table, 0, dst, terms), fresh=True, widest=widest)
    gather = RowGather(values, via, None, weights, heads, sides)
    plan_segmented_reduce(rows, KINDS[reduce], mean=reduce == "mean", gather=gather, known=Sorted.of(by_dst))
    return out


@planner
def dotted_edges(left: Operand, right: Operand, src: Operand, dst: Operand, *ties: Operand | None) -> Operand:
    """out[e, h] = left[src[e], h] · right[dst[e], h]."""
    check_operands(NAME, left, right, src, dst, *ties)
    out = new((src.numel, left.shape[1]), left.dtype, left.device)
    if not (out.numel and left.shape[2]):
        return zeroed(out)
    dtype = torch.promote_types(src.dtype, dst.dtype)
    rows = as_contiguous(src, dtype).pointer, as_contiguous(dst, dtype).pointer
    plan_row_dots(out, _matrix(left), _matrix(right), rows, -1, left.shape[1], _sides(ties))
    return out


def _check_counts(*counts: int) -> None:
    if maximum(*counts) >= INT32_LIMIT:
        raise UnsupportedError("more edges or nodes than 31 bits can number")


def _rows_of(index: Operand, bound: int) -> Rows:
    """Their keys are the index itself."""
    table, edges = Operand((bound,), (1,), index.pointer), Axis(index.numel, 0, 0, index.strides)
    check_indexable(NAME, table, 0, index)
    return Rows.of(Access(table, None, (edges,), (Index(index.pointer, bound, 1),), vectorizes=False))


def _matrix(features: Operand) -> Operand:
    """With contiguous rows, since each is read many times. They may lie any distance apart."""
    nodes, heads, columns = features.shape
    if features._replace(shape=(1, heads, columns)).is_contiguous:
        return Operand((nodes, heads * columns), (features.strides[0], 1), features.pointer)
    return reshaped(features, (nodes, heads * columns))


def _sides(ties: tuple[Operand | None, ...]) -> tuple[Side, ...]:
    return tuple(
        Side(reshaped(features, (features.shape[0], features.shape[1] * features.shape[2])), w and as_contiguous(w))
        for features, w in zip(ties[::2], ties[1::2], strict=True)
        if features
    )
