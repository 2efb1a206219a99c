"""index_add_: the reproducer of PyTorch PR 159430, and the same at a tenth of the indices."""

import pytest
import torch

from .cases import Case, randint, randn

pytestmark = pytest.mark.index_add

# Rows, width, indices. The first is the reproducer.
SHAPES = [(1_632_960, 128, 5_079_670), (1_632_960, 128, 507_967), (1024, 1, 4_000_000), (16_384, 4096, 4096)]
SMALL = [(6, 4, 9)]


def case(dtype, rows, width, indices):
    index, src = randint(rows, indices), randn(indices, width, dtype=dtype)
    moved = index.nbytes + src.nbytes + 2 * len(index.unique()) * width * dtype.itemsize
    return Case(torch.Tensor.index_add_, (randn(rows, width, dtype=dtype), 0, index, src), moved_bytes=moved)


def test_index_add_(bench):
    bench.run("index_add_", case, SHAPES, small=SMALL)


@pytest.mark.usefixtures("deterministic_mode")
def test_index_add_in_deterministic_mode(bench):
    bench.run("index_add_", case, SHAPES, small=SMALL, title="index_add_ deterministic")
