"""An embedding's gradient, from one distinct index to all distinct: the range that MXNet PR 16355 discusses."""

import pytest
import torch

import flag_gems

from .cases import Case, randn

# Rows, width, indices, and how many of them differ.
SWEEP = [(30_522, 1024, 16_384, distinct) for distinct in (1, 4, 32, 256, 2048, 16_384)]


@pytest.mark.embedding_backward
@pytest.mark.embedding_dense_backward
def test_embedding_backward(bench):
    def case(dtype, rows, width, indices, distinct_ones=None):
        distinct = distinct_ones or min(rows, indices)
        used, order = (torch.randperm(size, device=flag_gems.device) for size in (rows, indices))
        grad, index = randn(indices, width, dtype=dtype), used[order % distinct]
        moved = grad.nbytes + index.nbytes + rows * width * dtype.itemsize
        args = grad, index, rows, -1, False
        return Case(torch.ops.aten.embedding_dense_backward, args, moved_bytes=moved, note=f"{distinct} distinct")

    bench.run("embedding_dense_backward", case, SWEEP, small=[(6, 4, 9, 3)])
