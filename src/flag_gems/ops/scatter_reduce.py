"""scatter_reduce."""

import logging

from torch import Tensor

from ._common.element_updates import update_elements

logger = logging.getLogger(__name__)


def scatter_reduce(
    inp: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """A copy of `inp` in which out[i, r, k] reduces every src[i, j, k] whose index[i, j, k] is r, for dim 1."""
    out = update_elements("scatter_reduce", inp, dim, index, src, reduce, include_self, out)
    logger.debug("GEMS SCATTER_REDUCE_TWO")
    return out


def scatter_reduce_(
    inp: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce`, in place."""
    update_elements("scatter_reduce_", inp, dim, index, src, reduce, include_self, None)
    logger.debug("GEMS SCATTER_REDUCE_TWO_")
    return inp
