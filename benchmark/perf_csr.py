"""Products with a graph's CSR adjacency, against cuSPARSE."""

import pytest
import torch

from .cases import Case, randint, randn, zipf
from .perf_scatter import GRAPH

WIDTHS = (32, False), (128, False), (128, True), (47, True)  # and whether the rows' lengths are skewed
SHAPES = {torch.float32: [*[(*GRAPH, *width) for width in WIDTHS], (5000, 60_000, 32, False)]}
PRODUCTS = {
    "csr @ dense": lambda a, x: a @ x,
    "csr.t() @ dense": lambda a, x: a.t() @ x,
    "dense @ csr": lambda a, x: x.t() @ a,
    "sampled_addmm": lambda a, x: torch.sparse.sampled_addmm(a, x, x.t(), beta=0).values(),
}


def product_case(name):
    def case(dtype, nodes, edges, width, skewed=False):
        pairs = ((zipf if skewed else randint)(nodes, edges) * nodes + randint(nodes, edges)).unique()
        offsets = torch.searchsorted(pairs // nodes, torch.arange(nodes + 1, device=pairs.device))
        columns = pairs % nodes

        def product(values, x):
            adjacency = torch.sparse_csr_tensor(offsets, columns, values, (nodes, nodes), check_invariants=False)
            return PRODUCTS[name](adjacency, x)

        return Case(
            product, (randn(len(pairs), dtype=dtype), randn(nodes, width, dtype=dtype)), note="Zipf" if skewed else ""
        )

    return case


@pytest.mark.mm
@pytest.mark.parametrize("name", PRODUCTS)
def test_csr(bench, name):
    bench.run("mm", product_case(name), SHAPES, small=[(5, 12, 4)], title=name)
