"""The operators that `gather_reduce` is made of, as tracers see them. ops/_common/edges.py gives their formulas.

The sort is one of them, so that a compiled graph can share it among its layers.
"""

import contextlib
import logging
import math

import torch
from torch import Tensor

from ..dispatch.primitives import Kernel, Primitive, can_plan, define, primitive
from ..ops._common import edges
from ..runtime.fallback import UnsupportedError
from . import _unfused

logger = logging.getLogger("flag_gems.fused")


def by_heads(features: Tensor, axes: int) -> Tensor:
    """As [nodes, heads, columns], where the heads are the first `axes` of each node's features."""
    shape = features.shape
    return features.reshape(shape[0], math.prod(shape[1 : 1 + axes]), math.prod(shape[1 + axes :]))


def sort(index: Tensor, size: int, planner: Kernel = edges.sorted_edges) -> Tensor:
    """It is only a part of other calls, so it is neither counted nor logged."""
    if can_plan():
        with contextlib.suppress(UnsupportedError):
            return planner(index, size)
    return _unfused.sorted_edges(index, size)


def _primitive(name: str, parameters: str, fake: Kernel) -> Primitive:
    return primitive(name, parameters, fake, getattr(edges, name), getattr(_unfused, name), edges.NAME, logger)


sorted_edges = define(
    "_sorted_edges",
    edges.SORTED,
    lambda index, _: index.new_empty(2, index.shape[0], dtype=torch.int32),
    sort,
    _unfused.sorted_edges,
)
reduced_edges = _primitive(
    "reduced_edges", edges.REDUCED, lambda x, _w, _src, _dst, _by_dst, size, *_: x.new_empty(size, *x.shape[1:])
)
dotted_edges = _primitive(
    "dotted_edges", edges.DOTTED, lambda left, _right, src, *_: left.new_empty(src.shape[0], left.shape[1])
)
