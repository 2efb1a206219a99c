"""From an operator's `reduce` argument to the kernels that combine values with their destination."""

from collections.abc import Collection

import torch

from ...kernels.scatter.reduce import Reduction
from ...runtime.fallback import UnsupportedError, rejected

KINDS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "max": "max", "amin": "min", "min": "min"}
EXTREMES = "amax", "amin"


def reduction_named(
    name: str, known: Collection[str], dtype: torch.dtype, reduce: str, include_self: bool
) -> Reduction:
    if reduce not in known:
        raise rejected(f"{name}(): reduce argument must be one of {', '.join(known)}, but got {reduce}")
    if reduce == "mean" and dtype == torch.bool:
        raise UnsupportedError("a mean of torch.bool data")
    return Reduction(KINDS[reduce], reduce == "mean", bool(include_self))
