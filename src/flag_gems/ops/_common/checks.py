"""Argument checks that operators share. Each raises the exception type that PyTorch raises."""

from collections.abc import Sequence
from typing import Any

import torch

from ...runtime.device import device
from ...runtime.fallback import UnsupportedError, final, rejected
from ...runtime.operand import Operand, broadcast_shape
from ...runtime.scalars import TYPE_NUMBERS
from ...runtime.tracing import name_operator

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int64, torch.int32)

is_deterministic = torch.are_deterministic_algorithms_enabled


def check_operands(name: str, data: Operand, *others: Operand | None) -> None:
    """Every planner calls this."""
    name_operator(name)
    check_tensors(name, data, *others)


def check_tensors(name: str, data: Any, *others: Any) -> None:
    """All tensors, or operands, share a device, and our kernels cover that device and the data's dtype."""
    check_same_device(name, data, *others)
    if data.device.type != device:
        raise UnsupportedError(f"{data.device.type} tensors")
    if data.dtype not in TYPE_NUMBERS:
        raise UnsupportedError(f"{data.dtype} data")


def check_same_device(name: str, data: Any, *others: Any) -> None:
    where = data.device
    for other in others:
        if other is not None and other.device != where:
            message = f"{name}(): Expected all tensors to be on the same device, but found {where} and {other.device}"
            raise rejected(message)


def check_factor_types(name: str, values: Operand, dense: Sequence[Operand | None], pattern: Sequence[Operand]) -> None:
    """Of a sparse matrix's `values` and `pattern`, and the dense operands of its product."""
    if values.dtype not in FLOATS:
        raise UnsupportedError(f"{values.dtype} data")
    for other in dense:
        if other and other.dtype != values.dtype:
            raise rejected(f"{name}(): Expected operands of one dtype, but got {values.dtype} and {other.dtype}")
    check_operands(name, values, *dense, *pattern)


def check_bias(name: str, bias: Operand | None, shape: tuple[int, ...]) -> None:
    if bias and broadcast_shape(bias.shape, shape) != shape:
        raise rejected(f"{name}(): input of shape {list(bias.shape)} cannot be broadcast to {list(shape)}")


def wrap_dim(dim: int, inp: Operand) -> int:
    rank = len(inp.shape) or 1
    if not -rank <= dim < rank:
        raise rejected(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})", IndexError
        )
    return int(dim) % rank


def check_index_dtype(name: str, index: Any, error: type[Exception] = RuntimeError, only_long: bool = False) -> None:
    if index.dtype not in ((torch.int64,) if only_long else INDEX_DTYPES):
        wanted = "int64" if only_long else "int32/int64"
        raise rejected(f"{name}(): Expected dtype {wanted} for index, but got {index.dtype}", error)


def check_indexable(name: str, inp: Operand, dim: int, index: Operand, error: type[Exception] = RuntimeError) -> None:
    if index.numel and inp.shape and not inp.shape[dim]:
        would_assert = is_gpu(inp) and inp.shape.count(0) == 1  # with nothing to do, PyTorch may accept the call
        message = f"{name}(): every index is out of bounds for dimension {dim} with size 0"
        raise (final if would_assert else rejected)(message, error)


def is_gpu(operand: Operand) -> bool:
    """Where PyTorch's kernels differ in what they accept or return, ours follow those of the device."""
    return operand.device.type == "cuda"


def wraps_negatives(target: Operand) -> bool:
    """In deterministic mode on a GPU, PyTorch sends most writes and sums through `index_put_`, which wraps them."""
    return is_gpu(target) and is_deterministic()
