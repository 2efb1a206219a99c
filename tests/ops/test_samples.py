"""Every sample of each dense operator, against PyTorch: results, strides, the arguments afterwards, and gradients."""

import contextlib

import pytest
import torch

import flag_gems
from flag_gems.sample_calls import agrees, calls_of, traits_of

from ..accuracy_utils import ALL_DTYPES, assert_same_strides
from ..calls import DENSE_NAMES
from ..conftest import ALL_SAMPLES

DTYPES = ALL_DTYPES if ALL_SAMPLES else [torch.float32, torch.bfloat16, torch.int64]


def with_axes_reversed_in_memory(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def assert_agree(name, found, expected):
    for ours, native in zip(found, expected, strict=True):
        ours, native = ours.cpu(), native.cpu()
        assert agrees(name, ours, native), f"{ours} is not {native}, within the tolerance in the traits of its samples"


CASES = [(name, dtype) for name in DENSE_NAMES for dtype in traits_of(name).dtypes if dtype in DTYPES]
SWAPPING = "scatter", "scatter_reduce", "index_reduce"  # whose samples take products and extremes
NARROW_SWAPS = [(name, dtype) for name, dtype in CASES if name.removesuffix("_") in SWAPPING and dtype.itemsize < 4]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [case if case in NARROW_SWAPS else pytest.param(*case, marks=pytest.mark.sanitize) for case in CASES],
    ids=str,
)
def test_results(name, dtype):
    largest = (130, 67) if ALL_SAMPLES or dtype == torch.float32 else (34, 19)
    assert_samples_agree(name, dtype, [(1,), (5, 7), (3, 2, 4), largest])


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name, dtype in CASES if dtype.itemsize < 4], ids=str)
def test_narrow_results_in_whole_words(name, dtype):
    """A swap takes the aligned word around a narrow element, and the sanitizer objects where a tensor ends in one."""
    assert_samples_agree(name, dtype, [(4,), (3, 2, 4), (132, 67)] if ALL_SAMPLES else [(4,)])


def assert_samples_agree(name, dtype, shapes):
    for shape in shapes:
        for sample in calls_of(name, shape, dtype):
            # On a GPU, PyTorch lacks some dtypes, and its embedding_renorm_ is wrong for a transposed table.
            reference = sample.map(lambda tensor: tensor.to("cpu", copy=True))
            expected = [reference.run(), *reference.tensors]
            # Unless all samples are wanted, the largest shape has one layout for each dtype.
            relays = torch.clone, with_axes_reversed_in_memory
            for relay in relays if ALL_SAMPLES or shape[0] < 10 else [relays[dtype != torch.float32]]:
                ours, native = sample.map(relay), sample.map(relay)
                with flag_gems.use_gems(strict=True) as gems:
                    found = [ours.run(), *ours.tensors]
                assert name in gems.report()
                assert_agree(name, found, expected)
                with contextlib.suppress(NotImplementedError):
                    for mine, theirs in zip(found, [native.run(), *native.tensors], strict=True):
                        assert_same_strides(mine, theirs)


@pytest.mark.parametrize("name", [name for name in DENSE_NAMES if traits_of(name).is_differentiable])
def test_gradients(name):
    def gradients(sample):
        leaves = sample.map(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()))
        result = leaves.map(torch.clone).run()
        weights = torch.arange(result.numel(), device=result.device).view(result.shape).to(result.dtype)
        wanted = [tensor for tensor in leaves.tensors if tensor.requires_grad]
        return torch.autograd.grad(result, wanted, weights, materialize_grads=True)

    compared = 0
    for sample in calls_of(name, (5, 7)):
        try:
            expected = gradients(sample)
        except RuntimeError:  # PyTorch cannot differentiate this form
            continue
        with flag_gems.use_gems(strict=True):
            found = gradients(sample)
        assert_agree(name, found, expected)
        for ours, native in zip(found, expected, strict=True):
            assert_same_strides(ours, native)
        compared += 1
    assert compared, "if it has no derivative, give its samples `@traits(is_differentiable=False)`"
