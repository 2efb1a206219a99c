"""The backward pass of many tables. Each id is a term of its row's gradient: its bag's gradient, times a scale.

The terms are sorted by key here, and update.py sums them. So nothing of ids x width is ever written.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import INT32_LIMIT, launch, workspace
from ..common.features import (
    FIRST_KEY,
    IS_MEAN,
    PADDING,
    ROWS,
    TABLE,
    WIDTH,
    Extents,
    Features,
    fact,
    place_of,
    table_of,
)
from ..common.reductions import divide
from ..sort.choice import plan_sort
from ..sort.rows import rows_of_index
from .groups import Groups, group_sum, load_row, thread_group

BLOCK = tl.constexpr(1024)


class Lookups(NamedTuple):
    """What the forward pass read. All are contiguous."""

    ids: Pointer
    bag_of: Pointer  # each id
    weights: Pointer | None  # of each id
    sizes: Pointer | None  # of the bags, without their padding; needed for a mean
    length: int


class Terms(NamedTuple):
    """Sorted by key. Padding comes last, with the key and the table that follow all others."""

    keys: Pointer
    sources: Pointer  # where each term's row begins in the gradient of the result
    tables: Pointer
    scales: Pointer | None
    length: int

    @classmethod
    def of(cls, listed: Operand, scales: Operand | None) -> "Terms":
        """`listed` is contiguous, and its rows are the first three fields."""
        start, length = listed.pointer, listed.shape[1]
        return cls(start, start + length, start + 2 * length, scales and scales.pointer, length)


def plan_terms(terms: Terms, lookups: Lookups, features: Features, extents: Extents) -> None:
    length, dtype = terms.length, torch.int32 if extents.keys < INT32_LIMIT else torch.int64
    keys = Operand((length,), (1,), workspace(length, dtype, terms.keys.buffer.device))
    programs, max_offset = ceil_div(length, BLOCK.value), maximum(extents.keys, features.batch * features.width)
    read = {"lookups": lookups, "features": features, "no_key": extents.keys}
    launch(gems_table_keys_kernel, programs, max_offset=max_offset, keys=keys, **read)  # type: ignore[arg-type]
    by_key = plan_sort(rows_of_index(keys, extents.keys + 1))
    listed = {"terms": terms, "by_key": by_key, "no_table": extents.tables}
    launch(gems_table_terms_kernel, programs, max_offset=max_offset, **listed, **read)  # type: ignore[arg-type]


def plan_dots(
    out: Operand, gradient: Operand, like: Operand, lookups: Lookups, features: Features, extents: Extents
) -> None:
    groups = Groups.of(extents, gradient)
    launch(
        gems_table_dots_kernel,
        groups.programs(lookups.length),
        max_offset=maximum(extents.largest, gradient.numel),
        num_warps=groups.warps(gradient),
        out=out,
        gradient=gradient,
        like=like,
        lookups=lookups,
        features=features,
        strips=1,
        GROUPS=groups,
    )


@triton.jit
def gems_table_keys_kernel(keys: tl.tensor, lookups: tl.tuple, features: tl.tuple, no_key: tl.tensor) -> None:
    """keys[i] = the key of ids[i], or `no_key` for padding."""
    place = tl.program_id(0).to(no_key.dtype) * BLOCK + tl.arange(0, BLOCK)
    bag, row, counts = _lookup(lookups, features, place)
    key = tl.where(counts, fact(features, bag, FIRST_KEY, counts) + row, no_key)
    tl.store(keys + place, key, mask=place < lookups.length)


@triton.jit
def gems_table_terms_kernel(
    terms: tl.tuple, by_key: tl.tuple, lookups: tl.tuple, features: tl.tuple, no_key: tl.tensor, no_table: tl.tensor
) -> None:
    """Lists the `terms` in the order of their sorted keys, so that their sums follow no further index."""
    place = tl.program_id(0).to(no_key.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = place < terms.length
    key = tl.load(by_key.keys + place, mask=live, other=0)
    counts = live & (key != no_key)
    origin = tl.load(by_key.order + place, mask=counts, other=0)
    bag = tl.load(lookups.bag_of + origin, mask=counts, other=0)
    source = place_of(features, bag, counts)
    table = tl.where(counts, fact(features, bag, TABLE, counts), no_table)
    if terms.scales is not None:
        scale = tl.full([BLOCK], 1, tl.float32)
        if lookups.weights is not None:
            scale = tl.load(lookups.weights + origin, mask=counts, other=0)
        tl.store(terms.scales + place, _share(scale, lookups, features, bag, counts), mask=live)
    tl.store(terms.keys + place, key, mask=live)
    tl.store(terms.sources + place, source, mask=live)
    tl.store(terms.tables + place, table, mask=live)


@triton.jit
def gems_table_dots_kernel(
    out: tl.tensor,
    gradient: tl.tensor,
    like: tl.tensor,
    lookups: tl.tuple,
    features: tl.tuple,
    strips: tl.tensor,
    GROUPS: tl.tuple,
) -> None:
    """out[i] = the row of ids[i] · the gradient of its bag, or 0 for padding. A thread group takes one id."""
    place, column, _first = thread_group(strips, GROUPS)
    bag, row, counts = _lookup(lookups, features, place)
    width = fact(features, bag, WIDTH, counts)
    left, right = table_of(features, bag, like, counts) + row * width, gradient + place_of(features, bag, counts)
    total = tl.zeros([GROUPS.threads, GROUPS.parts * GROUPS.vector], tl.float32)
    for first in range(0, tl.max(width), GROUPS.lanes * GROUPS.parts * GROUPS.vector):
        own = first + column
        total += load_row(left, own, width, counts, GROUPS) * load_row(right, own, width, counts, GROUPS)
    tl.store(out + place, group_sum(tl.sum(total, axis=1), GROUPS), mask=(place < lookups.length) & (column == 0))


@triton.jit
def _lookup(lookups: tl.tuple, features: tl.tuple, place: tl.tensor) -> tl.tuple:
    """Each id's bag, the id, and whether it counts. The forward pass has reported those that are out of bounds."""
    live = place < lookups.length
    bag, row = tl.load(lookups.bag_of + place, mask=live, other=0), tl.load(lookups.ids + place, mask=live, other=-1)
    counts = (row >= 0) & (row < fact(features, bag, ROWS, live)) & (row != fact(features, bag, PADDING, live))
    return bag, row.to(place.dtype), counts


@triton.jit
def _share(scale: tl.tensor, lookups: tl.tuple, features: tl.tuple, bag: tl.tensor, live: tl.tensor) -> tl.tensor:
    if lookups.sizes is not None:
        is_mean = fact(features, bag, IS_MEAN, live) > 0
        scale = divide(scale, tl.load(lookups.sizes + bag, mask=is_mean, other=1))
    return scale
