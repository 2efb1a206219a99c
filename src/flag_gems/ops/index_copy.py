"""index_copy."""

import logging

from torch import Tensor

from ._common.slice_updates import update_slices

logger = logging.getLogger(__name__)


def index_copy(inp: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy of `inp` with out[i, index[j], k] = src[i, j, k], for dim 1."""
    out = update_slices("index_copy", inp, dim, index, src, out)
    logger.debug("GEMS INDEX_COPY")
    return out


def index_copy_(inp: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`index_copy`, in place."""
    update_slices("index_copy_", inp, dim, index, src, None)
    logger.debug("GEMS INDEX_COPY_")
    return inp
