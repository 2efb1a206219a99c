"""The comparison of PyTorch PR 20557: the backward of x[i], against native's and against gather's as the rival."""

import pytest
import torch

from .cases import Case, randint, randn
from .harness import marked

# N rows of width D, and K indices.
PR_20557 = [(16, 256, 1), (16, 1024, 4096), (16, 4096, 4096), (512, 4096, 4096)]
SMALL = [(6, 4, 9)]


def backward_of_indexing(grad, index, rows):
    """What autograd runs, without its own overhead, which exceeds all of these times."""
    return torch.ops.aten._index_put_impl_(grad.new_zeros(rows, grad.shape[1]), [index], grad, True, True)


@pytest.mark.index_put_impl
def test_index_backward(bench):
    def case(dtype, rows, width, indices):
        inp, grad, index = randn(rows, width, dtype=dtype), randn(indices, width, dtype=dtype), randint(rows, indices)
        rival = Case(torch.ops.aten.gather_backward, (grad, inp, 0, index[:, None].expand_as(grad), False))
        moved = grad.nbytes + index.nbytes + inp.nbytes
        return Case(backward_of_indexing, (grad, index, rows), moved_bytes=moved, rival=rival)

    bench.run("index_backward", case, PR_20557, small=SMALL)


READS = {
    "index": torch.Tensor.__getitem__,
    "index_select": lambda inp, index: inp.index_select(0, index),
    "embedding": torch.embedding,
}


@pytest.mark.parametrize("name", marked(READS))
def test_reading_rows(bench, name):
    def case(dtype, rows, width, indices):
        inp, index = randn(rows, width, dtype=dtype), randint(rows, indices)
        moved = index.nbytes + (indices + len(index.unique())) * width * dtype.itemsize
        return Case(READS[name], (inp, index), moved_bytes=moved)

    shapes = [(169_343, 128, 2_315_598), (10**6, 50, 2 * 10**6), (10**6, 3, 4 * 10**6), (128_256, 4096, 32_768)]
    bench.run(name, case, shapes, small=SMALL)
