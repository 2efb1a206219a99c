"""`gather_reduce` as users call it: its checks, and the shapes that the operators beneath it take."""

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch.own_operators import define
from ..ops._common.checks import check_index_dtype, check_same_device
from ..ops._common.combining import EXTREMES
from ..ops.graph.edges import NAME
from ._differentiable import reduce_edges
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
    check_same_device(NAME, x, src, dst, weight)
    for tensor in (x, src, dst) if weight is None else (x, src, dst, weight):
        if tensor.layout != torch.strided or tensor.is_complex() or not tensor.dim():
            found = f"{tensor.layout} {tensor.dtype} of shape {list(tensor.shape)}"
            raise RuntimeError(f"gather_reduce(): expected dense, real tensors with a dimension, but got {found}")
    for index in src, dst:
        check_index_dtype(NAME, index)
    if (src.dim(), dst.dim()) != (1, 1):
        raise IndexError(f"gather_reduce(): src and dst must be vectors, but are {list(src.shape)}, {list(dst.shape)}")
    _require(src.shape[0] == dst.shape[0], "src and dst must be equally long, but have {} and {}", src, dst)
    _require(size >= 0, "size must not be negative")


def _weighted_axes(x: Tensor, weight: Tensor, edges: int) -> int:
    """How many of the features' axes have weights of their own. Trailing axes of size 1 broadcast."""
    own = list(weight.shape[1:])
    while own and own[-1] == 1:
        own.pop()
    message = "weight must have a row for each edge, and then leading feature sizes of x, but they are {} and {}"
    _require(weight.dim() <= x.dim() and own == list(x.shape[1 : 1 + len(own)]), message, weight, x)
    _require(weight.shape[0] == edges, message, weight, x)
    return len(own)


def _require(condition: Any, message: str, *shown: Tensor) -> None:
    """A size that depends on data is unknown while compiling, and is then checked when the graph runs."""
    if condition is not True:
        torch._check(condition, lambda: "gather_reduce(): " + message.format(*[list(t.shape) for t in shown]))


define(
    'gather_reduce(Tensor x, Tensor src, Tensor dst, SymInt size, Tensor? weight=None, str reduce="sum") -> Tensor',
    decomposition,
)
