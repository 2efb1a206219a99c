"""embedding and its gradient."""

import logging
import math

from torch import Tensor

from ..kernels.gather.read import plan_read
from ..kernels.scatter.update import plan_in_order
from ..kernels.sort.rows import Rows
from ..runtime.compat.tensors import is_tracked
from ..runtime.executor import planner
from ..runtime.fallback import DecomposeError, UnsupportedError, decompose_if_subclass_like, rejected
from ..runtime.operand import Operand
from ..runtime.tracing import new, reshaped, zeroed
from ._common.checks import check_index_dtype, check_indexable, check_operands
from ._common.slices import access_slices

logger = logging.getLogger(__name__)


def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """out[*i, :] = weight[indices[*i], :]. The other arguments concern only the backward."""
    out = _embedding(weight, indices)
    logger.debug("GEMS EMBEDDING FORWARD")
    return out


@planner
def _embedding(weight: Operand, indices: Operand) -> Operand:
    check_operands("embedding", weight, indices)
    if len(weight.shape) != 2:
        raise rejected(f"embedding(): 'weight' must be 2-D, but has shape {list(weight.shape)}")
    check_index_dtype("embedding", indices)
    check_indexable("embedding", weight, 0, indices)
    out = new((*indices.shape, weight.shape[1]), weight.dtype, weight.device)
    if out.numel:
        plan_read(access_slices(weight, 0, indices, out))
    return out


def embedding_backward(
    grad_outputs: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`embedding_dense_backward`, or PyTorch's sparse tensor of the same gradient."""
    if sparse or is_tracked(grad_outputs):  # a sparse one only wraps its arguments, or indexes them to drop padding
        raise DecomposeError
    decompose_if_subclass_like(grad_outputs, indices)
    out = embedding_dense_backward(grad_outputs, indices, num_weights, padding_idx, scale_grad_by_freq)
    logger.debug("GEMS EMBEDDING BACKWARD")
    return out


def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """out[r, :] is the sum of grad_output[*i, :] where indices[*i] is r, or their mean; zero at `padding_idx`."""
    out = _dense_backward(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq)
    logger.debug("GEMS: embedding_dense_backward")
    return out


@planner
def _dense_backward(grad: Operand, indices: Operand, num_weights: int, padding_idx: int, mean: bool) -> Operand:
    name, shape = "embedding_backward", (*indices.shape, *grad.shape[-1:])
    if grad.shape and grad.numel != math.prod(shape):
        raise rejected(f"{name}(): shape {list(shape)} is invalid for a gradient of shape {list(grad.shape)}")
    check_operands(name, grad, indices)
    check_index_dtype(name, indices)
    if not grad.dtype.is_floating_point:
        raise UnsupportedError(f"{grad.dtype} data")
    if not grad.shape:
        raise rejected(f"{name}(): the gradient must have at least one dimension", IndexError)
    out = new_gradient(name, num_weights, grad)
    if not grad.numel:
        return zeroed(out)
    check_indexable(name, out, 0, indices)
    access = access_slices(out, 0, indices, reshaped(grad, shape))
    plan_in_order(Rows.of(access, skipped=padding_idx, fresh=True), "add", mean=bool(mean))
    return out


def new_gradient(name: str, num_weights: int, grad: Operand, spare_rows: int = 0) -> Operand:
    if num_weights < 0:
        raise rejected(f"{name}(): num_weights must not be negative, but is {num_weights}")
    return new((num_weights + spare_rows, grad.shape[-1]), grad.dtype, grad.device)
