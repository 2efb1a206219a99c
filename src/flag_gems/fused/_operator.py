"""`gather_reduce` and `gather_dot` as users call them: their checks, and the shapes that operators beneath take."""

import math

import torch
from torch import Tensor

from ..dispatch.own_operators import define
from ..ops._common.combining import EXTREMES
from ..ops.graph.edges import NAME
from ._checks import check_edges, require
from ._differentiable import dot_edges, reduce_edges
from ._primitives import by_heads

REDUCTIONS = "sum", "mean", "amax", "amin"


def gather_reduce(
    x: Tensor, src: Tensor, dst: Tensor, size: int, weight: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Row d of the result combines weight[e] * x[src[e]] over the edges e with dst[e] == d, and is 0 without any.

    Args:
        x: [nodes, *features], such as [nodes, width] or [nodes, heads, width].
        src, dst: [edges], in int32 or int64.
        size: the rows of the result, which is [size, *features].
        weight: [edges], or [edges, heads] for a weight for each head.
        reduce: "sum", "mean", "amax" or "amin".
    """
    return torch.ops.flag_gems.gather_reduce.default(x, src, dst, size, weight, reduce)


def gather_dot(a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """(a[i] * b[j]).sum(-1), without writing out the rows.

    Args:
        a, b: [rows, width], or [rows, heads, width] for a product for each head. Each has its own number of rows.
        i, j: [pairs], in int32 or int64.
    """
    return torch.ops.flag_gems.gather_dot.default(a, b, i, j)


def _dots(a: Tensor, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
    check_edges("gather_dot", (a, b), {"i": i, "j": j})
    are_alike = a.dim() > 1 and a.shape[1:] == b.shape[1:]
    require("gather_dot", are_alike, "a and b must be matrices with rows of one shape, but are {} and {}", a, b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    left, right = (by_heads(factor.to(dtype), a.dim() - 2) for factor in (a, b))
    sorts = torch.is_grad_enabled() and a.requires_grad
    return dot_edges(left, right, i, j, sorts=sorts).view(i.shape[0], *a.shape[1:-1])


def decomposition(
    x: Tensor, src: Tensor, dst: Tensor, size: int, weight: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    _check(x, src, dst, size, weight, reduce)
    features, axes = x.shape[1:], 0
    if weight is not None:
        axes = _weighted_axes(x, weight, src.shape[0])
        dtype = torch.promote_types(x.dtype, weight.dtype)
        x, weight = x.to(dtype), weight.to(dtype).reshape(src.shape[0], math.prod(features[:axes]))
    if torch.is_grad_enabled():
        x, weight = _as_saved(x, weight, reduce)
    return reduce_edges(by_heads(x, axes), weight, src, dst, size, reduce).view(size, *features)


def _as_saved(x: Tensor, weight: Tensor | None, reduce: str) -> tuple[Tensor, Tensor | None]:
    """Copies what our gradient needs and that of `weight * x[src]` does not, since the caller may go on to edit it."""
    trains_weight = weight is not None and weight.requires_grad
    if reduce in EXTREMES and weight is not None and trains_weight and not x.requires_grad:
        weight = weight.clone()
    return x.clone() if trains_weight or (reduce in EXTREMES and x.requires_grad) else x, weight


def _check(x: Tensor, src: Tensor, dst: Tensor, size: int, weight: Tensor | None, reduce: str) -> None:
    if reduce not in REDUCTIONS:
        raise RuntimeError(f"gather_reduce(): reduce must be one of {', '.join(REDUCTIONS)}, but is {reduce!r}")
    check_edges(NAME, (x, weight), {"src": src, "dst": dst})
    require(NAME, size >= 0, "size must not be negative")


def _weighted_axes(x: Tensor, weight: Tensor, edges: int) -> int:
    """How many of the features' axes have weights of their own. Trailing axes of size 1 broadcast."""
    own = list(weight.shape[1:])
    while own and own[-1] == 1:
        own.pop()
    message = "weight must have a row for each edge, and then leading feature sizes of x, but they are {} and {}"
    require(NAME, weight.dim() <= x.dim() and own == list(x.shape[1 : 1 + len(own)]), message, weight, x)
    require(NAME, weight.shape[0] == edges, message, weight, x)
    return len(own)


define(
    'gather_reduce(Tensor x, Tensor src, Tensor dst, SymInt size, Tensor? weight=None, str reduce="sum") -> Tensor',
    decomposition,
)
define("gather_dot(Tensor a, Tensor b, Tensor i, Tensor j) -> Tensor", _dots)
