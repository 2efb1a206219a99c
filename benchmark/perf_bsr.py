"""Block-sparse products against native BSR and against the dense product with the zeros left in."""

import pytest
import torch
from torch.nn import functional

import flag_gems

from .cases import Case, randn

SIDE = 4096
BLOCKS = (16, 32, 64, 128)
PERCENT_EMPTY = (0, 30, 50, 70, 80, 90, 95)


def pruned(dtype, m, k, height, width, percent_empty):
    """The same matrix as BSR and as a dense tensor."""
    kept = torch.rand(m // height, 1, k // width, 1, device=flag_gems.device) >= percent_empty / 100
    full = (randn(m // height, height, k // width, width, dtype=dtype) * kept).view(m, k)
    return full.to_sparse_bsr((height, width)), full


def product(dtype, function, dense_shape, m, k, n, height, width, percent_empty, native_runs=False):
    sparse, full = pruned(dtype, m, k, height, width, percent_empty)
    dense = Case(function, (full, randn(*dense_shape, dtype=dtype)))
    return Case(
        function,
        (sparse, dense.args[1]),
        note=f"{height}x{width} blocks, {percent_empty}% empty",
        flops=2 * sparse.values().numel() * n,
        rival=dense if native_runs else None,
        stand_in=None if native_runs else dense,
    )


# All of these products run one kernel.
@pytest.mark.mm
@pytest.mark.addmm
@pytest.mark.bmm
@pytest.mark.baddbmm
@pytest.mark.matmul
def test_bsr_by_block_size_and_sparsity(bench):
    def case(dtype, m, k, n, block_side, percent_empty):
        native_runs = flag_gems.device == "cuda" or dtype == torch.float32
        return product(dtype, torch.matmul, (k, n), m, k, n, block_side, block_side, percent_empty, native_runs)

    specs = [(SIDE, SIDE, SIDE, block, percent) for block in BLOCKS for percent in PERCENT_EMPTY]
    bench.run("bsr", case, {torch.bfloat16: specs}, small=[(32, 64, 8, 16, 25)], title="bsr @ dense")


LAYERS = [
    (SIDE, SIDE, SIDE, 16, 16, 90),
    (SIDE, SIDE, SIDE, 32, 64, 80),
    (SIDE, SIDE, SIDE, 64, 64, 90),
    (8192, 8192, 8192, 128, 128, 50),
    (14_336, SIDE, 64, 64, 64, 80),
]
SMALL_LAYERS = [(32, 64, 8, 16, 32, 25)]


@pytest.mark.linear
def test_linear(bench):
    def case(dtype, outputs, inputs, tokens, block_height, block_width, percent_empty):
        sizes = outputs, inputs, tokens, block_height, block_width, percent_empty
        return product(dtype, lambda weight, x: functional.linear(x, weight), (tokens, inputs), *sizes)

    bench.run("linear", case, {torch.bfloat16: LAYERS}, small=SMALL_LAYERS, title="bsr linear, against dense")


@pytest.mark.linear
def test_the_input_gradient_of_linear(bench):
    def case(dtype, outputs, inputs, tokens, block_height, block_width, percent_empty):
        sizes = outputs, inputs, tokens, block_height, block_width, percent_empty
        return product(dtype, lambda weight, grad: grad @ weight, (tokens, outputs), *sizes)

    bench.run(
        "linear", case, {torch.bfloat16: LAYERS}, small=SMALL_LAYERS, title="bsr linear's input gradient, against dense"
    )
