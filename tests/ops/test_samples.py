"""Every sample of the later operators, against native: results, strides, the arguments afterwards, and gradients."""

import pytest
import torch

import flag_gems
from flag_gems.sample_calls import calls_of

from ..accuracy_utils import ALL_DTYPES, assert_same_strides, gems_assert_close
from ..conftest import ALL_SAMPLES
from ..later_operators import LATER_NAMES

DTYPES = ALL_DTYPES if ALL_SAMPLES else [torch.float32, torch.bfloat16, torch.int64]


def with_axes_reversed_in_memory(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def assert_agree(found, expected):
    for ours, native in zip(found, expected, strict=True):
        assert_same_strides(ours, native)
        gems_assert_close(ours, native, native.dtype, equal_nan=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LATER_NAMES)
def test_results(name, dtype):
    for shape in ((1,), (5, 7), (3, 2, 4), (130, 67)):
        for sample in calls_of(name, shape, dtype):
            for relay in (torch.clone, with_axes_reversed_in_memory):
                ours, native = sample.map(relay), sample.map(relay)
                try:
                    expected = native.run()
                except NotImplementedError:
                    pytest.skip("native lacks this dtype")
                with flag_gems.use_gems(strict=True) as gems:
                    found = ours.run()
                assert name in gems.report()
                assert_agree([found, *ours.tensors], [expected, *native.tensors])


@pytest.mark.parametrize("name", LATER_NAMES)
def test_gradients(name):
    def gradients(sample):
        leaves = sample.map(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()))
        result = leaves.map(torch.clone).run()
        if not result.requires_grad:
            pytest.skip("it has no derivative")
        weights = torch.arange(result.numel(), device=result.device).view(result.shape).to(result.dtype)
        wanted = [tensor for tensor in leaves.tensors if tensor.requires_grad]
        return torch.autograd.grad(result, wanted, weights, materialize_grads=True)

    for sample in calls_of(name, (5, 7)):
        expected = gradients(sample)
        with flag_gems.use_gems(strict=True):
            found = gradients(sample)
        assert_agree(found, expected)
