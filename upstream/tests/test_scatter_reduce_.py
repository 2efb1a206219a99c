"""Makes `scatter_reduce_` faster by updating its input in place, where today it computes a
whole new tensor and copies that back. An extreme takes integer atomics in place of a
swap loop, and keeps a NaN as PyTorch does.

Like the kernel that it replaces, it adds with atomics, so the last bits of a float
sum can differ between runs.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.scatter_reduce_two_
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_scatter_reduce_inplace_keeps_nan(reduce):
    nan = float("nan")
    inp = torch.tensor([0, nan, 0], device=flag_gems.device)
    index = torch.tensor([0, 0, 1, 2], device=flag_gems.device)
    flag_gems.scatter_reduce_(inp, 0, index, inp.new_tensor([nan, 5, 5, 0]), reduce)
    ref_out = utils.to_reference(inp.new_tensor([nan, nan, 0]))
    utils.gems_assert_equal(inp, ref_out, equal_nan=True)
