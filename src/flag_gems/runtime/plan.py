"""A plan: all that a call does, as data that holds for a whole class of sizes.

A call's inputs are its addresses, sizes, strides and scalars, in the order of `arguments.describe`. They are the
plan's first registers, and its tensors are the first slots.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from .operand import Operand
from .tape import Instruction


class Register(int):
    """Stands for the integer that it holds."""


class RealIn(int):
    """Stands for the float whose bits this register holds."""


class Slot(int):
    """Stands for the tensor that it holds."""


class ShapeIn(int):
    """Stands for the shape of a vector whose length is in this slot's tensor. The host waits to read it."""


class Argument(int):
    """Stands for the call's own argument in this place."""


class Address(NamedTuple):
    slot: Slot
    offset: Register  # in bytes
    dtype: torch.dtype


class Int64(NamedTuple):
    """A kernel argument of 64 bits whatever the offsets' width, such as a scalar's bits."""

    value: int


class TmaOperand(NamedTuple):
    """A matrix whose tiles TMA loads; the kernel gets a tensor descriptor. What lies beyond the matrix reads as 0."""

    start: Any  # a planner's Pointer, or a plan's Address; 16-byte aligned, as is each row
    rows: int
    columns: int  # which are contiguous
    row_stride: int
    tile: tuple[int, ...] = ()


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    kernel: Any
    kinds: tuple[Any, ...]  # of its arguments, nested alike: a pointer's dtype, int, Int64, float, or a constexpr
    wide: bool  # whether its integers have 64 bits, and not 32
    num_warps: int
    num_stages: int | None
    maxnreg: int | None
    launch_pdl: bool


class Launch(NamedTuple):
    variant: Variant
    programs: Register
    # In the kernel's order. Each is a constexpr, a Register, RealIn, Address, Int64, TmaOperand, None or tuple of them.
    arguments: dict[str, Any]
    extra_smem: Register  # bytes for `smem`
    most_extra_smem: int  # over the class


class Invocation(NamedTuple):
    """A call of an aten operator, with all of its arguments. Only the Python executor can call anything else."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # each a Register, a Slot, a list of either, a RealIn, a ShapeIn, or a constant
    result: Slot


class Allocation(NamedTuple):
    slot: Slot
    shape: tuple[Register, ...]
    strides: tuple[Register, ...]
    dtype: torch.dtype
    device: torch.device


class Plan(NamedTuple):
    constants: tuple[int, ...]  # the registers that follow the inputs
    code: tuple[Instruction, ...]  # the guards, under which all the rest holds, and the sizes
    slots: int = 0
    device: torch.device | None = None  # of the launches
    allocations: tuple[Allocation, ...] = ()  # results, copies and one workspace, all made before the first step
    steps: tuple[Launch | Invocation, ...] = ()
    written: tuple[Slot, ...] = ()  # arguments whose version counters no layer above will raise
    # A plan ends in one of three ways:
    results: Slot | tuple[Slot, ...] | None = None
    retry: tuple[Any, ...] | None = None  # the call starts again, with these arguments
    refusal: Exception | None = None  # it goes to PyTorch, and there are no steps

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def is_group(item: Any) -> bool:
    """Whether it is a tuple of a kernel's arguments, with or without names."""
    return isinstance(item, tuple) and type(item) not in (Address, Int64, Operand, TmaOperand)


def regrouped(group: Any, members: Iterable[Any]) -> tuple[Any, ...]:
    """Other members, under the same names."""
    return group._make(members) if hasattr(group, "_fields") else tuple(members)


def leaves_of(items: Iterable[Any]) -> Iterator[Any]:
    """What a compiled kernel takes of these arguments, in order."""
    for item in items:
        if is_group(item):
            yield from leaves_of(item)
        elif item is not None and type(item) is not tl.constexpr:
            yield item
