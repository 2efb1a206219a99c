"""Tensor metadata without the tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Layout":
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= size or 1
        return cls(tuple(shape), tuple(reversed(strides)), dtype, device)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements lie from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)])

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    def at_least_1d(self) -> "Layout":
        return self if self.shape else Layout((1,), (1,), self.dtype, self.device)


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """None if the shapes do not fit together."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    return None
                result[axis] = size
    return tuple(result)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def ceil_pow2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def floor_pow2(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
