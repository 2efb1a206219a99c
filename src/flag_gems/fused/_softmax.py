"""`segment_softmax`, and its gradients of any order."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch.own_operators import define, differentiable
from ..ops.graph.attention import SOFTMAX, softmax_of
from ..runtime.compat.tensors import is_transforming
from . import _unfused
from ._checks import check_edges, require
from ._differentiable import sorted_edges


def segment_softmax(x: Tensor, index: Tensor, size: int) -> Tensor:
    """The softmax of x along its first dimension, taken over each set of rows that have the same index.

    Args:
        x: [edges, *features], such as [edges] or [edges, heads].
        index: [edges], in int32 or int64 and in any order.
        size: a number that every index is below.
    """
    return torch.ops.flag_gems.segment_softmax.default(x, index, size)


def _decomposition(x: Tensor, index: Tensor, size: int) -> Tensor:
    check_edges(SOFTMAX, (x,), {"index": index}, only_floats=True)
    require(SOFTMAX, x.shape[0] == index.shape[0], "x must have a row for each index, but they are {} and {}", x, index)
    require(SOFTMAX, size >= 0, "size must not be negative")
    if is_transforming():  # a custom operator would lose the derivative
        return _unfused.softmax_of(x, None, index, None, size)
    return _softmax(x, None, index, sorted_edges(index, size), size)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, index, _, ctx.size = inputs
    ctx.save_for_backward(output, index)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, index = ctx.saved_tensors
    if torch.is_grad_enabled() or is_transforming():
        return _unfused.softmax_of(weights, grad, index, None, ctx.size), *[None] * 4
    return _softmax(weights, grad, index, sorted_edges(index, ctx.size), ctx.size), *[None] * 4


_no_grad = define(
    "_softmax_of_no_grad(Tensor x, Tensor? grad, Tensor index, Tensor by_index, SymInt size) -> Tensor",
    _unfused.softmax_of,
    fake=lambda x, *_: x.new_empty(x.shape),
    planner=softmax_of,
    name=SOFTMAX,
)
_softmax = differentiable("SegmentSoftmax", _no_grad, _save, _backward, 1)
define("segment_softmax(Tensor x, Tensor index, SymInt size) -> Tensor", _decomposition)
