"""The layer's forward as one operator, and the two products that it and its gradients of any order are made of."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..derivatives.products import Form, autocast_like_mm, save_spmm, sddmm_backward, spmm_backward
from ..dispatch.own_operators import define, differentiable
from ..ops._common.checks import check_same_device
from ..ops.sparse import sampled_blocks
from ..ops.sparse.sampled_blocks import LAYER
from ..runtime.compat.dispatcher import is_watched
from ..runtime.compat.tensors import is_transforming
from . import _plain


class _Blocks(NamedTuple):
    """The `Storage` of a weight that is its values. The pattern is no saved tensor, since DDP rewrites buffers."""

    offsets: Tensor
    indices: Tensor
    shape: tuple[int, int]
    block: tuple[int, ...]

    def spmm(self, weight: Tensor, dense: Tensor, form: Form) -> Tensor:
        size = self.shape[not form.is_transposed]
        return _spmm(dense, weight, None, self.offsets, self.indices, size, form.is_transposed)

    def gradient(self, weight: Any, left: Tensor, right: Tensor, form: Form) -> Tensor:
        return _sddmm(left, right, self.offsets, self.indices, *self.block)


def _save_spmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, offsets, indices, size, transposes = inputs
    storage = _Blocks(offsets, indices, (size, x.shape[1]) if transposes else (x.shape[1], size), values.shape[1:])
    save_spmm(ctx, storage, Form(False, transposes), x, values if ctx.needs_input_grad[0] else None)


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values = ctx.saved_tensors
    return *spmm_backward(ctx.storage, ctx.form, grad, x, values, ctx.needs_input_grad), *[None] * 4


def _save_sddmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, offsets, indices, *block = inputs
    ctx.storage = _Blocks(offsets, indices, (left.shape[1], right.shape[1]), tuple(block))
    ctx.save_for_backward(left, right)


def _sddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    return *sddmm_backward(ctx.storage, Form(False), grad, left, right, ctx.needs_input_grad), *[None] * 4


_spmm_no_grad = define(
    "_layer_spmm_no_grad(Tensor x, Tensor values, Tensor? bias, Tensor offsets, Tensor indices, SymInt size, "
    "bool transposes) -> Tensor",
    _plain.layer_spmm,
    fake=lambda x, *rest: x.new_empty(x.shape[0], rest[-2]),
    planner=sampled_blocks.layer_spmm,
    name=LAYER,
)
_sddmm_no_grad = define(
    "_layer_sddmm_no_grad(Tensor left, Tensor right, Tensor offsets, Tensor indices, SymInt height, SymInt width) "
    "-> Tensor",
    _plain.layer_sddmm,
    fake=lambda left, _right, _offsets, indices, *block: left.new_empty(indices.shape[0], *block),
    planner=sampled_blocks.layer_sddmm,
    name=LAYER,
)
_spmm = differentiable("BlockSparseLinear", _spmm_no_grad, _save_spmm, _spmm_backward, 3)
_sddmm = differentiable("SampledBlocks", _sddmm_no_grad, _save_sddmm, _sddmm_backward)


def _decomposition(
    x: Tensor, values: Tensor, bias: Tensor | None, offsets: Tensor, indices: Tensor, in_features: int, size: int
) -> Tensor:
    check_same_device(LAYER, x, values, bias)
    x, values, bias = autocast_like_mm(x, values, bias)
    if x.layout != torch.strided or not x.dim() or x.shape[-1] != in_features:
        found = f"{x.layout} of shape {list(x.shape)}"
        raise RuntimeError(f"{LAYER}(): expected a dense input of shape [*, {in_features}], but got {found}")
    if x.dtype != values.dtype:
        raise RuntimeError(f"{LAYER}(): the input is {x.dtype}, but the layer is {values.dtype}")
    apply = _plain.layer_spmm if is_transforming() else _spmm  # a custom operator would lose the derivative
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


define(
    f"{LAYER}(Tensor x, Tensor values, Tensor? bias, Tensor offsets, Tensor indices, SymInt in_features, SymInt size)"
    " -> Tensor",
    _decomposition,
)
