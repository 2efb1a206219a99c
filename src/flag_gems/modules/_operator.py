"""The layer's forward as one operator, and the two products that it and its gradients of any order are made of."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.primitives import LIBRARY, Kernel, Primitive, differentiable, primitive
from ..ops._common import sampled_blocks
from ..ops._common.checks import check_same_device
from ..ops._common.sampled_blocks import LAYER
from ..runtime.compat.dispatcher import hide_from_compile, is_watched
from ..runtime.compat.tensors import is_transforming
from . import _plain

logger = logging.getLogger("flag_gems.modules")


def _primitive(name: str, parameters: str, fake: Kernel) -> Primitive:
    return primitive(name, parameters, fake, getattr(sampled_blocks, name), getattr(_plain, name), LAYER, logger)


def _save_application(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The pattern is not a saved tensor, since DDP writes every buffer anew before each forward.
    x, values, _, *ctx.pattern, _, ctx.transposes = inputs
    ctx.size, ctx.block = x.shape[1], values.shape[1:]
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, values if ctx.needs_input_grad[0] else None)


def _application_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, values), (wants_x, wants_values, wants_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    to_x = _applied(grad, values, None, *ctx.pattern, ctx.size, not ctx.transposes) if wants_x else None
    factors = (grad, x) if ctx.transposes else (x, grad)
    to_values = _correlated(*factors, *ctx.pattern, *ctx.block) if wants_values else None
    return to_x, to_values, grad.sum(0) if wants_bias else None, *[None] * 4


def _save_correlation(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.pattern = inputs[2:4]
    ctx.save_for_backward(*inputs[:2])


def _correlation_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (left, right), (wants_left, wants_right, *_) = ctx.saved_tensors, ctx.needs_input_grad
    to_left = _applied(right, grad, None, *ctx.pattern, left.shape[1], True) if wants_left else None
    to_right = _applied(left, grad, None, *ctx.pattern, right.shape[1], False) if wants_right else None
    return to_left, to_right, *[None] * 4


_applied = differentiable(
    "BlockSparseLinear",
    _primitive("applied_blocks", sampled_blocks.APPLIED, lambda x, *rest: x.new_empty(x.shape[0], rest[-2])),
    _save_application,
    _application_backward,
    inputs=3,
)
_correlated = differentiable(
    "SampledBlocks",
    _primitive(
        "correlated_blocks",
        sampled_blocks.CORRELATED,
        lambda left, _right, _offsets, indices, *block: left.new_empty(indices.shape[0], *block),
    ),
    _save_correlation,
    _correlation_backward,
)


def _autocast(tensor: Any) -> Any:
    """As `linear` has it."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def _decomposition(
    x: Tensor, values: Tensor, bias: Tensor | None, offsets: Tensor, indices: Tensor, in_features: int, size: int
) -> Tensor:
    check_same_device(LAYER, x, values, bias)
    if torch.amp.is_autocast_available(where := x.device.type) and torch.is_autocast_enabled(where):
        x, values, bias = map(_autocast, (x, values, bias))
    if x.layout != torch.strided or not x.dim() or x.shape[-1] != in_features:
        found = f"{x.layout} of shape {list(x.shape)}"
        raise RuntimeError(f"{LAYER}(): expected a dense input of shape [*, {in_features}], but got {found}")
    if x.dtype != values.dtype:
        raise RuntimeError(f"{LAYER}(): the input is {x.dtype}, but the layer is {values.dtype}")
    apply = _plain.applied_blocks if is_transforming() else _applied  # a custom operator would lose the derivative
    if x.dim() == 2:
        return apply(x, values, bias, offsets, indices, size, True)
    rows = x.reshape(math.prod(x.shape[:-1]), in_features)
    return apply(rows, values, bias, offsets, indices, size, True).view(*x.shape[:-1], size)


def block_sparse_linear(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
    """Tracers and subclasses see the operator. Plain calls spare the host its dispatch."""
    if not isinstance(x, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"{LAYER}(): the input must be a Tensor, not {type(x).__name__}")
    if torch.compiler.is_compiling() or type(x) is not Tensor or type(values) is not nn.Parameter or is_watched():
        return torch.ops.flag_gems.block_sparse_linear.default(x, values, *rest)
    return _decomposition(x, values, *rest)


hide_from_compile(_decomposition)
LIBRARY.define(
    f"{LAYER}(Tensor x, Tensor values, Tensor? bias, Tensor offsets, Tensor indices, SymInt in_features, SymInt size)"
    " -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
LIBRARY.impl(LAYER, _decomposition, "CompositeImplicitAutograd")
LIBRARY.impl(LAYER, _decomposition, "FuncTorchBatchedDecomposition")
