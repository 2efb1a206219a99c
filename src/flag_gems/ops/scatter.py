"""scatter and scatter_add."""

import logging

from torch import Tensor

from ..runtime.scalars import Number
from ._common.element_updates import update_elements

logger = logging.getLogger(__name__)


def scatter(
    inp: Tensor, dim: int, index: Tensor, src: Tensor | Number, reduce: str | None = None, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `inp` with out[i, index[i, j, k], k] = src[i, j, k], for dim 1; `reduce` makes that += or *=."""
    out = update_elements("scatter", inp, dim, index, src, reduce, True, out)
    logger.debug("GEMS SCATTER")
    return out


def scatter_(inp: Tensor, dim: int, index: Tensor, src: Tensor | Number, reduce: str | None = None) -> Tensor:
    """`scatter`, in place."""
    update_elements("scatter_", inp, dim, index, src, reduce, True, None)
    logger.debug("GEMS SCATTER_")
    return inp


def scatter_add(inp: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy of `inp` with out[i, index[i, j, k], k] += src[i, j, k], for dim 1."""
    out = update_elements("scatter_add", inp, dim, index, src, "add", True, out)
    logger.debug("GEMS SCATTER_ADD")
    return out


def scatter_add_(inp: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add`, in place."""
    update_elements("scatter_add_", inp, dim, index, src, "add", True, None)
    logger.debug("GEMS SCATTER_ADD_")
    return inp
