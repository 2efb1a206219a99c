"""scatter, scatter_add and scatter_reduce."""

import pytest
import torch

from .cases import Case, randint, randn, zipf
from .perf_gather import SMALL, drawn_as_in_the_pr, starts_of_permutations

SHAPES = [((4096, 4096), 1, (4096, 2048)), ((1024, 65536), 0, (449, 60242)), ((1024, 1024), 1, (778, 430))]


def elements_case(function, dtype, shape, dim, index, passes, note=""):
    """`passes` is 1 where the destinations are written, and 2 where they are also read."""
    inp, src = randn(*shape, dtype=dtype), randn(*index.shape, dtype=dtype)
    touched = int(torch.zeros_like(inp, dtype=torch.bool).scatter_(dim, index, True).sum())
    moved = index.nbytes + src.nbytes + passes * touched * dtype.itemsize
    return Case(function, (inp, dim, index, src), moved_bytes=moved, note=note)


@pytest.mark.scatter
def test_scatter_(bench):
    def case(dtype, shape, dim, index_shape):
        index = starts_of_permutations(shape[dim], index_shape, dim)
        return elements_case(torch.Tensor.scatter_, dtype, shape, dim, index, passes=1)

    bench.run("scatter_", case, SHAPES, small=SMALL, from_shape=drawn_as_in_the_pr)


def scatter_add_case(dtype, shape, dim, index_shape, indices_below=None):
    index = randint(indices_below or shape[dim], *index_shape)
    note = f"indices below {indices_below}" if indices_below else ""
    return elements_case(torch.Tensor.scatter_add_, dtype, shape, dim, index, passes=2, note=note)


@pytest.mark.scatter_add
def test_scatter_add_(bench):
    bench.run("scatter_add_", scatter_add_case, SHAPES, small=SMALL, from_shape=drawn_as_in_the_pr)


@pytest.mark.scatter_add
def test_scatter_add_with_clustered_indices(bench):
    """The reproducer of PyTorch issue 74487."""
    specs = {
        torch.float16: [((100, 10**6), 1, (100, 300_000), bound) for bound in (10**6, 10**5, 10**4, 1000, 100, 10, 1)]
    }
    bench.run("scatter_add_ clustered", scatter_add_case, specs, small=SMALL, from_shape=drawn_as_in_the_pr)


GRAPH = 169_343, 2_315_598  # the nodes and edges of ogbn-arxiv, made undirected


@pytest.mark.scatter_reduce
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax"])
def test_message_passing(bench, reduce):
    """One index for each row, expanded over the features, as PyTorch Geometric passes it."""

    def case(dtype, rows, width, indices, skewed=False):
        index, src = (zipf if skewed else randint)(rows, indices), randn(indices, width, dtype=dtype)
        return Case(
            lambda x, index, src: x.scatter_reduce_(0, index[:, None].expand_as(src), src, reduce, include_self=False),
            (randn(rows, width, dtype=dtype), index, src),
            moved_bytes=index.nbytes + src.nbytes + len(index.unique()) * width * dtype.itemsize,
            note="skewed" if skewed else "",
        )

    specs = [(GRAPH[0], 128, GRAPH[1]), (GRAPH[0], 128, GRAPH[1], True), (GRAPH[0], 8, GRAPH[1]), (2708, 16, 10_556)]
    bench.run("scatter_reduce_", case, specs, small=[(6, 4, 9, True)], title=f"scatter_reduce_ {reduce}")
