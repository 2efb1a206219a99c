"""A training step of many tables: `EmbeddingBagCollection` against a loop over PyTorch's bags, and against FBGEMM."""

import functools
import importlib.util
import itertools

import pytest
import torch
from torch import nn

import flag_gems
from flag_gems.modules import EmbeddingBagCollection

from .cases import randint, randn, zipf
from .perf_models import ModelCase

RATE, EPS, BATCHES = 0.01, 0.1, 4
SPECS = [(4, 1_000_000, 128, 16_384, 20), (26, 200_000, 128, 2048, 20), (26, 200_000, 128, 16_384, 1)]
SPECS += [(26, 200_000, 128, 16_384, 20), (8, 100_000, 16, 2048, 20), (*SPECS[0], False)]


class TablesCase(ModelCase):
    """Each side has tables of its own, so their second steps must agree."""

    def check(self, dtype):
        expected = [self.stand_in.function() for _ in range(2)][1]
        torch.testing.assert_close([self.run_on_our_kernels() for _ in range(2)][1], expected, atol=1e-3, rtol=1e-3)
        if self.rival:
            torch.testing.assert_close([self.rival.function() for _ in range(2)][1], expected, atol=1e-3, rtol=1e-3)


def stepping(forward, optimizer, batches, grad):
    turns = itertools.cycle(batches)

    def step():
        out = forward(next(turns))
        out.backward(grad)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        return out.detach()

    return step


def fbgemm_tables(bags, name):
    """They update themselves in the backward pass."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    on_gpu = flag_gems.device == "cuda"
    place = (
        (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        if on_gpu
        else (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    )
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*bag.weight.shape, *place) for bag in bags],
        optimizer=getattr(tbe.OptimType, f"EXACT_{name.upper()}"),
        learning_rate=RATE,
        eps=EPS,
    )
    for weight, bag in zip(tables.split_embedding_weights(), bags, strict=True):
        weight.copy_(bag.weight.detach())
    return tables


def tables_case(name, dtype, tables, rows, width, batch, bag_length, skewed=True):
    weights = randn(tables, rows, width, dtype=dtype) / 100
    bags = nn.ModuleList(nn.EmbeddingBag.from_pretrained(part, False, mode="sum", sparse=True) for part in weights)
    batches = [
        torch.cat([(zipf if skewed else randint)(rows, batch * bag_length) for _ in bags]) for _ in range(BATCHES)
    ]
    offsets = torch.arange(tables * batch + 1, device=flag_gems.device) * bag_length
    data, options = (batches, randn(batch, tables * width, dtype=dtype)), {} if name == "SGD" else {"eps": EPS}

    def loop(ids):
        return torch.cat([bag(part, offsets[:batch]) for bag, part in zip(bags, ids.chunk(tables), strict=True)], 1)

    layer, rival = EmbeddingBagCollection.from_modules(bags), None
    ours = getattr(flag_gems.optim, name)(layer.parameters(), RATE, **options)
    if name != "SparseAdam" and importlib.util.find_spec("fbgemm_gpu"):  # whose Adam has another formula
        theirs = fbgemm_tables(bags, name)
        rival = ModelCase(stepping(lambda ids: theirs(ids, offsets), None, *data), shows_memory=False)
    return TablesCase(
        stepping(lambda ids: layer(ids, offsets), ours, *data),
        stand_in=ModelCase(stepping(loop, getattr(torch.optim, name)(bags.parameters(), RATE, **options), *data)),
        rival=rival,
        note=f"{tables} tables of {rows}x{width}, {batch} bags of {bag_length}" + ("" if skewed else ", evenly spread"),
    )


@pytest.mark.parametrize("mode", ["device", "operator"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_a_step_of_all_tables(bench, name, mode):
    case = functools.partial(tables_case, name)
    title = f"tables with {name}, {'on the device' if mode == 'device' else 'by the wall'}"
    bench.run("EmbeddingBagCollection", case, {torch.float32: SPECS}, small=[(2, 9, 4, 3, 2)], mode=mode, title=title)


def test_Adagrad_with_the_backward_on_the_callers_thread(bench):
    case, specs = functools.partial(tables_case, "Adagrad"), {torch.float32: SPECS[1:2]}
    title = "tables with Adagrad, on one thread"
    with torch.autograd.set_multithreading_enabled(False):
        bench.run("EmbeddingBagCollection", case, specs, small=[(2, 9, 4, 3, 2)], mode="operator", title=title)
