"""Combines a program's terms for one destination before they reach memory, where they would wait for one another.

It needs shared memory. The lanes with one offset find each other through a hash table and form a linked list, which
pointer jumping reduces in a logarithmic number of rounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.compat import smem
from .reductions import combine

SLOTS_A_LANE = tl.constexpr(4)  # in the hash table of `sum_duplicates`, so that few lanes probe twice


class Merging(NamedTuple):
    """Nothing is combined unless more than `few` lanes repeat an offset of another group of `distance` lanes."""

    distance: int  # a power of two
    few: int


@triton.jit
def merge_duplicates(
    offsets: tl.tensor, rows: tl.tensor, mask: tl.tensor, merging: tl.tuple, REDUCE: tl.constexpr
) -> tl.tuple:
    """One of the lanes that share an offset takes over the rows of the rest. Returns the new rows and mask.

    offsets, mask: [lanes]. rows: [lanes, vector]. The launch must ask for 4 bytes of `smem` for each lane.
    Offsets that lose their slot to another stay as they are.
    """
    LANES: tl.constexpr = offsets.shape[0]
    lane, keys = tl.arange(0, LANES), tl.where(mask, offsets, -1)
    hashed = keys.to(tl.uint32) // rows.shape[1]
    slot = ((hashed + hashed // LANES + hashed // (LANES * LANES)) % LANES).to(tl.int32)
    shared = smem.base(tl.cast(4 * LANES, tl.int32))
    smem.store_int(shared, slot, lane)
    tl.debug_barrier()
    owner = smem.load_int(shared, slot)
    follows = mask & (owner != lane) & (tl.gather(keys, owner, axis=0) == keys)
    if REDUCE != "last":
        pays = tl.sum((follows & ((owner ^ lane) >= merging.distance)).to(tl.int32)) > merging.few
        follows &= pays
        if pays:
            rows = _reduce_lists(shared, slot, owner, follows, rows, REDUCE)
    return rows, mask & ~follows


@triton.jit
def sum_duplicates(offsets: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """As `merge_duplicates`, but no offset stays twice. They fit 31 bits, and a lane needs SLOTS_A_LANE slots."""
    LANES: tl.constexpr = offsets.shape[0]
    SLOTS: tl.constexpr = SLOTS_A_LANE * LANES
    lane, keys = tl.arange(0, LANES), offsets.to(tl.int32) + 1
    shared = smem.base(tl.cast(4 * SLOTS, tl.int32))
    smem.clear_four(shared, lane * SLOTS_A_LANE, lane >= 0)
    tl.debug_barrier()
    first_slot = (scramble(keys) // (2**32 // SLOTS)).to(tl.int32)
    slot, follows = smem.insert(shared, first_slot, keys, mask, SLOTS)
    if tl.max(follows.to(tl.int32)) > 0:
        smem.exchange(shared, slot, lane, mask & ~follows)
        tl.debug_barrier()
        owner = tl.where(mask, smem.load_int(shared, slot), -1)
        tl.debug_barrier()
        rows = _reduce_lists(shared, slot, owner, follows, rows, "add")
    return rows, mask & ~follows


@triton.jit
def scramble(keys: tl.tensor) -> tl.tensor:
    """A hash of 32 bits, of which the high ones are best. One product alone would cluster some strides."""
    mixed = keys.to(tl.uint32) * 0x2C1B3C6D
    return (mixed ^ (mixed >> 15)) * 0x297A2D39


@triton.jit
def _reduce_lists(
    shared: tl.tensor, slot: tl.tensor, owner: tl.tensor, follows: tl.tensor, rows: tl.tensor, REDUCE: tl.constexpr
) -> tl.tensor:
    """Each slot holds its owner's lane, which takes in the rows of those that follow it."""
    lane = tl.arange(0, slot.shape[0])
    earlier = smem.exchange(shared, slot, lane, follows)
    tl.debug_barrier()
    # The list runs from the owner to the latest follower, and on to the earliest, who found the owner.
    link = tl.where(follows, earlier, smem.load_int(shared, slot))
    link = tl.where((follows | (owner == lane)) & (link != owner), link, -1)
    while tl.max(link) >= 0:
        source = tl.where(link >= 0, link, lane)
        rows = tl.where((link >= 0)[:, None], combine(rows, rows_at(rows, source), REDUCE), rows)
        link = tl.gather(link, source, axis=0)
    return rows


@triton.jit
def rows_at(rows: tl.tensor, source: tl.tensor) -> tl.tensor:
    """rows[source]. It is gathered flat, because Triton turns a gather of higher rank into hundreds of shuffles."""
    places = source[:, None] * rows.shape[1] + tl.arange(0, rows.shape[1])[None, :]
    return tl.reshape(tl.gather(tl.reshape(rows, [rows.numel]), tl.reshape(places, [rows.numel]), axis=0), rows.shape)
