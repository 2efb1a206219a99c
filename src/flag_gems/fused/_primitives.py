"""The operators that `gather_reduce` is made of, as tracers see them. ops/graph/edges.py gives their formulas.

The sort is one of them, so that a compiled graph can share it among its layers.
"""

import math

import torch
from torch import Tensor

from ..dispatch.own_operators import define
from ..ops.graph import edges
from . import _unfused


def by_heads(features: Tensor, axes: int) -> Tensor:
    """As [nodes, heads, columns], where the heads are the first `axes` of each node's features."""
    shape = features.shape
    return features.reshape(shape[0], math.prod(shape[1 : 1 + axes]), math.prod(shape[1 + axes :]))


_TIES = "Tensor? at_src, Tensor? src_weight, Tensor? at_dst, Tensor? dst_weight"

sorted_edges = define(
    "_sorted_edges(Tensor index, SymInt size) -> Tensor",
    _unfused.sorted_edges,
    fake=lambda index, _: index.new_empty(2, index.shape[0], dtype=torch.int32),
    planner=edges.sorted_edges,
    name=edges.NAME,
    is_counted=False,
)
reduced_edges = define(
    "_reduced_edges_no_grad(Tensor x, Tensor? weight, Tensor src, Tensor dst, Tensor by_dst, SymInt size, str reduce, "
    f"{_TIES}) -> Tensor",
    _unfused.reduced_edges,
    fake=lambda x, _weight, _src, _dst, _by_dst, size, *_: x.new_empty(size, *x.shape[1:]),
    planner=edges.reduced_edges,
    name=edges.NAME,
)
dotted_edges = define(
    f"_dotted_edges_no_grad(Tensor left, Tensor right, Tensor src, Tensor dst, Tensor? by_src, {_TIES}) -> Tensor",
    _unfused.dotted_edges,
    fake=lambda left, _right, src, *_: left.new_empty(src.shape[0], left.shape[1]),
    planner=edges.dotted_edges,
    name=edges.NAME,
)
summed_rows = define(
    "_summed_rows(Tensor terms, Tensor index, SymInt size, bool wraps) -> Tensor",
    _unfused.summed_rows,
    fake=lambda terms, index, size, _wraps: terms.new_empty(size, *terms.shape[index.dim() :]),
    planner=edges.summed_rows,
    name=edges.NAME,
)
