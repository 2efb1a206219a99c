"""scatter_reduce and index_reduce."""

import itertools

import pytest
import torch

import flag_gems
from flag_gems.kernels.scatter import reduce as reduce_kernels
from flag_gems.kernels.scatter import segmented_reduce, update

from ..accuracy_utils import (
    ALL_DTYPES,
    ALL_FLOAT_DTYPES,
    DEVICE,
    assert_like_native,
    data,
    determinism,
    gems_assert_equal,
    indices,
)
from ..kernels.test_engine import LAWS, small_split

pytestmark = [pytest.mark.scatter_reduce, pytest.mark.index_reduce]

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


@pytest.fixture(params=["atomic", "sorted"])
def strategy(request, replan):
    for module in (update, reduce_kernels):
        replan.setattr(module, "choose_strategy", lambda *_: request.param)
    return request.param


def reducing(reduce, include_self, dim=0):
    return lambda x, index, src: x.scatter_reduce_(dim, index, src, reduce, include_self=include_self)


def by_rows(reduce, include_self):
    return lambda x, index, src: reducing(reduce, include_self)(x, index[:, None].expand_as(src), src)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_every_dtype(dtype, reduce):
    if (dtype, reduce) == (torch.bool, "mean"):
        pytest.skip("native has none either")
    for include_self in (True, False):
        src = data((3, 9), dtype, limit=2)
        assert_like_native(reducing(reduce, include_self, 1), data((3, 7), dtype), indices(6, src.shape), src)


@pytest.mark.sanitize
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_both_strategies_on_rows_with_gaps(strategy, reduce, include_self, dtype):
    src = data((90, 12), dtype, limit=1)
    assert_like_native(by_rows(reduce, include_self), data((50, 20), dtype)[:, 4:16], indices(40, (90,)), src)


@pytest.mark.sanitize
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("reduce", "include_self"), [("mean", True), ("mean", False), ("amin", False)])
@pytest.mark.parametrize("strategy", ["sorted"], indirect=True)
def test_runs_across_groups_chunks_and_levels(law, reduce, include_self, strategy, launches, replan):
    replan.setattr(segmented_reduce, "choose_split", small_split)
    assert_like_native(by_rows(reduce, include_self), data((40, 5)), LAWS[law](40, 600), data((600, 5), limit=99))
    assert launches.kernels.count("gems_segmented_reduce_kernel") == 3


@pytest.mark.parametrize("reduce", REDUCTIONS[1:])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_index_reduce(reduce, dim):
    x, shape = data((4, 5, 6)), [4, 5, 6]
    shape[dim] = 7
    index = indices(3, (14,), torch.int32)[::2]
    assert_like_native(lambda x, i, s: x.index_reduce(dim, i, s, reduce, include_self=dim == 1), x, index, data(shape))


def test_scalars_and_no_indices():
    for reduce in REDUCTIONS:
        assert_like_native(reducing(reduce, False), data(()), indices(1, ()), data(()))
        assert_like_native(reducing(reduce, False), data((3,)), indices(1, (0,)), data((0,)))


@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_nan_wins_and_zeros_are_ordered(strategy, dtype, reduce):
    ordered = [-torch.inf, -2.0, -0.0, 0.0, 1.0, torch.inf]
    values = torch.tensor([*ordered, torch.nan, torch.nan], dtype=dtype, device=DEVICE)
    values.view(torch.uint8)[-1] |= 0x80  # NaN of either sign
    triples = torch.tensor(list(itertools.product(range(len(values)), repeat=3)), device=DEVICE)
    terms, winners = values[triples], getattr(triples, reduce)(1)
    has_nan = (triples >= len(ordered)).any(1)
    with flag_gems.use_gems(strict=True):
        found = terms[:, :1].scatter_reduce(1, torch.zeros_like(triples[:, 1:]), terms[:, 1:], reduce)[:, 0]
    gems_assert_equal(found.isnan(), has_nan)
    gems_assert_equal(found[~has_nan].view(torch.uint8), values[winners][~has_nan].view(torch.uint8))


@pytest.mark.parametrize(("dtype", "large"), [(torch.int64, 2**60), (torch.float64, 2**50)], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_64_bit_values_stay_exact(strategy, dtype, large, reduce):
    src = (data((6,), dtype) + large) * torch.tensor([1, -1] * 3, device=DEVICE)
    assert_like_native(reducing(reduce, False), data((2,), dtype), torch.arange(6, device=DEVICE) % 2, src)


@pytest.mark.parametrize("rows", [1, 2**20])
def test_a_mean_of_many_fp16_values(rows):
    count = 10**6 if DEVICE == "cuda" else 3000
    src = torch.tensor([100.0, 102.0], dtype=torch.float16, device=DEVICE).repeat(count // 2)
    with flag_gems.use_gems(strict=True):
        assert reducing("mean", False)(src.new_zeros(rows), indices(1, (count,)), src)[0] == 101


@pytest.mark.parametrize("reduce", REDUCTIONS)
@determinism(True)
def test_deterministic_mode_repeats_on_our_kernels(reduce, launches):
    count = 200_000 if DEVICE == "cuda" else 60
    index, src = indices(7, (count,)), 1 + torch.randn(count, 3, device=DEVICE) / 1000
    with flag_gems.use_gems(strict=True):
        first, *others = [by_rows(reduce, False)(src.new_zeros(7, 3), index, src) for _ in range(3)]
    assert all(torch.equal(first, other) for other in others)
    assert ("gems_write_by_index_kernel" in launches.kernels) == (reduce in ("amax", "amin"))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients(reduce):
    def gradients(x, index, src):
        result = x.requires_grad_().scatter_reduce(0, index, src.requires_grad_(), reduce, include_self=False)
        return torch.cat(torch.autograd.grad(result.sum(), (x, src)))

    untied = data((5, 3)) + 0.5  # with an extreme, or else PyTorch would give it a share
    assert_like_native(gradients, untied, indices(5, (4, 3)), data((4, 3)))


@pytest.mark.gpu
@pytest.mark.parametrize("law", ["uniform", "skewed"])
@pytest.mark.parametrize("width", [1, 8, 128])
@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_a_graph_of_real_size(law, width, reduce):
    x, index, src = data((169_343, width)), LAWS[law](169_343, 10**6), data((10**6, width), limit=9)
    expected = by_rows(reduce, False)(x.clone(), index, src)
    with flag_gems.use_gems(strict=True):
        assert torch.equal(by_rows(reduce, False)(x, index, src), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("reduce", ["amax", "sum", "mean"])
@pytest.mark.parametrize("rows", [1000, 2_000_000])
def test_updates_wait_for_the_reset_that_they_overlap(reduce, rows):
    x, index = torch.full((rows, 4), 9.0, device=DEVICE), torch.randperm(rows, device=DEVICE).repeat(2)
    assert_like_native(by_rows(reduce, False), x, index, data((2 * rows, 4)))
