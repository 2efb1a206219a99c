"""What masked_scatter and masked_select share: their checks, and the rank of each entry among those that are set.

A mask is cut into blocks. Each program takes a run of them, and starts from the number of set entries before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.fallback import note_rejection
from ...utils import libentry
from .checks import check_tensors

BLOCK = tl.constexpr(2048)
MOST_PROGRAMS = tl.constexpr(512)  # a few for each SM, and few enough to sum their counts in one step
STRIDE = tl.constexpr(16)  # the blocks that `set_before` counts at once
# Overflow checks come with `debug`, and would run inside each step of a scan.
OPTIONS = {"num_warps": 8, "sanitize_overflow": False}


def checked_mask(name: str, inp: Tensor, mask: Tensor, source: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`inp` and the mask, broadcast together. The mask is contiguous and aligned."""
    check_tensors(name, inp, mask, source)
    if mask.dtype != torch.bool:
        raise RuntimeError(f"{name}(): expected a boolean mask, but got {mask.dtype}")
    if source is not None and source.dtype != inp.dtype:
        raise RuntimeError(f"{name}(): expected tensors of one dtype, but got {inp.dtype} and {source.dtype}")
    if mask.shape != inp.shape:
        inp, mask = torch.broadcast_tensors(inp, mask)
    mask = mask.contiguous()
    return inp, mask.clone() if mask.data_ptr() % 16 else mask


def check_distinct_elements(name: str, target: Tensor) -> None:
    if not target.is_contiguous() and any(
        n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True)
    ):
        raise note_rejection(RuntimeError(f"{name}(): unsupported operation: the written-to tensor is expanded"))


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether their spans meet."""

    def last(tensor: Tensor) -> int:
        steps = sum([(size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)])
        return tensor.data_ptr() + (steps + 1) * tensor.itemsize - 1

    if first.untyped_storage() is not second.untyped_storage() or not (first.numel() and second.numel()):
        return False
    return first.data_ptr() <= last(second) and second.data_ptr() <= last(first)


def layout_of(tensor: Tensor) -> tuple[tuple[int, int], ...] | None:
    """The size and the stride of each axis, fastest first. None if it is contiguous."""
    return None if tensor.is_contiguous() else tuple(zip(tensor.shape, tensor.stride(), strict=True))[::-1]


def runs_of(numel: int, most_programs: int = MOST_PROGRAMS.value) -> tuple[int, int]:
    """The number of programs, and the blocks for each."""
    blocks = -(-numel // BLOCK.value)
    run = -(-blocks // most_programs)
    return -(-blocks // run), run


def counts_of(mask: Tensor, programs: int, run: int) -> Tensor:
    counts = mask.new_empty(programs, dtype=torch.int64)
    gems_mask_counts_kernel[(programs,)](counts, mask, mask.numel(), run, **OPTIONS)
    return counts


@libentry()
@triton.jit(do_not_specialize=["numel", "run"])
def gems_mask_counts_kernel(counts: tl.tensor, mask: tl.tensor, numel: tl.tensor, run: tl.tensor) -> None:
    """counts[p] = how many of the `numel` entries are set in program p's `run` blocks."""
    start, end = bounds_of_run(numel, run)
    whole = (end - start) // BLOCK * BLOCK
    found = tl.zeros([BLOCK], tl.int32)
    for step in range(whole // BLOCK):  # without a bound on each lane, these load whole vectors
        found += (tl.load(mask + start + step * BLOCK + tl.arange(0, BLOCK)) != 0).to(tl.int32)
    rest = start + whole + tl.arange(0, BLOCK)
    found += (tl.load(mask + rest, mask=rest < end, other=0) != 0).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found.to(tl.int64)))


@triton.jit
def bounds_of_run(numel: tl.tensor, run: tl.tensor) -> tl.tuple:
    start = tl.program_id(0).to(tl.int64) * run * BLOCK
    return start, tl.minimum(start + run.to(tl.int64) * BLOCK, numel)


@triton.jit
def set_before(mask: tl.tensor, counts: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Without `counts` it reads the mask itself, four entries to a word. That must be under 64 * STRIDE blocks."""
    if counts is not None:
        earlier = tl.arange(0, MOST_PROGRAMS)
        total = tl.sum(tl.load(counts + earlier, mask=earlier < tl.program_id(0), other=0))
    else:
        words, blocks = mask.to(tl.pointer_type(tl.uint32)), tl.program_id(0) * run
        found = tl.zeros([STRIDE, BLOCK // 4], tl.uint32)  # a count in each byte
        for first in range(0, blocks, STRIDE):
            block = first + tl.arange(0, STRIDE)[:, None]
            word = tl.load(
                words + block * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[None, :], mask=block < blocks, other=0
            )
            found += (((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) >> 7 & 0x01010101  # any byte but 0 is true
        total = tl.sum(found * 0x01010101 >> 24).to(tl.int64)
    return total


@triton.jit
def ranks_at(mask: tl.tensor, position: tl.tensor, end: tl.tensor, before: tl.tensor) -> tl.tuple:
    """Which entries are set, their ranks, and the next block's `before`."""
    chosen = tl.load(mask + position, mask=position < end, other=0) != 0
    ones = chosen.to(tl.int32)
    return chosen, before + (tl.cumsum(ones, 0) - 1), before + tl.sum(ones)


@triton.jit
def offset_in(layout: tl.tuple, position: tl.tensor) -> tl.tensor:
    offset = position
    if layout is not None:
        offset = tl.zeros_like(position)
        for axis in tl.static_range(len(layout) - 1):
            offset += position % layout[axis][0] * layout[axis][1]
            position //= layout[axis][0]
        offset += position * layout[len(layout) - 1][1]
    return offset
