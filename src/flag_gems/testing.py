"""Comparisons with upstream's tolerances, and a view of plans.

Call a comparison outside `use_gems()`: a failing one runs indexing operators.
"""

import torch
from torch import Tensor

from .dispatch.inspection import explain, forcing

__all__ = ["RESOLUTION", "assert_close", "assert_equal", "explain", "forcing"]

RESOLUTION: dict[torch.dtype, float] = {
    torch.float16: 1e-3,
    torch.bfloat16: 0.016,
    torch.float32: 1.3e-6,
    torch.float64: 1e-7,
    torch.complex32: 1e-3,
    torch.complex64: 1.3e-6,
    torch.complex128: 1e-7,
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), 1e-3),
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 0),
}


def assert_close(
    res: Tensor,
    ref: Tensor,
    dtype: torch.dtype | None,
    equal_nan: bool = False,
    reduce_dim: int = 1,
    atol: float = 1e-4,
) -> None:
    """`res` has `dtype`, where None is fp32, and is near `ref` cast to it.

    `reduce_dim`, the number of terms in a sum, scales `atol`.
    """
    dtype = dtype or torch.float32
    if res.dtype != dtype:
        raise AssertionError(f"Expected a result of {dtype}, but got {res.dtype}")
    ref = ref.to(dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:  # which PyTorch compares only bit for bit
        res, ref = res.float(), ref.float()
    torch.testing.assert_close(res, ref, atol=atol * reduce_dim, rtol=RESOLUTION[dtype], equal_nan=equal_nan)


def assert_equal(res: Tensor, ref: Tensor, equal_nan: bool = False) -> None:
    torch.testing.assert_close(res, ref, atol=0, rtol=0, equal_nan=equal_nan)
