"""From an operator's `reduce` argument to the kernels that combine values with their destination."""

import functools
from collections.abc import Callable

import torch

from ...kernels.common.access import Access
from ...kernels.scatter.reduce import Reduction, plan_reduce
from ...kernels.scatter.update import plan_update
from ...runtime.fallback import UnsupportedError, rejected
from ...runtime.plan import Int64
from .checks import is_deterministic

# A string is "add" or "multiply", and None overwrites. A reduction brings its own planner,
# so that the operators without one are exported without its kernels.
Reduce = Callable[[Access, bool], None] | str | None

KINDS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "max": "max", "amin": "min", "min": "min"}
EXTREMES = "amax", "amin"


def plan_combining(access: Access, reduce: Reduce, alpha: Int64 | None = None) -> None:
    if callable(reduce):
        reduce(access, is_deterministic())
    else:
        plan_update(access, reduce, is_deterministic(), alpha)


def reduction_named(reduce: str, include_self: bool, dtype: torch.dtype) -> Reduce:
    if reduce not in KINDS:
        raise rejected(RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}"))
    if reduce == "mean" and dtype == torch.bool:
        raise UnsupportedError("a mean of torch.bool data")
    return functools.partial(plan_reduce, Reduction(KINDS[reduce], reduce == "mean", bool(include_self)))
