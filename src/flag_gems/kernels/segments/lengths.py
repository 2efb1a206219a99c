"""Turns the lengths of segments into their offsets, and checks them on the way."""

import math

import torch
import triton
import triton.language as tl

from ...runtime.operand import Buffer, Operand, Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import as_contiguous, invoke, launch, workspace

BLOCK = tl.constexpr(1024)


def plan_offsets(lengths: Operand, total: int, faults: Operand | None) -> Pointer:
    """Along the last axis. faults[0] is set if a length is negative, and faults[1] if a row's sum is not `total`."""
    *batch, rows = lengths.shape
    count = math.prod(batch) * (rows + 1)
    ends = Pointer(
        Buffer(invoke(torch.ops.aten.cumsum.default, as_contiguous(lengths), -1), lengths.device), torch.int64
    )
    offsets = workspace(count, torch.int64, lengths.device)
    sizes = count, rows, total
    programs = ceil_div(count, BLOCK.value)
    launch(
        gems_offsets_of_lengths_kernel,
        programs,
        max_offset=count,
        offsets=offsets,
        faults=faults,
        ends=ends,
        sizes=sizes,
    )
    return offsets


@triton.jit
def gems_offsets_of_lengths_kernel(offsets: tl.tensor, faults: tl.tensor, ends: tl.tensor, sizes: tl.tuple) -> None:
    """offsets[b, 0] = 0, and offsets[b, r + 1] = ends[b, r]."""
    count, rows, total = sizes
    place = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    live, row, own = place < count, place % (rows + 1), ends + place - place // (rows + 1)
    offset = tl.load(own - 1, mask=live & (row > 0), other=0)
    tl.store(offsets + place, offset, mask=live)
    if faults is not None:
        is_negative = live & (row < rows) & (tl.load(own, mask=live & (row < rows), other=0) < offset)
        tl.store(faults, 1, mask=tl.max(is_negative.to(tl.int32)) > 0)
        tl.store(faults + 1, 1, mask=tl.max((live & (row == rows) & (offset != total)).to(tl.int32)) > 0)
