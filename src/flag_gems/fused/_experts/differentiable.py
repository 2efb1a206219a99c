"""The operators of ops/experts.py, with gradients of any order.

Spreading, combining and the dot products are one another's gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.own_operators import define, differentiable
from ...kernels.common.dtypes import computed_in
from ...ops import experts as planners
from ...ops.experts import COMBINE, DISPATCH, LINEAR, either
from ...runtime.compat.tensors import is_transforming
from ...runtime.device import switched_off
from . import unfused


def _save_move(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weights, places = inputs
    wants_features, wants_weights, *_ = ctx.needs_input_grad
    ctx.k = either(weights, places).shape[1]
    ctx.save_for_backward(features if wants_weights else None, weights if wants_features else None, places)


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (tokens, weights, places), (wants_tokens, wants_weights, *_) = ctx.saved_tensors, ctx.needs_input_grad
    to_tokens = combine(grad, weights, places) if wants_tokens else None
    return to_tokens, dots(grad, tokens, places, ctx.k) if wants_weights else None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weights, places), (wants_rows, wants_weights, *_) = ctx.saved_tensors, ctx.needs_input_grad
    to_rows = spread(grad, weights, places) if wants_rows else None
    return to_rows, dots(rows, grad, places, ctx.k) if wants_weights else None, None


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _dots_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, tokens, places), (wants_rows, wants_tokens, *_) = ctx.saved_tensors, ctx.needs_input_grad
    to_rows = spread(tokens, grad, places) if wants_rows else None
    return to_rows, combine(rows, grad, places) if wants_tokens else None, None, None


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (x, weight, _, ids), (wants_x, wants_weight, *_) = inputs, ctx.needs_input_grad
    ctx.experts, ctx.is_shared = weight.shape[0], x.dim() == 2
    ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None, ids)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """With few pairs, one dense product for all experts costs little more than writing their gradient does."""
    (x, weight, ids), (wants_x, wants_weight, wants_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    to_x = to_weight = to_bias = None
    if wants_x:
        to_x = multiply(grad, weight.mT, None, ids)
        to_x = to_x.sum(1) if ctx.is_shared else to_x
    if wants_weight or wants_bias:
        is_own = (ids[..., None] == torch.arange(ctx.experts, device=ids.device))[..., None]
        by_expert = grad[:, :, None].where(is_own, 0).flatten(0, 1)
        to_bias = by_expert.sum(0) if wants_bias else None
    if wants_weight:  # both factors are masked, since 0 times another expert's infinity would be NaN
        rows = (x[:, None] if ctx.is_shared else x)[:, :, None].where(is_own, 0).flatten(0, 1)
        to_weight = torch.einsum("peo,pei->eoi", by_expert, rows)
    return to_x, to_weight, to_bias, None


def _operator(
    schema: str, name: str, fake: Callable[..., Tensor], save: Any, backward: Any, inputs: int = 2
) -> Callable[..., Tensor]:
    """The schema begins with the name of its planner, which its counterpart in unfused.py has too."""
    planner, _, parameters = schema.partition("(")
    plain, whole = getattr(unfused, planner), f"_{planner}_no_grad({parameters} -> Tensor"
    no_grad = define(whole, plain, fake=fake, planner=getattr(planners, planner), name=name)
    ours = differentiable(name.title().replace("_", ""), no_grad, save, backward, inputs)
    # Under `torch.func`, a custom operator would lose the derivative.
    return lambda *arguments: (plain if is_transforming() else ours)(*arguments)


def route(ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    return (unfused.routes if is_transforming() or switched_off() else _routes)(ids, experts)


_routes = define(
    "_routes(Tensor ids, SymInt experts) -> (Tensor, Tensor, Tensor)",
    unfused.routes,
    fake=lambda ids, experts: tuple([ids.new_empty(n, dtype=torch.int32) for n in (experts, ids.numel(), ids.shape)]),
    planner=planners.routes,
    name=DISPATCH,
    is_counted=False,
)
spread = _operator(
    "spread_tokens(Tensor tokens, Tensor? weights, Tensor? places)",
    DISPATCH,
    lambda tokens, *of_pairs: tokens.new_empty(either(*of_pairs).numel(), tokens.shape[1]),
    _save_move,
    _spread_backward,
)
combine = _operator(
    "combined_rows(Tensor rows, Tensor? weights, Tensor? places)",
    COMBINE,
    lambda rows, *of_pairs: rows.new_empty(either(*of_pairs).shape[0], rows.shape[1]),
    _save_move,
    _combine_backward,
)
dots = _operator(
    "dotted_rows(Tensor rows, Tensor tokens, Tensor? places, SymInt k)",
    COMBINE,
    lambda rows, tokens, _places, k: rows.new_empty(tokens.shape[0], k, dtype=computed_in(rows.dtype)),
    _save_tensors,
    _dots_backward,
)
multiply = _operator(
    "multiplied(Tensor x, Tensor weight, Tensor? bias, Tensor ids)",
    LINEAR,
    lambda x, weight, _bias, ids: x.new_empty(*ids.shape, weight.shape[1]),
    _save_product,
    _product_backward,
    inputs=3,
)
