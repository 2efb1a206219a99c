"""`dispatch_tokens`, `combine_tokens` and `expert_linear` against their formulas in float64."""

import contextlib
import functools

import pytest
import torch

import flag_gems
from flag_gems.fused import combine_tokens, dispatch_tokens, expert_linear
from flag_gems.registry import EXPERTS
from flag_gems.runtime import tracing

from ..accuracy_utils import DEVICE, indices
from .experts import copied_product, with_gradients

DTYPES = torch.float32, torch.bfloat16, torch.float16
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


@pytest.fixture(params=["kernels", "plain"])
def engine(request):
    with flag_gems.use_gems(
        exclude=[*flag_gems.registry.NAMES, *EXPERTS * (request.param == "plain")], strict=True
    ) as gems:
        yield request.param
    assert bool(gems.report().keys() & set(EXPERTS)) == (request.param == "kernels")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_as_in_float64(ours, formula, *arguments):
    exact = [own.double() if own.is_floating_point() else own for own in arguments]
    found, tolerance = with_gradients(ours, *arguments), TOLERANCES[arguments[0].dtype]
    assert found[0].dtype == arguments[0].dtype
    assert found[0].is_contiguous()
    for own, expected in zip(found, with_gradients(formula, *exact), strict=True):
        largest = float(expected.detach().abs().max()) if expected.numel() else 0
        torch.testing.assert_close(own.double(), expected, atol=tolerance * largest, rtol=0)


def there_and_back(x, weights, ids, experts=5):
    """Each expert multiplies by a power of two of its own."""
    rows, routing = dispatch_tokens(x, ids, experts)
    return combine_tokens(rows * 2 ** (routing.experts[:, None] % 5), weights, routing)


def scaled(x, weights, ids, experts=5):
    return x * (weights * 2 ** (ids % 5) * (ids < experts)).sum(1, keepdim=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_rows_are_sorted_by_expert_and_then_by_token(engine, dtype):
    x, ids = randn(3, 4), torch.tensor([[3, 0], [2**31 - 1, 3], [0, 5]], dtype=dtype, device=DEVICE)
    rows, routing = dispatch_tokens(x, ids, 5)
    assert torch.equal(rows, torch.cat([x[[0, 2, 0, 1]], x.new_zeros(2, 4)]))
    assert (routing.offsets.tolist(), routing.experts.tolist()) == ([2, 2, 2, 4, 4], [0, 0, 3, 3, 5, 5])
    assert {part.dtype for part in routing} == {torch.int32}


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("tokens", "k", "width"), [(5, 2, 16), (3, 11, 7), (2, 1, 1100), (0, 2, 4), (2, 0, 4), (2, 2, 0)]
)
def test_there_and_back(engine, dtype, tokens, k, width):
    weights = randn(tokens, k, dtype=torch.promote_types(dtype, torch.float32))
    assert_as_in_float64(there_and_back, scaled, randn(tokens, width, dtype=dtype), weights, indices(7, (tokens, k)))


@pytest.mark.sanitize
def test_more_experts_than_pairs(engine):
    ours, formula = (functools.partial(function, experts=600) for function in (there_and_back, scaled))
    assert_as_in_float64(ours, formula, randn(3, 4), randn(3, 2), indices(600, (3, 2)))
    assert dispatch_tokens(randn(1, 1), indices(1, (1, 1)) + 500, 600)[1].offsets.tolist() == [0] * 500 + [1] * 100


@pytest.mark.sanitize
def test_strides_and_64_bit_offsets(replan):
    replan.setattr(tracing, "INT32_LIMIT", 0)
    ids = indices(7, (3, 8)).t()[::2]
    assert_as_in_float64(there_and_back, scaled, randn(9, 4).t()[:, 1:], randn(4, 1).expand(4, 3), ids)
    given = randn(4, 21)[:, 1:], randn(5, 9, 40)[:, 1:, ::2], ids, randn(8, 5).t()
    assert_as_in_float64(expert_linear, copied_product, *given)


@pytest.mark.sanitize
def test_rows_in_the_order_of_their_tokens_are_summed_in_fp32(engine):
    rows, weights = randn(4, 3, 24, dtype=torch.bfloat16), randn(4, 3)
    assert_as_in_float64(combine_tokens, lambda rows, weights: (rows * weights[..., None]).sum(1), rows, weights)
    rows, weights = torch.ones_like(rows[:1]), torch.tensor([[1000.25, 1, -1000]], device=DEVICE)
    assert combine_tokens(rows, weights).unique().tolist() == [1.25]


