"""Comparisons with upstream's tolerances. Call them outside `use_gems()`: a failing one runs indexing operators."""

import torch
from torch import Tensor

__all__ = ["RESOLUTION", "assert_close", "assert_equal"]

RESOLUTION: dict[torch.dtype, float] = {
    torch.float16: 1e-3,
    torch.bfloat16: 0.016,
    torch.float32: 1.3e-6,
    torch.float64: 1e-7,
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 0),
}


def assert_close(
    res: Tensor, ref: Tensor, dtype: torch.dtype, equal_nan: bool = False, reduce_dim: int = 1, atol: float = 1e-4
) -> None:
    """`res` has `dtype` and is near `ref` cast to it. `reduce_dim`, the number of terms in a sum, scales `atol`."""
    if res.dtype != dtype:
        raise AssertionError(f"Expected a result of {dtype}, but got {res.dtype}")
    torch.testing.assert_close(res, ref.to(dtype), atol=atol * reduce_dim, rtol=RESOLUTION[dtype], equal_nan=equal_nan)


def assert_equal(res: Tensor, ref: Tensor, equal_nan: bool = False) -> None:
    torch.testing.assert_close(res, ref, atol=0, rtol=0, equal_nan=equal_nan)
