"""masked_select, which is also the gradient of masked_scatter's source."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.masked.move import plan_masked_select
from ..kernels.masked.ranks import plan_ranks
from ..runtime.executor import planner
from ..runtime.fallback import rejected
from ..runtime.operand import Operand
from ..runtime.tracing import invoke, new, resize_to_count, zeroed
from ._common.aliasing import check_disjoint, check_out
from ._common.masks import broadcast_with_mask, full_mask

logger = logging.getLogger(__name__)


def masked_select(inp: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements of `inp` where `mask` is set, as a vector. The host waits once, for their number."""
    out = _masked_select(inp, mask, out)
    logger.debug("GEMS MASKED SELECT")
    return out


@planner
def _masked_select(inp: Operand, mask: Operand, out: Operand | None) -> Operand:
    table = broadcast_with_mask("masked_select", inp, mask)
    if out:
        check_out("masked_select", out, inp)
        check_disjoint(out, inp)
        check_disjoint(out, mask)
    found = new((0,), inp.dtype, inp.device)
    if table.numel:
        count = new((), torch.int64, inp.device)
        ranks = plan_ranks(full_mask(mask, table), count.pointer)
        resize_to_count(found, count)
        plan_masked_select(table, ranks, found.pointer, table.numel)
    if out:  # this resizes it, and warns, as any `out=` overload does
        invoke(torch.ops.aten.clone.out, found, out=out)
    return out or found


def masked_scatter_backward(grad_output: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """Zeros of shape `sizes`, which start with `masked_select(grad_output, mask)`. The host does not wait."""
    out = _masked_scatter_backward(grad_output, mask, sizes)
    logger.debug("GEMS MASKED_SCATTER_BACKWARD")
    return out


@planner
def _masked_scatter_backward(grad: Operand, mask: Operand, sizes: list[int]) -> Operand:
    table = broadcast_with_mask("masked_scatter_backward", grad, mask)
    if any(size < 0 for size in sizes):
        raise rejected(f"masked_scatter_backward(): invalid shape {sizes}")
    out = zeroed(new(sizes, grad.dtype, grad.device))
    if table.numel:
        plan_masked_select(table, plan_ranks(full_mask(mask, table)), out.pointer, out.numel)
    return out
