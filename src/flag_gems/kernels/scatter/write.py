"""Writes by index: table[position, index] is set to, or combined with, values[position]."""

import math
from itertools import takewhile

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.plan import Int64
from ...runtime.scalars import BITS
from ...runtime.sizes import all_of, floor_pow2, less, maximum, minimum, where
from ..common.access import Access, assert_in_bounds, look_up, vectors, walking_order
from ..common.atomics import add_atomically, update_by_swapping, update_extreme
from ..common.dtypes import MOST_ROUNDINGS, from_bits, rounds, scaled, widen
from ..common.duplicates import SLOTS_A_LANE, Merging, merge_duplicates, sum_duplicates
from ..common.pdl import launch_dependents, wait_for_primary
from ..common.reductions import combine
from ..common.tiling import (
    CACHE_SHARE,
    MOST_LINES,
    SMALL,
    STEPS,
    THREADS,
    Tiles,
    launch_tiled,
    tile,
    tile_position,
    vectors_at,
)
from .residues import Residues, is_frequent, list_residues

STRIP_BYTES = 2048  # at least, or else the atomics of a hot row would queue at too few cache lines
NARROW = 32  # lanes for each pick, up to which one hot index holds up the whole call
NARROWEST = 2  # elements for each index, up to which even a short run holds up its warp
LONG_RUN = 64
SHORT_QUEUE = 1024  # atomics at one address, which take about as long as merging does
FEW_PICKS = 4096  # up to here, no queue at one address lasts long


def plan_write(
    access: Access,
    reduce: str | None,
    alpha: Int64 | None = None,
    pdl_dependent: bool = False,
    unique: bool = False,
    merged: Tiles | None = None,
    residues: Residues | None = None,
) -> None:
    """`reduce` is None or one of reductions.py. Updates of one element happen in no fixed order.

    `alpha` scales the values, and is in `computed_in(dtype)`.
    A `pdl_dependent` write reads its indices and values while the launch before it runs. `unique` says that no two
    positions have one destination. With a `merged` tiling, a program updates each destination of a sum once.
    `residues` get what a 16-bit sum's adds have rounded away.
    """
    dtype = access.table.dtype
    method = "plain" if unique else _method(access, reduce)
    if residues or (method not in ("set", "plain") and not (method == "add" and has_vector_atomics(access))):
        access = access._replace(vectorizes=False)  # scalar atomics are faster where a warp's are adjacent
    # Atomics on one cache line wait for each other if indices cluster, so work on as much of the table as stays cached.
    card = hardware(access.table.device)
    cached = card.cache_bytes // CACHE_SHARE // access.line_bytes
    strip, lines = choose_strip(cached, dtype), minimum(floor_pow2(cached), MOST_LINES)
    # For AMD cards, Triton 3.6 compiles an atomic_cas only if each thread has one element.
    is_lone = method == "swap" and not card.has_ptx
    retries = method == "swap" and reduce in ("add", "multiply")  # the more terms in flight, the more often
    is_one_wave = method == "add" and access.positions <= 2 * SMALL * card.sms  # where steps would only delay merging
    tiles = merged or tile(access, 1 if is_lone or retries or is_one_wave else STEPS, strip=strip, lines=lines)
    moves_bits = reduce is None or dtype == torch.bool
    table, values = access.cast(BITS[dtype.itemsize]) if moves_bits else (access.table.pointer, access.values)
    merges = bool(card.smem_bytes) and not unique and not merged and merging_pays(access, reduce, tiles)
    merging = Merging(merge_distance(access, method, tiles), few_duplicates(access, method, tiles)) if merges else None
    launch_tiled(
        gems_write_by_index_kernel,
        tiles,
        access,
        extra_smem=4 * tiles.BLOCK * (SLOTS_A_LANE.value if merged else merges),
        launch_pdl=pdl_dependent,
        table=table,
        values=values,
        alpha=alpha,
        span=access.table.span if method == "add" and dtype.itemsize == 2 else None,
        merges=merging,
        residues=residues and residues[:-2],
        counts=residues and residues.counts,
        pardons=residues and residues.pardons,
        MERGES_ALL=merged is not None,
        METHOD=method,
        REDUCE="last" if moves_bits else reduce,
    )


