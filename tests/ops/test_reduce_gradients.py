"""The gradients of means and extremes by index, where an excluded value takes no share."""

import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flag_gems
from flag_gems.kernels.common import tiling
from flag_gems.kernels.scatter import shares
from flag_gems.runtime.device import hardware

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, data, gems_assert_equal, indices

pytestmark = [pytest.mark.scatter_reduce, pytest.mark.index_reduce]
every_reduction = pytest.mark.parametrize("reduce", ["mean", "amax", "amin"])


def with_gradients(name, inp, dim, index, src, reduce, include_self, trained=(True, True)):
    leaves = [tensor.detach().requires_grad_(trains) for tensor, trains in zip((inp, src), trained, strict=True)]
    out = getattr(leaves[0] * 1, name)(dim, index, leaves[1], reduce, include_self=include_self)
    grad = (torch.arange(out.numel(), device=DEVICE) % 5 - 2).view(out.shape).to(out.dtype)
    return out, *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], grad)


def check(name, inp, dim, index, src, reduce, include_self, trained=(True, True)):
    with flag_gems.use_gems(strict=True) as gems:
        found = with_gradients(name, inp, dim, index, src, reduce, include_self, trained)
    assert gems.report()["scatter_reduce_backward"]["gems"] == 1
    untied = inp.double() + (0 if include_self else 0.25)  # PyTorch's derivative is then right
    expected = with_gradients(name, untied, dim, index.long(), src.double(), reduce, include_self, trained)
    for ours, exact in zip(found[1:], expected[1:], strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=torch.finfo(ours.dtype).eps, atol=0, equal_nan=True)


FORMS = {
    "rows": lambda: ("scatter_reduce", data((6, 8)), 0, indices(5, (20, 1)).expand(20, 8), data((20, 8))),
    "some columns": lambda: ("scatter_reduce_", data((6, 8)), 0, indices(5, (20, 1)).expand(20, 4), data((20, 4))),
    "elements": lambda: ("scatter_reduce_", data((3, 5)), -1, indices(4, (2, 9)), data((2, 9))),
    "transposed": lambda: ("scatter_reduce", data((4, 6)).t(), 0, indices(5, (9, 4)), data((4, 9)).t()),
    "sliced": lambda: ("index_reduce", data((6, 4)), 0, indices(5, (9,), torch.int32), data((9, 8))[:, ::2]),
    "expanded": lambda: ("index_reduce_", data((6, 4)), 0, indices(5, (9,)), data((1, 4)).expand(9, 4)),
    "a middle axis": lambda: ("index_reduce_", data((2, 5, 4)), 1, indices(4, (9,)), data((2, 9, 4))),
    "a vector": lambda: ("index_reduce", data((5,)), 0, indices(4, (9,)), data((9,))),
    "scalars": lambda: ("scatter_reduce", data(()), 0, indices(1, ()), data(())),
}


@pytest.mark.sanitize
@every_reduction
@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, reduce, include_self):
    check(*FORMS[form](), reduce, include_self)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.parametrize("trained", [(True, False), (False, True)])
@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES)
def test_dtypes_with_one_side_trained(dtype, trained, reduce):
    name, inp, dim, index, src = FORMS["rows"]()
    check(name, inp.to(dtype), dim, index, src.to(dtype), reduce, True, trained)


@every_reduction
def test_a_band_of_columns_at_a_time(reduce, replan):
    replan.setattr(shares, "hardware", lambda where: dataclasses.replace(hardware(where), cache_bytes=0))
    replan.setattr(tiling, "SMALL", 1)
    check("index_reduce", data((6, 76)), 0, indices(5, (30,)), data((30, 76)), reduce, True)


def by_autograd(function, src, **options):
    return torch.autograd.grad(function(src.requires_grad_()), src, **options)[0]


def under_a_mode(function, src):
    with FlopCounterMode(display=False):
        return by_autograd(function, src)


def compiled(function, src):
    torch.compiler.reset()
    return by_autograd(torch.compile(function, backend="aot_eager"), src)


WAYS = {
    "autograd": by_autograd,
    "create_graph": lambda function, src: by_autograd(function, src, create_graph=True),
    "a dispatch mode": under_a_mode,
    "torch.func": lambda function, src: torch.func.grad(function)(src),
    "compiled": compiled,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["scatter_reduce", "scatter_reduce_", "index_reduce", "index_reduce_"])
def test_an_excluded_value_that_ties_takes_no_share(name, way):
    index = indices(1, (2,))

    def function(src):
        return getattr(src.new_full((1,), 7), name)(0, index, src, "amin", include_self=False).sum()

    with flag_gems.use_gems():
        assert WAYS[way](function, torch.tensor([7.0, 9], device=DEVICE)).tolist() == [1, 0]


@pytest.mark.parametrize("excluded", [[], ["scatter_reduce_backward"]])
@pytest.mark.parametrize("include_self", [False, True])
def test_the_terms_of_nan_get_nan(include_self, excluded):
    name, inp, dim, index, src = FORMS["rows"]()
    src[3, 2], inp = torch.nan, inp + 0.25
    expected = with_gradients(name, inp, dim, index, src, "amax", include_self)
    with flag_gems.use_gems(exclude=excluded):
        found = with_gradients(name, inp, dim, index, src, "amax", include_self)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_source_that_is_larger_than_the_index():
    inp, index, src = data((4, 3)), indices(4, (5, 2)), data((6, 3))
    with flag_gems.use_gems(strict=True):
        whole, part = (
            with_gradients("scatter_reduce", inp, 0, index, own, "amax", True)[2] for own in (src, src[:5, :2])
        )
    gems_assert_equal(whole, torch.nn.functional.pad(part, (0, 1, 0, 1)))


def test_a_view_is_edited_in_place():
    def run():
        leaves = [tensor.clone().requires_grad_() for tensor in (inp, src)]
        (base := leaves[0] * 1)[1:].index_reduce_(0, index, leaves[1], "amax")
        return base, *torch.autograd.grad(base.square().sum(), leaves)

    inp, index, src = data((5, 3)), indices(4, (9,)), data((9, 3))
    expected = run()
    with flag_gems.use_gems(strict=True):
        torch.testing.assert_close(run(), expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:], lambda x: (x * 1).split(9)[0]])
def test_what_autograd_refuses_to_edit_is_not_changed(view):
    inp = view(torch.zeros(3, device=DEVICE, requires_grad=True))
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match=r"in-?place"):
        inp.index_reduce_(0, indices(3, (4,)), torch.ones(4, device=DEVICE), "amax")
    assert not inp.any()


@pytest.mark.gpu
@every_reduction
def test_a_large_gradient_takes_little_more_memory_than_itself(reduce):
    inp, index, src = data((5000, 64)), indices(70, (400_000,)) ** 2, data((400_000, 64), limit=30)
    check("index_reduce", inp, 0, index, src, reduce, False)
    with flag_gems.use_gems():
        out = inp.index_reduce(0, index, src.requires_grad_(), reduce)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out.backward(inp)
    assert torch.cuda.max_memory_allocated() - before <= src.nbytes + inp.nbytes + 2**21
