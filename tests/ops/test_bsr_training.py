"""Every way to multiply by a block-sparse tensor, whatever in it is trained."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import flag_gems

from ..accuracy_utils import DEVICE, data, gems_assert_equal
from ..blocks import blocks, exact, mask_of, with_values

pytestmark = pytest.mark.linear

SAMPLED = "gems_bsr_sampled_kernel"

# Each takes an (8, 12) weight and a (12, 8) matrix.
WAYS = {
    "linear": lambda w, x: functional.linear(x.t().unflatten(0, (2, 4)), w, x[0]),
    "linear of a sparse input": lambda w, x: functional.linear(w, x.t()),
    "w @ x": lambda w, x: w @ x,
    "x @ w": lambda w, x: x @ w,
    "x @ w.t()": lambda w, x: x.t() @ w.t(),
    "w.mT @ batch": lambda w, x: w.mT @ x.t().unflatten(1, (3, 4)).movedim(1, 0),
    "w @ vector": lambda w, x: w @ x[:, 0],
    "vector @ w": lambda w, x: x[0] @ w,
    "sparse.mm": torch.sparse.mm,
    "sparse.mm, flipped": lambda w, x: torch.sparse.mm(x, w),
    "sparse.addmm": lambda w, x: torch.sparse.addmm(x[:8], w, x),
    "sparse.addmm, flipped": lambda w, x: torch.sparse.addmm(x[:, :1], x, w),
    "sparse.addmm, scaled": lambda w, x: torch.sparse.addmm(x[:8], w, x, beta=2, alpha=-1),
    "mm": torch.mm,
    "mm, flipped": lambda w, x: torch.mm(x, w),
    "addmm": lambda w, x: torch.addmm(x[0], w, x, beta=2, alpha=-1),
    "mv": lambda w, x: torch.mv(w, x[:, 0]),
    "addmv": lambda w, x: torch.addmv(x[0], w, x[:, 0], beta=2, alpha=-1),
    "addmm, flipped": lambda w, x: torch.addmm(x[:, :1], x, w, beta=0, alpha=2),
    "mm of w.t()": lambda w, x: torch.mm(x.t(), w.t()),
}
IN_PLACE = {
    "addmm_": lambda w, x: x[:8].clone().addmm_(w, x, beta=2, alpha=-1),
    "addmm_ on a view": lambda w, x: (x * 2)[2:10].addmm_(w, x),
    "addmv_": lambda w, x: x[0].clone().addmv_(w, x[:, 0], beta=2, alpha=-1),
}


def loss_of(result):
    return (result * torch.arange(result.numel(), device=result.device).remainder(3).view(result.shape)).sum()


def reference(way, sparse, x):
    """The result, and the gradients to the dense weight and to x."""
    inputs = exact(sparse).requires_grad_(), exact(x).requires_grad_()
    result = way(*inputs)
    return result.detach(), *torch.autograd.grad(loss_of(result), inputs)


def small(shape, dtype=torch.float32):
    return data(shape, dtype, limit=1)  # sums stay exact in bfloat16


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("trained", ["nothing", "leaf", "values", "computed values"])
@pytest.mark.parametrize("autocast", [False, True])
def test_forward_and_backward(way, trained, autocast, launches):
    sparse, x = blocks((8, 12), (4, 2), make=small), small((12, 8)).requires_grad_()
    expected, to_weight, to_x = reference(WAYS[way], sparse, x)
    values = sparse.values().clone().requires_grad_()
    weight = sparse.requires_grad_(trained == "leaf")
    if trained.endswith("values"):
        weight = with_values(sparse, values if trained == "values" else values * 1)
    with flag_gems.use_gems(strict=True):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            result = WAYS[way](weight, x)
        loss_of(result).backward()
    gems_assert_equal(exact(result), expected)
    gems_assert_equal(exact(x.grad), to_x)
    if trained == "leaf":
        gems_assert_equal(sparse.grad, to_weight.float())
    elif trained != "nothing":
        gems_assert_equal(exact(with_values(sparse, values.grad)), to_weight * mask_of(sparse))
        assert SAMPLED in launches.kernels


@pytest.mark.parametrize("way", IN_PLACE)
def test_the_values_of_a_product_in_place(way, launches):
    sparse, x = blocks((8, 12), (4, 2)), data((12, 8)).requires_grad_()
    expected, to_weight, to_x = reference(IN_PLACE[way], sparse, x)
    values = sparse.values().clone().requires_grad_()
    with flag_gems.use_gems(strict=True):
        result = IN_PLACE[way](with_values(sparse, values), x)
        loss_of(result).backward()
    gems_assert_equal(exact(result), expected)
    gems_assert_equal(exact(x.grad), to_x)
    gems_assert_equal(exact(with_values(sparse, values.grad)), to_weight * mask_of(sparse))
    assert SAMPLED in launches.kernels


@pytest.mark.parametrize(
    ("target", "message"),
    [(lambda: data((8, 8)).requires_grad_(), "leaf Variable"), (lambda: data((8,)), "cannot hold|size|shape")],
)
def test_a_refused_product_in_place_writes_nothing(target, message):
    sparse, before = blocks((8, 12), (4, 4)), (target := target()).detach().clone()
    weight = with_values(sparse, sparse.values().clone().requires_grad_())
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match=message):
        target.addmm_(weight, data((12, 8)))
    gems_assert_equal(target.detach(), before)


@pytest.mark.parametrize("way", ["sparse.mm", "sparse.addmm"])
def test_a_tangent_beside_trained_values(way):
    sparse, x, tangent = blocks((8, 12), (4, 4)), data((12, 8)), data((12, 8))
    weight = with_values(sparse, sparse.values().clone().requires_grad_())
    with flag_gems.use_gems(strict=True), forward_ad.dual_level():
        found = forward_ad.unpack_dual(WAYS[way](weight, forward_ad.make_dual(x, tangent))).tangent
    gems_assert_equal(exact(found), WAYS[way](exact(sparse), exact(tangent)))


@pytest.mark.parametrize("way", ["mm", "addmm"])
def test_a_tangent_that_native_refuses_is_not_dropped(way):
    sparse, x = blocks((8, 12), (4, 4)), data((12, 8))
    weight = with_values(sparse, sparse.values().clone().requires_grad_())
    with flag_gems.use_gems(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="zerotensor"):
        WAYS[way](weight, forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("way", "name"), [("mm", "mm"), ("sparse.addmm, scaled", "addmm"), ("addmm", "addmm"), ("mv", "addmv")]
)
def test_a_product_of_trained_values_keeps_its_name(way, name):
    sparse = blocks((8, 12), (4, 4))
    with flag_gems.use_gems(strict=True) as gems:
        WAYS[way](with_values(sparse, sparse.values().clone().requires_grad_()), data((12, 8)))
    assert list(gems.report()) == [name]


BATCHED = {
    "bmm": torch.bmm,
    "baddbmm": lambda w, x: torch.baddbmm(x[0, 0], w, x, beta=2, alpha=-1),
    "baddbmm_": lambda w, x: x[:, :8].clone().baddbmm_(w, x, alpha=2),
    "matmul": torch.matmul,
    "one matrix": lambda w, x: w @ x[0],
    "broadcast": lambda w, x: w @ x[:, None],
}


@pytest.mark.parametrize("way", BATCHED)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_values_of_a_batch(way, autocast, launches):
    function, sparse, x = BATCHED[way], blocks((2, 8, 12), (4, 4), make=small), small((2, 12, 3))
    values = sparse.values().clone().requires_grad_()
    with flag_gems.use_gems(strict=True):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            result = function(with_values(sparse, values), x)
        loss_of(result).backward()
    gems_assert_equal(exact(with_values(sparse, values.grad)), reference(function, sparse, x)[1] * mask_of(sparse))
    assert SAMPLED in launches.kernels


def test_a_leaf_under_autocast_trains_after_the_context_has_closed():
    """pytorch 144040."""
    weight = torch.ones(16, 16, device=DEVICE).to_sparse_bsr(16).requires_grad_()
    with flag_gems.use_gems(strict=True), torch.autocast(DEVICE, torch.bfloat16):
        result = functional.linear(torch.ones(2, 16, device=DEVICE), weight)
    result.sum().backward()
    gems_assert_equal(weight.grad, torch.full((16, 16), 2.0))


@pytest.mark.parametrize("shape", [(3,), (2, 8, 8)])
def test_an_input_that_does_not_broadcast_to_a_trained_product(shape):
    sparse = blocks((8, 12), (4, 4))
    weight = with_values(sparse, sparse.values().clone().requires_grad_())
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match="cannot be broadcast"):
        torch.sparse.addmm(data(shape), weight, data((12, 8)))


def test_a_cast_to_a_sparse_layout_still_raises():
    with flag_gems.use_gems(), pytest.raises(RuntimeError, match="different layout"):
        torch.ops.aten._to_copy(data((2, 2)), layout=torch.sparse_bsr)


@pytest.mark.parametrize("how", ["retain_grad", "hook", "grad"])
@pytest.mark.parametrize("way", ["w @ x", "x @ w.t()", "mm", "addmm"])
def test_whoever_asks_for_the_tensors_own_gradient_gets_it_dense(how, way):
    sparse, x, seen = blocks((8, 12), (4, 4)), data((12, 8)), []
    weight = with_values(sparse, values := sparse.values().clone().requires_grad_())
    to_weight = reference(WAYS[way], sparse, x)[1]
    with flag_gems.use_gems(strict=True):
        loss = loss_of(WAYS[way](weight, x))
    if how == "grad":
        seen += torch.autograd.grad(loss, weight)
    else:
        weight.retain_grad() if how == "retain_grad" else weight.register_hook(seen.append)
        loss.backward()
        gems_assert_equal(exact(with_values(sparse, values.grad)), to_weight * mask_of(sparse))
    gems_assert_equal(exact(seen[0] if seen else weight.grad), to_weight)


def test_a_weight_that_is_used_twice_and_in_two_ways():
    sparse, x = blocks((8, 12), (4, 4)), data((12, 8))

    def twice(w, x):
        return torch.mm(w, x) + w @ x + x.t() @ w.t()

    expected = reference(twice, sparse, x)[1] * mask_of(sparse)
    values = sparse.values().clone().requires_grad_()
    with flag_gems.use_gems(strict=True):
        loss_of(twice(with_values(sparse, values), x)).backward()
        (found,) = torch.autograd.grad(loss_of(twice(with_values(sparse, values), x)), values)
    for gradient in values.grad, found:
        gems_assert_equal(exact(with_values(sparse, gradient)), expected)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("layer", [functional.linear, lambda x, w: torch.addmm(x[:, :4], x, w.t(), beta=2, alpha=3)])
def test_a_penalty_on_the_sampled_gradient(layer):
    sparse, x = blocks((4, 6), (2, 2), torch.float64), data((3, 6), torch.float64).requires_grad_()
    values, weight = sparse.values().clone().requires_grad_(), exact(sparse).to(DEVICE).requires_grad_()
    (gradient,) = torch.autograd.grad(layer(x, weight).square().sum(), weight, create_graph=True)
    expected = torch.autograd.grad((gradient * mask_of(sparse).to(DEVICE)).square().sum(), x)
    with flag_gems.use_gems(strict=True):
        layer(x, with_values(sparse, values)).square().sum().backward(create_graph=True)
        found = torch.autograd.grad(values.grad.square().sum(), x)
    torch.testing.assert_close(found, expected)
