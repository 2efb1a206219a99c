"""The rank of each entry of a mask: how many are set before it.

The mask is contiguous and aligned, and is cut into blocks. Two launches find the rank of each block's first entry.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch, workspace

BLOCK = tl.constexpr(2048)  # one vector of the mask for each thread
SCAN_BLOCK = tl.constexpr(4096)


class Ranks(NamedTuple):
    blocks: int
    arguments: tuple[Any, ...]  # for `ranks_in_block`


def plan_ranks(mask: Operand, total: Pointer | None = None) -> Ranks:
    """`total` is an int64 that gets the number of set entries."""
    blocks, entries = ceil_div(mask.numel, BLOCK.value), mask.pointer.cast(torch.int8)
    starts = workspace(blocks + 1, torch.int64, mask.device)
    launch(gems_mask_counts_kernel, blocks, max_offset=mask.numel, counts=starts, mask=entries, numel=mask.numel)
    launch(gems_mask_starts_kernel, 1, max_offset=blocks, num_warps=16, starts=starts, total=total, blocks=blocks)
    return Ranks(blocks, (entries, mask.numel, starts))


@triton.jit
def gems_mask_counts_kernel(counts: tl.tensor, mask: tl.tensor, numel: tl.tensor) -> None:
    """counts[b] = how many of the `numel` entries are set in block b."""
    tl.store(counts + tl.program_id(0), tl.sum(_ones_in_block(mask, numel)))


@triton.jit
def gems_mask_starts_kernel(starts: tl.tensor, total: tl.tensor, blocks: tl.tensor) -> None:
    """starts[b] = sum(starts[:b]), for b up to and including `blocks`. The last also goes to `total`."""
    before = tl.zeros([], tl.int64)
    for first in range(0, blocks + 1, SCAN_BLOCK):
        block = first + tl.arange(0, SCAN_BLOCK)
        counts = tl.load(starts + block, mask=block < blocks, other=0).to(tl.int32)
        tl.store(starts + block, before + (tl.cumsum(counts, 0) - counts), mask=block <= blocks)
        before += tl.sum(counts)
    if total is not None:
        tl.store(total, before)


@triton.jit
def positions_in_block(numel: tl.tensor) -> tl.tensor:
    return tl.program_id(0).to(numel.dtype) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _ones_in_block(mask: tl.tensor, numel: tl.tensor) -> tl.tensor:
    position = positions_in_block(numel)
    if tl.program_id(0) < numel // BLOCK:  # without a bound on each lane, this loads whole vectors
        entries = tl.load(tl.multiple_of(mask + position, 16))
    else:
        entries = tl.load(mask + position, mask=position < numel, other=0)
    return (entries != 0).to(tl.int32)


@triton.jit
def block_has_work(ranks: tl.tuple, length: tl.tensor) -> tl.tensor:
    """Whether any entry is set in it, and a vector of `length` holds all that are set in the mask."""
    _, _, starts = ranks
    fits = tl.load(starts + tl.num_programs(0)) <= length
    tl.device_assert(fits, "masked_scatter: the source has fewer elements than the mask has set")
    return fits & (tl.load(starts + tl.program_id(0)) < tl.load(starts + tl.program_id(0) + 1))


@triton.jit
def ranks_in_block(ranks: tl.tuple) -> tl.tuple:
    """The rank of the block's first entry, and what each entry adds to it: -1 where it is not set."""
    mask, numel, starts = ranks
    ones = _ones_in_block(mask, numel)
    return tl.load(starts + tl.program_id(0)), tl.cumsum(ones, 0) * ones - 1
