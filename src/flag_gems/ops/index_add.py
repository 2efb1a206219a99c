"""index_add."""

import logging

from torch import Tensor

from ..runtime.scalars import Number
from ._common.slice_updates import update_slices

logger = logging.getLogger(__name__)


def index_add(
    inp: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Number = 1, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `inp` with out[i, index[j], k] += alpha * src[i, j, k], for dim 1."""
    out = update_slices("index_add", inp, dim, index, src, out, alpha)
    logger.debug("GEMS INDEX ADD")
    return out


def index_add_(inp: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Number = 1) -> Tensor:
    """`index_add`, in place."""
    update_slices("index_add_", inp, dim, index, src, None, alpha)
    logger.debug("GEMS INDEX ADD_")
    return inp
