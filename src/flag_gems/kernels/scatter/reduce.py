"""The reductions of scatter_reduce and index_reduce, which may leave out the destination's value or take a mean."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.plan import Int64
from ...runtime.tracing import INT32_LIMIT, forced_choice, note_choice, scalar_bits
from ..common.access import Access, Axis, Index, offset_of
from ..common.pdl import follow_primary
from ..common.reductions import divide, starting_value
from ..common.tiling import launch_tiled, tile, tile_position, vectors_at
from ..sort.rows import Rows
from .accumulator import zeroed_accumulator
from .private_sums import is_exact, plan_private_sums, private_sums_pay
from .segmented_reduce import plan_segmented_reduce
from .strategies import choose_strategy, sorting_pays_for_means
from .update import plan_update
from .winners import plan_fill_by_index
from .write import plan_write


class Reduction(NamedTuple):
    reduce: str | None  # as in reductions.py; None overwrites
    mean: bool = False
    include_self: bool = True

    @property
    def old(self) -> str:
        return "kept" if self.include_self else "dropped"


def plan_reduce(reduction: Reduction, access: Access, deterministic: bool, alpha: Int64 | None = None) -> None:
    (reduce, mean, include_self), dtype = reduction, access.table.dtype
    if reduce is None or (include_self and not mean):
        return plan_update(access, reduce, deterministic, alpha)
    # A 16-bit sum can stall or overflow where its mean would not, so it stays wide until it is divided.
    exact = is_exact(access, mean)
    sorts = choose_strategy(access, reduce, deterministic or exact) == "sorted"
    sorts = sorts and (dtype.is_floating_point or not mean)
    is_free = not forced_choice("strategy")
    if is_free and reduce == "add" and (exact or not sorts) and private_sums_pay(access, mean, reduction.old):
        note_choice("strategy", "private")
        return plan_private_sums(access, mean=mean, old=reduction.old)
    if sorts or (is_free and mean and dtype.is_floating_point and sorting_pays_for_means(access)):
        note_choice("strategy", "sorted")
        return plan_segmented_reduce(Rows.of(access), reduce, mean=mean, include_self=include_self)
    if not include_self:
        plan_fill_by_index(access.with_scalar(scalar_bits(starting_value(reduce, dtype), dtype)))
    plan_update(access, reduce, deterministic, pdl_dependent=not include_self)
    if mean:
        _plan_average(access, include_self)


def _plan_average(access: Access, include_self: bool) -> None:
    """Counts the terms of each row of the table, and divides its sums. All columns of a row share one count."""
    table, padding = access.table, Axis(1, 0, 0, (0,))
    by_row = access._replace(axes=tuple([axis for axis in access.axes if not axis.is_column] or [padding]))
    dtype = torch.int32 if access.positions < INT32_LIMIT else torch.int64
    counting, pairs = zeroed_accumulator(by_row.with_scalar(Int64(1)), dtype)
    plan_write(counting, "add", pdl_dependent=True)

    # The counts are read as an index is: one for each row.
    counts, columns = counting.table, [axis for axis in access.axes if axis.is_column]
    space = [Axis(a.size, a.table, 0, (a.values,)) for a in pairs] + [axis._replace(values=0) for axis in columns]
    tiles = tile(Access(table, None, tuple(space), (Index(counts.pointer, bound=1, step=0),)))
    launch_tiled(gems_divide_by_count_kernel, tiles, access, launch_pdl=True, table=table, OWN_TERMS=int(include_self))


@triton.jit
def gems_divide_by_count_kernel(
    table: tl.tensor, tiles: tl.tuple, OWN_TERMS: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """table[key, c] /= counts[key] + OWN_TERMS, where counts[key] > 0. The counts are the access's index."""
    position, live = tile_position(tiles)
    follow_primary(USE_PDL)
    counts = tiles.indices[0].pointer + offset_of(position, tiles.strides.in_indices[0])
    count = tl.load(counts, mask=live, other=0)[:, None]
    places, changes = vectors_at(table, position, tiles.strides.in_table, tiles), (count > 0) & (count + OWN_TERMS > 1)
    tl.store(places, divide(tl.load(places, mask=changes), tl.maximum(count + OWN_TERMS, 1)), mask=changes)