def choose_strip(cached: int, dtype: torch.dtype) -> int:
    """`cached` columns fit their share of the cache. A strip that far overflows it would only crowd hot rows."""
    strip = maximum(floor_pow2(cached), STRIP_BYTES // dtype.itemsize)
    return where(less(2 * cached, strip), 0, strip)


def may_stall(access: Access) -> bool:
    """Whether plain atomic adds could round one destination too often."""
    return rounds(access.table.dtype) and access.picks > MOST_ROUNDINGS


def has_atomic_add(access: Access) -> bool:
    dtype = access.table.dtype
    if dtype == torch.bfloat16:
        return hardware(access.table.device).has_vector_atomics
    return dtype.is_floating_point or dtype.itemsize >= 4


def has_vector_atomics(access: Access) -> bool:
    dtype = access.table.dtype
    return dtype.is_floating_point and dtype.itemsize <= 4 and hardware(access.table.device).has_vector_atomics


def merging_pays(access: Access, reduce: str | None, tiles: Tiles) -> bool:
    """Whether a program should combine its terms for one destination first."""
    dtype = access.table.dtype
    if reduce in ("max", "min") and dtype != torch.bool:  # an extreme reads its destination, and seldom writes it
        return False
    if isinstance(access.values, Int64) and reduce and dtype.is_floating_point:
        return False  # equal terms give one result in any order, which merging would spoil
    return _method(access, reduce) == "swap" or _between_picks(access) <= NARROW * tiles.VECTOR


def _between_picks(access: Access) -> int:
    return math.prod([axis.size for axis in takewhile(lambda axis: axis.table, walking_order(access))])


def merge_distance(access: Access, method: str, tiles: Tiles) -> int:
    """As `Merging` has it, or 0 for no merging.

    A thread's steps lie far apart, so only a hot index is in two of them. Short runs of a sorted one are left alone.
    """
    if method == "swap":
        return less(1, access.picks)
    has_short_runs = all_of(
        tiles.steps > 1,
        less(access.positions, LONG_RUN * access.destinations),
        less(NARROWEST, minimum(_between_picks(access), access.width)),
    )
    return where(less(FEW_PICKS, access.picks), where(has_short_runs, THREADS, 1), 0)


def few_duplicates(access: Access, method: str, tiles: Tiles) -> int:
    """How many a program may leave unmerged. Were they all of one index, its queue would still be short."""
    return 0 if method == "swap" else tiles.BLOCK * SHORT_QUEUE // access.picks


def _method(access: Access, reduce: str | None) -> str:
    dtype = access.table.dtype
    if reduce is None:
        return "set"
    if dtype == torch.bool:
        return "or" if reduce in ("add", "max") else "and"
    if reduce == "add" and has_atomic_add(access):
        return "add"
    return "extreme" if reduce in ("max", "min") and dtype.itemsize >= 4 else "swap"


@triton.jit
def gems_write_by_index_kernel(
    table: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    tiles: tl.tuple,
    span: tl.tensor,
    merges: tl.tuple,
    residues: tl.tuple,
    counts: tl.tensor,
    pardons: tl.tuple,
    MERGES_ALL: tl.constexpr,
    METHOD: tl.constexpr,
    REDUCE: tl.constexpr,
    PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
    OPERATOR: tl.constexpr,
) -> None:
    """table[p, indices[p]] = REDUCE(itself, alpha * values[p]), for each position p.

    `values` may be a scalar's bits, and `alpha` is such bits or None. METHOD is the instruction that updates. `span`
    counts the table's elements, for 16-bit adds. If a program `merges`, it combines its positions with one destination
    first, and with MERGES_ALL it misses none. residues.py describes `residues`, `counts` and `pardons`.
    """
    DTYPE: tl.constexpr = table.dtype.element_ty
    launch_dependents(USE_PDL)
    position, live = tile_position(tiles)
    in_table, valid = look_up(tiles, position, live, "evict_first")
    if not values.dtype.is_ptr():
        rows = tl.broadcast_to(from_bits(values, DTYPE), [tiles.BLOCK, tiles.VECTOR])
    else:
        source = vectors_at(values, position, tiles.strides.in_values, tiles)
        rows = tl.load(source, mask=live[:, None], eviction_policy="evict_first")
    if alpha is not None:
        rows = scaled(widen(rows), alpha)
    wanted = valid
    if METHOD == "or" or METHOD == "and":
        wanted &= (tl.reshape(rows, [tiles.BLOCK]) != 0) == (METHOD == "or")
        rows = (rows != 0).to(DTYPE)
    rows = widen(rows)
    is_busy = True
    if counts is not None:
        wait_for_primary(USE_PDL)
        frequent = is_frequent(counts, tiles, position, wanted)
        is_busy = tl.max(frequent.to(tl.int32)) > 0
    if merges is not None:  # noqa: SIM102 (the first condition is the compiler's)
        if (merges.distance > 0) & is_busy:
            rows, wanted = merge_duplicates(in_table, rows, wanted, merges, REDUCE)
    if MERGES_ALL:
        rows, wanted = sum_duplicates(in_table, rows, wanted)

    places = vectors(table + in_table, tiles.VECTOR)
    wait_for_primary(USE_PDL)
    if REDUCE == "last":
        tl.store(places, rows, mask=wanted[:, None])
    elif METHOD == "plain":
        tl.store(places, combine(widen(tl.load(places, mask=wanted[:, None])), rows, REDUCE), mask=wanted[:, None])
    elif METHOD == "extreme":
        update_extreme(places, rows, tl.broadcast_to(wanted[:, None], rows.shape), REDUCE)
    elif tiles.VECTOR > 1:
        tl.atomic_add(places, rows.to(DTYPE), mask=wanted[:, None], sem="relaxed")
    elif METHOD == "add":
        terms = tl.reshape(rows, [tiles.BLOCK])
        if residues is None:
            add_atomically(table, in_table, terms.to(DTYPE), wanted, span)
        elif is_busy:
            found = add_atomically(table, in_table, terms.to(DTYPE), wanted, span)
            list_residues(residues, pardons, in_table, found, terms, wanted if counts is None else wanted & frequent)
        else:  # an atomic whose result nobody reads is not waited for
            add_atomically(table, in_table, terms.to(DTYPE), wanted, span)
    else:
        update_by_swapping(table, in_table, tl.reshape(rows, [tiles.BLOCK]), wanted, REDUCE, PTX)
    assert_in_bounds(live, valid, OPERATOR)
