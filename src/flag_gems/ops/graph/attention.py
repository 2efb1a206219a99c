"""The planners beneath `fused.graph_attention` and `fused.segment_softmax`, which have checked their arguments.

kernels/segments/attention.py describes the inputs. Features are [nodes, heads, columns], or [nodes, heads].
"""

import functools
import math
from typing import Any

import torch

from ...kernels.common.access import widest_vector
from ...kernels.common.dtypes import computed_in
from ...kernels.segments.attention import MOST_COLUMNS, Inputs, Neighbours, Shapes, Softmax, plan_attention
from ...kernels.segments.pieces import Segments, plan_segments
from ...kernels.segments.reduce import Terms, divide_work
from ...kernels.segments.spread import plan_spread
from ...kernels.sort.edge_lists import plan_edge_list
from ...kernels.sort.rows import Sorted
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import Operand
from ...runtime.sizes import maximum
from ...runtime.tracing import as_contiguous, new, scalar_bits, workspace, zeroed
from .._common.checks import check_indexable, check_operands
from .edges import check_counts

NAME, SOFTMAX = "graph_attention", "segment_softmax"


def result_dtype(*features: Any) -> torch.dtype:
    return functools.reduce(torch.promote_types, [item.dtype for item in features if item is not None])


@planner
def attended(query: Operand, key: Operand, *rest: Any) -> tuple[Operand, Operand]:
    """The result, and [2, destinations, heads] for the gradients: each softmax's maximum, and 1 over its sum."""
    value, att, edge, keep, src, dst, by_dst, is_dot, factor = rest
    check_operands(NAME, query, key, value, att, edge, keep, src, dst, by_dst)
    check_indexable(NAME, key, 0, src)
    dtype = result_dtype(query, key, value, att, edge)
    out = new((query.shape[0], *(value or key).shape[1:]), dtype, query.device)
    saved = new((2, *query.shape[:2]), computed_in(dtype), query.device)
    if not (src.numel and out.numel):
        return zeroed(out), zeroed(saved)
    given = *_inputs((query, key, value, att, edge, keep), is_dot, factor, saved.dtype), _softmax(saved)
    rows = _most_rows(query, key, edge, src)
    plan_attention("forward", [out.pointer], given, _walked(by_dst, query, src, key), None, rows)
    return out, saved


@planner
def attention_gradients(grad: Operand, saved: Operand, query: Operand, key: Operand, *rest: Any) -> tuple[Operand, ...]:
    """To the query, the key, the value, `att` and the edge features, or else empty. That to `att` is each source's."""
    value, att, edge, keep, src, dst, by_dst, by_src, is_dot, factor, trains_edge = rest
    check_operands(NAME, grad, saved, query, key, value, att, edge, keep, src, dst, by_dst, by_src)
    likes = query, key, value, att and key._replace(pointer=saved.pointer), edge if trains_edge else None
    found = [new(like.shape if like else (0,), (like or grad).dtype, grad.device) for like in likes]
    if not (src.numel and grad.numel):
        return tuple(map(zeroed, found))
    grad, rows = as_contiguous(grad), _most_rows(query, key, edge, src)
    softmax = _softmax(as_contiguous(saved))._replace(means=workspace(saved.numel // 2, saved.dtype, saved.device))
    given = *_inputs((query, key, value, att, edge, keep), is_dot, factor, saved.dtype, grad), softmax
    results = [like and result.pointer for like, result in zip(likes, found, strict=True)]
    plan_attention("by_dst", results[:1], given, _walked(by_dst, query, src, key), grad.pointer, rows)
    plan_attention("by_src", results[1:], given, _walked(by_src, key, dst, query), grad.pointer, rows)
    return tuple(found)


@planner
def softmax_of(x: Operand, grad: Operand | None, index: Operand, by_index: Operand, size: int) -> Operand:
    """The softmax of x over the rows with equal index. With a `grad`, x is such a result, and this is its gradient."""
    check_operands(SOFTMAX, x, grad, index, by_index)
    check_counts(index.numel, size)
    out = new(x.shape, x.dtype, x.device)
    if out.numel:
        keys, order = Sorted.of(as_contiguous(by_index))
        terms = Terms(
            as_contiguous(x).pointer, grad and as_contiguous(grad).pointer, order, "dots" if grad else "softmax"
        )
        plan_spread(
            divide_work(plan_segments(keys, index.numel, size), terms, math.prod(x.shape[1:])), out.pointer, None
        )
    return out


def _inputs(
    features: tuple[Any, ...], is_dot: bool, factor: float, dtype: torch.dtype, grad: Operand | None = None
) -> tuple[Inputs, Shapes]:
    query, key, value, att, edge, _ = features = tuple([item and as_contiguous(item) for item in features])
    heads, keyed, valued = key.shape[1], [query, key, att, edge], [value, grad]
    if value is None or key.shape == value.shape:  # so that threads hold the same columns of both
        keyed = valued = keyed + valued
    shapes = Shapes.of(heads, _side(key, keyed), _side(value or key, valued))
    pointers: list[Any] = [item and item.pointer for item in features]
    return Inputs._make([*pointers, scalar_bits(factor, dtype), is_dot]), shapes


def _side(features: Operand, alike: list[Operand | None]) -> tuple[int, int]:
    columns = math.prod(features.shape[2:])
    if columns > MOST_COLUMNS:
        raise UnsupportedError(f"heads of over {MOST_COLUMNS} channels")
    return columns, min(widest_vector([item.pointer], columns) for item in alike if item)


def _softmax(saved: Operand) -> Softmax:
    return Softmax(saved.pointer, saved.pointer + saved.numel // 2)


def _most_rows(query: Operand, key: Operand, edge: Operand | None, src: Operand) -> int:
    check_counts(src.numel, query.shape[0], key.shape[0])
    return maximum(query.shape[0], key.shape[0], src.numel if edge else 0)


def _walked(sort: Operand, near: Operand, other: Operand, far: Operand) -> tuple[Segments, Neighbours]:
    """The edges of each of the `near` nodes. `other` has their other ends, among the `far` ones."""
    keys, order = Sorted.of(as_contiguous(sort))
    via, _ = plan_edge_list(other, far.shape[0], order, (), None)
    return plan_segments(keys, other.numel, near.shape[0]), Neighbours(via, order)
