"""masked_scatter, which is also the gradient of masked_select."""

import logging

from torch import Tensor

from ..kernels.masked.move import plan_masked_scatter
from ..kernels.masked.ranks import plan_ranks
from ..runtime.executor import planner
from ..runtime.fallback import rejected
from ..runtime.operand import Operand, may_overlap
from ..runtime.tracing import as_contiguous, copied, new
from ._common.aliasing import check_writable
from ._common.masks import broadcast_with_mask, full_mask

logger = logging.getLogger(__name__)


def masked_scatter(inp: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A contiguous copy of `inp`, in which the places where `mask` is set hold the first elements of `source`."""
    out = _masked_scatter(inp, mask, source, False)
    logger.debug("GEMS MASKED SCATTER")
    return out


def masked_scatter_(inp: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter`, in place."""
    _masked_scatter(inp, mask, source, True)
    logger.debug("GEMS MASKED SCATTER_")
    return inp


@planner
def _masked_scatter(inp: Operand, mask: Operand, source: Operand, in_place: bool) -> Operand:
    table = broadcast_with_mask("masked_scatter", inp, mask, source)
    if in_place:
        check_writable(inp)
        if table.shape != inp.shape:
            raise rejected(f"masked_scatter_(): the mask cannot be expanded to the shape {list(inp.shape)}")
    out = None if in_place else new(table.shape, inp.dtype, inp.device)
    if table.numel:
        source = copied(source) if in_place and may_overlap(inp, source) else as_contiguous(source)
        plan_masked_scatter(table, plan_ranks(full_mask(mask, table)), source, out)
    return out or inp
