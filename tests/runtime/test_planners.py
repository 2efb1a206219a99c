"""A planner is ordinary Python: its floats work, its bugs are named, and its plans can be read and overruled."""

import ctypes
import itertools
import math
import sys
import warnings

import pytest
import torch
import triton
import triton.language as tl

import flag_gems
from flag_gems.dispatch.own_operators import define
from flag_gems.runtime import executor, fallback
from flag_gems.runtime.tracing import invoke, launch, new
from flag_gems.testing import explain, forcing

from ..accuracy_utils import DEVICE, assert_like_native, aten, data, gems_assert_equal, indices
from ..conftest import forget_plans

NUMBERS = itertools.count()


@triton.jit
def store_kernel(out, number, TEXT: tl.constexpr):
    tl.store(out, number + len(TEXT))


def as_operator(compute, text=lambda n: ""):
    """Gives (compute(length, real) as a kernel gets it, and as an aten operator does)."""

    @executor.planner
    def both(x, real):
        value = compute(x.numel, real)
        stored, filled = (new((), dtype, x.device) for dtype in (torch.float32, torch.float64))
        launch(store_kernel, 1, max_offset=0, out=stored, number=value, TEXT=text(x.numel))
        invoke(aten.fill_.Scalar, filled, value)
        return stored, filled

    define(f"planner_of_a_test_{next(NUMBERS)}(Tensor x, float real) -> (Tensor, Tensor)", planner=both)
    return lambda length, real=0.5: [item.item() for item in both(torch.empty(length, device=DEVICE), real)]


# With the most plans that each may take.
FORMULAS = {
    "a product in a condition": (lambda n, x: 1 if 0.9 * n > 64 else 2, 2),
    "a float's sign": (lambda n, x: x if 0 < x else -x / 4, 2),  # noqa: SIM300
    "a quotient": (lambda n, x: n / 2 + abs(x) - 1 / x, 2),
    "rounding": (lambda n, x: math.floor(n * x) + math.ceil(n / 8), 2),
    "integers": (lambda n, x: abs(80 - n) + sum(divmod(n, 7)) + triton.next_power_of_2(n) + (n ^ 5 & n), 2),
    "a constant": (lambda n, x: 0.1, 2),
    "a flag": (lambda n, x: n > 80, 3),
    "what needs the number": (lambda n, x: math.sqrt(n) + x**2, 4),
}


@pytest.mark.usefixtures("either_executor")
@pytest.mark.parametrize(("compute", "most_plans"), FORMULAS.values(), ids=FORMULAS)
def test_each_call_gets_what_python_would_compute(compute, most_plans):
    call, calls = as_operator(compute), [(70, 0.5), (100, 2.5), (101, -0.3), (69, 0.75)]
    for length, real in calls:
        expected = compute(length, real)
        assert call(length, real) == [ctypes.c_float(expected).value, expected]
    assert 0 < forget_plans() <= 2 * most_plans + 1


@pytest.mark.usefixtures("either_executor")
def test_a_size_that_becomes_text_is_pinned():
    call = as_operator(lambda n, x: 0, text=lambda n: f"{n}")
    assert [call(length)[0] for length in (9, 10, 100)] == [1, 2, 3]


@pytest.fixture
def broken_take(either_executor, replan):
    replan.setattr(fallback, "_bugs", set())
    replan.setattr(sys.modules["flag_gems.ops.take"], "access_flat", lambda *_: misspelt)  # noqa: F821
    return data((5,)), indices(5, (3,))


def test_a_bug_warns_once_with_its_traceback_and_the_report_names_it(broken_take):
    x, index = broken_take
    with pytest.warns(match=r"(?s)has a bug.*take\.py.*NameError") as caught, flag_gems.use_gems() as gems:
        found = [x.take(index), x.take(index), flag_gems.take(x, index[:1])]
    assert len(caught) == 1
    assert gems.report()["take"]["reasons"] == {"a bug in flag_gems: NameError: name 'misspelt' is not defined": 3}
    gems_assert_equal(found[0], x[index])


def test_a_bug_raises_in_the_tests_and_under_strict(broken_take):
    for _ in range(2):
        with pytest.raises(UserWarning, match="NameError"), flag_gems.use_gems():
            torch.take(*broken_take)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            with pytest.raises(NameError, match="misspelt"), flag_gems.use_gems(strict=True):
                torch.take(*broken_take)


@pytest.mark.usefixtures("either_executor")
def test_a_plan_is_explained():
    x, index, src = data((50, 8)), indices(50, (30,)), data((30, 8))
    text = explain(x.index_add_, 0, index, src, alpha=2.5)
    assert text.startswith("index_add\n  strategy: atomic\n  launches: gems_write_by_index_kernel, grid (1,)")
    assert ".shape[0] == index.shape[0]\n" in text
    assert "goes to PyTorch: torch.complex64 data" in explain(torch.take, x.cfloat(), index)
    assert "calls: nonzero" in explain(lambda: x[x > 0])
    assert explain(torch.sin, x) == "The call reached no planner."


@pytest.mark.usefixtures("with_smem")
@pytest.mark.parametrize("strategy", ["atomic", "sorted", "grouped", "private", "widened", "merged", "compensated"])
def test_a_strategy_is_forced(strategy):
    arguments = data((9, 32), torch.float16), 0, indices(9, (40,)), data((40, 32), torch.float16)
    usual = explain(torch.index_add, *arguments)
    with forcing(strategy=strategy):
        assert f"strategy: {strategy}\n" in explain(torch.index_add, *arguments)
        assert_like_native(torch.index_add, *arguments)
    assert explain(torch.index_add, *arguments).partition("guards")[0] == usual.partition("guards")[0]


@pytest.mark.usefixtures("with_smem")
@pytest.mark.parametrize(
    "choice",
    [{"strategy": "tiles"}, *[{"strategy": "sorted", "sort": sort} for sort in ("rank", "radix", "torch")]],
    ids=str,
)
def test_a_backward_pass_is_forced_too(choice):
    x, index = data((9, 4)).requires_grad_(), indices(9, (20, 4))
    with forcing(**choice):
        text = explain(lambda: x.gather(0, index).sum().backward())
    assert all(f"{question}: {answer}\n" in text for question, answer in choice.items())
    gems_assert_equal(x.grad, torch.zeros_like(x).scatter_add_(0, index, torch.ones(20, 4, device=DEVICE)))


def test_an_impossible_or_unknown_choice_is_refused():
    with (
        pytest.raises(ValueError, match="These can: atomic, sorted"),
        forcing(strategy="winners"),
        flag_gems.use_gems(),
    ):
        data((9,)).index_add_(0, indices(9, (4,)), data((4,)))
    with pytest.raises(ValueError, match="one of rank, radix, torch"), forcing(sort="quick"):
        pass
