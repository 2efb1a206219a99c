"""index_reduce."""

import logging

from torch import Tensor

from ._common.slice_updates import update_slices

logger = logging.getLogger(__name__)


def index_reduce(
    inp: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """A copy of `inp` in which out[i, r, k] reduces every source[i, j, k] whose index[j] is r, for dim 1."""
    out = update_slices("index_reduce", inp, dim, index, source, out, 1, reduce, include_self)
    logger.debug("GEMS INDEX_REDUCE")
    return out


def index_reduce_(
    inp: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_reduce`, in place."""
    update_slices("index_reduce_", inp, dim, index, source, None, 1, reduce, include_self)
    logger.debug("GEMS INDEX_REDUCE_")
    return inp
