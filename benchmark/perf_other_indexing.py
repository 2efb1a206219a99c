"""index_put, index_reduce, index_copy, index_fill, take and put, on a small and a large shape each."""

import pytest
import torch

from .cases import Case, randint, randn
from .harness import marked

SHAPES = [(256, 64, 128), (200_000, 128, 100_000)]  # rows, width, indices

# Each takes a table, distinct row numbers, flat positions that may repeat, and a source row for each row number.
CALLS = {
    "index_put_": lambda x, rows, flat, src: x.index_put_((rows,), src),
    "index_reduce_": lambda x, rows, flat, src: x.index_reduce_(0, rows, src, "amax", include_self=False),
    "index_copy_": lambda x, rows, flat, src: x.index_copy_(0, rows, src),
    "index_fill_": lambda x, rows, flat, src: x.index_fill_(0, rows, 1.0),
    "take": lambda x, rows, flat, src: x.take(flat),
    "put_": lambda x, rows, flat, src: x.put_(flat, src, accumulate=True),
    "scatter_reduce_ by element": lambda x, rows, flat, src: x.view(-1).scatter_reduce_(
        0, flat.view(-1), src.view(-1), "amax"
    ),
}


@pytest.mark.parametrize("name", marked(CALLS))
def test_small_and_large(bench, name):
    def case(dtype, rows, width, indices):
        table, src = randn(rows, width, dtype=dtype), randn(indices, width, dtype=dtype)
        distinct = torch.randperm(rows, device=table.device)[:indices]
        return Case(CALLS[name], (table, distinct, randint(table.numel(), indices, width), src))

    bench.run(name, case, SHAPES, small=[(6, 4, 3)])
