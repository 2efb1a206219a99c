"""What training with sparsity takes: the sampled block product, a pruned layer's step, and COO gradients."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import flag_gems
from flag_gems.modules import BlockSparseLinear

from .cases import Case, Series, randn, zipf
from .models import compile_without_threads, disable_tqdm_monitor
from .perf_bsr import BLOCKS, SIDE, pruned


@pytest.mark.mm
def test_sampled_product(bench):
    """The rival is a dense product with as many results, so its time over ours is the share of the dense rate."""

    def case(dtype, m, k, n, block_side, percent_empty):
        sparse, _ = pruned(dtype, m, n, block_side, block_side, percent_empty)
        stored = torch.repeat_interleave(sparse.crow_indices().diff()), sparse.col_indices()

        def at_blocks(left, right):
            return (left @ right).unfold(0, block_side, block_side).unfold(1, block_side, block_side)[stored]

        def sampled(left, right):
            if left.dtype != dtype:  # the reference
                return at_blocks(left, right)
            return torch.sparse.sampled_addmm(sparse, left, right, beta=0).values()

        left, right = randn(k, m, dtype=dtype).t(), randn(k, n, dtype=dtype)  # as in a weight's gradient
        rows = max(sparse.values().numel() // n // block_side, 1) * block_side
        return Case(
            sampled,
            (left, right),
            note=f"{block_side}x{block_side} blocks, {percent_empty}% empty",
            flops=2 * sparse.values().numel() * k,
            stand_in=Case(at_blocks, (left, right)),
            rival=Case(torch.mm, (randn(k, rows, dtype=dtype).t(), right)),
        )

    specs = [(SIDE, SIDE, SIDE, block, percent) for block in BLOCKS[::-1] for percent in (50, 75, 90)]
    title = "sampled product, against dense"
    bench.run("sampled", case, {torch.bfloat16: specs}, small=[(32, 8, 64, 16, 25)], title=title)


def masked_linear(x, weight, mask):
    return functional.linear(x, (weight * mask).to(x.dtype))


def layer_case(has_new_lengths, dtype, outputs, inputs, tokens, block_side, percent_empty):
    """A forward and both gradients. New lengths are within a quarter of `tokens`."""
    linear = nn.Linear(inputs, outputs, bias=False, device=flag_gems.device, dtype=dtype)
    layer = BlockSparseLinear.from_dense(linear, block_side, percent_empty / 100)
    weight = layer.to_dense().weight
    mask = (weight != 0).to(dtype)

    def masked_step(x, grad, forward=masked_linear):
        return torch.autograd.grad(forward(x.requires_grad_(), weight, mask), (x, weight), grad)[0]

    def step(x, grad):
        if x.dtype != dtype:  # the reference
            return masked_step(x, grad)
        return torch.autograd.grad(layer(x.requires_grad_()), (x, layer.values), grad)[0]

    def batch(count):
        return randn(count, inputs, dtype=dtype), randn(count, outputs, dtype=dtype)

    def side(function, **fields):
        series = Series(batch, range(tokens * 3 // 4, tokens * 5 // 4), calls_a_round=8) if has_new_lengths else None
        return Case(function, arguments, series=series, **fields)

    arguments, forms = batch(tokens), {}
    if has_new_lengths:
        compiled = compile_without_threads(masked_linear, dynamic=True)
        forms["compiled"] = side(functools.partial(masked_step, forward=compiled))
    note = f"{block_side}x{block_side} blocks, {percent_empty}% empty"
    return side(step, note=note, stand_in=side(masked_step, shows_memory=True), shows_memory=True, forms=forms)


@pytest.mark.linear
def test_training_a_layer(bench):
    case = functools.partial(layer_case, False)
    specs = [(SIDE, SIDE, 2 * SIDE, block, percent) for block in BLOCKS[::-1] for percent in (30, 50, 70, 80, 90, 95)]
    title = "BlockSparseLinear with gradients, against a masked dense layer"
    bench.run("BlockSparseLinear", case, {torch.bfloat16: specs}, small=[(32, 64, 8, 16, 25)], title=title)


@pytest.mark.linear
def test_training_a_layer_with_new_lengths(bench):
    disable_tqdm_monitor()
    case = functools.partial(layer_case, True)
    blocks = (128, 50), (128, 90), (64, 90), (32, 90)
    specs = {torch.bfloat16: [(SIDE, SIDE, tokens, *block) for tokens in (16_384, 4096, 1024) for block in blocks]}
    title = "pruned layer, new lengths"
    bench.run("BlockSparseLinear", case, specs, small=[(32, 64, 8, 16, 25)], mode="operator", title=title)


COO_CALLS = {
    "coalesce": lambda table, sparse: sparse.coalesce().values(),
    "sparse_mask": lambda table, sparse: table.sparse_mask(sparse)._values(),
    "sparse_add": lambda table, sparse: table.add_(sparse, alpha=-0.5),
}
# Rows, width, indices, and whether those are sorted and distinct, as Adagrad and SparseAdam pass them.
GRADIENTS = [(2_000_000, 64, 327_680, False), (2_000_000, 64, 327_680, True), (50_000, 16, 4096, False)]
GRADIENTS += [(2_000_000, 128, 655_360, False), (2_000_000, 1, 655_360, False)]


@pytest.mark.embedding
@pytest.mark.parametrize("name", COO_CALLS)
def test_coo(bench, name):
    def case(dtype, rows, width, indices, distinct=False):
        index = zipf(rows, indices).unique() if distinct else zipf(rows, indices)

        def call(table, values):
            return COO_CALLS[name](
                table, torch.sparse_coo_tensor(index[None], values, table.shape, check_invariants=False)
            )

        arguments = randn(rows, width, dtype=dtype), randn(len(index), width, dtype=dtype)
        return Case(call, arguments, note="sorted" if distinct else "Zipf")

    bench.run(name, case, {torch.float32: GRADIENTS}, small=[(6, 4, 9)], mode="operator")
