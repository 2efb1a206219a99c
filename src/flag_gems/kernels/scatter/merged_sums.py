"""The tiling of a 16-bit sum in one launch, in which few programs share the picks of a destination.

Each program sums its own terms for a destination in fp32, and then makes one atomic add. It needs shared memory.
"""

from ...runtime.device import hardware
from ...runtime.sizes import ceil_div, ceil_pow2, maximum, minimum
from ...runtime.tracing import INT32_LIMIT
from ..common.access import Access, vectorize, walking_order
from ..common.dtypes import MOST_ROUNDINGS
from ..common.tiling import SMALL, STEPS, THREADS, Tiles, tile_in_patches
from .write import has_vector_atomics

MOST_THREADS = 1024
MANY_TERMS = 1 << 22  # from here on, throughput counts more than a launch or a thread's latency
RUN_BYTES = 16  # of adjacent columns that a program takes, at least


def is_small(access: Access) -> bool:
    """Whether one wave of threads covers it, so that only latency counts."""
    vector = vectorize(access, walking_order(access))
    return access.positions <= 2 * SMALL * hardware(access.table.device).sms * vector


def tile_merged(access: Access) -> Tiles | None:
    """None if there are too many picks."""
    card, axes = hardware(access.table.device), walking_order(access)
    vector = vectorize(access, axes) if has_vector_atomics(access) else 1
    picks = [k for k, axis in enumerate(axes) if not axis.table]
    if not card.smem_bytes or len(picks) != 1 or access.table.span >= INT32_LIMIT:
        return None
    (along,), first = picks, ceil_pow2(axes[0].size)
    share = ceil_pow2(ceil_div(axes[along].size, MOST_ROUNDINGS))
    run = minimum(first, max(RUN_BYTES // access.table.dtype.itemsize // vector, 2)) if along else 1
    # Steps lengthen a small call, and a large program's barriers hold up a large one. Vectors leave no room for steps.
    shapes = [(THREADS, 1)] * (vector > 2 or access.positions < MANY_TERMS) + [(MOST_THREADS, 1)] * is_small(access)
    shapes += [(THREADS, STEPS), (MOST_THREADS, STEPS)] * (vector <= 2)
    for threads, steps in shapes:
        if share * run <= threads * steps:
            share = maximum(share, steps, 1 if along else minimum(first, card.warp_size))
            extents, room = [], threads * steps // share
            for k, axis in enumerate(axes):
                extents.append(1 if k == along else minimum(ceil_pow2(axis.size), room))
                room //= extents[k]
            extents[along] = share * room
            return tile_in_patches(access, axes, vector, extents, (along, steps), threads)
    return None
