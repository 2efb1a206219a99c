"""Kinds of call on which we are known to be slower than PyTorch."""

import pytest
import torch

from .cases import Case, randint, randn
from .perf_csr import product_case
from .perf_scatter import GRAPH
from .perf_sums import add_rows


def spread_sum(dtype, rows, width, indices, times_larger=1):
    """The table's values are that much larger than the terms."""
    case = add_rows(dtype, rows, width, indices)
    case.args[0].mul_(times_larger)
    return case


@pytest.mark.index_add
def test_sums_in_16_bits(bench):
    specs = [
        (1 << 23, 1, 1 << 22),
        (1 << 26, 1, 1 << 22),
        (1 << 26, 1, 1 << 22, 100),
        (500, 16, 800),
        (5000, 1, 20_000),
    ]
    bench.run("spread sum", spread_sum, {torch.bfloat16: specs}, small=[(9, 1, 4, 100)], title="index_add_, spread")


@pytest.mark.scatter_reduce
def test_a_mean_too_large_for_shared_memory(bench):
    def case(dtype, elements, indices):
        arguments = randn(elements, dtype=dtype), 0, randint(elements, indices), randn(indices, dtype=dtype), "mean"
        return Case(torch.Tensor.scatter_reduce_, arguments)

    bench.run("mean", case, {torch.bfloat16: [(1 << 20, 1 << 22)]}, small=[(9, 4)], title="scatter_reduce_ mean, flat")


@pytest.mark.mm
def test_skewed_rows_times_one_column(bench):
    specs, title = {torch.float32: [(*GRAPH, 1, True)]}, "csr @ one column"
    bench.run("one column", product_case("csr @ dense"), specs, small=[(5, 12, 1)], title=title)
