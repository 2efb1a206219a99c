"""Where the blocks of a block-sparse matrix lie, and how that is checked."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Pointer
from ...runtime.sizes import ceil_div, maximum
from ...runtime.tracing import launch
from ..common.access import assert_in_bounds
from ..common.pdl import launch_dependents
from ..common.search import row_start

CHECK_BLOCK = tl.constexpr(512)


class Pattern(NamedTuple):
    """Contiguous offsets of shape (batches, rows + 1) and indices of shape (batches, nnz)."""

    batches: int
    rows: int  # this and the next count blocks
    columns: int
    nnz: int
    offsets: Pointer
    indices: Pointer
    order: Pointer | None = None  # where each block is stored, if this was made from a pattern that has been checked

    @property
    def device(self) -> torch.device:
        return self.offsets.buffer.device

    @property
    def checkers(self) -> int:
        """How many programs `check_pattern` takes for itself."""
        return ceil_div(self.batches * maximum(self.rows, self.nnz), CHECK_BLOCK.value)

    @property
    def max_offset(self) -> int:
        return 2 * self.batches * maximum(self.rows + 1, self.columns + 1, self.nnz)


def plan_check(pattern: Pattern) -> None:
    """With PDL, the next launch may start beside this one."""
    launch(gems_bsr_check_pattern_kernel, pattern.checkers, max_offset=pattern.max_offset, pattern=pattern)


@triton.jit
def gems_bsr_check_pattern_kernel(pattern: tl.tuple, USE_PDL: tl.constexpr) -> None:
    """Asserts that offsets rise from 0 to nnz and indices are below `columns`."""
    launch_dependents(USE_PDL)
    check_pattern(pattern)


@triton.jit
def check_pattern(pattern: tl.tuple) -> tl.tensor:
    """The first programs stop at a device-side assert if the pattern is bad. Returns the others' numbers, from 0."""
    batches, rows, nnz = pattern.batches, pattern.rows, pattern.nnz
    beyond = tl.program_id(0) - tl.cdiv(batches * tl.maximum(rows, nnz), CHECK_BLOCK)
    if beyond < 0:
        lane = tl.program_id(0).to(nnz.dtype) * CHECK_BLOCK + tl.arange(0, CHECK_BLOCK)
        live = lane < batches * nnz
        index = tl.load(pattern.indices + lane, mask=live, other=0)
        check_offsets(pattern, lane)
        assert_in_bounds(live, live & (index >= 0) & (index < pattern.columns), "block-sparse product")
    return beyond


@triton.jit
def check_offsets(pattern: tl.tuple, lane: tl.tensor) -> None:
    live, offsets = lane < pattern.batches * pattern.rows, pattern.offsets + lane + lane // pattern.rows
    _start, valid = row_start(offsets, lane % pattern.rows, pattern.rows, pattern.nnz, live)
    tl.device_assert(valid, "compressed indices must rise from 0 to the number of blocks")
