"""Makes `index_select` faster by reading the input where it lies. Today's kernel first
copies the whole input, unless `dim` is the last one.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.index_select
def test_index_select_does_not_copy_its_input():
    row = torch.arange(8.0, device=flag_gems.device)
    inp = row.expand(2**40, 8)  # no device could hold a copy
    index = torch.tensor([0, 2**39], device=flag_gems.device)
    res_out = flag_gems.index_select(inp, 0, index)
    utils.gems_assert_equal(res_out, utils.to_reference(row.expand(2, 8)))
