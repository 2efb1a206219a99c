"""The gradients of the operators in _primitives.py. They are made of the same operators, so any order works.

A sum's gradient is the sum with the edges reversed, and a dot product for each weight. An extreme's is the same, over
the terms that tie with it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.own_operators import differentiable, with_fallback
from ..kernels.common.dtypes import computed_in, divided_in
from ..ops._common.combining import EXTREMES
from ..ops.graph.edges import NAME
from ..ops.graph.shared_sorts import shared_sort, sharing_pays
from ..runtime.compat.tensors import is_subclass_like, is_transforming
from ..runtime.compat.traces import once_in_a_trace
from ..runtime.device import switched_off
from . import _primitives, _thresholds, _unfused


class Ties(NamedTuple):
    at_src: Tensor | None = None
    src_weight: Tensor | None = None
    at_dst: Tensor | None = None
    dst_weight: Tensor | None = None

    def reversed(self) -> "Ties":
        return Ties(self.at_dst, self.dst_weight, self.at_src, self.src_weight)


NO_TIES = Ties()

_shared_sort = with_fallback(shared_sort, _unfused.sorted_edges, NAME, is_counted=False)


def sorted_edges(index: Tensor, size: int) -> Tensor:
    if is_subclass_like(index):
        return once_in_a_trace(_primitives.sorted_edges, index, size)
    if switched_off():
        return _unfused.sorted_edges(index, size)
    if index.numel() < _thresholds.LEAST_SHARED_EDGES or not sharing_pays(index, index.numel()):
        return _primitives.sorted_edges(index, size)
    return _shared_sort(index, size)


def reduce_edges(
    x: Tensor, weight: Tensor | None, src: Tensor, dst: Tensor, size: int, reduce: str = "sum", ties: Ties = NO_TIES
) -> Tensor:
    if is_transforming():  # a custom operator would lose the derivative
        return _unfused.reduced_edges(x, weight, src, dst, None, size, reduce, *ties)
    return _reduced_edges(x, weight, src, dst, sorted_edges(dst, size), size, reduce, *ties)


def dot_edges(
    left: Tensor, right: Tensor, src: Tensor, dst: Tensor, ties: Ties = NO_TIES, sorts: bool = True
) -> Tensor:
    """In sorted order, neighbours share their rows in the cache. That repays only a sort that is needed anyway."""
    if is_transforming():
        return _unfused.dotted_edges(left, right, src, dst, None, *ties)
    return _dotted_edges(left, right, src, dst, sorted_edges(src, left.shape[0]) if sorts else None, *ties)


def _save_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, src, dst, _, _, ctx.reduce, *ties = inputs
    if ctx.reduce in EXTREMES:
        ties = [x, weight, output, None]
    ctx.nodes = x.shape[0]
    wants_x, wants_weight, *_ = ctx.needs_input_grad
    ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None, src, dst, *ties)


def _reduction_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, src, dst, *saved = ctx.saved_tensors
    ties = Ties(*[tensor if tensor is None else tensor.detach() for tensor in saved])
    if ctx.reduce != "sum":
        grad = (grad / _sharers(grad, src, dst, ctx.nodes, ties)).to(divided_in(grad.dtype))
        x, weight = (tensor if tensor is None else tensor.to(grad.dtype) for tensor in (x, weight))
    to_x = reduce_edges(grad, weight, dst, src, ctx.nodes, ties=ties.reversed()) if ctx.needs_input_grad[0] else None
    to_weight = dot_edges(x, grad, src, dst, ties) if ctx.needs_input_grad[1] else None
    return to_x, to_weight, *[None] * 9


def _sharers(grad: Tensor, src: Tensor, dst: Tensor, nodes: int, ties: Ties) -> Tensor:
    """Among how many terms each gradient of a mean or an extreme is divided."""
    size, dtype = grad.shape[0], computed_in(grad.dtype)
    if ties.at_dst is None:
        keys = (_unfused.sorted_edges if is_transforming() else sorted_edges)(dst, size)[0]
        starts = torch.searchsorted(keys, torch.arange(size + 1, dtype=keys.dtype, device=keys.device))
        return starts.diff().clamp_(min=1).to(dtype)[:, None, None]
    ones = torch.ones(grad.shape[1:], dtype=dtype, device=grad.device).expand(nodes, *grad.shape[1:])
    tied = reduce_edges(ones, None, src, dst, size, ties=ties)
    return torch.maximum(tied, ties.at_dst == 0)  # a row without edges is 0, and has no sharer


def _save_dots(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], *inputs[5:])


def _dots_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, src, dst, *saved = ctx.saved_tensors
    ties, (wants_left, wants_right, *_) = Ties(*saved), ctx.needs_input_grad
    to_left = reduce_edges(right, grad, dst, src, left.shape[0], ties=ties.reversed()) if wants_left else None
    to_right = reduce_edges(left, grad, src, dst, right.shape[0], ties=ties) if wants_right else None
    return to_left, to_right, *[None] * 7


_reduced_edges = differentiable("GatherReduce", _primitives.reduced_edges, _save_reduction, _reduction_backward)
_dotted_edges = differentiable("GatherReduce", _primitives.dotted_edges, _save_dots, _dots_backward)
