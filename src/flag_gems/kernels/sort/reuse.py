"""Brings an earlier sort up to date. The device decides whether it must sort again, so the host never waits."""

import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch
from ..common.clear import zeroed_flag
from ..common.pdl import chained, follow_primary
from .radix_sort import plan_radix_sort
from .rows import Rows, keys_of

BLOCK = 1024


def plan_sort_again(rows: Rows, earlier: Operand) -> None:
    """`earlier` is [3, length]: a stable sort of as many rows, and their keys unsorted, which at first are all -1.

    The radix sort must suit them.
    """
    stale = zeroed_flag(earlier.device)
    launch(
        gems_renew_keys_kernel,
        ceil_div(rows.length, BLOCK),
        max_offset=rows.access.max_offset,
        stale=stale,
        keys=earlier.pointer + 2 * rows.length,
        indices=rows.access.index_pointers,
        keying=rows.keying,
        length=rows.length,
        WRAP=rows.access.wraps,
        BLOCK=BLOCK,
        **chained(earlier.device),
    )
    plan_radix_sort(rows, earlier, stale)


@triton.jit
def gems_renew_keys_kernel(
    stale: tl.tensor,
    keys: tl.tensor,
    indices: tl.tuple,
    keying: tl.tuple,
    length: tl.tensor,
    WRAP: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """keys[row] = the key of each of `length` rows, and stale[0] = 1 if that changes any."""
    row = tl.program_id(0).to(length.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = row < length
    follow_primary(USE_PDL)
    key, _valid = keys_of(row, live, indices, keying, WRAP)
    differs = live & (key != tl.load(keys + row, mask=live, other=0))
    tl.store(keys + row, key, mask=differs)
    tl.store(stale, 1, mask=tl.max(differs.to(tl.int32)) > 0)
