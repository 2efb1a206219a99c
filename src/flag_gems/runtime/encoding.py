"""Writes a plan as the 64-bit words that executor.cpp reads, in the order in which it reads them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .compat import dispatcher, driver
from .plan import (
    Address,
    Argument,
    Int64,
    Invocation,
    Launch,
    Plan,
    RealIn,
    Register,
    ShapeIn,
    Slot,
    TmaOperand,
    leaves_of,
)
from .scalars import TYPE_NUMBERS

MOST_REGISTERS, MOST_PARAMETERS, MOST_TENSOR_MAPS = 2048, 256, 4
DEVICE_TYPES = {"cpu": 0, "cuda": 1}  # as in c10::DeviceType

Ending = enum.IntEnum("Ending", "RESULTS RETRY REFUSAL PYTHON", start=0)
Tag = enum.IntEnum(
    "Tag", "NONE BOOL CONSTANT REGISTER SLOT ARGUMENT INT_LIST TENSOR_LIST ADDRESS TENSOR_MAP SHAPE_IN REAL", start=0
)
VALUE_TAGS = {
    bool: Tag.BOOL,
    Register: Tag.REGISTER,
    RealIn: Tag.REAL,
    Slot: Tag.SLOT,
    Argument: Tag.ARGUMENT,
    ShapeIn: Tag.SHAPE_IN,
}

# No constants and no guards: every call with its key goes to Python.
LEFT_TO_PYTHON = [0, 0, Ending.PYTHON, 0]


class _NeedsPythonError(Exception):
    """The plan has a part that executor.cpp cannot run."""


def encode(
    plan: Plan, kernels: list[driver.Kernel] | None, inputs: int, counter: int, handle_of: Callable[[Any], int]
) -> list[int]:
    """`counter` is the address of what counts the plan's calls, or 0. `handle_of` finds an aten overload."""
    if inputs + len(plan.constants) + len(plan.code) >= MOST_REGISTERS:
        return LEFT_TO_PYTHON
    guards = [*_counted(plan.constants), *_counted([op | a << 16 | b << 32 for op, a, b in plan.code])]
    if plan.refusal:
        return [*guards, Ending.REFUSAL, counter]
    try:
        ending = (Ending.RESULTS, counter) if plan.retry is None else (Ending.RETRY, 0)
        return [*guards, *ending, *_work(plan, kernels, handle_of)]
    except _NeedsPythonError:
        return [*guards, Ending.PYTHON, 0]


def _counted(items: Sequence[int]) -> list[int]:
    return [len(items), *items]


def _work(plan: Plan, kernels: list[driver.Kernel] | None, handle_of: Callable[[Any], int]) -> list[int]:
    gpus = {made.device for made in plan.allocations if made.device.type != "cpu"}
    where = plan.device or next(iter(gpus), torch.device("cpu"))
    if kernels is None or gpus - {where} or any(made.dtype not in TYPE_NUMBERS for made in plan.allocations):
        raise _NeedsPythonError
    words = [DEVICE_TYPES[where.type], -1 if where.index is None else where.index, bool(kernels), plan.slots]
    words.append(len(plan.allocations))
    for made in plan.allocations:
        words += made.slot, TYPE_NUMBERS[made.dtype], made.device in gpus
        words += *_counted(made.shape), *_counted(made.strides)
    words.append(len(plan.steps))
    for step in plan.steps:
        words += _invocation(step, handle_of) if isinstance(step, Invocation) else _launch(step, kernels.pop(0))
    results = plan.results if plan.retry is None else plan.retry
    return [*words, *_counted(plan.written), *_values(results if isinstance(results, tuple) else [results])]


def _invocation(step: Invocation, handle_of: Callable[[Any], int]) -> list[int]:
    if not dispatcher.is_overload(step.function):
        raise _NeedsPythonError
    return [handle_of(step.function), *_values(step.arguments), step.result]


def _values(items: Sequence[Any]) -> list[int]:
    words = [len(items)]
    for item in items:
        if item is None:
            words.append(Tag.NONE)
        elif type(item) is list and Slot in map(type, item):
            words += Tag.TENSOR_LIST, *_values(item)
        elif type(item) is list and all(type(member) is Register for member in item):
            words += Tag.INT_LIST, *_counted(item)
        elif type(item) in VALUE_TAGS:
            words += VALUE_TAGS[type(item)], item
        else:
            raise _NeedsPythonError
    return words


def _launch(step: Launch, kernel: driver.Kernel) -> list[int]:
    parameters: list[Sequence[int]] = []
    maps = iter(kernel.tensor_maps)
    for item in leaves_of(list(step.arguments.values())):  # and not its constexprs, which are none of these
        if type(item) is Address:
            parameters.append((Tag.ADDRESS, item.slot, item.offset))
        elif type(item) is Register or type(item) is Int64:
            parameters.append((Tag.REGISTER, item.value if isinstance(item, Int64) else item))
        elif type(item) is RealIn:
            parameters.append((Tag.REAL, item))
        elif type(item) is TmaOperand:
            matrix = item.rows, item.columns, item.row_stride
            parameters.append((Tag.TENSOR_MAP, item.start.slot, item.start.offset, *matrix, *next(maps)))
            parameters += *[(Tag.REGISTER, size) for size in matrix], (Tag.CONSTANT, 1)
    parameters += [(Tag.CONSTANT, 0)] * driver.SCRATCH_POINTERS
    if len(parameters) > MOST_PARAMETERS or len(kernel.tensor_maps) > MOST_TENSOR_MAPS:
        raise _NeedsPythonError
    head = kernel.function, step.programs, kernel.threads, kernel.shared_bytes, step.extra_smem, step.variant.launch_pdl
    return [0, *head, len(parameters), *[word for parameter in parameters for word in parameter]]
