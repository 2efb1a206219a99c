"""Keeps a 16-bit sum from stalling where its terms are too few beside the destinations to repay a wider copy of those.

An atomic add returns the value that it found, from which its rounding error follows exactly. Where that residue is
more than a small share of the term, and is not among its destination's first few, it goes into a list. One further
launch joins the list's residues for one destination, and another adds them. The errors that remain are within those
of MOST_ROUNDINGS plain adds.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import INT32_LIMIT, workspace
from ..common.access import Access, offset_of, vectors
from ..common.atomics import swap_if
from ..common.clear import zeroed_workspace
from ..common.dtypes import MOST_ROUNDINGS
from ..common.duplicates import scramble
from ..common.pdl import follow_primary
from .late_sums import THREADS, LateSums, launch_on_list, plan_late_sums

# In roundings of the term itself. The partial sums of plain adds are half of their total on average.
TOLERATED = tl.constexpr(MOST_ROUNDINGS // 2)
# Large residues that a destination may lose. Without these, small terms into large values would all be listed.
PARDONS = tl.constexpr(MOST_ROUNDINGS - TOLERATED.value - 1)
ALL_PARDONS = tl.constexpr(2**PARDONS.value - 1)
FIELDS_A_TERM = 2  # of 4 bits, which mark the pardons that are used; destinations that share one only get fewer
QUIET = tl.constexpr(MOST_ROUNDINGS)
SLOTS = tl.constexpr(4)  # for each place in the list, so that few lanes probe twice
MOST_TERMS = INT32_LIMIT // SLOTS.value


class Residues(NamedTuple):
    length: Pointer  # these three are `LateSums`
    offsets: Pointer
    sums: Pointer
    slots: Pointer  # a hash table of places in the list
    counts: Pointer | None  # of each value of the one index; those that are rare need no list
    pardons: tuple[Pointer, int] | None  # without counts: the fields, and how many they are


def plan_empty_residues(access: Access, bound: int = 0) -> Residues:
    """With a `bound`, there are that many counts of zero. The rest is touched only as far as the list grows."""
    terms, where = access.positions, access.table.device
    words = bound or ceil_div(FIELDS_A_TERM * terms + 1, 8)
    zeros = zeroed_workspace(1 + words, torch.int32, where)
    offsets = workspace(terms, torch.int32 if access.table.span < INT32_LIMIT else torch.int64, where)
    sums, slots = workspace(terms, torch.float32, where), workspace(SLOTS.value * terms, torch.int32, where)
    if bound:
        return Residues(zeros.pointer, offsets, sums, slots, zeros.pointer + 1, None)
    # An odd number of fields spreads any stride that is a power of two.
    return Residues(zeros.pointer, offsets, sums, slots, None, (zeros.pointer + 1, FIELDS_A_TERM * terms + 1))


def plan_adding_residues(access: Access, residues: Residues) -> None:
    late = LateSums(*residues[:3])
    launch_on_list(gems_join_residues_kernel, late, access.positions, max_offset=0, slots=residues.slots)
    plan_late_sums(access.table, late, access.positions)


@triton.jit
def is_frequent(counts: tl.tensor, tiles: tl.tuple, position: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """Which of these positions have an index that occurs too often for plain adds."""
    index = tiles.indices[0]
    number = tl.load(index.pointer + offset_of(position, tiles.strides.in_indices[0]), mask=mask, other=0)
    return tl.load(counts + tl.where(number < 0, number + index.bound, number), mask=mask, other=0) > QUIET


@triton.jit
def _without_pardon(pardons: tl.tuple, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each lane tries to set a bit of its destination's field: any one, and then one that it saw clear."""
    field = offsets % pardons[1]
    word, shift = pardons[0] + field // 8, (field % 8 * 4).to(tl.int32)
    lane = tl.arange(0, offsets.shape[0])
    bit = tl.full(lane.shape, 1, tl.int32) << ((lane + tl.program_id(0) % PARDONS) % PARDONS)
    for _ in tl.static_range(2):
        tries = mask & (bit > 0)
        clear = ~(tl.atomic_or(word, bit << shift, mask=tries, sem="relaxed") >> shift) & ALL_PARDONS
        mask, bit = mask & ~(tries & ((clear & bit) > 0)), clear & -clear
    return mask


@triton.jit
def list_residues(
    residues: tl.tuple, pardons: tl.tuple, offsets: tl.tensor, found: tl.tensor, terms: tl.tensor, mask: tl.tensor
) -> None:
    """Atomics have added the fp32 `terms`, rounded, to the 16-bit values that they `found`."""
    length, listed_offsets, sums, slots = residues
    old = found.to(tl.float32)
    new = (old + terms.to(found.dtype).to(tl.float32)).to(found.dtype).to(tl.float32)
    residue, ROUNDING = (old - new) + terms, 2.0 ** -(found.dtype.fp_mantissa_width + 1)
    mask &= (tl.abs(residue) > tl.abs(terms) * (ROUNDING * TOLERATED)) & (tl.abs(new) < float("inf"))
    if pardons is not None:
        mask = _without_pardon(pardons, offsets, mask)
    count = tl.sum(mask.to(tl.int32))
    if count > 0:
        place = tl.atomic_add(length, count, sem="relaxed") + tl.cumsum(mask.to(tl.int32), axis=0) - 1
        tl.store(listed_offsets + place, offsets, mask=mask)
        tl.store(sums + place, residue, mask=mask)
        tl.store(vectors(slots + place * SLOTS, SLOTS), 0, mask=mask[:, None])


@triton.jit
def gems_join_residues_kernel(late: tl.tuple, slots: tl.tensor, PTX: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """Of the `LateSums` with one offset, one takes in the others, whose offsets become -1.

    slots: [SLOTS * length], all 0. A slot that is taken holds 1 more than its owner's place.
    """
    length, offsets, sums = late
    slots = slots.to(tl.pointer_type(tl.uint32))
    follow_primary(USE_PDL)
    count = tl.load(length)
    for first in range(tl.program_id(0) * THREADS, count, tl.num_programs(0) * THREADS):
        place = first + tl.arange(0, THREADS)
        waiting, owner = place < count, place
        offset = tl.load(offsets + place, mask=waiting, other=0)
        probe, claim = offset.to(tl.uint32), (place + 1).to(tl.uint32)
        while tl.max(waiting.to(tl.int32)) > 0:
            tried = slots + ((scramble(probe).to(tl.int64) * (count * SLOTS)) >> 32)
            if PTX:  # pragma: no cover - PTX
                found = swap_if(waiting, tried, claim * 0, claim)
            else:  # atomic_cas has no mask, so the other lanes swap 0 for 0
                found = tl.atomic_cas(tried, claim * 0, tl.where(waiting, claim, 0), sem="relaxed")
            rival = found.to(tl.int32) - 1
            waiting &= rival >= 0
            joins = waiting & (tl.load(offsets + rival, mask=waiting, other=0) == offset)
            owner, waiting = tl.where(joins, rival, owner), waiting & ~joins
            probe += 0x61C88647  # any odd number reaches every slot
        follows = owner != place
        tl.atomic_add(sums + owner, tl.load(sums + place, mask=follows), mask=follows, sem="relaxed")
        tl.store(offsets + place, -1, mask=follows)
