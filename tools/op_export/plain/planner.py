"""Passes a call's tensors to its planner as operands."""

from collections.abc import Callable
from typing import Any

import torch

from flag_gems.runtime.operand import Operand, Pointer
from flag_gems.runtime.tracing import RetryError

from .facts import Buffer


def operand_of(buffer: Any) -> Operand:
    return Operand(tuple(buffer.tensor.shape), buffer.tensor.stride(), Pointer(buffer, buffer.tensor.dtype))


def with_tensors(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(with_tensors, item))
    return item.pointer.buffer.tensor if isinstance(item, Operand) else item  # type: ignore[attr-defined]


def _with_operands(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return list(map(_with_operands, item))
    if not isinstance(item, torch.Tensor):
        return item
    return operand_of(
        Buffer(item, item.data_ptr(), id(item), item.item() if item.is_cpu and item.numel() == 1 else None)
    )


def planner(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        operands = _with_operands(arguments)
        try:
            return with_tensors(function(*operands))
        except RetryError as retry:
            return run(*with_tensors(_retried(operands, retry)))

    return run


def _retried(items: list[Any], retry: RetryError) -> list[Any]:
    found: list[Any] = []
    for item in items:
        if isinstance(item, Operand):
            found += retry.by_buffer.get(item.pointer.buffer, [item])
        else:
            found.append(_retried(item, retry) if isinstance(item, list) else item)
    return found
