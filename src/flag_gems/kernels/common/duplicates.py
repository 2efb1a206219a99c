"""Combines a program's terms for one destination before they reach memory, where they would wait for one another.

It needs shared memory. The lanes with one offset find each other through a hash table and form a linked list, which
pointer jumping reduces in a logarithmic number of rounds. Offsets that lose their slot to another stay as they are.
"""

import triton
import triton.language as tl

from ...runtime.compat import smem
from .reductions import combine


@triton.jit
def merge_duplicates(
    offsets: tl.tensor, rows: tl.tensor, mask: tl.tensor, near: tl.tensor, REDUCE: tl.constexpr
) -> tl.tuple:
    """One of the lanes that share an offset takes over the rows of the rest. Returns the new rows and mask.

    offsets, mask: [lanes]. rows: [lanes, vector]. The launch must ask for 4 bytes of `smem` for each lane.
    Nothing is combined unless some offset occurs in two groups of `near` lanes, which is a power of two.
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
        pays = tl.max(tl.where(follows, owner ^ lane, 0)) >= near
        follows &= pays
        if pays:
            earlier = smem.exchange(shared, slot, lane, follows)
            tl.debug_barrier()
            # The list runs from the owner to the latest follower, and on to the earliest, who found the owner.
            link = tl.where(follows, earlier, smem.load_int(shared, slot))
            link = tl.where((follows | (owner == lane)) & (link != owner), link, -1)
            while tl.max(link) >= 0:
                source = tl.where(link >= 0, link, lane)
                rows = tl.where((link >= 0)[:, None], combine(rows, rows_at(rows, source), REDUCE), rows)
                link = tl.gather(link, source, axis=0)
    return rows, mask & ~follows


@triton.jit
def rows_at(rows: tl.tensor, source: tl.tensor) -> tl.tensor:
    """rows[source]. It is gathered flat, because Triton turns a gather of higher rank into hundreds of shuffles."""
    places = source[:, None] * rows.shape[1] + tl.arange(0, rows.shape[1])[None, :]
    return tl.reshape(tl.gather(tl.reshape(rows, [rows.numel]), tl.reshape(places, [rows.numel]), axis=0), rows.shape)
