"""The rank of each entry of a mask: how many are set before it.

The mask is contiguous and aligned, and is cut into blocks, and those into words of 32 entries. One launch packs the
words and counts within each block, and a second sums over the blocks. Any entry's rank then takes two loads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch, workspace

BLOCK = tl.constexpr(2048)  # one vector of the mask for each thread
WORDS = tl.constexpr(BLOCK.value // 32)
SCAN_BLOCK = tl.constexpr(4096)


class Ranks(NamedTuple):
    words: Pointer
    starts: Pointer
    blocks: int


def plan_ranks(mask: Operand, total: Pointer | None = None) -> Ranks:
    """`total` is an int64 that gets the number of set entries."""
    blocks, entries = ceil_div(mask.numel, BLOCK.value), mask.pointer.cast(torch.int8)
    words, starts = (workspace(length, torch.int64, mask.device) for length in (blocks * WORDS.value, blocks + 1))
    launch(gems_mask_words_kernel, blocks, max_offset=0, words=words, counts=starts, mask=entries, numel=mask.numel)
    plan_starts(starts, blocks, total)
    return Ranks(words, starts, blocks)


def plan_starts(starts: Pointer, blocks: int, total: Pointer | None) -> None:
    """Turns each block's count into that of all the blocks before it."""
    launch(gems_mask_starts_kernel, 1, max_offset=blocks, num_warps=16, starts=starts, total=total, blocks=blocks)


@triton.jit
def gems_mask_words_kernel(words: tl.tensor, counts: tl.tensor, mask: tl.tensor, numel: tl.tensor) -> None:
    """counts[b] = how many of the `numel` entries are set in block b.

    The low half of words[w] has a bit for each of its entries, and the high half counts the block's earlier ones.
    """
    block, position = tl.program_id(0), positions_in_block(numel)
    if block < numel // BLOCK:  # without a bound on each lane, this loads whole vectors
        entries = tl.load(tl.multiple_of(mask + position, 16))
    else:
        entries = tl.load(mask + position, mask=position < numel, other=0)
    ones = tl.reshape(entries != 0, [WORDS, 32]).to(tl.uint32)
    bits = tl.sum(ones << tl.arange(0, 32).to(tl.uint32)[None, :], 1)
    found = _popcount(bits)
    before = (tl.cumsum(found, 0) - found).to(tl.int64)
    tl.store(words + block.to(numel.dtype) * WORDS + tl.arange(0, WORDS), before << 32 | bits.to(tl.int64))
    tl.store(counts + block, tl.sum(found))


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
def _popcount(bits: tl.tensor) -> tl.tensor:
    """The compiler turns this form into one instruction."""
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def block_has_work(ranks: tl.tuple, length: tl.tensor) -> tl.tensor:
    """Whether any entry is set in it, and a vector of `length` holds all that are set in the mask."""
    starts = ranks.starts
    fits = tl.load(starts + tl.num_programs(0)) <= length
    tl.device_assert(fits, "masked_scatter: the source has fewer elements than the mask has set")
    return fits & (tl.load(starts + tl.program_id(0)) < tl.load(starts + tl.program_id(0) + 1))


@triton.jit
def ranks_at(ranks: tl.tuple, position: tl.tensor) -> tl.tuple:
    """Which of these entries of the block are set, and their ranks."""
    word = tl.load(ranks.words + (position >> 5))
    up_to_here = word.to(tl.uint32) << (31 - (position & 31)).to(tl.uint32)
    in_block = (word >> 32).to(tl.int32) + _popcount(up_to_here) - 1
    return up_to_here >> 31 != 0, tl.load(ranks.starts + tl.program_id(0)).to(position.dtype) + in_block
