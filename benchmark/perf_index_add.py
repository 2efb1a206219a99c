"""index_add_: the reproducer of PyTorch PR 159430, and the same at a tenth of the indices."""

import torch

from .harness import Case, randint, randn

# Rows, width, indices.
REPRODUCER = (1_632_960, 128, 5_079_670)
SHAPES = {
    torch.float32: [REPRODUCER, (1_632_960, 128, 507_967), (1024, 1, 4_000_000)],
    torch.bfloat16: [REPRODUCER, (16_384, 4096, 4096)],
}


def case(dtype, rows, width, count):
    index, src = randint(rows, count), randn(count, width, dtype=dtype)
    moved = index.nbytes + src.nbytes + 2 * len(index.unique()) * width * dtype.itemsize
    return Case(torch.Tensor.index_add_, (randn(rows, width, dtype=dtype), 0, index, src), moved_bytes=moved)


def test_index_add_(bench):
    bench.run("index_add_", case, SHAPES)


def test_index_add_in_deterministic_mode(bench, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    torch.use_deterministic_algorithms(True)
    try:
        bench.run("index_add_", case, SHAPES, title="index_add_ deterministic")
    finally:
        torch.use_deterministic_algorithms(False)
