"""The checks that the fused operators share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._common.checks import FLOATS, check_index_dtype, check_same_device


def check_edges(name: str, data: Sequence[Any], indices: dict[str, Tensor], only_floats: bool = False) -> None:
    """Of the data, of which some may be None, and of index vectors that go together."""
    vectors = list(indices.values())
    first, last = vectors[0], vectors[-1]
    check_same_device(name, *data, first, last)
    for tensor in *data, first, last:
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_complex() or not tensor.dim()):
            found = f"{tensor.layout} {tensor.dtype} of shape {list(tensor.shape)}"
            raise RuntimeError(f"{name}(): expected dense, real tensors with a dimension, but got {found}")
    for tensor in data if only_floats else ():
        if tensor is not None and tensor.dtype not in FLOATS:
            raise RuntimeError(f"{name}(): expected floating-point data, but got {tensor.dtype}")
    for index in first, last:
        check_index_dtype(name, index)
    names = " and ".join(indices)
    if (first.dim(), last.dim()) != (1, 1):
        shapes = ", ".join(str(list(index.shape)) for index in vectors)
        raise IndexError(f"{name}(): {names} must be {'vectors' if len(indices) > 1 else 'a vector'}, but got {shapes}")
    require(name, first.shape[0] == last.shape[0], names + " must be equally long, but have {} and {}", first, last)


def require(name: str, condition: Any, message: str, *shown: Tensor) -> None:
    """A size that depends on data is unknown while compiling, and is then checked when the graph runs."""
    if condition is not True:
        torch._check(condition, lambda: f"{name}(): " + message.format(*[list(tensor.shape) for tensor in shown]))
