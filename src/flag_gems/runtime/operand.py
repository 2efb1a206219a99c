"""What a planner sees of a tensor: its layout and its address, and none of its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .sizes import gcd, maximum, minimum

VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """One of the tensors that an executor holds during a call."""

    slot: int
    device: torch.device
    address: int | None = None  # None for new memory, which is aligned and overlaps nothing
    first_slot: int | None = None  # the first argument that is the same tensor
    scalar: Any = None  # the value, if it is an argument of one element on the host


@dataclass(frozen=True, eq=False)
class Pointer:
    buffer: Buffer
    dtype: torch.dtype
    offset: int = 0  # in bytes

    def __add__(self, elements: int) -> "Pointer":
        return Pointer(self.buffer, self.dtype, self.offset + elements * self.dtype.itemsize)

    def cast(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.buffer, dtype, self.offset)


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pointer: Pointer

    @property
    def dtype(self) -> torch.dtype:
        return self.pointer.dtype

    @property
    def device(self) -> torch.device:
        return self.pointer.buffer.device

    @property
    def layout(self) -> torch.layout:
        return torch.strided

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

    @property
    def is_contiguous(self) -> bool:
        return _fills(list(zip(self.strides, self.shape, strict=True))[::-1])

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a range of memory, each once, in any order."""
        return _fills(sorted([axis for axis in zip(self.strides, self.shape, strict=True) if axis[1] != 1]))

    def at_least_1d(self) -> "Operand":
        return self if self.shape else Operand((1,), (1,), self.pointer)


class SparseOperand(NamedTuple):
    """One of a layout that we don't know has neither shape nor parts."""

    layout: torch.layout
    shape: tuple[int, ...] = ()
    parts: tuple[Operand, ...] = ()  # compressed indices (except in COO), plain indices, values
    is_coalesced: bool = False


def _fills(axes: Sequence[tuple[int, int]]) -> bool:
    """Whether each (stride, size) begins where the one before it ends."""
    expected = 1
    for stride, size in axes:
        if size != 1 and stride != expected:
            return any(size == 0 for _, size in axes)
        expected *= size
    return True


def alignment_of(*pointers: Pointer) -> int:
    """The bytes, up to VECTOR_BYTES, that divide each of their addresses."""
    starts = [pointer.offset + (0 if (start := pointer.buffer.address) is None else start) for pointer in pointers]
    return gcd(VECTOR_BYTES, *starts)


def may_overlap(first: Operand, second: Operand) -> bool:
    """Whether their spans meet."""
    start, other = first.pointer.buffer.address, second.pointer.buffer.address
    if start is None or other is None or first.device != second.device or 0 in (*first.shape, *second.shape):
        return False
    distance = other - start
    return minimum(distance + second.span_bytes, first.span_bytes - distance) > 0


def is_same_tensor(first: Operand, second: Operand) -> bool:
    slot = first.pointer.buffer.first_slot
    return slot is not None and slot == second.pointer.buffer.first_slot


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape, range(len(shape))[::-1])


def clone_strides(source: Operand) -> tuple[int, ...]:
    """Those that `clone()` gives."""
    return source.strides if source.is_dense else strides_like(source.shape, list(zip(source.strides)))


def strides_like(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Dense strides with the axes in PyTorch's order. Each axis lists its operands' strides, and the first decides."""

    def is_slower(first: int, second: int) -> bool | None:
        """None if no operand moves on both axes."""
        for a, b in zip(strides[first], strides[second], strict=True):
            if a and b and (a != b or shape[first] > shape[second]):
                return a >= b
        return None

    order = list(reversed(range(len(shape))))  # fastest first
    for unsorted in range(1, len(order)):
        moving = unsorted
        for other in reversed(range(unsorted)):
            if slower := is_slower(order[other], order[moving]):
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif slower is not None:
                break
    return dense_strides(shape, order)


def dense_strides(shape: Sequence[int], fastest_first: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in fastest_first:
        strides[axis] = stride
        stride *= maximum(shape[axis], 1)
    return tuple(strides)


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
