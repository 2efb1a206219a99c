"""masked_scatter, which is also the gradient of masked_select."""

import logging

import triton
import triton.language as tl
from torch import Tensor

from ..runtime import torch_device_fn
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

# Up to this length, each of about a program an SM counts all entries before its own. That takes less than a launch.
LONGEST_RECOUNT, RECOUNTING_PROGRAMS = 2**20, 128


def masked_scatter(inp: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A contiguous copy of `inp`, in which the places where `mask` is set hold the first elements of `source`."""
    inp, mask = checked_mask("masked_scatter", inp, mask, source)
    out = inp.new_empty(inp.shape)
    _scatter(out, inp, mask, source)
    logger.debug("GEMS MASKED SCATTER")
    return out


def masked_scatter_(inp: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter`, in place."""
    broadcast, mask = checked_mask("masked_scatter_", inp, mask, source)
    if broadcast.shape != inp.shape:
        raise RuntimeError(f"masked_scatter_(): the mask cannot be expanded to the shape {list(inp.shape)}")
    check_distinct_elements("masked_scatter_", inp)
    _scatter(None, inp, *[item.clone() if share_memory(inp, item) else item for item in (mask, source)])
    logger.debug("GEMS MASKED SCATTER_")
    return inp


def _scatter(out: Tensor | None, inp: Tensor, mask: Tensor, source: Tensor) -> None:
    if not (numel := mask.numel()):
        return
    recounts = numel <= LONGEST_RECOUNT
    programs, run = runs_of(numel, RECOUNTING_PROGRAMS) if recounts else runs_of(numel)
    with torch_device_fn.device(inp.device):
        counts = None if recounts else counts_of(mask, programs, run)
        gems_masked_scatter_kernel[(programs,)](
            out, inp, mask, source.contiguous(), counts, numel, source.numel(), run, layout_of(inp), **OPTIONS
        )


@libentry()
@triton.jit(debug=True, do_not_specialize=["numel", "available", "run"])
def gems_masked_scatter_kernel(
    out: tl.tensor,
    inp: tl.tensor,
    mask: tl.tensor,
    source: tl.tensor,
    counts: tl.tensor,
    numel: tl.tensor,
    available: tl.tensor,
    run: tl.tensor,
    layout: tl.tuple,
) -> None:
    """out[p] = source[the rank of p] where mask[p], and elsewhere inp[p], for `numel` positions.

    With no `out`, `inp` is written. `layout` is that of `inp`, and `source` has `available` elements.
    """
    start, end = bounds_of_run(numel, run)
    before = set_before(mask, counts, run)
    for step in range(tl.cdiv(end - start, BLOCK)):
        position = start + step * BLOCK + tl.arange(0, BLOCK)
        places = inp + offset_in(layout, position)
        if out is not None:
            kept = tl.load(places, mask=position < end)
        chosen, ranks, before = ranks_at(mask, position, end, before)
        chosen &= ranks < available
        values = tl.load(source + ranks, mask=chosen)
        if out is not None:
            tl.store(out + position, tl.where(chosen, values, kept), mask=position < end)
        else:
            tl.store(places, values, mask=chosen)
    tl.device_assert(before <= available, "masked_scatter: the source has fewer elements than the mask has set")
