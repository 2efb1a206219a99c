"""The gradient of a mean or an extreme by index: each destination's is shared among the terms that count for it.

Those are all terms of a mean, and those that tie with an extreme. The only workspace is a count for each destination.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.plan import Int64
from ...runtime.sizes import ceil_div
from ...runtime.tracing import INT32_LIMIT, launch
from ..common.access import Access, assert_in_bounds, look_up, vectors
from ..common.clear import zeroed_workspace
from ..common.dtypes import widen
from ..common.pdl import follow_primary
from ..common.reductions import divide
from ..common.tiling import launch_tiled, tile, tile_position, vectors_at
from .write import plan_write

BLOCK = tl.constexpr(1024)
STEPS = 2
BAND_BYTES = 128  # of each row at a time, where the tables would not stay cached whole


class Destinations(NamedTuple):
    """All are laid out as the access's table, and aligned as well as it is."""

    grad: Pointer
    extremes: Pointer | None  # unless it is a mean
    own: Pointer | None  # what they held before, if that was a term of the extreme
    counts: Pointer  # of their terms, without that one
    width: int  # neighbours that share a count
    INCLUDES_OWN: bool


def plan_shares(
    access: Access,
    tables: tuple[Operand, Operand | None, Operand | None],
    width: int,
    includes_own: bool,
    to_terms: Operand | None,
    to_own: Operand | None,
) -> None:
    """`tables` are the first three of `Destinations`, and contiguous. `to_terms` is laid out as the access's values."""
    grad, extremes, own = tables
    counts = zeroed_workspace(
        grad.numel // width, torch.int32 if access.picks < INT32_LIMIT else torch.int64, grad.device
    )
    ends = Destinations(
        grad.pointer, extremes and extremes.pointer, own and own.pointer, counts.pointer, width, includes_own
    )
    arguments: dict[str, Any] = {"launch_pdl": True, "ends": ends, "terms": access.values}
    is_cached = 2 * grad.span_bytes <= hardware(grad.device).cache_bytes
    tiles = tile(access, STEPS, reads=True, band=0 if is_cached else BAND_BYTES // grad.dtype.itemsize)
    if extremes:
        launch_tiled(gems_share_gradient_kernel, tiles, access, out=None, **arguments)
    else:
        plan_write(_counting(access, counts, width), "add", pdl_dependent=True)
    if to_terms:
        launch_tiled(gems_share_gradient_kernel, tiles, access, out=to_terms, **arguments)
    if to_own:
        arguments = {"out": to_own, "ends": ends, "length": grad.numel, "launch_pdl": True}
        launch(gems_own_share_kernel, ceil_div(grad.numel, BLOCK.value), max_offset=grad.numel, **arguments)


def _counting(access: Access, counts: Operand, width: int) -> Access:
    axes = [axis._replace(table=axis.table // width) for axis in access.axes if not 0 < axis.table < width]
    indices = tuple([index.in_units_of(width) for index in access.indices])
    return access._replace(table=counts, axes=tuple(axes), indices=indices).with_scalar(Int64(1))


@triton.jit
def gems_share_gradient_kernel(
    out: tl.tensor, terms: tl.tensor, ends: tl.tuple, tiles: tl.tuple, USE_PDL: tl.constexpr, OPERATOR: tl.constexpr
) -> None:
    """out[p] = the share of term p in its destination's gradient. Without `out`, it counts the terms that tie.

    An extreme that is NaN counts all its terms, and gives each NaN, as PyTorch does.
    """
    position, live = tile_position(tiles)
    follow_primary(USE_PDL)
    place, valid = look_up(tiles, position, live, "")
    if ends.extremes is None:
        count = tl.load(ends.counts + place // ends.width, mask=valid, other=1)[:, None] + ends.INCLUDES_OWN
        share = divide(widen(tl.load(vectors(ends.grad + place, tiles.VECTOR), mask=valid[:, None], other=0)), count)
    else:
        source = vectors_at(terms, position, tiles.strides.in_values, tiles)
        term = widen(tl.load(source, mask=valid[:, None], other=0, eviction_policy="evict_first"))
        extreme = widen(tl.load(vectors(ends.extremes + place, tiles.VECTOR), mask=valid[:, None], other=0))
        counts, is_tied = vectors(ends.counts + place, tiles.VECTOR), valid[:, None] & (term == extreme)
        if out is None:
            tl.atomic_add(counts, 1, mask=is_tied | (extreme != extreme), sem="relaxed")
        else:  # most terms lose, and need nothing more
            wanted = tl.max(is_tied.to(tl.int32), axis=1)[:, None] > 0
            count = tl.load(counts, mask=wanted, other=1)
            if ends.own is not None:
                count += widen(tl.load(vectors(ends.own + place, tiles.VECTOR), mask=wanted, other=0)) == extreme
            grad = widen(tl.load(vectors(ends.grad + place, tiles.VECTOR), mask=wanted, other=0))
            if tl.max(count) > 1:  # which is rare in real numbers, and slow
                grad = divide(grad, tl.maximum(count, 1))
            share = tl.where(is_tied, grad, tl.where(extreme != extreme, extreme, 0))
    if out is not None:
        tl.store(vectors_at(out, position, tiles.strides.in_values, tiles), share, mask=live[:, None])
        assert_in_bounds(live, valid, OPERATOR)


@triton.jit
def gems_own_share_kernel(out: tl.tensor, ends: tl.tuple, length: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """out[i] = the share of what destination i held before. That is all of its gradient if it has no terms."""
    place = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = place < length
    follow_primary(USE_PDL)
    grad = widen(tl.load(ends.grad + place, mask=live, other=0))
    count = tl.load(ends.counts + place // ends.width, mask=live, other=0)
    share = divide(grad, count + 1) if ends.INCLUDES_OWN else tl.where(count > 0, 0, grad)
    if ends.own is not None:
        extreme = widen(tl.load(ends.extremes + place, mask=live, other=0))
        has_lost = (count > 0) & (widen(tl.load(ends.own + place, mask=live, other=0)) != extreme)
        share = tl.where(has_lost, tl.where(extreme != extreme, math.nan, 0), share)
    tl.store(out + place, share, mask=live)
