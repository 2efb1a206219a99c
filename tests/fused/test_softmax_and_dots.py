"""`segment_softmax` and `gather_dot` against their formulas in float64."""

import functools

import pytest
import torch

import flag_gems
from flag_gems.fused import gather_dot, segment_softmax
from flag_gems.kernels.segments import pieces

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, data, gems_assert_equal, indices
from .attention import assert_as_in_float64, softmax_by_index, with_gradients


def dots(a, b, i, j):
    return (a[i] * b[j]).sum(-1)


def scores(*features, edges=40, size=7, dtype=torch.float64):
    x = torch.randn(edges, *features, device=DEVICE).to(dtype)
    return {"x": x, "index": indices(size - 2, (edges,)), "size": size}


def pairs(*features, count=20, dtype=torch.float64):
    a, b = data((5, *features), dtype), data((7, *features), dtype)
    return {"a": a, "b": b, "i": indices(5, (count,)), "j": indices(7, (count,), torch.int32)}


OPERATORS = {"segment_softmax": (segment_softmax, softmax_by_index, scores), "gather_dot": (gather_dot, dots, pairs)}
both = pytest.mark.parametrize(("ours", "theirs", "drawn"), OPERATORS.values(), ids=OPERATORS)


@pytest.mark.sanitize
@pytest.mark.parametrize("features", [(), (1,), (3,), (4,), (2, 9), (0,)])
@pytest.mark.parametrize("edges", [0, 12, 90])
def test_a_softmax_of_any_shape(features, edges, replan):
    replan.setattr(pieces, "FEWEST_STEPS", 2)
    with flag_gems.use_gems(include=["segment_softmax"], strict=True) as gems:
        assert_as_in_float64(segment_softmax, softmax_by_index, scores(*features, edges=edges, dtype=torch.float32))
    assert gems.report()["segment_softmax"]["gems"] == 2


@pytest.mark.parametrize("features", [(1,), (6,), (2, 3), (2, 2, 4), (0,)])
@pytest.mark.parametrize("count", [0, 20])
def test_dots_of_any_shape(features, count):
    assert_as_in_float64(gather_dot, dots, pairs(*features, count=count))


@both
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES)
def test_dtypes(ours, theirs, drawn, dtype):
    assert assert_as_in_float64(ours, theirs, drawn(8, dtype=dtype))[0].dtype == dtype


def test_dots_promote_and_leave_integers_to_pytorch():
    given = pairs(4, dtype=torch.float16)
    assert gather_dot(**given | {"b": given["b"].float()}).dtype == torch.float32
    given = pairs(4, dtype=torch.int64)
    gems_assert_equal(gather_dot(**given), dots(**given))


def test_dots_sort_only_for_a_gradient(launches):
    gather_dot(**pairs(4))
    assert launches.kernels == ["gems_row_dots_kernel"]


@pytest.mark.parametrize("excluded", [[], ["segment_softmax"]])
def test_scores_of_minus_infinity_get_no_weight(excluded):
    given = scores(2)
    given["x"][::3], given["x"][given["index"] == 1] = -torch.inf, -torch.inf
    with flag_gems.use_gems(exclude=excluded):
        assert_as_in_float64(segment_softmax, softmax_by_index, given | {"x": given["x"] * 1e4})


def test_nan_stays_in_its_segment():
    given = scores(edges=90)
    given["x"][5] = torch.nan
    gems_assert_equal(segment_softmax(**given).isnan(), given["index"] == given["index"][5])


@both
def test_second_derivatives(ours, theirs, drawn):
    def penalty(function, **given):
        leaves = [item for item in given.values() if torch.is_tensor(item) and item.requires_grad]
        firsts = torch.autograd.grad(function(**given).pow(3).sum(), leaves, create_graph=True)
        return torch.cat([first.flatten() for first in firsts])

    assert_as_in_float64(functools.partial(penalty, ours), functools.partial(penalty, theirs), drawn(2))


@both
def test_they_trace_without_a_break(ours, theirs, drawn):
    torch.compiler.reset()
    assert_as_in_float64(torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True), theirs, drawn(2))


@both
def test_transforms(ours, theirs, drawn):
    first, *rest = drawn(2).values()
    for transform in torch.func.jacrev, torch.func.jacfwd:
        torch.testing.assert_close(transform(ours)(first, *rest), transform(theirs)(first, *rest))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x, i: segment_softmax(x, i[1:], 3), RuntimeError, "a row for each index"),
        (lambda x, i: segment_softmax(x, i, -1), RuntimeError, "must not be negative"),
        (lambda x, i: segment_softmax(x, i[None], 3), IndexError, "must be a vector"),
        (lambda x, i: segment_softmax(x.long(), i, 3), RuntimeError, "floating-point"),
        (lambda x, i: gather_dot(x, x[:, 1:], i, i), RuntimeError, "rows of one shape"),
        (lambda x, i: gather_dot(x[0], x[0], i, i), RuntimeError, "must be matrices"),
        (lambda x, i: gather_dot(x, x, i, i[1:]), RuntimeError, "i and j must be equally long"),
        (lambda x, i: gather_dot(x, x[:0], i, i), RuntimeError, "out of bounds"),
    ],
)
def test_bad_calls(call, kind, message):
    with pytest.raises(kind, match=message):
        call(data((4, 3)), indices(3, (4,)))


@pytest.mark.gpu
@both
def test_large_calls_repeat_without_a_wait(ours, theirs, drawn):
    given = scores(4, edges=300_000, size=40, dtype=torch.float32) if drawn is scores else pairs(64, count=100_000)
    first = assert_as_in_float64(ours, theirs, given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = with_gradients(ours, given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    list(map(gems_assert_equal, first, second))
