"""Brings an earlier sort up to date. The device decides whether it must sort again, so the host never waits."""

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand
from ...runtime.sizes import ceil_div
from ..common.clear import zeroed_workspace
from ..common.pdl import follow_primary
from .radix_sort import plan_radix_sort
from .rows import BLOCK, Rows, keys_of, launch_on_keys


def plan_sort_again(rows: Rows, earlier: Operand) -> None:
    """`earlier` is [3, length]: a stable sort of as many rows, and their keys unsorted, which at first are all -1.

    The radix sort must suit them.
    """
    stale, keys = zeroed_workspace(1, torch.int32, earlier.device).pointer, earlier.pointer + 2 * rows.length
    programs = ceil_div(rows.length, BLOCK.value)
    launch_on_keys(gems_renew_keys_kernel, programs, rows, launch_pdl=True, stale=stale, keys=keys)
    plan_radix_sort(rows, earlier, stale)


@triton.jit
def gems_renew_keys_kernel(stale: tl.tensor, keys: tl.tensor, keying: tl.tuple, USE_PDL: tl.constexpr) -> None:
    """keys[row] = the key of each row, and stale[0] = 1 if that changes any."""
    row = tl.program_id(0).to(keying.length.dtype) * BLOCK + tl.arange(0, BLOCK)
    live = row < keying.length
    follow_primary(USE_PDL)
    key, _valid = keys_of(row, live, keying)
    differs = live & (key != tl.load(keys + row, mask=live, other=0))
    tl.store(keys + row, key, mask=differs)
    tl.store(stale, 1, mask=tl.max(differs.to(tl.int32)) > 0)
