"""index_reduce."""

import logging

from torch import Tensor

from ..runtime.executor import planner
from ..runtime.fallback import rejected
from ..runtime.operand import Operand
from ._common.combining import reduction_named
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
    out = _index_reduce(inp, dim, index, source, reduce, include_self, False, out)
    logger.debug("GEMS INDEX_REDUCE")
    return out


def index_reduce_(
    inp: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`index_reduce`, in place."""
    _index_reduce(inp, dim, index, source, reduce, include_self, True, None)
    logger.debug("GEMS INDEX_REDUCE_")
    return inp


@planner
def _index_reduce(
    inp: Operand,
    dim: int,
    index: Operand,
    source: Operand,
    reduce: str,
    include_self: bool,
    in_place: bool,
    out: Operand | None,
) -> Operand:
    if reduce not in ("prod", "mean", "amax", "amin"):  # PyTorch's derivative knows no others
        raise rejected(
            RuntimeError(f"index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got {reduce}.")
        )
    reduction = reduction_named(reduce, include_self, inp.dtype)
    return update_slices("index_reduce", inp, dim, index, source, reduction, in_place, out)
