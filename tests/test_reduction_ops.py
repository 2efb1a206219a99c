"""The accuracy test of FlagGems PR 363."""

import random

import pytest
import torch

import flag_gems

from .accuracy_utils import FLOAT_DTYPES, distinct_indices, gems_assert_equal, to_reference
from .conftest import QUICK_MODE

SHAPES = [(32, 8, 4)] if QUICK_MODE else [(512, 128, 32), (1024, 64, 16), (128, 32, 256)]


@pytest.mark.gather
@pytest.mark.gather_backward
@pytest.mark.parametrize("inp_shape", SHAPES)
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_accuracy_gather(inp_shape, dim, dtype):
    random.seed(f"{inp_shape} {dim} {dtype}")
    inp = torch.randn(inp_shape, dtype=dtype, device=flag_gems.device, requires_grad=True)
    index = distinct_indices(inp_shape[dim], [random.randint(1, size) for size in inp_shape], dim)
    ref_inp = to_reference(inp)
    ref_out = torch.gather(ref_inp, dim, to_reference(index))
    out_grad = torch.randn(index.shape, dtype=dtype, device=flag_gems.device)
    (ref_in_grad,) = torch.autograd.grad(ref_out, ref_inp, to_reference(out_grad))

    with flag_gems.use_gems(strict=True) as gems:
        res_out = torch.gather(inp, dim, index)
        (res_in_grad,) = torch.autograd.grad(res_out, inp, out_grad)

    assert {name: calls["gems"] for name, calls in gems.report().items()} == {"gather": 1, "gather_backward": 1}
    gems_assert_equal(res_out, ref_out)
    gems_assert_equal(res_in_grad, ref_in_grad)
