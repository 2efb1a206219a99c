"""The bounded cache that lets a repeated call skip its checks and its planning."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .layout import Layout

T = TypeVar("T")

PLANS_PER_OPERATOR = 1024

# Dynamo's comparison of tensors with remembered ones, in C++. It is eight times cheaper than building a cache key.
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_clear_functions: list[Callable[[], None]] = []


def planner(build: Callable[..., T], screen: Callable[..., None] | None = None) -> Callable[..., T]:
    """Returns `plan(settings, *tensors)`, which is `build(*settings, *layouts)`, cached.

    `build` sees no tensor, so it cannot depend on anything that the cache key lacks.
    `screen(*tensors)` runs first, unless tensors of the same types and dispatch keys have just passed it.
    """

    @functools.lru_cache(maxsize=PLANS_PER_OPERATOR)
    def cached(settings: tuple[Any, ...], *layouts: tuple[Any, ...]) -> T:
        return build(*settings, *map(Layout._make, layouts))

    # The latest plan for these settings and this size, with a guard once it has been wanted twice running.
    latest: dict[Any, tuple[Any, Any]] = {}

    def plan(settings: tuple[Any, ...], *tensors: Tensor) -> T:
        slot = settings, tensors[-1].numel()
        matches, previous = latest.get(slot, (None, None))
        if matches and matches(*tensors):
            return previous
        if screen:
            screen(*tensors)
        found = cached(settings, *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        if len(latest) >= PLANS_PER_OPERATOR:
            latest.clear()
        latest[slot] = (_guard(tensors) if found is previous and not matches else None), found
        return found

    _clear_functions.extend([cached.cache_clear, latest.clear])
    return plan


def forget_plans() -> None:
    for clear in _clear_functions:
        clear()


def _guard(tensors: tuple[Tensor, ...]) -> Callable[..., bool] | None:
    if _TensorGuards is None:
        return None
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
