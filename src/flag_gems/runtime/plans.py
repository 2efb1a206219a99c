"""The bounded cache that lets a repeated call skip its checks and its planning."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .layout import Layout

T = TypeVar("T")

PLANS_PER_OPERATOR = 1024

# Dynamo's comparison of tensors with remembered ones, in C++. It costs a quarter of a cache lookup.
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_NO_CALL: tuple[Any, ...] = (None, 0, None, None)
_clear_functions: list[Callable[[], None]] = []


def planner(build: Callable[..., T], screen: Callable[..., None] | None = None) -> Callable[..., T]:
    """Returns `plan(settings, *tensors)`, which is `build(*settings, *layouts)`, cached.

    `build` sees no tensor, so it cannot depend on anything that the cache key lacks.
    `screen(*tensors)` runs first, unless tensors of the same types and dispatch keys have just passed it.
    """

    @functools.lru_cache(maxsize=PLANS_PER_OPERATOR)
    def cached(settings: tuple[Any, ...], *layouts: tuple[Any, ...]) -> T:
        return build(*settings, *map(Layout._make, layouts))

    # The settings and plan of the latest call, and a guard for its tensors once that plan is wanted twice running.
    latest = _NO_CALL

    def plan(settings: tuple[Any, ...], *tensors: Tensor) -> T:
        nonlocal latest
        latest_settings, count, previous, matches = latest
        if matches and settings == latest_settings and len(tensors) == count and matches(*tensors):
            return previous
        if screen:
            screen(*tensors)
        found = cached(settings, *[(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        latest = settings, len(tensors), found, _guard(tensors) if found is previous and not matches else None
        return found

    def clear() -> None:
        nonlocal latest
        latest = _NO_CALL
        cached.cache_clear()

    forget_with_plans(clear)
    return plan


def forget_with_plans(clear: Callable[[], None]) -> None:
    _clear_functions.append(clear)


def forget_plans() -> None:
    for clear in _clear_functions:
        clear()


def _guard(tensors: tuple[Tensor, ...]) -> Callable[..., bool] | None:
    if _TensorGuards is None:
        return None
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
