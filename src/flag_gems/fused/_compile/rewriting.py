"""The pass of torch.compile: it puts the operators of _primitives.py in the place of what patterns.py finds.

It runs on the joint graph of forward and backward, before it is decided which tensors the forward keeps.
"""

import functools
import math
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...ops._common.checks import FLOATS
from ...runtime.compat.dynamo import are_same_sizes, likely_size, traced_into
from ...runtime.device import device
from ...runtime.fallback import cause_of
from .. import _experts, _primitives  # noqa: F401 (the first defines an operator that is named below)
from .._primitives import by_heads
from .._thresholds import BY_HAND, NOTHING_TO_DO, crowding_repays, why_compiled_fusing_loses
from .patterns import (
    Index,
    Product,
    Reduction,
    Rows,
    is_exact_product,
    is_transposed,
    is_zeros,
    product_at,
    reduction_at,
    summed_axes,
    table_sum_at,
    value_of,
)

NO_SUM = f"it has no sum of floating-point rows by index on the GPU. {NOTHING_TO_DO}"
UNKNOWN_SIZE = f"the size of its sum depends on data, so we cannot tell whether fusing pays. {BY_HAND}"
UNKNOWN_TERMS = f"what it sums is not a contiguous product of weights and rows that are read by index. {BY_HAND}"
# Each fused graph layer needs a sort, and each mixture of experts a sum of its rows.
SIGNS_OF_FUSING = _primitives.sorted_edges, torch.ops.flag_gems._combined_rows.default


def rewrite(graph: Graph) -> str | None:
    """If nothing was fused, returns why not: the reason of the largest sum, with what to do."""
    edges, largest, reason = _Edges(), -1, NO_SUM
    has_fused = any(node.target in SIGNS_OF_FUSING for node in graph.nodes)
    for node in list(graph.nodes):
        value = value_of(node)
        if not (isinstance(value, Tensor) and value.device.type == device and value.dtype in FLOATS and node.users):
            continue
        try:
            reduction, axes = reduction_at(node), summed_axes(node)
            fused = _fused_reduction(node, reduction, edges) if reduction else axes and _fused_dots(node, axes, edges)
            if not isinstance(fused, Node) and (into_a_table := table_sum_at(node)):
                fused = _crowded_sum(node, *into_a_table) or fused
        except Exception as error:  # the graph is still whole, and compiles without us
            warnings.warn(f"flag_gems leaves {node.target} to Inductor: {error!r}", stacklevel=1)
            largest, reason = sys.maxsize, f"of a bug in flag_gems: {cause_of(error)}. Please report it."
            continue
        if isinstance(fused, Node):
            node.replace_all_uses_with(fused)
            _erase_unused(node)
            has_fused = True
        elif fused and reduction and (terms := likely_size(value_of(reduction.terms).numel())) > largest:
            largest, reason = terms, fused
    return None if has_fused else f"Nothing was fused in a compiled graph, because {reason}"


class _Edges:
    """Makes each index's nodes once, for all layers."""

    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}

    def positions(self, before: Node, index: Index, table: Node) -> Node:
        if not index.wraps:
            return index.vector
        return self._once(_wrapped, before, index, table, index.vector)

    def sort(self, before: Node, index: Index, table: Node) -> Node:
        return self._once(_primitives.sorted_edges, before, index, table, self.positions(before, index, table))

    def is_sorted(self, rows: Rows) -> bool:
        return self._key(_primitives.sorted_edges, rows.at, rows.x) in self._made

    def _once(self, function: Any, before: Node, index: Index, table: Node, vector: Node) -> Node:
        if (key := self._key(function, index, table)) not in self._made:
            self._made[key] = traced_into(before, function, vector, _length(before, table))
        return self._made[key]

    @staticmethod
    def _key(function: Any, index: Index, table: Node) -> Any:
        return function, index.identity, index.wraps, str(value_of(table).shape[0])


