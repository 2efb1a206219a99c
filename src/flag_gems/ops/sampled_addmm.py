"""A product of two dense matrices, of which only the elements that a sparse one stores are computed."""

import logging

from torch import Tensor

from ..runtime.fallback import UnsupportedError
from ..runtime.scalars import Number
from .sparse.tensors import sampled_values, with_values

logger = logging.getLogger(__name__)


def sparse_sampled_addmm(inp: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    """beta * inp + alpha * mat1 @ mat2, at the elements that `inp` stores."""
    if isinstance(alpha, complex) or isinstance(beta, complex):
        raise UnsupportedError("a complex factor")
    out = with_values(inp, sampled_values(inp, mat1, mat2, beta, alpha), copies_pattern=True)
    logger.debug("GEMS SPARSE_SAMPLED_ADDMM")
    return out
