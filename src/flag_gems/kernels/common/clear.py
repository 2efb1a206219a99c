"""Zeroes new, aligned memory. PyTorch's fill is a quarter slower on 16-bit data, and takes more host time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch, workspace
from .access import vectors
from .pdl import launch_dependents

CLEAR_BLOCK = tl.constexpr(8192)  # in 16-bit words


class Zeros(NamedTuple):
    """Memory to zero, as 16-bit words."""

    start: Pointer
    words: int

    @classmethod
    def of(cls, table: Operand) -> "Zeros":
        """The table's size in bytes must be even."""
        return cls(table.pointer.cast(torch.int16), table.span_bytes // 2)

    @property
    def programs(self) -> int:
        return ceil_div(self.words, CLEAR_BLOCK.value)


def plan_clear(table: Operand) -> None:
    launch(gems_zero_fill_kernel, Zeros.of(table).programs, max_offset=0, zeros=Zeros.of(table))


def zeroed_workspace(elements: int, dtype: torch.dtype, where: torch.device) -> Operand:
    vector = Operand((elements,), (1,), workspace(elements, dtype, where))
    plan_clear(vector)
    return vector


@triton.jit
def gems_zero_fill_kernel(zeros: tl.tuple, USE_PDL: tl.constexpr) -> None:
    """start[:words] = 0."""
    launch_dependents(USE_PDL)
    clear(zeros, tl.program_id(0))


@triton.jit
def clear(zeros: tl.tuple, block: tl.tensor) -> None:
    if zeros is not None:
        start, words = zeros
        place = block.to(words.dtype) * CLEAR_BLOCK + 8 * tl.arange(0, CLEAR_BLOCK // 8)
        tl.store(vectors(start + place, 8), 0, mask=(place + 8 <= words)[:, None])
        if block == 0:
            tail = words - 1 - tl.arange(0, 8)
            tl.store(start + tail, 0, mask=tail >= 0)