def test_nothing_of_another_ranks_pair_is_read(engine):
    ids, x = torch.tensor([[1, 2], [2, 0]], device=DEVICE), randn(2, 4).requires_grad_()
    weights = torch.tensor([[2, torch.nan], [torch.inf, 3]], device=DEVICE, requires_grad=True)
    rows, routing = dispatch_tokens(x, ids, 2)
    rows.register_hook(lambda grad: grad.index_fill(0, ids.new_tensor([2, 3]), torch.nan))
    out = combine_tokens(rows + rows.new_tensor([0, 0, torch.nan, torch.inf])[:, None], weights, routing)
    out.sum().backward()
    torch.testing.assert_close(out, x * x.new_tensor([[2], [3]]))
    assert x.grad.tolist() == [[2] * 4, [3] * 4]
    torch.testing.assert_close(weights.grad, x.sum(1).diag())


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "outputs", "inputs", "is_transposed"),
    [
        (1, 2, 9, 8, 16, False),
        (5, 3, 4, 70, 150, True),
        (20, 2, 2, 3, 5, False),
        (133, 2, 2, 8, 8, True),
        (12, 3, 40, 8, 8, False),
        (0, 2, 2, 3, 5, False),
    ],
)
def test_expert_linear(dtype, tokens, k, experts, outputs, inputs, is_transposed):
    weight = randn(experts, inputs, outputs, dtype=dtype).mT
    weight, ids = weight if is_transposed else weight.contiguous(), indices(experts + 2, (tokens, k))
    ids[:, 1:] = ids[:1, :1] if experts == 40 else ids[:, 1:]  # more pairs of one expert than a pass takes
    with flag_gems.use_gems(include=["expert_linear"], strict=True):
        x, bias = randn(tokens, inputs, dtype=dtype), randn(experts, outputs, dtype=dtype)
        assert_as_in_float64(expert_linear, copied_product, x, weight, ids, bias)
        assert_as_in_float64(expert_linear, copied_product, randn(tokens, k, inputs, dtype=dtype), weight, ids.int())


def test_expert_linear_casts_its_input_and_leaves_float64_to_pytorch():
    x, weight, ids, bias = randn(2, 4), randn(3, 2, 4), indices(4, (2, 2)), randn(3, 2)
    assert torch.equal(expert_linear(x, weight.half(), ids), expert_linear(x.half(), weight.half(), ids))
    with flag_gems.use_gems() as gems:
        assert_as_in_float64(expert_linear, copied_product, x.double(), weight.double(), ids, bias.double())
    assert gems.report()["expert_linear"]["reasons"] == {"torch.float64 data": 2}


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_token_that_is_not_finite_spoils_only_its_own_experts_gradient(value):
    x, weight, ids = randn(2, 4), randn(3, 2, 4).requires_grad_(), torch.tensor([[0], [1]], device=DEVICE)
    x[0, 1] = value
    found, expected = (
        torch.autograd.grad(own(x, weight, ids).sum(), weight) for own in (expert_linear, copied_product)
    )
    torch.testing.assert_close(found, expected, equal_nan=True)


def whole_layer(x, weights, weight, ids):
    return combine_tokens(expert_linear(there_and_back(x, weights, ids), weight, ids), weights)


def test_second_derivatives_and_transforms():
    ids = torch.tensor([[0, 4], [5, 0]], device=DEVICE)
    given = [own.double().requires_grad_() for own in (randn(2, 2), randn(2, 2), randn(5, 1, 2))]
    function = functools.partial(whole_layer, ids=ids)
    assert torch.autograd.gradgradcheck(function, given, fast_mode=True)
    found = torch.func.grad(lambda *own: function(*own).sum(), (0, 1, 2))(*given)
    torch.testing.assert_close(found, torch.autograd.grad(function(*given).sum(), given))


def test_one_graph_serves_every_number_of_tokens():
    torch.compiler.reset()
    compiled, weight = torch.compile(whole_layer, fullgraph=True, dynamic=True, backend="aot_eager"), randn(5, 6, 8)
    for tokens, stance in (4, "default"), (7, "fail_on_recompile"):
        given = randn(tokens, 8), randn(tokens, 3), weight, indices(6, (tokens, 3))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, *given), with_gradients(whole_layer, *given))


