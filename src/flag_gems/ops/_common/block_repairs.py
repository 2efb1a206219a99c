"""Block-sparse calls whose derivative PyTorch lacks, or computes densely. Each is put in terms of other calls.

They launch nothing themselves, so reports count only those calls. NotImplemented leaves a call to native.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.arguments import BLOCK_LAYOUTS
from ...runtime.compat.autograd import is_undoing_a_cast, origin_of
from ...runtime.compat.tensors import is_subclass_like, is_tracked, is_transforming
from ...runtime.scalars import Number
from .block_autograd import Form, sampled_backward, tracked_product, with_values


def dense_gradient_of_a_cast(grad: Tensor, *, layout: object = None, **options: Any) -> Any:
    """A cast's backward asks for its gradient in the layout of its input, which `to` refuses."""
    if grad.layout != torch.strided or not is_undoing_a_cast():
        return NotImplemented
    return torch.ops.aten._to_copy(grad, **options)


def sampling(name: str) -> Callable[..., Any]:
    """A product like `mm` or `addmm`, whose own derivative would give a constructor's values a dense gradient."""

    def repair(*tensors: Tensor, beta: Number = 1, alpha: Number = 1) -> Any:
        *bias, left, right = tensors
        dense, sparse = (left, right) if left.layout == torch.strided else (right, left)
        if is_transforming() or any(map(is_subclass_like, (dense, *bias))):  # which any sparse tensor is, too
            return NotImplemented
        if not (sparse.is_floating_point() and (origin := origin_of(sparse)) and origin.is_values):
            return NotImplemented
        result = tracked_product(Form(name, beta, alpha), left, right, *bias)
        return bias[0].copy_(result) if name.endswith("_") else result

    return repair


def sparse_addmm(inp: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Any:
    """`torch.sparse.addmm`, and `torch.sparse.mm`, which passes a beta of 0."""
    layouts = {mat1.layout, mat2.layout}
    if torch.strided not in layouts or layouts.isdisjoint(BLOCK_LAYOUTS) or not any(map(is_tracked, (inp, mat1, mat2))):
        return NotImplemented
    if (alpha, mat1.dim(), mat2.dim()) == (1, 2, 2) and inp.layout == torch.strided:  # these two sample in Python too
        if beta == 0 and not is_tracked(inp) and inp.shape == (mat1.shape[0], mat2.shape[1]):
            return mat1 @ mat2
        if beta == 1 and is_tracked(mat2 if mat1.layout == torch.strided else mat1):
            return torch.nn.functional.linear(mat1, mat2.mT, inp)
    return torch.addmm(inp, mat1, mat2, beta=beta, alpha=alpha)


def sampled_addmm(inp: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Any:
    if inp.layout not in BLOCK_LAYOUTS or not any(map(is_tracked, (inp, mat1, mat2))):
        return NotImplemented
    values = _SampledAddmm.apply(inp.detach(), inp.values(), mat1, mat2, beta, alpha)
    return with_values(inp, values, copies_pattern=True)


class _SampledAddmm(torch.autograd.Function):
    """From values to values."""

    @staticmethod
    def forward(ctx: Any, inp: Tensor, _: Tensor, mat1: Tensor, mat2: Tensor, beta: Number, alpha: Number) -> Tensor:
        ctx.save_for_backward(inp, mat1, mat2)
        ctx.beta, ctx.alpha = beta, alpha
        return torch.sparse.sampled_addmm(inp, mat1, mat2, beta=beta, alpha=alpha).values().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        to_factors = sampled_backward(grad * ctx.alpha, ctx.saved_tensors, ctx.needs_input_grad[2:4])
        return None, grad * ctx.beta if ctx.needs_input_grad[1] else None, *to_factors, None, None
