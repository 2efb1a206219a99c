"""`segment_reduce` and its gradient, against each segment's own reduction in float64."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flag_gems
from flag_gems.kernels.segments import pieces
from flag_gems.runtime import tracing

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, aten, data, gems_assert_equal, indices, run_python

REDUCTIONS = "sum", "mean", "prod", "max", "min"
every_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


@pytest.fixture
def short_pieces(replan):
    replan.setattr(pieces, "FEWEST_STEPS", 2)
    replan.setattr(pieces, "MOST_STEPS", 2)
    replan.setattr(pieces, "MOST_MERGED_CHUNKS", 4)


def one_by_one(x, reduce, offsets, initial=None):
    if offsets.dim() > 1:
        return torch.stack([one_by_one(own, reduce, bounds, initial) for own, bounds in zip(x, offsets, strict=True)])
    neutral = {"sum": 0, "mean": 0, "prod": 1, "max": -torch.inf, "min": torch.inf}[reduce]
    start, rows = x[:0].sum(0) + (neutral if initial is None else initial), []
    for first, last in itertools.pairwise(offsets.tolist()):
        if first == last:
            rows.append(start + (torch.nan if reduce == "mean" and initial is None else 0))
        elif reduce in ("max", "min"):
            extreme = getattr(x[first:last], f"a{reduce}")(0)
            rows.append(extreme.where(~(start > extreme if reduce == "max" else start < extreme), start))
        elif reduce == "prod":
            rows.append(start * x[first:last].prod(0))
        else:
            rows.append((start + x[first:last].sum(0)) / (last - first if reduce == "mean" else 1))
    return torch.stack(rows)


def with_gradient(function, x):
    out = function(leaf := x.detach().requires_grad_())
    grad = (torch.arange(out.numel(), device=DEVICE) % 5 - 2).view(out.shape).to(out.dtype)
    return out, torch.autograd.grad(out, leaf, grad)[0]


def check(x, reduce, offsets, initial=None, by_lengths=False):
    offsets = torch.as_tensor(offsets, device=DEVICE)
    bounds = {"lengths": offsets.diff()} if by_lengths else {"offsets": offsets}
    with flag_gems.use_gems(strict=True) as gems:
        found = with_gradient(
            lambda x: torch.segment_reduce(x, reduce, axis=offsets.dim() - 1, initial=initial, **bounds), x
        )
    assert gems.report().keys() == {"segment_reduce", "_segment_reduce_backward"}
    expected = with_gradient(lambda x: one_by_one(x, reduce, offsets, initial), x.double())
    for ours, exact in zip(found, expected, strict=True):
        assert (ours.dtype, ours.is_contiguous()) == (x.dtype, True)
        torch.testing.assert_close(ours.double(), exact, rtol=2 * torch.finfo(x.dtype).eps, atol=0, equal_nan=True)
    return found


def terms(shape, reduce, dtype=torch.float32):
    """Products stay small, and a few have one zero or several."""
    if reduce != "prod":
        return data(shape, dtype)
    return torch.tensor([0, 2, 0.5, *[1, -1] * 12], device=DEVICE, dtype=dtype)[indices(27, shape)]


@pytest.mark.sanitize
@every_reduction
@pytest.mark.parametrize("features", [(), (3,), (2, 4), (130,)])
@pytest.mark.usefixtures("short_pieces")
def test_long_short_and_empty_segments_that_leave_both_ends_out(reduce, features):
    length = 20 if features == (130,) else 90
    check(terms((length, *features), reduce), reduce, [2, 2, 3, 6, 6, length - 5, length - 3])


@every_reduction
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES)
def test_dtypes_and_an_initial_value(reduce, dtype):
    check(terms((12, 8), reduce, dtype), reduce, [0, 0, 5, 6, 12], initial=2, by_lengths=True)


@every_reduction
@pytest.mark.parametrize("by_lengths", [False, True])
@pytest.mark.usefixtures("short_pieces")
def test_each_batch_has_its_own_segments(reduce, by_lengths):
    offsets = torch.tensor([[[0, 0, 9], [0, 4, 9]], [[0, 8, 9], [0, 9, 9]]], dtype=torch.int32)
    check(terms((3, 9, 2, 2), reduce).permute(3, 2, 1, 0), reduce, offsets, by_lengths=by_lengths)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 80), min_size=2, max_size=6), st.integers(1, 9), st.sampled_from(REDUCTIONS))
def test_random_segments(offsets, width, reduce):
    check(terms((80, width), reduce), reduce, sorted(offsets))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_nothing_to_reduce(shape):
    check(data(shape), "max", [0, 0, shape[0]])
    with flag_gems.use_gems(strict=True):
        out, gradient = with_gradient(lambda x: torch.segment_reduce(x, "sum", offsets=indices(1, (1,))), data((4, 3)))
    assert (out.shape, gradient.any().item()) == ((0, 3), False)


def test_ties_share_a_negative_gradient_too():
    assert check(torch.tensor([5.0, 5, 1], device=DEVICE), "max", [0, 3])[1].tolist() == [-1, -1, 0]


@every_reduction
@pytest.mark.usefixtures("short_pieces")
def test_nan_and_infinity_spread_as_in_pytorch(reduce):
    x = torch.arange(1.0, 61).view(20, 3) % 7 + 1 + torch.arange(20)[:, None] / 64
    x[1, 0] = x[9, 0] = x[12, 1] = x[13, 1] = torch.nan
    x[14, 2], x[0, 1], x[10, 0] = torch.inf, 0, 0

    def run(where):
        out = torch.segment_reduce(
            leaf := x.to(where).requires_grad_(), reduce, lengths=torch.tensor([2, 18], device=where)
        )
        return out.cpu(), torch.autograd.grad(out.sum(), leaf)[0].cpu()

    expected = run("cpu")
    with flag_gems.use_gems(strict=True):
        torch.testing.assert_close(run(DEVICE), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_do_not_stall_nor_means_overflow(dtype):
    check(torch.ones(3000, 2, dtype=dtype, device=DEVICE), "sum", [0, 3000])
    check(torch.full((3000, 2), 1024, dtype=dtype, device=DEVICE), "mean", [0, 3000])


@pytest.mark.usefixtures("short_pieces")
def test_64_bit_offsets(launches, replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    check(data((40, 2)), "max", [1, 3, 39])
    assert all(call.variant.wide for call in launches)


def lengths(*numbers):
    return torch.tensor(numbers, device=DEVICE)


@pytest.mark.parametrize(
    ("message", "keywords"),
    [
        ("negative value", lambda: {"lengths": lengths(5, -1)}),
        ("to sum to data.size", lambda: {"lengths": lengths(2, 1)}),
        ("Either lengths or offsets", dict),
        ("indices based", lambda: {"lengths": lengths(4), "indices": lengths(0)}),
        ("last dimension of offsets", lambda: {"offsets": lengths(0, 4), "axis": 1}),
        ("do not fit", lambda: {"lengths": lengths([3]), "axis": 1, "unsafe": True}),
        ("reduce argument", lambda: {"lengths": lengths(4), "reduce": "median"}),
        ("overflow", lambda: {"lengths": lengths(4), "initial": 1e39}),
    ],
)
@pytest.mark.usefixtures("either_executor")
def test_bad_calls(message, keywords):
    with flag_gems.use_gems(strict=True), pytest.raises(RuntimeError, match=message):
        torch.segment_reduce(data((4, 3)), **{"reduce": "sum"} | keywords())


def test_a_gradient_of_another_shape_is_refused():
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match=r"of shape \[2, 3\]"):
        aten._segment_reduce_backward(data((1, 3)), data((1, 3)), data((4, 3)), "max", lengths=lengths(2, 2))


@pytest.mark.parametrize("offsets", [(0, 5), (-1, 2), (0, 3, 2, 4)])
@pytest.mark.usefixtures("in_python")
def test_offsets_outside_the_data_fail_as_a_bad_index_does(offsets):
    if DEVICE == "cpu":
        with flag_gems.use_gems(), pytest.raises(RuntimeError, match="lie inside the data"):
            torch.segment_reduce(data((4, 3)), "sum", offsets=lengths(*offsets))
    else:
        call = f"torch.ones(4, 3).cuda(), 'sum', offsets=torch.tensor({offsets}).cuda()"
        done = run_python(script=f"import torch, flag_gems; flag_gems.segment_reduce({call}).cpu()", check=False)
        assert "lie inside the data" in done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("features", [(), (2,), (16,), (301,)])
def test_hubs_on_a_gpu(reduce, features):
    offsets = [0, 3, 3, 100, 400, 700, 150_000, 150_001, 200_000]
    check(data((200_000, *features)), reduce, offsets)
    x = torch.randn(200_000, *features, device=DEVICE)
    gems_assert_equal(*[flag_gems.segment_reduce(x, reduce, offsets=lengths(*offsets)) for _ in range(2)])