def test_a_new_number_of_tokens_needs_no_new_kernel(launches):
    counts, weight = [], randn(5, 6, 8)
    for tokens in 1, 2, 7, 16:
        with_gradients(whole_layer, randn(tokens, 8), randn(tokens, 2), weight, indices(6, (tokens, 2)))
        counts.append(len({call.variant for call in launches}))
    assert counts[0] == counts[-1] > 0


def routed(tokens=2):
    return dispatch_tokens(randn(tokens, 4), indices(3, (tokens, 2)), 3)[1]


BAD_CALLS = {
    "and ids": lambda ids: dispatch_tokens(randn(3, 4), ids, 3),
    "at least one expert": lambda ids: dispatch_tokens(randn(2, 4), ids, 0),
    "in int32": lambda ids: dispatch_tokens(randn(2, 4), ids[:, :1].expand(2, 2**30), 3),
    "floating-point": lambda ids: dispatch_tokens(ids, ids, 3),
    "int64": lambda ids: dispatch_tokens(randn(2, 4), ids.float(), 3),
    "same device": lambda ids: expert_linear(randn(2, 4), randn(3, 2, 4).to("meta"), ids),
    "without a routing": lambda _: combine_tokens(randn(4, 4), randn(2, 2)),
    r"and the routing \[3, 2\]": lambda _: combine_tokens(randn(4, 4), randn(2, 2), routed(3)),
    r"and the routing \[2, 2\]": lambda _: combine_tokens(randn(4, 4), randn(4, 1), routed()),
    "x must be": lambda ids: expert_linear(randn(2, 3, 4), randn(3, 2, 4), ids),
    "weight must be": lambda ids: expert_linear(randn(2, 4), randn(3, 4, 2), ids),
    "bias must be": lambda ids: expert_linear(randn(2, 4), randn(3, 2, 4), ids, randn(2)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(message):
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](indices(3, (2, 2)))


def test_ids_that_are_no_matrix_and_a_routing_that_is_none():
    with pytest.raises(IndexError, match=r"ids must be a dense \[tokens, k\]"):
        dispatch_tokens(randn(2, 4), indices(3, (2,)), 3)
    with pytest.raises(TypeError, match="must come from dispatch_tokens"):
        combine_tokens(randn(4, 4), randn(2, 2), indices(3, (2, 2)))


@pytest.mark.skipif(DEVICE == "cuda", reason="an assert ends a GPU's context")
@pytest.mark.usefixtures("in_python")
@pytest.mark.parametrize("excluded", [(), EXPERTS])
@pytest.mark.parametrize(
    "call",
    [
        lambda ids: dispatch_tokens(randn(2, 4), ids, 3),
        lambda ids: expert_linear(randn(2, 4), randn(3, 2, 4), ids),
        lambda ids: combine_tokens(randn(4, 4), randn(2, 2), routed()._replace(places=ids + 3)),
    ],
)
def test_a_negative_id_or_a_place_beyond_the_rows(call, excluded):
    with (
        flag_gems.use_gems(exclude=[*excluded, "index_select"]),
        pytest.raises((IndexError, RuntimeError), match="index"),
    ):
        call(torch.tensor([[0, -1], [1, 2]]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "width"), [(9000, 8, 128, 512), (300, 4, 32, 2880), (16, 8, 128, 2048)]
)
def test_at_full_size_it_repeats_its_bits_and_never_waits(tokens, k, experts, width):
    x, weights, ids = randn(tokens, width, dtype=torch.bfloat16), randn(tokens, k), indices(experts + 1, (tokens, k))
    ours, formula = (functools.partial(function, experts=experts) for function in (there_and_back, scaled))
    assert_as_in_float64(ours, formula, x, weights, ids)
    weight = randn(experts, 72, width, dtype=torch.bfloat16)
    assert_as_in_float64(expert_linear, copied_product, x[:300], weight, ids[:300])
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        runs = [with_gradients(ours, x, weights, ids) + with_gradients(expert_linear, x, weight, ids) for _ in range(2)]
    torch.testing.assert_close(*runs, atol=0, rtol=0)
