"""FlagGems has both gradients of `embedding_bag`, but not its forward, on which every
recommender spends a large part of its step. This adds it, for all three modes.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.embedding_bag
@pytest.mark.parametrize(("mode", "pooled"), [(0, 7), (1, 3.5), (2, 4)])
def test_embedding_bag_with_padding_and_an_empty_bag(mode, pooled):
    weight = torch.arange(5.0, device=flag_gems.device)[:, None]
    indices = torch.tensor([3, 1, 4, 2], device=flag_gems.device)
    offsets = indices.new_tensor([0, 3, 3])
    res_out, offset2bag, bag_size, _ = flag_gems._embedding_bag(
        weight, indices, offsets, mode=mode, padding_idx=1
    )
    ref_out = utils.to_reference(weight.new_tensor([[pooled], [0], [2]]))
    utils.gems_assert_equal(res_out, ref_out)
    assert (offset2bag.tolist(), bag_size.tolist()) == ([0, 0, 0, 2], [2, 0, 1])
