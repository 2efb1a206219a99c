"""The layer against an `nn.Linear` whose weight is masked."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import flag_gems
from flag_gems.modules import BlockSparseLinear

from ..accuracy_utils import ALL_FLOAT_DTYPES, DEVICE, data, gems_assert_equal
from .layers import assert_trains_like_dense, dense, pruned, spread, step


@pytest.fixture(params=["kernels", "plain"])
def either_way(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setenv("FLAG_GEMS_DISABLE", "1")


@pytest.mark.parametrize("dtype", ALL_FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("batch", [(), (5,), (0,), (2, 3)], ids=str)
@pytest.mark.usefixtures("either_way")
def test_results_and_gradients(dtype, batch):
    assert_trains_like_dense(pruned(dtype=dtype), data((*batch, 48), dtype, limit=1))


@pytest.mark.parametrize("sparsity", [0, 1])
@pytest.mark.usefixtures("either_way")
def test_all_blocks_or_none(sparsity):
    assert_trains_like_dense(pruned(sparsity, bias=False), data((48, 5)).t())


def test_it_needs_no_context_but_is_counted_in_one(launches, tmp_path):
    layer, x = pruned(), data((5, 48))
    step(layer, x)
    assert {"gems_bsr_product_kernel", "gems_bsr_sampled_kernel"} <= set(launches.kernels)
    with flag_gems.use_gems(strict=True, record=True, path=tmp_path / "log") as gems:
        step(layer, x)
    assert gems.report() == {"block_sparse_linear": {"gems": 3, "native": 0, "reasons": {}}}
    assert "flag_gems.modules.block_sparse_linear: GEMS BLOCK_SPARSE_LINEAR" in (tmp_path / "log").read_text()


@pytest.mark.usefixtures("either_way")
def test_autocast():
    layer, x = pruned(), data((5, 48), limit=1)

    def forward(module, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return module(x)

    assert forward(layer, x).dtype == torch.bfloat16
    assert_trains_like_dense(layer, x, forward)
    assert forward(layer.double(), x.double()).dtype == torch.float64


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        # The default eps would make a step of the rounding error in a gradient that should be 0.
        lambda p: torch.optim.AdamW(p, 0.1, eps=1e-3, fused=True),
        lambda p: torch.optim.RMSprop(p, eps=1e-3, foreach=True),
    ],
)
def test_optimizers_with_clipping(optimizer):
    layer, x = pruned(), data((5, 48))
    masked = layer.to_dense()
    masked.weight.register_hook(lambda grad: grad * spread(layer, torch.ones_like(layer.values)))
    for module in layer, masked:
        stepper = optimizer(module.parameters())
        for _ in range(2):
            stepper.zero_grad()
            module(x).square().mean().backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            stepper.step()
    torch.testing.assert_close(layer.to_dense().weight, masked.weight, atol=1e-4, rtol=1e-4)


def test_second_derivatives():
    layer = BlockSparseLinear.from_dense(nn.Linear(6, 4, device=DEVICE, dtype=torch.float64), 2, 0.5)

    def squared(x, values):
        return torch.func.functional_call(layer, {"values": values}, (x,)) ** 2

    inputs = data((2, 6), torch.float64).requires_grad_(), layer.values.detach().requires_grad_()
    assert torch.autograd.gradcheck(squared, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(squared, inputs, fast_mode=True)


@pytest.mark.filterwarnings("error")
def test_gradients_for_each_sample():
    layer, x = pruned(), data((3, 48))

    def loss(values, x):
        return torch.func.functional_call(layer, {"values": values}, (x,)).sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(layer.values, x)
    gems_assert_equal(found, torch.stack([torch.autograd.grad(layer(row).sum(), layer.values)[0] for row in x]))
    gems_assert_equal(torch.func.vmap(layer)(x), layer(x))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.usefixtures("unmeasured")
def test_compiled_whole_with_changing_lengths(backend, autocast, launches):
    def forward(module, x):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return module(x)

    torch.compiler.reset()
    layer, compiled = pruned(), torch.compile(forward, fullgraph=True, backend=backend)
    for tokens in 5, 7:
        assert_trains_like_dense(layer, data((2, tokens, 48), limit=1), compiled, forward)
    assert "gems_bsr_sampled_kernel" in launches.kernels


def test_export():
    layer, x = pruned(), data((5, 48))
    gems_assert_equal(torch.export.export(layer, (x,)).module()(x), layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda layer, _: torch.fx.symbolic_trace(layer), lambda layer, x: make_fx(layer)(x)]
)
def test_a_tracer_sees_a_known_call(trace):
    layer, x, other = pruned(), data((5, 48)), data((5, 48))
    layer(x), layer(x)
    gems_assert_equal(trace(layer, x)(other), layer.to_dense()(other))


@pytest.mark.usefixtures("either_executor")
def test_the_tf32_setting_reaches_a_known_call(launches, with_card):
    with_card(has_tf32=True)
    layer, x = pruned(), data((32, 48))
    for precision in "highest", "high":
        torch.set_float32_matmul_precision(precision)
        layer(x)
        assert (launches[-1].arguments["PRECISION"] == "tf32") == (precision == "high")


@pytest.mark.gpu
def test_a_step_in_a_cuda_graph():
    layer, x = pruned(), data((5, 48)).requires_grad_()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (x,))
    x = data((5, 48))
    for found, expected in zip(step(graphed, x), step(layer, x), strict=True):
        gems_assert_equal(found, expected)


def test_buffers_may_be_rewritten_before_the_backward_and_the_result_changed_in_place():
    layer = pruned()
    result = layer(data((2, 3, 48))).relu_()
    layer.col_indices.copy_(layer.col_indices.clone())
    result.sum().backward()
    assert layer.values.grad.any()


def test_a_frozen_layer_keeps_no_activation():
    saved, layer = [], pruned().requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(data((5, 48)).requires_grad_())
    assert [tensor.shape for tensor in saved] == [layer.values.shape]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (lambda: data((5, 32)), r"\[\*, 48\]"),
        (lambda: data(()), r"\[\*, 48\]"),
        (lambda: data((5, 48)).to_sparse(), "dense input"),
        (lambda: data((5, 48)).half(), "float16"),
        (lambda: data((5, 48)).to("meta"), "same device"),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_bad_inputs(x, message):
    with pytest.raises(RuntimeError, match=message):
        pruned()(x())


@pytest.mark.parametrize("x", [None, [1.0] * 48])
def test_an_input_that_is_no_tensor(x):
    with pytest.raises(TypeError, match="must be a Tensor"):
        pruned()(x)


def test_from_dense_keeps_the_blocks_that_are_not_zero():
    linear = dense().eval()
    linear.weight.data[:16, 8:] = 0
    linear.bias.requires_grad_(False)
    random_state = torch.get_rng_state()
    layer = BlockSparseLinear.from_dense(linear, (16, 8))
    back = layer.to_dense()
    assert (layer.crow_indices.tolist(), layer.col_indices.tolist()) == ([0, 1, 7], [0, *range(6)])
    torch.testing.assert_close(back.state_dict(), linear.state_dict(), rtol=0, atol=0)
    assert (back.training, back.weight.requires_grad, back.bias.requires_grad) == (False, True, False)
    assert layer.bias.data_ptr() not in (linear.bias.data_ptr(), back.bias.data_ptr())
    assert torch.equal(random_state, torch.get_rng_state())
    assert "blocksize=(16, 8), blocks=7" in repr(layer)


def test_from_dense_keeps_the_largest_blocks():
    linear = nn.Linear(4, 4, device=DEVICE, dtype=torch.float16)
    linear.weight.data = torch.tensor([[6e4, 5e4], [5e4, -6.1e4]]).kron(torch.ones(2, 2)).to(linear.weight)
    kept = [BlockSparseLinear.from_dense(linear, 2, sparsity).col_indices.tolist() for sparsity in (0.25, 0.5, 0.75)]
    assert kept == [[0, 1, 1], [0, 1], [1]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((5,), ValueError, r"must divide .*\(32, 48\)"),
        (((16, 32),), ValueError, "must divide"),
        ((0,), ValueError, "positive"),
        (((4, 4, 4),), ValueError, "two of them"),
        ((1.5,), TypeError, "integer"),
        ((16, 75), ValueError, "between 0 and 1"),
        ((16, float("nan")), ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        BlockSparseLinear.from_dense(dense(), *arguments)


def test_from_dense_takes_only_a_linear_layer():
    with pytest.raises(TypeError, match="Embedding"):
        BlockSparseLinear.from_dense(nn.Embedding(4, 4), 2)


def test_a_new_layer_stores_every_block_also_from_the_meta_device():
    layer = BlockSparseLinear(48, 32, (16, 8), device="meta")
    assert layer(torch.empty(5, 48, device="meta")).shape == (5, 32)
    layer.to_empty(device=DEVICE).reset_parameters()
    weight = layer.to_dense().weight
    assert 0 < weight.abs().min() < weight.abs().max() <= 48**-0.5
    assert layer.size.tolist() == [32, 48]
