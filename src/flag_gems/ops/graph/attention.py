"""The planners beneath `fused.graph_attention` and `fused.segment_softmax`, which have checked their arguments.

Features are [nodes, heads, columns], or [nodes, heads].
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from ...kernels.common.access import widest_vector
from ...kernels.common.dtypes import computed_in
from ...kernels.segments.attention import MOST_COLUMNS, Inputs, Neighbours, Shapes, Softmax, plan_attention
from ...kernels.segments.pieces import Segments, plan_segments
from ...kernels.segments.reduce import plan_column_sums
from ...kernels.segments.softmax import plan_softmax
from ...kernels.sort.choice import plan_sort
from ...kernels.sort.edge_lists import plan_edge_list
from ...kernels.sort.rows import Sorted
from ...runtime.executor import planner
from ...runtime.fallback import UnsupportedError
from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import maximum
from ...runtime.tracing import as_contiguous, new, scalar_bits, workspace, zeroed
from .._common.checks import check_indexable, check_operands
from .edges import check_counts, rows_of

NAME, SOFTMAX = "graph_attention", "segment_softmax"


def result_dtype(*features: Any) -> torch.dtype:
    return functools.reduce(torch.promote_types, [item.dtype for item in features if item is not None])


class Call(NamedTuple):
    """The operators' arguments, as tensors or as operands. kernels/segments/attention.py describes them."""

    query: Any
    key: Any
    value: Any
    att: Any
    query_att: Any
    edge: Any
    keep: Any
    src: Any
    dst: Any
    by_dst: Any  # the sort of `dst`, if it is known
    is_dot: bool
    factor: float
    loops: int | None

    @property
    def features(self) -> tuple[Any, ...]:
        """Those that may have a gradient."""
        return self[:6]

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:10]

    def trained(self, trains_edge: bool) -> tuple[Any, ...]:
        return *self[:5], self.edge if trains_edge else None


@planner
def attended(*arguments: Any) -> tuple[Operand, Operand, Operand]:
    """The result of a `Call`, what `Softmax` describes, and the sort by destination unless that was given."""
    call = Call(*arguments)
    query, key, src, dst, by_dst = call.query, call.key, call.src, call.dst, call.by_dst
    check_operands(NAME, *call.tensors)
    check_indexable(NAME, key, 0, src)
    check_indexable(NAME, query, 0, dst)
    rows, dtype = _most_rows(call), result_dtype(*call.features)
    out = new((query.shape[0], *(call.value or key).shape[1:]), dtype, query.device)
    saved = new((2 + bool(call.query_att), *query.shape[:2]), computed_in(dtype), query.device)
    sort = new((2, 0 if by_dst else src.numel), torch.int32, query.device)
    if not (src.numel and out.numel):
        return zeroed(out), zeroed(saved), sort
    given = *_inputs(call, saved.dtype), _softmax(saved)
    by_dst = Sorted.of(as_contiguous(by_dst)) if by_dst else plan_sort(rows_of(NAME, dst, query.shape[0]), sort)
    plan_attention("forward", [out.pointer], given, _walked(by_dst, query, src, key), None, rows)
    return out, saved, sort


@planner
def attention_gradients(
    grad: Operand, saved: Operand, by_src: Any, trains_edge: bool, *arguments: Any
) -> tuple[Operand, ...]:
    """To each of the features of a `Call` that has its sort, or else empty."""
    call = Call(*arguments)
    query, key, att, query_att, src, dst = call.query, call.key, call.att, call.query_att, call.src, call.dst
    check_operands(NAME, grad, saved, by_src, *call.tensors)
    likes = call.trained(trains_edge)
    found = [new(like.shape if like else (0,), (like or grad).dtype, grad.device) for like in likes]
    if not (src.numel and grad.numel):
        return tuple(map(zeroed, found))
    grad, rows = as_contiguous(grad), _most_rows(call)
    means = workspace(math.prod(saved.shape[1:]), saved.dtype, saved.device)
    given = *_inputs(call, saved.dtype, grad), _softmax(as_contiguous(saved), means)
    to_query, to_key, to_value, to_att, to_query_att, to_edge = [
        a and b.pointer for a, b in zip(likes, found, strict=True)
    ]
    terms = workspace(maximum(query.numel, key.numel), saved.dtype, saved.device) if att else None  # of each node
    edges = _walked(Sorted.of(as_contiguous(call.by_dst)), query, src, key)
    plan_attention("by_dst", [to_query, terms], given, edges, grad.pointer, rows)
    if terms and to_query_att:
        plan_column_sums(query._replace(pointer=terms), query_att.numel, to_query_att)
    by_src = Sorted.of(as_contiguous(by_src)) if by_src else plan_sort(rows_of(NAME, src, key.shape[0]))
    plan_attention(
        "by_src", [to_key, to_value, terms, to_edge], given, _walked(by_src, key, dst, query), grad.pointer, rows
    )
    if terms and to_att:
        plan_column_sums(key._replace(pointer=terms), att.numel, to_att)
    return tuple(found)


@planner
def softmax_of(x: Operand, grad: Operand | None, index: Operand, by_index: Operand, size: int) -> Operand:
    """The softmax of x over the rows with equal index. With a `grad`, x is such a result, and this is its gradient."""
    check_operands(SOFTMAX, x, grad, index, by_index)
    check_counts(index.numel, size)
    out = new(x.shape, x.dtype, x.device)
    if out.numel:
        keys, order = Sorted.of(as_contiguous(by_index))
        given = as_contiguous(x).pointer, as_contiguous(grad).pointer if grad else None
        plan_softmax(out, *given, index, plan_segments(keys, index.numel, size), order)
    return out


def _inputs(call: Call, dtype: torch.dtype, grad: Operand | None = None) -> tuple[Inputs, Shapes]:
    features = [item and as_contiguous(item) for item in (*call.features, call.keep)]
    query, key, value, att, query_att, edge, _ = features
    keyed, valued = [query, key, att, query_att, None if query_att else edge], [value, grad]
    if value is None or key.shape == value.shape:  # so that threads hold the same columns of both
        keyed = valued = keyed + valued
    shapes = Shapes.of(key.shape[1], (1, 1) if query_att else _side(key, keyed), _side(value or key, valued))
    pointers: list[Any] = [item and item.pointer for item in features]
    return Inputs._make([*pointers, scalar_bits(call.factor, dtype), call.loops, call.is_dot]), shapes


def _side(features: Operand, alike: list[Operand | None]) -> tuple[int, int]:
    columns = math.prod(features.shape[2:])
    if columns > MOST_COLUMNS:
        raise UnsupportedError(f"heads of over {MOST_COLUMNS} channels")
    return columns, min(widest_vector([item.pointer], columns) for item in alike if item)


def _softmax(saved: Operand, means: Pointer | None = None) -> Softmax:
    peaks, reciprocals, queries = [saved.pointer + part * math.prod(saved.shape[1:]) for part in range(3)]
    return Softmax(peaks, reciprocals, queries if saved.shape[0] == 3 else None, means)


def _most_rows(call: Call) -> int:
    edges, nodes = call.src.numel, (call.query.shape[0], call.key.shape[0])
    check_counts(edges, *nodes)
    return maximum(*nodes, edges if call.edge else 0)


def _walked(sort: Sorted, near: Operand, other: Operand, far: Operand) -> tuple[Segments, Neighbours]:
    """The edges of each of the `near` nodes. `other` has their other ends, among the `far` ones."""
    keys, order = sort
    via, _ = plan_edge_list(other, far.shape[0], order, (), None)
    return plan_segments(keys, other.numel, near.shape[0]), Neighbours(via, order)