def _fused_reduction(node: Node, reduction: Reduction, edges: _Edges) -> Node | str:
    """What replaces the node, or why nothing does."""
    base, dst, terms, reduce = reduction
    result, like = value_of(node), value_of(terms)
    sizes = [likely_size(size) for size in (like.shape[0], result.shape[0], math.prod(like.shape[1:]))]
    if not all(sizes):
        return UNKNOWN_SIZE
    if reason := why_compiled_fusing_loses(sizes[0], sizes[1], sizes[2], result.dtype.itemsize, result.device):
        return reason
    if not (_is_contiguous(result) and value_of(dst.vector).device == like.device == result.device):
        return UNKNOWN_TERMS
    product = product_at(terms, like) or Product()
    ties = _oriented(product.ties, dst, base)
    reads = [*product.rows, *[side.rows[0] for side in ties[:1]]]
    is_covered = reads and len(product.rows) <= 1 and len(ties) == len(product.ties) and _are_alike(reads[0], reads[-1])
    if is_covered and (reduce in ("sum", "mean") or is_exact_product(product, like)):
        x, src = product.rows[0].x if product.rows else None, edges.positions(node, reads[0].at, reads[0].x)
        weights, sides = product.weights, [(side.rows[0].x, side.weights) for side in ties]
    elif reduce == "sum" and torch.are_deterministic_algorithms_enabled():
        x, src, weights, sides = terms, None, (), []
    else:
        return UNKNOWN_TERMS
    sort, positions = edges.sort(node, dst, base), edges.positions(node, dst, base)
    function = functools.partial(_reduce, reduce=reduce, dtype=result.dtype)
    start = None if is_zeros(base) else base
    return traced_into(node, function, x, weights, sides, (src, positions, sort), _length(node, base), start)


def _crowded_sum(node: Node, reduction: Reduction, mask: Node | None) -> Node | None:
    """The terms are written out for our kernel, which adds them in shared memory."""
    base, dst, terms, _ = reduction
    result, like, index = value_of(node), value_of(terms), value_of(dst.vector)
    sizes = [likely_size(size) for size in (index.numel(), result.shape[0], math.prod(result.shape[1:]))]
    is_usual = _is_contiguous(result) and index.device == like.device == result.device and like.dtype == result.dtype
    if not (all(sizes) and is_usual and crowding_repays(sizes[0], sizes[1], sizes[2], is_transposed(terms))):
        return None
    start, function = None if is_zeros(base) else base, functools.partial(_sum_rows, wraps=dst.wraps)
    return traced_into(node, function, terms, dst.vector, mask, _length(node, base), start)


def _fused_dots(node: Node, axes: int, edges: _Edges) -> Node | None:
    """Only as the gradient of a fused sum's weights, for which the forward would otherwise keep every term."""
    result, like = value_of(node), value_of(node.args[0])
    product = product_at(node.args[0], like)
    if not (product and len(product.rows) == 2 and any(map(edges.is_sorted, product.rows)) and _is_contiguous(result)):
        return None
    left, right = sorted(product.rows, key=edges.is_sorted, reverse=True)
    ties, heads = _oriented(product.ties, right.at, right.x), like.dim() - 1 - axes
    if product.weights or len(ties) != len(product.ties) or (ties and not _are_alike(left, ties[0].rows[0])):
        return None
    if _weighted_axes([value_of(weight) for side in ties for weight in side.weights]) > heads:
        return None
    function = functools.partial(_dots, heads=heads, rank=result.dim(), dtype=result.dtype)
    indices = [edges.positions(node, rows.at, rows.x) for rows in (left, right)]
    sides = [(side.rows[0].x, side.weights) for side in ties]
    return traced_into(node, function, left.x, right.x, sides, (*indices, edges.sort(node, left.at, left.x)))


def _oriented(ties: tuple[Product, ...], dst: Index, table: Node) -> tuple[Product, ...]:
    """The side at the edges' sources, and that at their destinations. None, if neither is read at `dst`."""
    for sides in ties, ties[::-1]:
        if sides and _are_alike(sides[1].rows[0], Rows(table, dst)):
            return sides
    return ()


def _are_alike(first: Rows, second: Rows) -> bool:
    is_same_index = (first.at.identity, first.at.wraps) == (second.at.identity, second.at.wraps)
    return is_same_index and are_same_sizes(value_of(first.x).shape, value_of(second.x).shape)


