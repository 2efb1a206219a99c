"""Tensor metadata without the tensor, and the cache of plans that are made from it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")

PLANS_PER_OPERATOR = 1024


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
        return cls._make(describe(tensor))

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


def describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The fields of a Layout as a plain tuple, which is three times cheaper to build."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def planner(build: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    """Caches `build`, which is handed a Layout for each `describe(tensor)` that its caller passes.

    A plan sees no tensor, so it cannot depend on anything that its cache key lacks.
    """

    @functools.lru_cache(maxsize=PLANS_PER_OPERATOR)
    def cached(*arguments: Any) -> T:
        return build(*[Layout._make(a) if type(a) is tuple else a for a in arguments])

    return cached


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def ceil_pow2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def floor_pow2(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
