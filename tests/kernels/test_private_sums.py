"""Sums and means in shared memory, on every layout that a tile can take."""

import pytest
import torch

import flag_gems
from flag_gems.kernels.scatter import private_sums, tile_sums

from ..accuracy_utils import DEVICE, assert_like_native, aten, data, gems_assert_equal, indices

pytestmark = [pytest.mark.usefixtures("with_smem", "privately"), pytest.mark.sanitize]


@pytest.fixture
def privately(replan, launches):
    replan.setattr(private_sums, "fills_card", lambda *_: True)
    replan.setattr(private_sums, "FEW_PICKS", 2)
    replan.setattr(tile_sums, "fusing_pays", lambda *_: False)
    yield
    assert set(launches.kernels) == {"gems_private_sums_kernel"}


SHAPES = [((7,), 0, 3000), ((70, 2), 1, 9), ((3, 45), 0, 20), ((3, 5, 2, 3), 1, 33)]  # the table's, the dim, its picks


def operands(shape, dim, picks, dtype):
    walked = [picks if k == dim else size for k, size in enumerate(shape)]
    return data(shape, dtype), dim, indices(shape[dim], walked), data(walked, dtype, limit=1)


@pytest.mark.parametrize(("shape", "dim", "picks"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64])
@pytest.mark.parametrize(("reduce", "include_self"), [("sum", True), ("sum", False), ("mean", True), ("mean", False)])
def test_reductions(shape, dim, picks, dtype, reduce, include_self):
    def call(*arguments):
        return torch.Tensor.scatter_reduce_(*arguments, reduce, include_self=include_self)

    assert_like_native(call, *operands(shape, dim, picks, dtype))


@pytest.mark.parametrize(("shape", "dim", "picks"), SHAPES[1:])
def test_a_gradient_needs_no_zero_fill(shape, dim, picks):
    table, _, index, grad = operands(shape, dim, picks, torch.bfloat16)
    assert_like_native(aten.gather_backward, grad, table, dim, index, False)


def test_64_bit_integers_carry():
    table, dim, index, src = operands((70, 2), 1, 9, torch.int64)
    assert_like_native(torch.Tensor.scatter_add_, table, dim, index, src * (2**40 - 1))


def mean_of(index, src, bound):
    with flag_gems.use_gems(strict=True):
        return src.new_zeros(len(src), bound).scatter_reduce_(1, index, src, "mean", include_self=False)


@pytest.mark.parametrize(("dtype", "spread"), [(torch.float16, 12), (torch.bfloat16, 100)])
def test_a_16_bit_mean_depends_on_no_order(dtype, spread):
    halves = (torch.randn(30, 50, device=DEVICE) * 2.0 ** data((30, 50), limit=spread)).to(dtype)
    small = torch.randn(30, 50, device=DEVICE).to(dtype)
    src, index = torch.cat([halves, small, -halves], 1), indices(3, (30, 50)).repeat(1, 3)  # the large terms cancel
    order = torch.randperm(150, device=DEVICE)
    gems_assert_equal(mean_of(index, src, 3), mean_of(index[:, order], src[:, order], 3))


@pytest.mark.parametrize(("dtype", "spread"), [(torch.float16, 10), (torch.bfloat16, 100)])
def test_each_16_bit_mean_keeps_its_own_precision(dtype, spread):
    index = indices(9, (30, 200))
    src = (torch.randn(30, 200, device=DEVICE) * (2.0 ** data((30, 9), limit=spread)).gather(1, index)).to(dtype)
    src[0, 0], src[1, 0], src[2, :2], index[2, :2] = torch.inf, torch.nan, src.new_tensor([torch.inf, -torch.inf]), 0
    exact = src.new_zeros(30, 9).double().scatter_reduce_(1, index, src.double(), "mean", include_self=False)
    limits = torch.finfo(dtype)
    found = mean_of(index, src, 9).double()
    torch.testing.assert_close(found, exact, rtol=limits.eps, atol=limits.tiny, equal_nan=True)