def _is_contiguous(value: Tensor) -> bool:
    """As our results are. Later views may rely on the strides."""
    strides = [math.prod(value.shape[axis + 1 :]) for axis in range(value.dim())]
    axes = zip(value.shape, value.stride(), strides, strict=True)
    return all(are_same_sizes([size], [1]) or are_same_sizes([own], [wanted]) for size, own, wanted in axes)


def _length(before: Node, table: Node) -> Any:
    """Of the table's first axis. Zeros need not be made for that."""
    length, shape = value_of(table).shape[0], table.args[0] if is_zeros(table) else None
    if isinstance(length, int) or shape:
        return shape[0] if shape else length  # type: ignore[index]
    return traced_into(before, lambda tensor: tensor.shape[0], table)


def _erase_unused(node: Node) -> None:
    """What led only to a pattern is pure. Elsewhere, the graph may have nodes that are kept for their effect."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and not source._erased and source.op == "call_function" and not source.is_impure():
            _erase_unused(source)


# The rest is traced. `edges` has their sources, their destinations, and a sort.


def _wrapped(index: Tensor, size: int) -> Tensor:
    return index.where(index >= 0, index + size)


def _reduce(
    x: Any, weights: Any, sides: Any, edges: Any, size: int, start: Any, *, reduce: str, dtype: torch.dtype
) -> Tensor:
    (src, dst, sort), tied = edges, [features for features, _ in sides]
    features = (tied[0] if x is None else x).shape[1:]
    every_weight = [*weights, *[weight for _, own in sides for weight in own]]
    heads, tensors = _weighted_axes(every_weight), [*([] if x is None else [x]), *every_weight, *tied]
    common = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors], dtype)
    if x is None:
        x = tied[0].new_ones(features).expand_as(tied[0])
    src = torch.arange(dst.shape[0], device=dst.device) if src is None else src
    x, weight = by_heads(x.to(common), heads), _weight(weights, features[:heads], common)
    out = _primitives.reduced_edges(x, weight, src, dst, sort, size, reduce, *_ties(sides, heads))
    out = out.view(size, *features)
    return (out if start is None else start + out).to(dtype)


def _sum_rows(terms: Tensor, index: Tensor, mask: Any, size: int, start: Any, *, wraps: bool) -> Tensor:
    if mask is not None:  # where it is false, the index may be anything
        terms, index = terms.where(mask, 0), index.clamp(-size, size - 1)
    out = _primitives.summed_rows(terms, index, size, wraps)
    return out if start is None else start + out


def _dots(left: Tensor, right: Tensor, sides: Any, edges: Any, *, heads: int, rank: int, dtype: torch.dtype) -> Tensor:
    common = torch.promote_types(torch.promote_types(left.dtype, right.dtype), dtype)
    factors = [by_heads(tensor.to(common), heads) for tensor in (left, right)]
    out = _primitives.dotted_edges(*factors, *edges, *_ties(sides, heads))
    return out.view(out.shape[0], *left.shape[1 : 1 + heads], *[1] * (rank - 1 - heads)).to(dtype)


def _weighted_axes(weights: list[Tensor]) -> int:
    """How many leading axes of the features have weights of their own."""
    axes = [
        axis for weight in weights for axis in range(1, weight.dim()) if not are_same_sizes([weight.shape[axis]], [1])
    ]
    return max(axes, default=0)


def _weight(factors: Any, heads: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    if not factors:
        return None
    weight = math.prod([factor.to(dtype) for factor in factors[1:]], start=factors[0].to(dtype))
    edges = weight.shape[0]
    return weight.reshape(weight.shape[: 1 + len(heads)]).expand(edges, *heads).reshape(edges, math.prod(heads))


def _ties(sides: Any, heads: int) -> list[Tensor | None]:
    found = [(by_heads(x, heads), _weight(weights, x.shape[1 : 1 + heads], x.dtype)) for x, weights in sides]
    return [tensor for side in found for tensor in side] or [None] * 4
