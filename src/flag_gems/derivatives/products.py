"""The two products of a sparse weight, and their derivatives, which are the same two products. So any order works.

spmm multiplies the weight and a dense tensor. sddmm multiplies two dense tensors, at the weight's pattern.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..runtime.scalars import Number


class Form(NamedTuple):
    """For spmm, alpha * weight @ dense + beta * bias, and for sddmm, alpha * left @ right.mT.

    Unless the weight `is_first`, they are dense @ weight, and left.mT @ right.
    """

    is_first: bool
    is_transposed: bool = False  # whether spmm takes the weight's transpose
    alpha: Number = 1
    beta: Number = 1


class Storage(Protocol):
    """How a weight is kept: as a sparse tensor, or as a layer's values. Both methods are differentiable."""

    def spmm(self, weight: Any, dense: Tensor, form: Form) -> Tensor: ...

    def gradient(self, weight: Any, left: Tensor, right: Tensor, form: Form) -> Tensor:
        """Their sddmm, as autograd wants it for this weight."""


def save_spmm(ctx: Any, storage: Storage, form: Form, dense: Tensor, weight: Tensor | None) -> None:
    """The node's first three inputs are `dense`, the weight and the bias. Under a frozen weight, no input is kept."""
    ctx.storage, ctx.form = storage, form
    ctx.save_for_backward(dense if ctx.needs_input_grad[1] else None, weight)


def spmm_backward(
    storage: Storage, form: Form, grad: Tensor, dense: Any, weight: Any, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Autograd sums the first and the last over the dimensions along which they were broadcast."""
    to_dense = to_weight = None
    if wanted[0]:
        to_dense = storage.spmm(weight, grad, Form(form.is_first, not form.is_transposed, form.alpha))
    if wanted[1]:
        left, right = (grad, dense) if form.is_first != form.is_transposed else (dense, grad)
        to_weight = storage.gradient(weight, left, right, form)
    return to_dense, to_weight, scaled(grad, form.beta) if wanted[2] else None


def sddmm_backward(
    storage: Storage, form: Form, grad: Tensor, left: Tensor, right: Tensor, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """`grad` is a weight of that storage."""
    to_left = storage.spmm(grad, right, Form(form.is_first, not form.is_first, form.alpha)) if wanted[0] else None
    to_right = storage.spmm(grad, left, Form(form.is_first, form.is_first, form.alpha)) if wanted[1] else None
    return to_left, to_right


def scaled(tensor: Tensor, factor: Number) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def autocast_like_mm(*tensors: Any) -> tuple[Any, ...]:
    """For a product that autocast does not know."""
    where = tensors[0].device.type
    if not (torch.amp.is_autocast_available(where) and torch.is_autocast_enabled(where)):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(where), (torch.float16, torch.bfloat16, torch.float32)
    return tuple([item.to(dtype) if item is not None and item.dtype in eligible else item for item in tensors])
