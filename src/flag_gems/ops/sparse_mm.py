"""Matrix products in which one factor is dense, and the other is BSR, BSC, CSR or CSC."""

import logging

from torch import Tensor

from ..runtime.compat.tensors import is_tracked
from ..runtime.fallback import DecomposeError, PlannerError, UnsupportedError
from ..runtime.scalars import Number
from .sparse.products import multiply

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
    out = _composite("matmul", a, b, None, out)
    logger.debug("GEMS BSR MATMUL")
    return out


def linear(inp: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inp @ weight.T + bias."""
    out = _composite("linear", inp, weight, bias, None)
    logger.debug("GEMS BSR LINEAR")
    return out


def _composite(name: str, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """These skip the autograd key, so a call whose derivative we don't record must be split into ones that do."""
    if any(map(is_tracked, (left, right, bias, out))):
        raise DecomposeError
    try:
        return multiply(name, left, right, bias, 1, 1, out)
    except PlannerError:
        raise
    except UnsupportedError:
        raise DecomposeError from None  # its parts report the reason


def addmv(bias: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1, out: Tensor) -> Tensor:
    """beta * bias + alpha * mat @ vec. Every form of `mv` and `addmv` comes down to this one."""
    multiply("addmv", mat, vec, bias, beta, alpha, out)
    logger.debug("GEMS BSR ADDMV")
    return out
