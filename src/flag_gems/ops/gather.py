"""gather and its gradient."""

import logging

from torch import Tensor

from ..kernels.gather.read import plan_read
from ..kernels.scatter.fresh_sums import plan_fresh_sums
from ..runtime.compat.tensors import is_tracked
from ..runtime.executor import planner
from ..runtime.fallback import DecomposeError, UnsupportedError, decompose_if_subclass_like
from ..runtime.operand import Operand
from ..runtime.tracing import new, zeroed
from ._common.aliasing import prepare_out
from ._common.checks import check_operands, is_deterministic, wrap_dim, wraps_negatives
from ._common.elements import access_elements, check_elements

logger = logging.getLogger(__name__)


def gather(inp: Tensor, dim: int, index: Tensor, out: Tensor | None = None, sparse_grad: bool = False) -> Tensor:
    """out[i, j, k] = inp[i, index[i, j, k], k], for dim 1. `sparse_grad` concerns only the backward."""
    out = _gather(inp, dim, index, out)
    logger.debug("GEMS GATHER")
    return out


@planner
def _gather(inp: Operand, dim: int, index: Operand, out: Operand | None) -> Operand:
    check_operands("gather", inp, index)
    dim = wrap_dim(dim, inp)
    check_elements("gather", inp, dim, index)
    if out:
        prepare_out("gather", out, index.shape, inp, [inp], may_be=[index])
    out = out or new(index.shape, inp.dtype, inp.device)
    if index.numel:
        plan_read(access_elements(inp, dim, index, out))
    return out


def gather_backward(grad: Tensor, self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    """Zeros of the shape of `self`, with out[i, index[i, j, k], k] += grad[i, j, k], for dim 1."""
    if is_tracked(grad):
        raise DecomposeError
    decompose_if_subclass_like(grad, self, index)
    if sparse_grad:
        raise UnsupportedError("sparse_grad=True")
    out = _gather_backward(grad, self, dim, index)
    logger.debug("GEMS GATHER BACKWARD")
    return out


@planner
def _gather_backward(grad: Operand, inp: Operand, dim: int, index: Operand) -> Operand:
    check_operands("gather_backward", grad, index)
    out = new(inp.shape, grad.dtype, grad.device)
    dim = wrap_dim(dim, out)
    check_elements("gather_backward", out, dim, index, grad)
    if not index.numel:
        return zeroed(out)
    access = access_elements(out, dim, index, grad)._replace(wraps=wraps_negatives(out))
    plan_fresh_sums(access, dim, is_deterministic())
    return out
