"""Spares a step its checks of each table and state, which in Python take longer than a small batch's kernels."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...runtime.compat.tensors import PLAIN, likeness_of

Result = TypeVar("Result")


def recalled(function: Callable[..., Result], tensors: Sequence[Any], *key: Hashable) -> Result:
    """`function(tensors, *key)`, which reads only their metadata and addresses. It runs again when those change."""
    try:
        starts = PLAIN.issuperset(map(type, tensors)) and tuple(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # one has no memory of its own
        starts = False
    if not starts or torch.jit.is_tracing():  # a trace records each look at a shape
        return function(tensors, *key)
    cell = _cell(function, starts, key)
    is_like, result = cell[0]
    if not (is_like and is_like(*tensors)):
        result = function(tensors, *key)
        cell[0] = likeness_of(tensors), result
    return result


@functools.lru_cache(maxsize=256)
def _cell(*_key: Hashable) -> list[tuple[Any, Any]]:
    return [(None, None)]
