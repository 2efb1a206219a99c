"""masked_select, which is also the gradient of masked_scatter's source."""

import logging
import warnings
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..runtime import torch_device_fn
from ..runtime.fallback import note_rejection
from ..utils import libentry
from ._common.masks import (
    BLOCK,
    OPTIONS,
    bounds_of_run,
    check_distinct_elements,
    checked_mask,
    counts_of,
    layout_of,
    offset_in,
    ranks_at,
    runs_of,
    set_before,
    share_memory,
)

logger = logging.getLogger(__name__)


def masked_select(inp: Tensor, mask: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements of `inp` where `mask` is set, as a vector. The host waits once, for their number."""
    if out is not None:
        check_distinct_elements("masked_select", out)
        if share_memory(out, inp) or share_memory(out, mask):
            raise note_rejection(RuntimeError("masked_select(): unsupported operation: out overlaps an input"))
    inp, mask = checked_mask("masked_select", inp, mask, out)
    out = _select(inp, mask, out) if mask.numel() else _vector(inp, out, 0)
    logger.debug("GEMS MASKED SELECT")
    return out


def masked_scatter_backward(grad_output: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    """Zeros of shape `sizes`, which start with `masked_select(grad_output, mask)`. The host does not wait."""
    grad_output, mask = checked_mask("masked_scatter_backward", grad_output, mask)
    out = grad_output.new_zeros(sizes)
    if mask.numel():
        _select(grad_output, mask, out, is_padded=True)
    logger.debug("GEMS MASKED_SCATTER_BACKWARD")
    return out


def _vector(like: Tensor, out: Tensor | None, length: int) -> Tensor:
    if out is None:
        return like.new_empty(length)
    if out.numel() and out.shape != (length,):
        warnings.warn(f"An output with one or more elements was resized to [{length}].", stacklevel=2)
    return out.resize_(length)


def _select(inp: Tensor, mask: Tensor, out: Tensor | None, is_padded: bool = False) -> Tensor:
    programs, run = runs_of(numel := mask.numel())
    with torch_device_fn.device(inp.device):
        counts = counts_of(mask, programs, run)
        if out is None or not is_padded:
            out = _vector(inp, out, sum(counts.tolist()))
        gems_masked_select_kernel[(programs,)](
            out, inp, mask, counts, numel, out.numel(), run, layout_of(out), layout_of(inp), **OPTIONS
        )
    return out


@libentry()
@triton.jit(debug=True, do_not_specialize=["numel", "room", "run"])
def gems_masked_select_kernel(
    out: tl.tensor,
    inp: tl.tensor,
    mask: tl.tensor,
    counts: tl.tensor,
    numel: tl.tensor,
    room: tl.tensor,
    run: tl.tensor,
    out_layout: tl.tuple,
    layout: tl.tuple,
) -> None:
    """out[the rank of p] = inp[p] where mask[p], for `numel` positions. `out` has `room` elements."""
    start, end = bounds_of_run(numel, run)
    before = set_before(mask, counts, run)
    for step in range(tl.cdiv(end - start, BLOCK)):
        position = start + step * BLOCK + tl.arange(0, BLOCK)
        chosen, ranks, before = ranks_at(mask, position, end, before)
        values = tl.load(inp + offset_in(layout, position), mask=chosen)
        tl.store(out + offset_in(out_layout, ranks), values, mask=chosen & (ranks < room))
    tl.device_assert(before <= room, "masked_scatter: the source has fewer elements than the mask has set")
