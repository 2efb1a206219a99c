"""No fp16 or bf16 sum stalls, whatever the operator, the strategy and the spread of the indices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import flag_gems
from flag_gems.kernels.common import tiling
from flag_gems.kernels.common.dtypes import MOST_ROUNDINGS
from flag_gems.kernels.scatter import fresh_sums, merged_sums, residues, strategies, tile_sums, update, write
from flag_gems.runtime import tracing

from ..accuracy_utils import DEVICE, aten, data, gems_assert_equal, indices
from .test_engine import LAWS, assert_adds_exactly
from .test_rules import H100, by_element, slices

NARROW = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
STALLS_AT = {torch.float16: 2048, torch.bfloat16: 256}
LAST_KERNELS = {
    "merged": "gems_write_by_index_kernel",
    "grouped": "gems_add_late_sums_kernel",
    "compensated": "gems_add_late_sums_kernel",
    "widened": "gems_fold_sums_kernel",
}


def gradient_of(read, x, grad):
    x.requires_grad_()
    return torch.autograd.grad(read(x), x, grad)[0]


def everywhere(index, like):
    return index[:, None].expand_as(like)


def by_bags(x, index, values):
    x[index[0]] = 1  # the maximum of every bag
    return gradient_of(lambda x: torch.nn.functional.embedding_bag(index[:, None], x, mode="max"), x, values)


# Each adds the rows of values, which are ones, into zeros.
SUMS = {
    "index_add_": lambda x, i, v: x.index_add_(0, i, v),
    "index_add_ by column": lambda x, i, v: x.t().contiguous().index_add_(1, i, v.t()).t(),
    "scatter_add_": lambda x, i, v: x.scatter_add_(0, everywhere(i, v), v),
    "scatter_add_ by element": lambda x, i, v: x.scatter_add_(0, everywhere(i, v).contiguous(), v),
    "scatter_ of a scalar": lambda x, i, v: x.scatter_(0, everywhere(i, v), 1, reduce="add"),
    "scatter_reduce_": lambda x, i, v: x.scatter_reduce_(0, everywhere(i, v), v, "sum", include_self=False),
    "index_put_": lambda x, i, v: x.index_put_((i,), v, accumulate=True),
    "put_": lambda x, i, v: x.put_(i[:, None] * x.shape[1] + torch.arange(x.shape[1], device=DEVICE), v, True),
    "gather's gradient": lambda x, i, v: gradient_of(lambda x: x.gather(0, everywhere(i, v).contiguous()), x, v),
    "index_select's gradient": lambda x, i, v: gradient_of(lambda x: x.index_select(0, i), x, v),
    "a bag's maximum": by_bags,
}


@pytest.fixture(params=["with shared memory", "without"])
def either_card(request):
    if request.param == "with shared memory":
        request.getfixturevalue("with_smem")
    elif DEVICE == "cuda":
        pytest.skip("the interpreter stands in for such a card")


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(("rows", "width"), [(500, 16), (90_000, 1)])
@pytest.mark.usefixtures("either_card")
def test_one_busy_row_among_quiet_ones(name, rows, width):
    table, values = (torch.full((n, width), k, dtype=torch.bfloat16, device=DEVICE) for n, k in ((rows, 0), (800, 1)))
    with flag_gems.use_gems(strict=True):
        found = SUMS[name](table, torch.full((800,), 7, device=DEVICE), values)
    assert found[7].tolist() == [800] * width
    assert found.count_nonzero() == width


def force(strategy, replan):
    for module in update, fresh_sums:
        replan.setattr(module, "choose_strategy", lambda *_: strategy)


@pytest.mark.parametrize("strategy", LAST_KERNELS)
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float16), (37, torch.bfloat16), (72, torch.bfloat16)])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_each_strategy_gives_the_exact_sums(strategy, law, width, dtype, launches, replan):
    force(strategy, replan)
    assert_adds_exactly(40, width, LAWS[law](40, 301), dtype, alpha=2)
    assert launches.kernels[-1] == LAST_KERNELS[strategy]


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("width", [20, 67, 600])
@pytest.mark.sanitize
def test_late_fp32_rows_go_straight_to_the_table(law, width, launches, replan):
    force("grouped", replan)
    assert_adds_exactly(40, width, LAWS[law](40, 71 if width == 600 else 301), torch.float32, alpha=3)
    assert launches.kernels[-1] == "gems_sum_groups_kernel"


@NARROW
@pytest.mark.parametrize("strategy", LAST_KERNELS)
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_terms_too_small_to_change_a_destination_still_count(strategy, dtype, wide, replan):
    """Each add alone would be lost. Merged terms come in eighths, which the dtype holds."""
    force(strategy, replan)
    replan.setattr(tracing, "INT32_LIMIT", 0 if wide else tracing.INT32_LIMIT)
    replan.setattr(write, "merging_pays", lambda *_: False)
    start, index = 2 * STALLS_AT[dtype], torch.arange(512, device=DEVICE) % 2 * 3
    table = torch.full((5, 2), start, dtype=dtype, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        table.index_add_(0, index, torch.ones(512, 2, dtype=dtype, device=DEVICE))
    assert (table[:, 0] - start).tolist() == (table[:, 1] - start).tolist() == [256, 0, 0, 256, 0]


@NARROW
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.sanitize
def test_a_destination_with_an_index_of_its_own_loses_only_its_pardons(dtype, wide, replan):
    """The destinations are neighbours, so their pardons share a word."""
    force("compensated", replan)
    replan.setattr(tracing, "INT32_LIMIT", 0 if wide else tracing.INT32_LIMIT)
    replan.setattr(write, "merging_pays", lambda *_: False)
    start, index = 2 * STALLS_AT[dtype], torch.arange(9 * (64 + residues.PARDONS.value), device=DEVICE) % 9
    table = torch.full((10,), start, dtype=dtype, device=DEVICE)
    with flag_gems.use_gems(strict=True):
        table.index_add_(0, index, torch.ones(len(index), dtype=dtype, device=DEVICE))
    assert (table - start).tolist() == [64] * 9 + [0]


@NARROW
@pytest.mark.parametrize("strategy", LAST_KERNELS)
@pytest.mark.usefixtures("with_smem")
def test_infinities_and_nans_come_through(strategy, dtype, replan):
    force(strategy, replan)
    values, index = torch.ones(60, 2, dtype=dtype, device=DEVICE), torch.arange(60, device=DEVICE) % 4
    values[[20, 21, 41, 58]] = torch.tensor([[torch.inf], [torch.inf], [-torch.inf], [torch.nan]]).to(values)
    found = flag_gems.index_add(torch.zeros_like(values[:4]), 0, index, values)
    expected = torch.tensor([torch.inf, torch.nan, torch.nan, 15]).to(found)
    torch.testing.assert_close(found, everywhere(expected, found), equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize("strategy", LAST_KERNELS)
@pytest.mark.usefixtures("with_smem", "gpu_rules")
def test_a_gradient_by_each_strategy(strategy, replan):
    force(strategy, replan)
    replan.setattr(tile_sums, "fusing_pays", lambda *_: False)
    replan.setattr(fresh_sums, "private_sums_pay", lambda *_, **__: False)
    x, grad = data((30, 8), torch.bfloat16), data((90, 8), torch.bfloat16, limit=2)
    index = everywhere(LAWS["skewed"](30, 90), grad)
    expected = aten.gather_backward(grad.double(), x.double(), 0, index, False)
    gems_assert_equal(flag_gems.gather_backward(grad, x, 0, index, False), expected.to(x.dtype))


@pytest.mark.parametrize("shape", [(3, 100, 5), (1, 3000, 9), (2, 9000, 1)])
@pytest.mark.usefixtures("with_smem")
@pytest.mark.sanitize
def test_merged_sums_of_each_size_of_program(shape, replan):
    force("merged", replan)
    table, values = data((shape[0], 900, shape[2]), torch.float16), data(shape, torch.float16, limit=1)
    index = indices(900, shape)
    expected = table.double().scatter_add(1, index, values.double())
    gems_assert_equal(flag_gems.scatter_add(table, 1, index, values), expected.half())


sizes = st.integers(0, 24).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))


@given(bound=sizes, picks=sizes, columns=sizes, lines=st.sampled_from([1, 7, 999]), make=st.sampled_from([0, 1]))
def test_the_rule_never_leaves_a_destination_many_roundings(bound, picks, columns, lines, make):
    access = (slices, by_element)[make](bound, picks, columns % 5000 + 1, lines, dtype=torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        for module in merged_sums, strategies, tiling, write:
            patch.setattr(module, "hardware", lambda _: H100)
        strategy = strategies.choose_strategy(access, "add", deterministic=False)
        assert strategy != "atomic" or picks <= MOST_ROUNDINGS
        if strategy == "merged":  # the first digits are a program's, and the limit of the picks weighs all of theirs
            digits, limits = merged_sums.tile_merged(access)[:2]
            weights = [weights for size, weights in limits if size == picks]
            assert any(max(row) * MOST_ROUNDINGS >= picks for row in weights), digits


@pytest.mark.gpu
@NARROW
@pytest.mark.parametrize("law", ["skewed", "same", "sorted"])
@pytest.mark.parametrize(
    ("lines", "rows", "count", "width"),
    [
        (1, 100_000, 800_000, 301),
        (1, 8192, 16_384, 1024),
        (1, 500_000, 200_000, 128),
        (1, 4096, 1000, 512),
        (1, 30_000_000, 2_000_000, 1),
        (1, 3_000_000, 1_500_000, 6),
        (300, 60_000, 20_000, 1),
        (2000, 3000, 700, 1),
        (48, 100_000, 50_000, 1),
    ],
)
def test_large_sums_have_the_error_of_a_few_roundings(lines, rows, count, width, law, dtype):
    index = LAWS[law](rows, count)
    table, values = (torch.randn(lines, n, width, device=DEVICE).to(dtype) for n in (rows, count))
    values = (values + 1) / 64  # of mostly one sign, so that sums grow
    expected = table.double().index_add(1, index, values.double())
    own_index = index[:, None].expand_as(values).contiguous() if width == 1 else index[:, None].expand_as(values)
    with flag_gems.use_gems(strict=True):
        sums = table.index_add(1, index, values), table.scatter_add(1, own_index, values)
        gradient = aten.gather_backward(values, table, 1, own_index, False)
    scale = table.double().abs().index_add(1, index, values.double().abs())
    for found in *sums, gradient.double() + table:
        assert ((found - expected).abs() <= MOST_ROUNDINGS * torch.finfo(dtype).eps / 2 * scale).all()
