"""Makes the gradient of an embedding faster. Rows take vector atomics, the terms of a busy
row are combined first, and a large table is widened only where the batch reaches it.

Like the kernel that it replaces, it adds with atomics, so the last bits of a float
sum can differ between runs.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.embedding_dense_backward
@pytest.mark.parametrize("num_weights", [2, 5000])
def test_embedding_dense_backward_of_a_busy_row(num_weights):
    grad = torch.ones(800, 24, dtype=torch.bfloat16, device=flag_gems.device)
    ids = torch.ones(800, dtype=torch.long, device=flag_gems.device)
    res_out = flag_gems.embedding_dense_backward(grad, ids, num_weights, -1, False)
    ref_out = grad.new_zeros(num_weights, 24)
    ref_out[1] = 800
    utils.gems_assert_equal(res_out, utils.to_reference(ref_out))
