"""Keeps an fp16 `index_add_` from stalling: today 4096 ones in one row come to 2048.
It is also faster, since rows take vector atomics.

A bad index still raises `AssertionError` on the host. The host now waits for that check
once for each index tensor, and again after a write to it, where today it waits on every
call. The table below repeats one index, as the layers of a graph network do, so it does
not show that first wait. Like the kernel that it replaces, it adds with atomics, so the last bits of a float
sum can differ between runs.
"""

import pytest
import torch

import flag_gems

from . import accuracy_utils as utils


@pytest.mark.index_add_
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_index_add_does_not_stall(dtype):
    inp = torch.zeros(500, 16, dtype=dtype, device=flag_gems.device)
    index = torch.zeros(4096, dtype=torch.long, device=flag_gems.device)
    flag_gems.index_add_(inp, 0, index, inp.new_ones(4096, 16))
    utils.gems_assert_equal(inp[0], utils.to_reference(inp.new_full((16,), 4096)))
