"""Zeroes new, aligned memory. PyTorch's fill is a quarter slower on 16-bit data, and takes more host time."""

import torch
import triton
import triton.language as tl

from ...runtime.device import hardware
from ...runtime.operand import Operand, Pointer
from ...runtime.sizes import ceil_div
from ...runtime.tracing import launch, workspace
from .access import vectors
from .pdl import launch_dependents

CLEAR_BLOCK = tl.constexpr(8192)  # in 16-bit words


def plan_clear(table: Operand) -> None:
    """The table's size in bytes must be even."""
    words, pdl = table.span_bytes // 2, hardware(table.device).has_pdl
    programs = ceil_div(words, CLEAR_BLOCK.value)
    launch(
        gems_zero_fill_kernel,
        programs,
        max_offset=words,
        table=table.pointer.cast(torch.int16),
        words=words,
        USE_PDL=pdl,
    )


def zeroed_flag(where: torch.device) -> Pointer:
    flag = workspace(4, torch.int32, where)
    plan_clear(Operand((4,), (1,), flag))
    return flag


@triton.jit
def gems_zero_fill_kernel(table: tl.tensor, words: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """table[:words] = 0, for 16-bit words."""
    launch_dependents(USE_PDL)
    clear(table, words, tl.program_id(0))


@triton.jit
def clear(table: tl.tensor, words: tl.tensor, block: tl.tensor) -> None:
    if table is not None:
        start = block.to(words.dtype) * CLEAR_BLOCK
        place = start + 8 * tl.arange(0, CLEAR_BLOCK // 8)
        tl.store(vectors(table + place, 8), 0, mask=(place + 8 <= words)[:, None])
        if block == 0:
            tail = words - 1 - tl.arange(0, 8)
            tl.store(table + tail, 0, mask=tail >= 0)
