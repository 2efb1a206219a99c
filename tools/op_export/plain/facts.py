"""Questions about the card, tensors and sizes."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from flag_gems.runtime import torch_device_fn
from flag_gems.runtime.device import INTERPRETER, Hardware


@functools.cache
def hardware(where: torch.device) -> Hardware:
    if where.type == "cpu":
        return INTERPRETER
    card = torch_device_fn.get_device_properties(where)
    features = {"warp_size": card.warp_size, "has_vector_atomics": card.major >= 9}
    return Hardware(card.multi_processor_count, card.L2_cache_size, smem_bytes=0, **features)


@dataclass(frozen=True, eq=False)
class Buffer:
    tensor: torch.Tensor
    address: int | None = None  # None for new memory, which is aligned and overlaps nothing
    first_slot: int | None = None  # alike for arguments that are the same tensor
    scalar: Any = None  # the value, if it is an argument of one element on the host

    @property
    def device(self) -> torch.device:
        return self.tensor.device


def is_tracked(tensor: torch.Tensor) -> bool:
    """Whether a kernel that reads the tensor's memory would lose a derivative."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(tensor).tangent is not None


def is_subclass_like(tensor: Any) -> bool:
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_neg()


def minimum(*numbers: int) -> int:
    return min(numbers)


def maximum(*numbers: int) -> int:
    return max(numbers)


def gcd(*numbers: int) -> int:
    return math.gcd(*numbers)


def less(a: int, b: int) -> int:
    return int(a < b)


def isqrt(number: int) -> int:
    return math.isqrt(number)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
