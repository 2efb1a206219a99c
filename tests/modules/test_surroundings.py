"""A block-sparse layer among the tools that expect an `nn.Linear`."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

from flag_gems.modules import BlockSparseLinear

from ..accuracy_utils import DEVICE, data, gems_assert_equal
from .layers import dense, pruned, step

COMPUTED = {
    "prune": lambda linear: prune.l1_unstructured(prune.l1_unstructured(linear, "weight", 0.5), "bias", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrization": parametrizations.weight_norm,
    "both": lambda linear: prune.l1_unstructured(parametrizations.weight_norm(linear), "bias", 0.5),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("how", COMPUTED)
@pytest.mark.parametrize("is_trained", [True, False])
def test_from_dense_takes_the_weight_of_today(how, is_trained):
    linear, x, calls = COMPUTED[how](dense()), data((5, 48)), []
    with torch.no_grad():
        linear(x)  # as an evaluation, before an optimizer's step
        for parameter in linear.requires_grad_(is_trained).parameters():
            parameter.add_(torch.rand_like(parameter))
        linear.eval().register_forward_hook(lambda *_: calls.append(1))
        layer = BlockSparseLinear.from_dense(linear, 8)
    assert (layer.values.requires_grad, layer.bias.requires_grad, calls) == (is_trained, is_trained, [])
    torch.testing.assert_close(layer(x), linear(x), atol=1e-4, rtol=1e-5)


AVERAGES = {
    "ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
    "ema of each": {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
    "swa": {},
    "swa of lists": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
}


def wide_layer():
    """It has enough columns for 0.9 * k + 0.1 * k to fall under k."""
    return BlockSparseLinear.from_dense(nn.Linear(512, 8, device=DEVICE), (4, 2), 0.5)


def assert_same_pattern(layer, other):
    for found, expected in zip(layer.buffers(), other.buffers(), strict=True):
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("kind", AVERAGES)
@pytest.mark.parametrize("moved", [lambda layer: layer, lambda layer: layer.to("cpu").double().to(DEVICE)])
def test_an_average_keeps_the_pattern(kind, moved):
    layer = moved(wide_layer())
    average = swa_utils.AveragedModel(layer, use_buffers=True, **AVERAGES[kind])
    for value in 10, 0:
        nn.init.constant_(layer.values, value)
        average.update_parameters(layer)
    assert_same_pattern(average.module, layer)
    torch.testing.assert_close(average.module.values, torch.full_like(layer.values, 9 if "ema" in kind else 5))


def test_an_average_of_state_dicts_keeps_the_pattern():
    average = copy.deepcopy(layer := wide_layer())
    for old, new in zip(average.state_dict().values(), layer.state_dict().values(), strict=True):
        old.copy_(0.9 * old + 0.1 * new)
    assert_same_pattern(average, layer)


def test_a_copy_of_parameters_and_buffers_brings_the_pattern():
    layer, other, x = pruned(), pruned(), data((5, 48))
    for old, new in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        old.copy_(new)
    gems_assert_equal(layer(x), other(x))


def test_a_saved_state_dict_holds_plain_tensors():
    torch.save(pruned().state_dict(), file := io.BytesIO())
    assert b"flag_gems" not in file.getvalue()
    assert {type(tensor) for tensor in torch.load(io.BytesIO(file.getvalue())).values()} == {torch.Tensor}


OPTIMIZERS = {
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, fused=True),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.1, initial_accumulator_value=1),
}


def train(layer, optimizer, x):
    optimizer.zero_grad()
    layer(x).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("resumes", [False, True])
def test_an_optimizer_that_has_stepped_follows_another_pattern(kind, resumes):
    layer, other, x = pruned(0.75, bias=False), pruned(0.25, bias=False), data((5, 48))
    optimizer, expected = OPTIMIZERS[kind](layer.parameters()), OPTIMIZERS[kind](other.parameters())
    train(layer, optimizer, x)
    if resumes:
        train(other, expected, x)
        optimizer.load_state_dict(copy.deepcopy(expected.state_dict()))
    layer.load_state_dict(other.state_dict())
    train(layer, optimizer, x), train(other, expected, x)
    gems_assert_equal(layer.values.detach(), other.values.detach())


@pytest.mark.gpu
def test_a_captured_layer_takes_only_a_pattern_that_fits_its_memory():
    layer, other, x, graph = pruned(), pruned(), data((5, 48)), torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            out = layer(x)
    layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="CUDA graph"):
        layer.load_state_dict(pruned(0.25).state_dict())
    graph.replay()
    gems_assert_equal(out, other(x).detach())
    copy.deepcopy(layer).load_state_dict(pruned(0.25).state_dict())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("place", ["0.linear2", "1.linear1", "0.self_attn.out_proj"])
def test_in_a_transformer_encoder(place, is_padded):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=DEVICE), 2).eval()
    layer, reference = BlockSparseLinear.from_dense(encoder.layers.get_submodule(place), 8, 0.5), copy.deepcopy(encoder)
    encoder.layers.set_submodule(place, layer), reference.layers.set_submodule(place, layer.to_dense())
    x, padding = torch.randn(2, 3, 16, device=DEVICE), torch.tensor([[0, 0, 0], [0, 0, is_padded]], device=DEVICE) > 0
    with torch.no_grad():
        found, expected = (
            model(x, src_key_padding_mask=padding if is_padded else None) for model in (encoder, reference)
        )
    torch.testing.assert_close(found[~padding], expected[~padding], atol=1e-4, rtol=1e-4)


def test_the_weight_is_dense_and_differentiable(launches):
    layer, x = pruned(), data((5, 48))
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.requires_grad) == ((32, 48), torch.float32, True)
    gems_assert_equal(layer.weight.detach().clone(), layer.to_dense().weight.detach())
    by_elements = step(layer, x, lambda own, x: x @ own.weight.t() + own.bias)
    assert not launches
    by_linear = step(layer, x, lambda own, x: functional.linear(x, own.weight, own.bias))
    assert "gems_bsr_sampled_kernel" in launches.kernels
    for found in by_elements, by_linear:
        torch.testing.assert_close(found, step(layer, x), rtol=0, atol=0)


WRITES = {
    "init": nn.init.xavier_uniform_,
    "data": lambda weight: weight.data.zero_(),
    "new data": lambda weight: setattr(weight, "data", torch.zeros(32, 48)),
    "a row": lambda weight: weight[0].zero_(),
    "an element": lambda weight: weight.__setitem__((0, 0), 1),
    "freezing": lambda weight: weight.requires_grad_(False),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_refused(write):
    with torch.no_grad(), pytest.raises(RuntimeError, match="Write to the layer's `values`"):
        WRITES[write](pruned().weight)


def test_buffers_that_are_moved_or_replaced_count():
    layer, other, x = pruned(), pruned(), data((5, 48))
    gems_assert_equal(torch.func.functional_call(layer, other.state_dict(), (x,)), other(x))
    for old, new in zip([*layer.parameters(), *layer.buffers()], other.state_dict().values(), strict=True):
        old.data = new.clone()  # as FSDP2 moves them
    gems_assert_equal(layer(x), other(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.usefixtures("unmeasured")
def test_an_exported_layer_is_saved_whole(strict):
    layer, x = pruned(), data((5, 48))
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file := io.BytesIO())
    gems_assert_equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), layer(x))


@pytest.mark.usefixtures("unmeasured")
def test_a_compiled_layer_follows_each_pattern_that_is_loaded():
    torch.compiler.reset()
    layer, x = pruned(), data((5, 48))
    compiled = torch.compile(lambda x: layer(x) + x @ layer.weight.t(), backend="aot_eager", fullgraph=True)
    for other in pruned(), pruned(), pruned(0.25):
        layer.load_state_dict(other.state_dict())
        gems_assert_equal(compiled(x), 2 * other(x) - other.bias)
