"""The dtypes in which kernels compute."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.operand import Pointer
from ...runtime.plan import Int64

MOST_ROUNDINGS = 8  # that one destination of a 16-bit sum may take


class Bias(NamedTuple):
    """What is added to a sum before it is rounded."""

    matrix: Pointer
    factor: Int64  # in `computed_in(dtype)`


def rounds(dtype: torch.dtype) -> bool:
    """Whether a sum would stall if each add were rounded to it."""
    return dtype in (torch.float16, torch.bfloat16)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """The dtype of `widen`'s result."""
    return torch.float32 if rounds(dtype) else dtype


def divided_in(dtype: torch.dtype) -> torch.dtype:
    """The dtype that holds a gradient's share for each of many terms. In fp16 it would underflow."""
    return torch.float32 if dtype == torch.float16 else dtype


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """16-bit floats are computed on in fp32."""
    if values.dtype.is_fp16() or values.dtype.is_bf16():
        values = values.to(tl.float32)
    return values


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Scalars travel as 64-bit integers, since Triton would round a float argument to fp32."""
    return bits.to(tl.core.get_int_dtype(DTYPE.primitive_bitwidth, True)).to(DTYPE, bitcast=True)


@triton.jit
def scaled(total: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The factor is the bits of a number of the total's dtype, or None."""
    return total if factor is None else total * from_bits(factor, total.dtype)
