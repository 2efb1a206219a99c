"""A kernel that is launched as `kernel[grid](...)` gives in the interpreter what it gives on a GPU."""

import pytest
import torch
import triton
import triton.language as tl

from ..accuracy_utils import DEVICE, gems_assert_equal
from ..conftest import ON_GPU


def kernel_of(module):
    def arithmetic(x, y, out, BLOCK: tl.constexpr):
        lane = tl.arange(0, BLOCK)
        a, b = tl.load(x + lane), tl.load(y + lane, mask=lane > 0, other=-1.5)
        tl.device_assert(a == a, "not a number")
        tl.store(out + lane, a * b)
        tl.store(out + BLOCK + lane, tl.where(a < b, -a, tl.abs(b) + 2))
        tl.store(out + 2 * BLOCK + lane, tl.sum(a) + tl.maximum(a, b))
        tl.store(out + 3 * BLOCK + lane, a.to(tl.float32) / 3)
        tl.store(out + 4 * BLOCK + lane, tl.atomic_add(x + lane, b))

    arithmetic.__module__ = module
    return triton.jit(arithmetic, debug=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_arithmetic(dtype):
    a, b = (torch.tensor(row, dtype=dtype, device=DEVICE) for row in ([1, -2.5, 0.25, -7], [-1.5, 3, -4, -0.5]))
    x, out = a.clone(), a.new_empty(5, 4)
    kernel_of("flag_gems.ops.new")[(1,)](x, b, out, 4)
    gems_assert_equal(out, torch.stack([a * b, torch.where(a < b, -a, b.abs() + 2), a.sum() + a.maximum(b), a / 3, a]))
    gems_assert_equal(x, a + b)


@pytest.mark.skipif(ON_GPU, reason="an assert would end the CUDA context")
def test_asserts_fire_in_our_kernels_and_other_code_sees_no_change():
    arguments = torch.full((4,), torch.nan), torch.ones(4), torch.ones(20), 4
    with pytest.raises(IndexError, match="not a number"):
        kernel_of("flag_gems.ops.new")[(1,)](*arguments)
    kernel_of("another_package")[(1,)](*arguments)
