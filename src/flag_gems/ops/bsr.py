"""Matrix products in which one factor is a BSR or BSC tensor and the other is dense.

`mm` and `addmm` also take CSR and CSC.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from ..runtime.compat.tensors import is_subclass_like, is_tracked
from ..runtime.fallback import DecomposeError, UnsupportedError
from ..runtime.scalars import Number
from ._common.factors import multiply, new_product

logger = logging.getLogger(__name__)


def mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """a @ b, for matrices."""
    out = multiply("mm", a, b, None, 1, 1, out)
    logger.debug("GEMS BSR MM")
    return out


def addmm(
    bias: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """beta * bias + alpha * mat1 @ mat2, for matrices."""
    out = multiply("addmm", mat1, mat2, bias, beta, alpha, out)
    logger.debug("GEMS BSR ADDMM")
    return out


def addmm_(bias: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`addmm`, in place."""
    multiply("addmm_", mat1, mat2, bias, beta, alpha, bias)
    logger.debug("GEMS BSR ADDMM_")
    return bias


def bmm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """out[i] = a[i] @ b[i]."""
    out = multiply("bmm", a, b, None, 1, 1, out)
    logger.debug("GEMS BSR BMM")
    return out


def baddbmm(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor | None = None
) -> Tensor:
    """out[i] = beta * bias[i] + alpha * a[i] @ b[i]."""
    out = multiply("baddbmm", a, b, bias, beta, alpha, out)
    logger.debug("GEMS BSR BADDBMM")
    return out


def baddbmm_(bias: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """`baddbmm`, in place."""
    multiply("baddbmm_", a, b, bias, beta, alpha, bias)
    logger.debug("GEMS BSR BADDBMM_")
    return bias


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """a @ b, with batch dimensions broadcast."""
    out = _with_autograd("matmul", a, b, out=out)
    logger.debug("GEMS BSR MATMUL")
    return out


def linear(inp: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inp @ weight.T + bias."""
    out = _with_autograd("linear", inp, weight, bias)
    logger.debug("GEMS BSR LINEAR")
    return out


def _with_autograd(
    name: str, left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Composites have no derivative of their own, and PyTorch cannot split them up for a batch of blocks."""
    tracked = any(tensor is not None and is_tracked(tensor) for tensor in (left, right, bias, out))
    if tracked and out is not None:
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    try:
        if tracked:
            return _Product.apply(name, left, right, bias)
        return new_product(name, left, right, bias) if out is None else multiply(name, left, right, bias, 1, 1, out)
    except UnsupportedError:
        raise DecomposeError from None  # its parts report the reason


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        _, left_wanted, right_wanted, _ = ctx.needs_input_grad
        # Under a frozen weight, the input need not be kept.
        ctx.save_for_backward(left if right_wanted else None, right if left_wanted else None)
        ctx.save_for_forward(left, right)
        ctx.name, ctx.ranks = name, (left.dim(), right.dim())
        ctx.set_materialize_grads(False)
        out = new_product(name, left, right, bias)
        ctx.shape = out.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """Autograd sums each gradient over the dimensions along which its operand was broadcast."""
        if grad is None:
            return None, None, None, None
        (left, right), (left_rank, right_rank) = ctx.saved_tensors, ctx.ranks
        is_linear = ctx.name == "linear"
        left_grad = right_grad = None
        matrix = grad.unsqueeze(-2) if left_rank == 1 else grad.unsqueeze(-1) if right_rank == 1 else grad
        if right is not None:
            right = right.unsqueeze(0) if right_rank == 1 else right if is_linear else right.mT
            left_grad = _product(matrix, right)
        if left is not None:
            left = left.unsqueeze(0) if left_rank == 1 else left
            if left.layout == torch.strided and right_rank == 2:  # one product, not one for each batch
                left, matrix = left.flatten(0, -2), matrix.flatten(0, -2)
            right_grad = _product(matrix.mT, left) if is_linear or right_rank == 1 else _product(left.mT, matrix)
        return None, left_grad, right_grad, grad if ctx.needs_input_grad[3] else None

    @staticmethod
    def jvp(ctx: Any, _: None, left_tangent: Tensor | None, right_tangent: Tensor | None, total: Tensor | None) -> Any:
        left, right = ctx.saved_tensors
        for pair in ((left_tangent, right), (left, right_tangent)):
            if pair[0] is not None and pair[1] is not None:
                term = _with_autograd(ctx.name, pair[0], pair[1])
                total = term if total is None else total + term
        return total if total is None else total.expand(ctx.shape).contiguous()


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Stays on our kernels after the context has closed, as native has none for most of these."""
    if left.layout == right.layout or is_subclass_like(left if left.layout == torch.strided else right):
        return left @ right
    try:
        return _with_autograd("matmul", left, right)
    except DecomposeError:  # its kernel cannot be built
        return left @ right
