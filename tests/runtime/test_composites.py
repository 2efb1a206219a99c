"""Dense `matmul` and `linear` behave as native while sparse ones are routed past the autograd key."""

import json
import sys

import torch

import flag_gems

from ..accuracy_utils import UNMEASURED, data, gems_assert_equal, run_python
from ..blocks import blocks, exact
from .dense_products import Trace


def test_dense_products_are_untouched():
    lines = run_python("-m", "tests.runtime.dense_products", **UNMEASURED).stdout.splitlines()
    before, inside, after = map(json.loads, lines[-3:])
    assert before == inside == after


def test_a_plain_dense_product_runs_no_python():
    x, weight, calls = data((2, 3, 4)), data((4, 4)).requires_grad_(), []
    with flag_gems.use_gems():
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            result = torch._C._nn.linear(torch.matmul(x, weight), weight)
        finally:
            sys.setprofile(None)
    assert not calls
    assert result.requires_grad


def test_under_a_dispatch_mode_the_parts_reach_our_kernels():
    sparse, dense = blocks((8, 8), (4, 4)), data((8, 3))
    with flag_gems.use_gems(strict=True) as gems, Trace():
        result = sparse @ dense
    assert list(gems.report()) == ["mm"]
    gems_assert_equal(result.double(), exact(sparse) @ exact(dense))
