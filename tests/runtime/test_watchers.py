"""However often a call has run, a dispatch mode, a subclass or a tracer sees what it would see without us."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import flag_gems

from ..accuracy_utils import DEVICE, aten, data, gems_assert_equal, indices
from ..calls import SPELLINGS, call_and_operands, for_overloads

every_row, every_dense_row = for_overloads(), for_overloads(lambda row: not row.is_sparse)
pytestmark = pytest.mark.usefixtures("either_executor")


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Wrapper(torch.Tensor):
    """It has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, seen):
        layout = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout)
        wrapper.inner, wrapper.seen = inner, seen
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        wrappers = []
        inner_args, inner_kwargs = tree_map_only(cls, lambda w: wrappers.append(w) or w.inner, (args, kwargs or {}))
        wrappers[0].seen.append(func)
        return tree_map_only(torch.Tensor, lambda t: cls(t, wrappers[0].seen), func(*inner_args, **inner_kwargs))


def warm(call, operands):
    for _ in range(3):
        call(*operands())


@pytest.mark.usefixtures("unmeasured")
@every_row
def test_a_dispatch_mode_sees_a_warm_call(row):
    def seen_in(call):
        arguments = operands()
        with Watcher() as watcher:
            found = call(*arguments)
        return watcher.seen, found

    call, operands = call_and_operands(row)
    native, expected = seen_in(call)
    with flag_gems.use_gems(strict=True):
        warm(call, operands)
        ours, found = seen_in(call)
    if row.is_sparse:  # native was given a dense factor
        native, ours = ([func for func in seen if "mm" in func.__name__] for seen in (native, ours))
    assert ours == native != []
    row.assert_agrees(found, expected)


@every_dense_row
def test_a_subclass_sees_a_warm_call(row):
    def seen_in(call):
        seen = []
        return seen, call(*[Wrapper(tensor, seen) for tensor in operands()]).inner

    call, operands = call_and_operands(row)
    native, expected = seen_in(call)
    with flag_gems.use_gems(strict=True):
        warm(call, operands)
        ours, found = seen_in(call)
    assert ours == native != []
    row.assert_agrees(found, expected)


@for_overloads(lambda row: row.is_sparse)
def test_a_subclass_sees_a_warm_product(row):
    (call, operands), seen = call_and_operands(row), []
    expected = call(*operands())
    with flag_gems.use_gems(strict=True):
        warm(call, operands)
        given = operands()
        factor = given[0] if row.overload in SPELLINGS else next(item for item in given if item.layout != torch.strided)
        found = call(*[item if item is factor else Wrapper(item, seen) for item in given])
    assert any("mm" in func.__name__ for func in seen)
    gems_assert_equal(found.inner, expected)


@pytest.mark.usefixtures("unmeasured")
@every_dense_row
def test_a_trace_of_a_warm_call_holds_for_other_inputs(row):
    call, operands = call_and_operands(row)
    expected = call(*operands(seed=1))
    with flag_gems.use_gems(strict=True):
        warm(call, operands)
        traced = make_fx(call)(*operands())
    row.assert_agrees(traced(*operands(seed=1)), expected)


@pytest.mark.parametrize("by_name", [False, True])
def test_the_gradient_of_a_warm_gather_is_not_traced_as_a_constant(by_name):
    x, index = torch.tensor([[1.0, 2, 3], [4, 5, 6]], device=DEVICE), torch.tensor([[0], [2]], device=DEVICE)

    def gradient(x):
        picked = (flag_gems if by_name else torch).gather(x.requires_grad_(), 1, index)
        return torch.autograd.grad(picked.square().sum(), x)[0]

    with flag_gems.use_gems(strict=True):
        gradient(x), gradient(x)
        traced = make_fx(gradient)(x)
    assert traced(10 * x).tolist() == [[20, 0, 0], [0, 0, 120]]


def test_a_warm_backward_notices_a_negated_view_and_a_second_derivative():
    grad, x, index = data((5,)), data((4,)), indices(4, (5,))

    def backward(grad):
        return aten.gather_backward(grad, x, 0, index, False)

    with flag_gems.use_gems(strict=True):
        expected = [-backward(grad) for _ in range(3)][-1]
        gems_assert_equal(backward(torch._neg_view(grad)), expected)
        gems_assert_equal(torch.func.jvp(backward, (grad * 2,), (-grad,))[1], expected)
        gems_assert_equal(torch.vmap(backward)(-grad[None])[0], expected)
        assert backward(grad.requires_grad_()).requires_grad
