"""Makes `scatter_add_` faster, and keeps a 16-bit sum from stalling at every size. One
kernel takes the place of several, and of their code generator.

Like the kernel that it replaces, it adds with atomics, so the last bits of a float
sum can differ between runs.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.scatter_add_
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scatter_add_does_not_stall(dtype):
    inp = torch.zeros(5, 4, dtype=dtype, device=flag_gems.device)
    index = torch.zeros(4096, 4, dtype=torch.long, device=flag_gems.device)
    flag_gems.scatter_add_(inp, 0, index, inp.new_ones(index.shape))
    utils.gems_assert_equal(inp[0], utils.to_reference(inp.new_full((4,), 4096)))
