"""Fixes the gradient of `gather` in bf16, which fails an assertion today, so that no
bf16 model that calls `gather` can train under FlagGems. The new kernel sums 16-bit
gradients in fp32, and zeroes, adds and rounds in one launch where a slab fits the cache.

Like the kernel that it replaces, it adds with atomics, so the last bits of a float
sum can differ between runs.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.gather_backward
def test_gather_backward_in_bf16():
    inp = torch.zeros(2, 3, dtype=torch.bfloat16, device=flag_gems.device)
    index = torch.zeros(2, 800, dtype=torch.long, device=flag_gems.device)
    grad = inp.new_ones(index.shape)
    res_out = flag_gems.gather_backward(grad, inp, 1, index, False)
    ref_out = utils.to_reference(inp.new_tensor([[800, 0, 0]] * 2))
    utils.gems_assert_equal(res_out, ref_out)
