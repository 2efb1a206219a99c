"""FlagGems has `take` but not `put`, which computes its gradient. With `accumulate`,
16-bit data is summed in fp32, where PyTorch's sum stalls.

It adds with atomics, as PyTorch does, so the last bits of a float sum can differ between
runs.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.put
def test_put_does_not_stall():
    inp = torch.zeros(2, 2, dtype=torch.bfloat16, device=flag_gems.device)
    index = torch.full((800,), -1, device=flag_gems.device)
    res_out = flag_gems.put(inp, index, inp.new_ones(800), True)
    ref_out = utils.to_reference(inp.new_tensor([[0, 0], [0, 800]]))
    utils.gems_assert_equal(res_out, ref_out)
