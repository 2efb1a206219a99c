"""index_fill."""

import logging

import torch
from torch import Tensor

from ..kernels.scatter.winners import plan_fill_by_index
from ..runtime.executor import planner
from ..runtime.fallback import UnsupportedError, rejected
from ..runtime.operand import Operand
from ..runtime.scalars import Number
from ..runtime.tracing import RetryError, copied, scalar_bits
from ._common.aliasing import check_disjoint, is_expanded
from ._common.checks import check_index_dtype, check_indexable, check_operands, wrap_dim
from ._common.slices import access_slices

logger = logging.getLogger(__name__)


def index_fill(inp: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """A copy of `inp` with out[i, index[j], k] = value, for dim 1."""
    out = _index_fill(inp, dim, index, value, False)
    logger.debug("GEMS INDEX_FILL")
    return out


def index_fill_(inp: Tensor, dim: int, index: Tensor, value: Tensor | Number) -> Tensor:
    """`index_fill`, in place."""
    _index_fill(inp, dim, index, value, True)
    logger.debug("GEMS INDEX_FILL_")
    return inp


def _scalar_in(value: Operand) -> Number:
    if value.shape:
        raise rejected(f"index_fill(): the value must have no dimensions, but has shape {list(value.shape)}")
    if value.device.type != "cpu":  # PyTorch waits for it too
        raise RetryError((value, [copied(value, device=torch.device("cpu"))]))
    return value.pointer.buffer.scalar


@planner
def _index_fill(inp: Operand, dim: int, index: Operand, value: Operand | Number, in_place: bool) -> Operand:
    check_operands("index_fill", inp, index)
    check_index_dtype("index_fill", index, IndexError, only_long=True)
    dim = wrap_dim(dim, inp)
    if len(index.shape) > 1:
        raise rejected(f"index_fill(): Index has to be a vector or a scalar, but has shape {list(index.shape)}")
    if in_place and is_expanded(inp):
        raise UnsupportedError("an expanded destination")
    scalar = _scalar_in(value) if isinstance(value, Operand) else value
    if isinstance(scalar, complex):
        raise rejected("index_fill(): Converting complex Scalar to non-complex type is not supported")
    target = (inp if in_place else copied(inp, keep_order=True)).at_least_1d()
    check_disjoint(target, index)
    shape = (*target.shape[:dim], index.numel, *target.shape[dim + 1 :])
    if 0 not in shape:
        bits = scalar_bits(scalar, target.dtype)
        check_indexable("index_fill", target, dim, index, IndexError)
        everywhere = target._replace(shape=shape, strides=(0,) * len(shape))
        access = access_slices(target, dim, index.at_least_1d(), everywhere)
        plan_fill_by_index(access._replace(values=bits, wraps=True))
    return target
