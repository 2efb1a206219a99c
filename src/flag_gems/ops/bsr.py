"""Matrix products in which one factor is a BSR or BSC tensor and the other is dense.

`mm` and `addmm` also take CSR and CSC.
"""

import logging

from torch import Tensor

from ..runtime.fallback import tolerated
from ..runtime.scalars import Number
from ._common.block_autograd import with_autograd
from ._common.factors import multiply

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
    out = with_autograd("matmul", a, b, out=out)
    logger.debug("GEMS BSR MATMUL")
    return out


def linear(inp: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inp @ weight.T + bias."""
    out = with_autograd("linear", inp, weight, bias)
    logger.debug("GEMS BSR LINEAR")
    return out


def addmv(bias: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor) -> Tensor:
    """beta * bias + alpha * mat @ vec. Every form of `mv` and `addmv` comes down to this one."""
    with tolerated():
        multiply("addmv", mat, vec, bias, beta, alpha, out)
    logger.debug("GEMS BSR ADDMV")
    return out
